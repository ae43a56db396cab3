"""The sweeps and their verdicts in whole jobs. The data really moves, over gloo."""

import json
import shutil
from pathlib import Path

from tests.gpu.standin import a100, h100, v100_pcie
from tests.lab.hosts import Lab
from tests.lab.job import PREFLIGHT, findings, need, run, summary

MIB = 2**20
# In a mount namespace of its own: bare metal with one InfiniBand port of rate $1, and no right to lock memory.
WITH_INFINIBAND = """
port=/sys/class/infiniband/mlx5_0/ports/1; mount -t tmpfs tmpfs /sys/class; mkdir -p $port
echo '4: ACTIVE' >$port/state; echo "$1 Gb/sec (4X)" >$port/rate; echo InfiniBand >$port/link_layer; shift
mount -t tmpfs tmpfs "$0"; cp -a /dev/null /dev/urandom "$0"; mkdir "$0/shm" "$0/infiniband"
touch "$0/infiniband/uverbs0" "$0/cpuinfo"; mount --bind "$0/cpuinfo" /proc/cpuinfo; mount --bind "$0" /dev
ulimit -l 64; exec setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock "$@"
"""


def only(report, check):
    [finding] = findings(report, check=check)
    return finding


def test_cpus_that_pose_as_nvlink_fail_its_floor(tmp_path):
    """They also have room for only 16 MiB of the 64 that are asked for."""
    flags = ["--only", "collectives,transport.used", "--min-bytes", "8M", "--max-bytes", "64M"]
    env = h100(2).with_torch(free_bytes=100 * MIB).env(tmp_path, cuda=True)
    result = run([*PREFLIGHT, *flags, "--report-dir", tmp_path], env)
    report = summary(tmp_path)
    assert "stopped at 16 MiB, short of the 64 MiB" in only(report, "collectives.max-bytes")["message"]
    low = only(report, "collectives.bandwidth")
    assert (result.code, low["status"], low["cause"], low["ranks"]) == (1, "fail", "low-bandwidth", [0, 1])
    assert "twice" in low["message"] and "18 NVLinks x 20.6 = 371 GB/s" in low["message"]
    assert [row["floor_GBps"] and round(row["floor_GBps"]) for row in report["sweep"]] == [None, 70]
    assert only(report, "transport.used")["evidence"] == {"connections": {"P2P": 2}}


def test_each_node_is_swept_alone_and_held_to_a_baseline_of_its_size(tmp_path):
    row = {"bytes": 16 * MIB, "time_us": 1, "algbw_GBps": 1e4, "busbw_GBps": 1e4}
    (tmp_path / "old.json").write_text(json.dumps({"world_size": 2, "backend": "gloo", "sweep": [row]}))
    flags = ["--only", "collectives", "--nproc-per-node", "2", "--min-bytes", "16M", "--max-bytes", "16M"]
    with Lab(2) as lab:
        tasks = [
            lab.start_task(n, *flags, "--baseline", tmp_path / "old.json", "--report-dir", tmp_path) for n in (0, 1)
        ]
        assert [task.finish().code for task in tasks] == [1, 1]
    report = summary(tmp_path)
    assert only(report, "collectives.node-bandwidth")["message"].startswith("2 nodes alone")
    failures = [(found["check"], found["ranks"]) for found in findings(report, "fail")]
    assert {check for check, _ in failures} == {"collectives.baseline"}
    assert sorted(rank for _, ranks in failures for rank in ranks) == [0, 1, 2, 3]


def test_pods_of_one_machine_on_sockets(tmp_path):
    machine = v100_pcie(2).with_torch(via="NET/Socket/0", free_bytes=2**28)
    flags = ["--only", "transport,collectives", "--min-bytes", "16M", "--max-bytes", "16M", "--report-dir", tmp_path]
    with Lab(2) as lab:
        env = machine.env(tmp_path, cuda=True) | {"GLOO_SOCKET_IFNAME": "eth0"}
        tasks = [lab.start_task(n, *flags, CUDA_VISIBLE_DEVICES=n, **env) for n in (0, 1)]
        assert [task.finish().code for task in tasks] == [0, 0]
    report = summary(tmp_path)
    apart = only(report, "transport.locality")
    assert (apart["status"], apart["cause"], apart["hosts"]) == ("warn", "slow-transport", ["h0", "h1"])
    assert only(report, "transport.used")["evidence"] == {"connections": {"NET/Socket": 2}}
    assert 0.4 < report["sweep"][0]["floor_GBps"] < 0.5


def test_infiniband_ports_set_the_floor_and_need_locked_memory(tmp_path):
    need("setpriv")
    (tmp_path / "dev").mkdir()
    flags = [
        "--only",
        "host,transport,collectives",
        "--min-bytes",
        "16M",
        "--max-bytes",
        "16M",
        "--report-dir",
        tmp_path,
    ]
    with Lab(2) as lab:
        tasks = []
        for host, rate in enumerate((200, 100)):
            env = a100(1, host).with_torch(via="NET/IB/0/GDRDMA", free_bytes=2**28).env(tmp_path, cuda=True)
            libraries = Path(env["STANDIN_TABLE"]).parent
            shutil.copy(libraries / "libcuda.so.1", libraries / "libibverbs.so.1")  # It only has to load.
            command = ["unshare", "--mount", "sh", "-ec", WITH_INFINIBAND, tmp_path / "dev", rate, *PREFLIGHT]
            tasks.append(lab.start_task(host, *flags, command=command, GLOO_SOCKET_IFNAME="eth0", **env))
        results = [task.finish() for task in tasks]
    assert [result.code for result in results] == [0, 0], results
    report = summary(tmp_path)
    assert only(report, "transport.infiniband-peers")["hosts"] == ["h1"]
    assert only(report, "host.memlock")["cause"] == "memlock-limit"
    assert only(report, "transport.acs")["message"] == "the ACS settings cannot be read; that takes root"
    assert only(report, "transport.used")["status"] == "pass"
    assert 4.4 < report["sweep"][0]["floor_GBps"] < 4.5  # 40% of 100 Gb/s x 0.12, less the latency
