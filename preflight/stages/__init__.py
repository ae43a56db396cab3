"""The stages, in the order in which they run: cheap and certain before slow."""

from preflight.model.findings import STAGE_NAMES
from preflight.runtime.plan import Program
from preflight.stages import (
    collectives,
    dataloader,
    gpu,
    host,
    interface,
    launch,
    rendezvous,
    site,
    storage,
    transport,
)

# `rendezvous` comes before `gpu`, because which GPU a rank gets depends on who else turns out to share its node.
# `storage` comes before the stages that use TMPDIR, which may be the mount that hangs.
_BUILT_IN = tuple(
    each.STAGE for each in (launch, host, rendezvous, gpu, storage, interface, transport, collectives, dataloader)
)

_CHECKING = [name for name in STAGE_NAMES if name != "stacks"]

NAMES = {
    *_CHECKING,
    "launch.settings",
    *(check.id for stage in (*_BUILT_IN, site.stage(())) for check in stage.checks),
    *(f"{stage}.{name}" for stage in _CHECKING for name in ("process", "internal")),
}
"""What --only and --skip accept, beside a site's checks."""

JOB = Program((*_BUILT_IN, site.stage(NAMES)))
NODE = Program(
    (host.STAGE, gpu.STAGE, transport.NODE_STAGE, storage.NODE_STAGE, site.stage(NAMES, node=True)), torch=False
)
ACTIVE_NODE = Program(
    (host.STAGE, rendezvous.STAGE, gpu.STAGE, transport.ACTIVE_NODE_STAGE, collectives.STAGE, *NODE.stages[-2:])
)
