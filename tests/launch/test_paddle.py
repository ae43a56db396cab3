import pytest

from preflight.model.launch import TcpAddress
from tests.launch.environments import failure, launch_of, launches, problems

PLATFORM = {"POD_IP": "10.0.0.1", "PADDLE_PORT": 12345, "PADDLE_TRAINER_ID": 0, "PADDLE_TRAINERS_NUM": 1}
VERSION_1_8 = PLATFORM | {
    "PADDLE_TRAINER_ID": 3,
    "PADDLE_TRAINERS_NUM": 4,
    "PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:6070,10.0.0.1:6071,10.0.0.2:6070,10.0.0.2:6071",
    "PADDLE_CURRENT_ENDPOINT": "10.0.0.2:6071",
    "FLAGS_selected_gpus": 5,
}


def test_version_1_8():
    launch = launch_of(VERSION_1_8)
    assert (launch.rank, launch.world, launch.local_rank, launch.local_world, launch.device) == (3, 4, 1, 2, 5)
    assert (launch.address, launch.one_rank) == (TcpAddress("10.0.0.1", 6070), True)
    assert "torch's" in launch.findings[1].message


def test_a_platforms_one_trainer_is_a_whole_node():
    launch = launch_of(PLATFORM)
    assert (launch.launcher, launch.world, launch.one_rank, problems(launch)) == ("paddle", 1, False, [])


@pytest.mark.parametrize(
    "peers", [{"PADDLE_TRAINERS": "10.0.0.1,10.0.0.2"}, {"PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:12345,10.0.0.2:12345"}]
)
def test_a_platforms_nodes(peers):
    launch = launch_of(PLATFORM | {"PADDLE_TRAINER_ID": 1, "PADDLE_TRAINERS_NUM": 2} | peers)
    assert (launch.rank, launch.world, launch.one_rank) == (1, 2, False)
    assert launch.address == TcpAddress("10.0.0.1", 12345)


@pytest.mark.parametrize("environ", [PLATFORM | {"PADDLE_TRAINERS_NUM": 2}, {"PADDLE_NNODES": 2}])
def test_nodes_without_a_place_are_sent_to_the_launcher(environ):
    assert "paddle.distributed.launch" in failure(launch_of(environ)).fix


def test_names_are_fine_where_the_launcher_knew_its_own():
    assert problems(launches("paddle-2x1-ips-hostnames", POD_IP="hp-1")[0]) == []
    assert problems(launches("paddle-2x1-ips-hostnames", PADDLE_TRAINER_ID=1)[0]) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PADDLE_TRAINER_ENDPOINTS", "a:1,b,c:1,d:1"),
        ("PADDLE_TRAINER_ENDPOINTS", "a:1,b:70000,c:1,d:1"),
        ("PADDLE_TRAINER_ENDPOINTS", "a:1,b:1"),
        ("FLAGS_selected_gpus", "gpu0"),
    ],
)
def test_bad_variables_are_named(name, value):
    assert f"{name}='{value}'" in failure(launch_of(VERSION_1_8 | {name: value})).message
