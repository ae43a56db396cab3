"""Is the all-reduce as fast as it should be?"""

from typing import Any

from preflight.model.causes import Cause
from preflight.model.figures import SweepRow
from preflight.model.findings import Check, Finding
from preflight.model.text import size_text

BANDWIDTH = Check("collectives.bandwidth", "Does the all-reduce reach its floor?")


def measured(row: SweepRow, floor: float | None) -> Finding:
    seen = f"busbw {row.busbw_GBps:.3g} GB/s at {size_text(row.bytes)}"
    return BANDWIDTH.passed(f"{seen}, floor {floor:g}" if floor else f"{seen}, no floor", headline=True)


def below_user_floor(row: SweepRow, floor: float, pairs: str, blame: dict[str, Any]) -> Finding:
    message = (
        f"busbw is {row.busbw_GBps:.3g} GB/s at {size_text(row.bytes)}, twice, and --min-busbw is {floor:g}. {pairs}"
    )
    return BANDWIDTH.failed(Cause.LOW_BANDWIDTH, message.strip(), **blame)
