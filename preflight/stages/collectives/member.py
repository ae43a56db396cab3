"""One rank in one process group, in a worker. NCCL and gloo take the same path, but for a few steps."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from preflight.model.collectives import Op
from preflight.model.frozen import frozen
from preflight.model.outcome import Phase
from preflight.model.report import Backend
from preflight.model.text import size_text
from preflight.stages.collectives.facts import Member, WrongValue
from preflight.stages.collectives.operations import COLLECTIVES, EXACT, PERIOD, Peers, Rows
from preflight.system.progress import mark

_CHUNK = {"nccl": 2**20, "gloo": 2**14}
"""The elements that are filled or compared at once. A GPU pays for each step, and a CPU for each new page."""
_ALIGNMENT = 16
"""nccl-tests rounds a rank's part down to this many bytes."""


class Device:
    def __init__(self, backend: Backend, index: int | None) -> None:
        import torch

        torch.set_num_threads(1)
        self.cuda: Any = torch.cuda if backend == "nccl" else None
        self.name = f"cuda:{index}" if self.cuda else "cpu"
        self.chunk = _CHUNK[backend]
        if self.cuda:
            if index is None:
                raise RuntimeError("this rank has no GPU, and NCCL needs one")
            self.cuda.set_device(index)
            self.cuda.empty_cache()  # Of the work that earlier stages gave this process.
        else:
            # gloo's socket thread spins on a lock. Where cores are few, it must not preempt the thread that holds it.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def synchronise(self) -> None:
        if self.cuda:
            self.cuda.synchronize()

    def empty(self, size: int) -> Any:
        import torch

        return torch.empty(-(-size // 4), dtype=torch.float32, device=self.name)


@frozen
class Message:
    """One collective at one size, with its buffers."""

    op: Op
    dtype: str
    sent: Any
    received: Any

    @property
    def bytes(self) -> int:
        return int(max(self.sent.numel(), self.received.numel()) * self.sent.element_size())

    def __str__(self) -> str:
        return f"{self.op} {size_text(self.bytes)}" + ("" if self.dtype == "float32" else f" of {self.dtype}")


class GroupMember:
    """Each collective is a waiting step and all else is not, so a rank that is stuck outside one is the culprit."""

    def __init__(self, member: Member, device: Device, peers: Peers, phase: Phase = Phase.CONNECT) -> None:
        import torch
        import torch.distributed as dist

        self._torch, self._dist, self._peers = torch, dist, peers
        self.device, self.size, self.phase = device, member.size, phase
        self._rows = cache(lambda dtype: Rows(member.index, member.size, EXACT[dtype]))
        self._values = cache(self._on_device)
        self._buffer = device.empty(0)
        self.extra_s = 0.0
        """What one collective may take beyond the timeout."""
        self.wrong: WrongValue | None = None

    def _on_device(self, op: Op, dtype: str) -> list[Any]:
        both = (COLLECTIVES[op].sent, COLLECTIVES[op].expected)
        return [rows(self._rows(dtype)).to(getattr(self._torch, dtype)).to(self.device.name) for rows in both]

    def _wait_for(self, step: str, collective: Callable[[], object], times: int = 1) -> float:
        """Queue the operations back to back and synchronise once. Returns the seconds for one."""
        self.device.synchronise()
        mark(step, self.phase, waiting=True, extra_s=self.extra_s * times)
        if self.device.cuda and times > 1:
            # The mark wakes the runner, which can delay a rank by as long as NVLink takes for a whole all-reduce.
            self._dist.all_reduce(self._torch.zeros(1, device=self.device.name), group=self._peers.group)
            self.device.synchronise()
        started = time.perf_counter()
        for _ in range(times):
            collective()
        self.device.synchronise()
        seconds = time.perf_counter() - started
        mark(f"local work after {step}", self.phase)
        return seconds / times

    def agree(self, step: str, values: list[float], how: str = "MAX") -> list[float]:
        """Every rank gets the same numbers, and so makes the same choices. It is also a barrier."""
        tensor = self._torch.tensor(values, dtype=self._torch.float64, device=self.device.name)
        self._wait_for(
            step, lambda: self._dist.all_reduce(tensor, getattr(self._dist.ReduceOp, how), self._peers.group)
        )
        return list(tensor.tolist())

    def reserve(self, size: int) -> None:
        """Messages up to this size then share one buffer. On the CPU only the pages that are used cost anything."""
        self._buffer = self.device.empty(size)

    def message(self, op: Op, size: int, dtype: str = "float32") -> Message:
        """Of about this size: each part has at least one element."""
        sent_parts, received_parts = map(len, self._values(op, dtype))
        kind, parts = getattr(self._torch, dtype), max(sent_parts, received_parts)
        width = self._torch.finfo(kind).bits // 8
        part = max((size // parts // _ALIGNMENT * _ALIGNMENT if parts > 1 else size) // width, 1)
        start = 0 if COLLECTIVES[op].in_place else -(-part * sent_parts // _ALIGNMENT) * _ALIGNMENT
        end = start + part * received_parts
        if self._buffer.numel() * 4 < end * width:
            self.reserve(end * width)
        buffer = self._buffer.view(kind)
        return Message(op, dtype, buffer[: part * sent_parts], buffer[start:end])

    def time(self, message: Message, times: int = 1, step: str = "time {}") -> float:
        run = partial(COLLECTIVES[message.op].run, message.received, message.sent, self._peers)
        return self._wait_for(step.format(message), run, times)

    def verify(self, message: Message, step: str = "{}") -> float:
        """One collective of known values. Returns its seconds."""
        sent, expected = self._values(message.op, message.dtype)
        if not COLLECTIVES[message.op].in_place:
            message.received.fill_(-1)  # Or what the last size left there could pass for this one's data.
        for _, chunk, values in _chunks(message.sent, sent, self.device.chunk):
            chunk.copy_(values)
        seconds = self.time(message, step=step)
        for offset, chunk, values in _chunks(message.received, expected, self.device.chunk):
            if not self.wrong and not self._torch.equal(chunk, values):
                part, at = (chunk != values).nonzero()[0].tolist()
                self.wrong = WrongValue(
                    message.op,
                    message.dtype,
                    message.bytes,
                    position=part * message.received.numel() // len(expected) + offset + at,
                    got=f"{float(chunk[part, at]):g}",
                    expected=float(values[part, at]),
                    source=COLLECTIVES[message.op].source(self._rows(message.dtype), part),
                )
        return seconds


def _chunks(tensor: Any, rows: Any, elements: int) -> Iterator[tuple[int, Any, Any]]:
    """Slices across all the parts of a tensor, each with its offset in a part and the values that belong there."""
    parts = tensor.view(len(rows), -1)
    tile = rows.repeat(1, -(-min(parts.shape[1], elements // len(rows) + 1) // PERIOD))
    for number, chunk in enumerate(parts.split(tile.shape[1], 1)):
        yield number * tile.shape[1], chunk, tile[:, : chunk.shape[1]]
