"""Keeps secrets out of reports."""

import re
from collections.abc import Mapping

HIDDEN = "<hidden>"
_WORDS = r"(?:secret|token|passw(?:or)?d|credential|(?:api|access|private)[_-]?key|authorization|cookie)"
_SECRET_NAME = re.compile(rf"{_WORDS}(?!izer|s\b|s_|_?ids?\b)|(?:^|_)(?:key|auth|magic)(?:_|$)", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    rf"(?P<keep>{_WORDS}[\"']?[=:] ?[\"']?(?:bearer |basic )?|\bbearer |://[^/\s:@]{{0,100}}:(?=[^\s@/]{{1,200}}@))[^\s@&\"']+"
    r"|\b(?:hf_|ghp_|github_pat_|sk-|xox[bp]-|AKIA)[A-Za-z0-9_-]{16,}",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """Other people's text, less passwords in URLs, `token=...` and well-known kinds of key."""
    return _SECRET_TEXT.sub(lambda found: (found["keep"] or "") + HIDDEN, text)


def recordable(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that may enter a report: none that is named like a secret, and no secret in a value."""
    return {name: redacted(value) for name, value in variables.items() if not _SECRET_NAME.search(name)}
