"""Files, folders, gzip and standard input, as blocks of whole UTF-8 lines in bounded memory."""

import codecs
import contextlib
import itertools
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from preflight.model.errors import BadInput
from preflight.model.text import size_text

BLOCK = 1 << 20
LONGEST_LINE = 1 << 20
GZIP_FREE = 64 << 20
"""A gzip may expand to this much, and past it to GZIP_RATIO times its size. Real logs shrink 10 to 50 times."""
GZIP_RATIO = 200

_NOT_LOGS = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp", ".pdparams", ".npy", ".npz", ".h5", ".onnx", ".pkl"),
    # Code and its notes quote the very messages that are looked for.
    *(".py", ".pyc", ".ipynb", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".h", ".md", ".toml", ".yaml", ".yml"),
)
_WIDE = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NEVER_IN_TEXT = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])

Note = Callable[[str, str], None]
"""Takes a file's name, and why all or part of it was not read."""


class _Unreadable(Exception):
    """The rest of a file cannot be read. Its text is the reason."""


def log_files(paths: Sequence[str], note: Note) -> list[str]:
    """The files that the paths stand for, each once. A file that is named outright is always read."""
    found: dict[str, str] = {}
    for path in paths:
        for name in _files_of(path, note):
            found.setdefault(name if name == "-" else os.path.realpath(name), name)
    return list(found.values())


def _files_of(path: str, note: Note) -> Iterable[str]:
    if path == "-":
        if sys.stdin is None:
            raise BadInput("cannot read standard input: it is closed")
        return [path]
    try:
        is_folder = stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if not os.access(path, os.R_OK):
        raise BadInput(f"cannot read {path}: Permission denied")
    return _walk(path, note) if is_folder else [path]


def _walk(top: str, note: Note) -> Iterator[str]:
    empty = True
    for folder, folders, names in os.walk(top, onerror=lambda error: note(error.filename, str(error.strerror))):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            path, empty = os.path.join(folder, name), False
            # Opening a pipe or a device could block for ever.
            if Path(name).suffix.lower() in _NOT_LOGS or not os.path.isfile(path):
                note(path, "not a log")
            else:
                yield path
    if empty:
        note(top, "no files in this folder")


def blocks(name: str, note: Note) -> Iterator[bytes]:
    """The file's text. What cannot be read is noted, and what came before it still counts."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
            head, chunks = _peek(iter(partial(stream.read, BLOCK), b""))
            text = _as_utf8(_gunzipped(chunks) if head.startswith(b"\x1f\x8b") else chunks)
            yield from _whole_lines(text, partial(note, name))
    except _Unreadable as reason:
        note(name, str(reason))
    except OSError as error:
        note(name, str(error.strerror))


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = next(chunks, b"")
    return head, itertools.chain([head], chunks)


def _gunzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    member, taken, given = zlib.decompressobj(wbits=31), 0, 0
    for data in chunks:
        while data:
            if member.eof:
                member = zlib.decompressobj(wbits=31)
            try:
                text = member.decompress(data, BLOCK)
            except zlib.error:
                raise _Unreadable("damaged gzip, read up to the damage") from None
            rest = member.unused_data if member.eof else member.unconsumed_tail
            taken, given, data = taken + len(data) - len(rest), given + len(text), rest
            if text:
                yield text
            if given > max(GZIP_FREE, GZIP_RATIO * taken):
                raise _Unreadable(
                    f"gzip expands more than {GZIP_RATIO} times, read up to {size_text(given)}; "
                    "pipe it through zcat to read it all"
                )
    if text := member.flush():
        yield text
    if not member.eof:
        raise _Unreadable("gzip cut short, read up to the cut")


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head, chunks = _peek(chunks)
    if not head:
        raise _Unreadable("empty")
    if encoding := _wide_encoding(head):
        head, chunks = _peek(text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    # Logs on network filesystems have holes of NULs, so those alone do not make a file binary.
    sample = head.replace(b"\0", b"")
    if not sample or len(sample.translate(None, _NEVER_IN_TEXT)) < 0.97 * len(sample):
        raise _Unreadable("not text")
    return chunks


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _WIDE:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:256:2], head[1:256:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) and letters.count(0) < 0.1 * len(letters):
            return encoding
    return None


def _whole_lines(chunks: Iterator[bytes], note: Callable[[str], None]) -> Iterator[bytes]:
    """Blocks that end at a line end. A progress bar's carriage return is one."""
    # A block is held back so that it can take the last line, which may continue a wrapped message.
    block = partial_line = b""
    try:
        for chunk in chunks:
            first = min((at for end in b"\n\r" if (at := chunk.find(end)) >= 0), default=len(chunk))
            if len(partial_line) + first > LONGEST_LINE:
                note(f"only the first {size_text(LONGEST_LINE)} of a line is read")
            partial_line += chunk[: min(first, LONGEST_LINE - len(partial_line))]
            if first < len(chunk):
                last = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                if block:
                    yield block
                block, partial_line = partial_line + chunk[first:last], chunk[last : last + LONGEST_LINE]
    except (_Unreadable, OSError) as reason:
        note(str(reason))
    if block or partial_line:
        yield block + (partial_line and partial_line + b"\n")
