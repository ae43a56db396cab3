"""What is known of a site's checks, outside the workers that run their code."""

from preflight.model.frozen import frozen

MOST_FACT_BYTES = 64 * 2**10
SITE_CHECK = "site_check"
"""The key of the evidence that names the plugin or the command whose verdict a finding is."""


@frozen
class Plugin:
    name: str
    """A module, or a file that ends in .py."""
    roots_only: bool = False
    """Load nothing that a user other than root can change."""


@frozen
class PluginCheck:
    id: str
    cross: bool
    plugin: Plugin
    file: str
    """Where its rule is written."""
    digest: str
    """Of that file."""


@frozen
class CommandEnd:
    code: int | None
    """None if it was still running at its timeout."""
    last_lines: list[str]


@frozen
class Post:
    """What a task brings to the leader."""

    checks: str | None
    """Its plugins' checks. None if one of them could not be loaded."""
    facts: dict[str, str]
    """As JSON, for each cross check."""


@frozen
class Refused:
    """It was not loaded, because another user could have changed it."""

    why: str
