import pytest

from preflight.explain.lines import Who, messages
from tests.explain.formats import GPU_OOM, communicator, log, nccl, watchdog


@pytest.mark.parametrize(
    ("prefix", "who"),
    [
        ("[rank3]: ", Who(rank=3)),
        ("[default0]:[rank12]:", Who(rank=12, local_rank=0)),
        ("[trainer2|0]:", Who(local_rank=2)),
        (" 3: ", Who(task=3)),
        ("1: [rank5]: ", Who(rank=5, task=1)),
        ("gpu07: ", Who(host="gpu07")),
        ("[1,3]<stdout>:", Who(rank=3)),
        ("[2]<stderr>:", Who(rank=2)),
        ("(pid=909) ", Who(pid=909)),
        ("(Worker pid=909, ip=10.0.0.4) [1]:", Who(local_rank=1, host="10.0.0.4", pid=909)),
        ("(Worker pid=7) ERROR 03-01 10:00:00 [core.py:12] ", Who(pid=7)),
        ("[pod/job-worker-1/pytorch] 2025-03-01T10:00:00.123456789Z ", Who(host="job-worker-1")),
        ("Mar  1 10:00:00 gpu3 kernel: [ 12.000001] ", Who(host="gpu3")),
        ("trainer-1  | ", Who(host="trainer-1")),
        ("python3: ", Who()),
    ],
)
def test_prefixes_name_the_writer(prefix, who):
    (message,) = messages(f"{prefix}ValueError: bad")
    assert message.who == who
    assert message.text.endswith("ValueError: bad")


@pytest.mark.parametrize(
    "stamp", ["2025-03-01 10:11:12,5 ", "[2025/03/01 10:11:12.5] ", "E0301 10:11:12.5 7 a.py:1] ", "[E301 10:11:12.5 "]
)
def test_every_kind_of_stamp_gives_the_same_time(stamp):
    (reference,) = messages("Mar  1 10:11:12.5 gpu1 text")
    (message,) = messages(f"{stamp}text")
    assert message.time == reference.time
    assert message.time.clock == "10:11:12"


def test_the_number_in_nccls_prefix_is_not_a_rank():
    (message,) = messages(nccl("gpu1", "NCCL INFO hello", pid=42, gpu=3))
    assert message.who == Who(host="gpu1", pid=42)


@pytest.mark.parametrize(
    ("tag", "rank"), [("[Rank 4]", 4), ("[PG ID 0 PG GUID 0(default_pg) Rank 4]", 4), ("[PG 2 Rank 4]", None)]
)
def test_a_subgroups_rank_is_not_the_jobs(tag, rank):
    (message,) = messages(f"{tag} trouble")
    assert message.who.rank == rank


def test_two_writers_in_one_line():
    found = [(message.who.rank, message.text) for message in messages("[rank0]: saving[rank1]: ValueError: bad")]
    assert found == [(0, "saving"), (1, "ValueError: bad")]


@pytest.mark.parametrize(
    "damaged",
    [
        f"\x1b[1;31m[rank2]:\x1b[0m \x1b[35m{GPU_OOM}\x1b[0m",
        f" 45%|####  | 9/20 [00:09<00:11, 1.0it/s][rank2]: {GPU_OOM}",
        f"10%|#\r20%|##\r[rank2]: {GPU_OOM}",
        "[rank2]: RuntimeError: CUDA error: out\nof memory",
        "[rank2]: RuntimeError: CUDA error: out of mem\nory",
        "[rank2]: RuntimeError: CUDA\n[rank2]: out of memory",
        f'[rank2]: Traceback (most recent call last): [rank2]: File "a.py", line 1, in f [rank2]: {GPU_OOM} next',
    ],
)
def test_damage_does_not_hide_the_error(root_of, damaged):
    root = root_of(damaged)
    assert (root.cause, root.ranks, root.evidence["line"]) == ("gpu-oom", [2], 1)


def test_lines_of_two_ranks_are_not_joined(root_of):
    assert root_of("[rank1]: RuntimeError: CUDA\n[rank2]: out of memory").cause != "gpu-oom"


def test_lost_line_breaks_change_nothing(root_of):
    lines = [communicator("gpu1", 0, 3), watchdog(0), watchdog(2)]
    root = root_of(log(*(f"2025/03/01 11:00:00 {line}" for line in lines)).replace("\n", " "))
    assert (root.cause, root.ranks) == ("rank-stalled", [1])
