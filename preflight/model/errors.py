"""Exit codes, and the error that bad input raises."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    BROKEN = 3


class BadInput(ValueError):
    """A flag, setting or file that cannot be used. Its text is the whole message, and the command exits 2."""
