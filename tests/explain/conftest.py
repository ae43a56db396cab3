import textwrap

import pytest

from preflight.explain.answer import explain_logs


@pytest.fixture
def findings_of(tmp_path):
    """All findings for one log, or for a folder of {name: text}."""

    def read(logs):
        for name, content in (logs if isinstance(logs, dict) else {"job.log": logs}).items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return explain_logs([str(tmp_path)])

    return read


@pytest.fixture
def root_of(findings_of):
    """The root cause, or None if the logs show no failure."""
    return lambda logs: next((finding for finding in findings_of(logs) if finding.status == "fail"), None)
