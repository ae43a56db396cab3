"""Weighs and fingerprints a batch, however it is nested."""

import ctypes
import gc
import hashlib
import mmap
import pickle
import sys
from collections.abc import Collection, Sequence
from statistics import fmean
from types import FunctionType, ModuleType, SimpleNamespace

from preflight.model.frozen import frozen
from preflight.stages.dataloader.facts import Batch

_SAMPLED_BYTES = 2**15
"""Of each tensor or array. Hashing all of a large batch would slow the loader that is being timed."""


@frozen
class Weight:
    storages: dict[int, int]
    """The bytes of each tensor storage, by its address. A view takes its whole storage along."""
    other_bytes: int


def weigh(batch: object) -> Weight:
    import torch

    storages: dict[int, int] = {}
    other_bytes, seen, pending = 0, {}, [batch]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen[id(item)] = item
        if not isinstance(item, torch.Tensor):
            # An array that is a view does not count its data, but is pickled with it.
            array_bytes = getattr(item, "nbytes", 0) if hasattr(type(item), "__array_interface__") else 0
            other_bytes += max(sys.getsizeof(item), array_bytes)
            pending += gc.get_referents(item)
        elif item.is_sparse:
            pending += [item._indices(), item._values()]
        elif item.layout != torch.strided:
            pending.append(item.values())
        elif item.device.type == "cpu" and (storage := item.untyped_storage()).nbytes():
            storages[storage.data_ptr()] = storage.nbytes()
    return Weight(storages, other_bytes)


class _Sampler(pickle.Pickler):
    def persistent_id(self, item: object) -> object:
        import torch

        if not isinstance(item, torch.Tensor):
            return None
        if item.device.type != "cpu" or item.layout != torch.strided or (item.numel() and not item.data_ptr()):
            raise TypeError("not in this process's plain memory")
        item = item.contiguous()
        size = item.numel() * item.element_size()
        data = memoryview((ctypes.c_char * size).from_address(item.data_ptr())).cast("B") if size else memoryview(b"")
        return tuple(item.shape), _sampled(data)


def _sampled(data: memoryview) -> bytes:
    return data[:: len(data) // _SAMPLED_BYTES | 1].tobytes()


def fingerprint(batch: object) -> str | None:
    """Equal for equal batches, in any process. None if it cannot be pickled."""
    digest = hashlib.blake2b(digest_size=8)
    pickler = _Sampler(
        SimpleNamespace(write=digest.update), 5, buffer_callback=lambda array: digest.update(_sampled(array.raw()))
    )
    pickler.fast = True  # By value, not by which parts happen to be one object.
    try:
        pickler.dump(batch)
    except Exception:  # It is the user's own code that says how to pickle it.
        return None
    return digest.hexdigest()


def typical(weights: Sequence[Weight], queued: int, viewed: Collection[int], files: bool) -> Batch:
    """The mean batch of the heaviest queue that these could make. Storages of a `viewed` size are not a batch's own."""
    own = [([size for size in each.storages.values() if size not in viewed], each.other_bytes) for each in weights]
    heaviest = sorted(own, key=lambda batch: sum(batch[0]) + batch[1])[-queued:]
    pages = fmean(sum(-(-size // mmap.PAGESIZE) for size in sizes) for sizes, _ in heaviest)
    return Batch(
        tensor_bytes=round(pages * mmap.PAGESIZE),
        other_bytes=round(fmean(other for _, other in heaviest)),
        descriptors=round(fmean(len(sizes) for sizes, _ in own)) if files else 0,
    )
