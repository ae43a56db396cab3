import time
from dataclasses import replace

from preflight.config import Config
from preflight.runtime.control import roll_call, side_channel
from preflight.runtime.control.messages import SideRequest
from preflight.runtime.process.children import in_background
from preflight.stages import JOB
from tests.lab.in_process import participant
from tests.lab.job import free_port


def test_a_leader_that_cannot_start_is_heard_though_its_killed_runner_still_had_the_port():
    leader = participant(Config(op_timeout=60), JOB, 0, 2, free_port())
    leader.launch = replace(leader.launch, run_id="killed-runner")  # The port follows from it.
    call = roll_call.RollCall(leader)
    earlier = side_channel.SideChannel(call.launch.run_id)
    earlier.open()
    announcing = in_background(lambda: call.announce([]))
    time.sleep(0.3)
    earlier.close()
    reply = None
    while not reply and not announcing.done():
        reply = side_channel.send_request("127.0.0.1", SideRequest(call.launch.run_id, 1, "h1"))
        time.sleep(0.02)
    call.side_channel.close()
    assert reply
    assert reply.final
