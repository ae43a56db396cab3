"""The tools that `.ci/tools` installs."""

import pytest

from tests.lab.job import ROOT


def tool(name):
    """The tool's folder. Skips where it is not installed."""
    folder = ROOT / ".tools" / name
    if not (folder / ".installed").exists():
        pytest.skip(f"needs {name}: run .ci/tools")
    return folder
