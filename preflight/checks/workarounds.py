"""The settings to try when a group fails, and what it means when one helps."""

import shlex
from collections.abc import Mapping

from preflight.model.causes import Cause
from preflight.model.collectives import Switch
from preflight.model.findings import Finding
from preflight.model.report import Backend

SWITCHES: dict[Backend, tuple[Switch, ...]] = {
    "nccl": (
        Switch(
            {"NCCL_P2P_DISABLE": "1"},
            Cause.P2P_BROKEN,
            "local GPUs then copy through host memory, several times slower than NVLink",
        ),
        Switch(
            {"NCCL_SHM_DISABLE": "1"}, Cause.SHM_TOO_SMALL, "local GPUs without P2P then talk over the network stack"
        ),
        Switch(
            {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"},
            Cause.UNKNOWN,
            "NCCL then needs more /dev/shm, and may lose NVLS",
        ),
        Switch({"NCCL_IB_DISABLE": "1"}, Cause.IB_ERROR, "hosts then talk over TCP, often ten times slower"),
    ),
    "gloo": (Switch({"GLOO_DEVICE_TRANSPORT": "TCP"}, Cause.UNKNOWN, "gloo then uses plain TCP, its default"),),
}
_DEFAULTS = {"GLOO_DEVICE_TRANSPORT": "TCP"}


def untried_switches(backend: Backend, settings: Mapping[str, str]) -> list[int]:
    """The switches that would change something."""
    current = _DEFAULTS | dict(settings)
    return [number for number, switch in enumerate(SWITCHES[backend]) if not switch.settings.items() <= current.items()]


def worked_around(finding: Finding, switch: Switch) -> Finding:
    """The failure stands, and the switch becomes its fix."""
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in switch.settings.items())
    vague = finding.cause in (Cause.UNKNOWN, Cause.RANK_STALLED, Cause.RANK_CRASHED, Cause.PEER_UNREACHABLE)
    cause = switch.cause if vague and switch.cause != Cause.UNKNOWN else finding.cause
    lasting = finding.fix if cause == finding.cause else switch.cause.remedy
    return finding.model_copy(
        update={
            "cause": cause,
            "message": f"{finding.message} A fresh attempt with {exports} worked: {switch.cost}.",
            "fix": f"export {exports}" + ("" if cause == Cause.UNKNOWN else f"  # or, for good: {lasting}"),
            "evidence": finding.evidence | {"workaround": switch.settings},
        }
    )
