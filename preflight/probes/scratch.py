"""A file with no name, which needs no writable folder and leaves nothing behind."""

import os
import tempfile
from typing import BinaryIO


def scratch_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("preflight"), "w+b")
    return tempfile.TemporaryFile()  # conda's Python is built without it.
