"""Find the store, take the roll call, and compare the tasks."""

from preflight import __version__
from preflight.checks.rendezvous import peers
from preflight.model.launch import FileAddress
from preflight.model.meeting import Profile
from preflight.model.secrets import recordable
from preflight.runtime.task import Task
from preflight.stages import launch
from preflight.stages.host import settings_of
from preflight.stages.rendezvous import file, tcp
from preflight.stages.rendezvous.roll import RollCall


def run(task: Task) -> None:
    call = RollCall(task)
    try:
        if not task.has_torch:
            tcp.send_regrets(call)
        elif isinstance(task.launch.address, FileAddress):
            file.meet(call, task.launch.address)
        else:
            tcp.meet(call)
    finally:
        call.desk.close()
    launch.look_for_twins(task)
    if call.answered_at:
        task.compare(profile(task, call.answered_at), peers.compare)


def profile(task: Task, clock: float) -> Profile:
    settings = settings_of(task)
    options = {name: getattr(task.config, name) for name in peers.SHARED_OPTIONS}
    return Profile(
        backend=task.kit.backend,
        gpus=task.kit.gpus,
        versions={"preflight": __version__} | task.kit.versions,
        options={name: ",".join(sorted(v)) if isinstance(v, tuple) else str(v) for name, v in options.items() if v},
        nccl_settings=recordable(
            {name: settings[name] for name in peers.MUST_MATCH + peers.SHOULD_MATCH if name in settings}
        ),
        clock=clock,
    )
