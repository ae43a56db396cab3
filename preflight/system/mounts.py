"""The mount table, read without touching any filesystem in it."""

import re
from collections.abc import Sequence
from pathlib import Path

from preflight.model.frozen import frozen
from preflight.system.sysfs import read


@frozen
class Mount:
    root: str
    point: str
    filesystem: str
    options: tuple[str, ...]


def mounts(root: Path = Path("/")) -> list[Mount]:
    found = []
    for line in read(root / "proc/self/mountinfo").split("\n"):
        before, _, after = (part.split(" ") for part in line.partition(" - "))
        if len(before) >= 5 and len(after) >= 3:
            inner, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) for path in before[3:5])
            found.append(Mount(inner, point, after[0], tuple(after[2].split(","))))
    return found


def holding(real: Path, table: Sequence[Mount]) -> Mount | None:
    """The mount that holds a path with no link in it, or would."""
    above = [mount for mount in table if f"{real}/".startswith(f"{mount.point.rstrip('/')}/")]
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def filesystem(path: str) -> str:
    """The type of the filesystem that holds a path, or would."""
    mount = holding(Path(path).resolve(), mounts())
    return mount.filesystem if mount else "unknown"
