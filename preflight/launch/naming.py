"""Run ids. Every task works one out for itself, so only what is equal on all tasks may go into it."""

import os
import re
import time
import zlib

from preflight.model.launch import FileAddress, TcpAddress


def run_id(launcher: str, *parts: object, restarts: int | None = None) -> str:
    """A safe file name. What has to be cut or replaced leaves a checksum, so that distinct ids stay distinct."""
    text = "-".join(str(part) for part in (launcher, *parts) if part not in (None, ""))
    safe = re.sub(r"[^A-Za-z0-9._-]", "_", text)[:64]
    if safe != text:
        safe += f"-{_checksum(text)}"
    return f"{safe}-r{restarts}" if restarts else safe


def address_part(address: TcpAddress | FileAddress | None) -> int | str | None:
    """Leaves the host out, which rank 0 may well know as localhost."""
    if isinstance(address, FileAddress):
        return _checksum(os.path.basename(address.path))
    return address.port if address else None


def fresh_run_id(launcher: str) -> str:
    """For a task that has nobody to agree with."""
    return run_id(launcher, time.strftime("%Y%m%d-%H%M%S"), os.getpid())


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
