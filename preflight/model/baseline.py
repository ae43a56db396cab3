"""An earlier measurement to compare a sweep with."""

from dataclasses import dataclass

from preflight.model.report import Backend


@dataclass(frozen=True)
class Baseline:
    name: str
    busbw_GBps: dict[int, float]
    """By message size."""
    ranks: int | None = None
    backend: Backend | None = None
