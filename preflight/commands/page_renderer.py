"""Renders report.html in a child that compiles the templates while the checks run."""

import contextlib
import math

from preflight.model.report import Summary
from preflight.report import html
from preflight.runtime.process.bounded import FileWork
from preflight.runtime.process.channel import Channel


class PageRenderer:
    def __init__(self, ahead: bool) -> None:
        """Without `ahead`, or with no process to be had, all the work is left to `render`."""
        self._process: FileWork | None = None
        with contextlib.suppress(OSError):
            self._process = FileWork(_serve) if ahead else None

    def render(self, summary: Summary) -> str:
        """Only once, and in a process that has a deadline."""
        if self._process:
            self._process.channel.send(summary)
            with contextlib.suppress(OSError):
                return str(self._process.answer(math.inf))
        return html.page(summary)

    def close(self) -> None:
        if self._process:
            self._process.close()


def _serve(parent: Channel) -> str:
    html.compile_templates()
    return html.page(parent.receive())
