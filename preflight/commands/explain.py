"""`preflight explain`: name the cause of a failed job from its logs."""

import json
import sys
from collections.abc import Sequence

from preflight.explain.answer import explain_logs
from preflight.model.errors import Exit
from preflight.model.report import SCHEMA_VERSION
from preflight.render.explanation import screen
from preflight.render.lines import wants_colour


def explain(paths: Sequence[str], as_json: bool) -> int:
    """Print the answer. The exit code says only that the input could be read; BadInput is raised if not."""
    findings = explain_logs(paths)
    if as_json:
        document = {"schema_version": SCHEMA_VERSION, "findings": [each.model_dump(mode="json") for each in findings]}
        print(json.dumps(document, indent=2))
    else:
        # A log may hold characters that this terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        print(screen(findings, wants_colour(sys.stdout)).encode(encoding, "replace").decode(encoding))
    return Exit.PASSED
