"""Find the store, take the roll call, and compare the tasks."""

from preflight.model.launch import FileAddress
from preflight.runtime.task import Task
from preflight.stages import launch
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
