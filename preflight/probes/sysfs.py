"""The kernel's small text files."""

from pathlib import Path


def read(path: Path) -> str:
    """The stripped text, or "" for a file that is absent or refuses to be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
