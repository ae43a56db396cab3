"""The main job on this machine, as a user starts it."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.lab.job import PREFLIGHT, Process, clean_env, findings, free_port, need, rank_reports, run, summary

QUICK = ["--backend", "gloo", "--max-bytes", "4K"]


def tasks(world, *flags, ranks=None, **env):
    place = {"WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    started = [Process([*PREFLIGHT, *QUICK, *flags], place | {"RANK": rank} | env) for rank in ranks or range(world)]
    return [process.finish() for process in started]


def test_every_rank_gets_a_verdict_and_a_cpu_run_says_what_it_left_out(tmp_path):
    result = run([*PREFLIGHT, "--backend", "gloo", "--nproc-per-node", 3], cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    assert "GPUs and NCCL were not tested" in result.out.splitlines()[-1]
    assert "\x1b" not in result.out
    (folder,) = (tmp_path / "preflight-reports").iterdir()
    assert [(report["rank"], report["verdict"]) for report in rank_reports(folder)] == [(r, "pass") for r in range(3)]
    job = summary(folder)
    assert folder.name == job["run_id"]
    assert (job["launcher"], job["backend"], job["world_size"]) == ("local", "gloo", 3)
    assert [row["bytes"] for row in job["sweep"]][:20] == [8 << power for power in range(20)]
    for row in job["sweep"]:
        assert row["busbw_GBps"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3 * 4 / 3)
    assert {"collectives.values", "collectives.reform"} <= {finding["check"] for finding in findings(job, "pass")}
    assert {path.suffix for path in folder.iterdir()} == {".json", ".html", ".log"}


def test_json_is_alone_on_the_leaders_output_and_ranks_are_numbered_in_task_order(tmp_path):
    leader, follower = tasks(2, "--json", "--nproc-per-node", 2, "--max-bytes", 3000, "--report-dir", tmp_path)
    assert (leader.code, follower.code, follower.out) == (0, 0, "")
    job = json.loads(leader.out)
    assert job == summary(tmp_path)
    assert [rank["rank"] for rank in job["ranks"]] == [0, 1, 2, 3]
    assert job["sweep"][-1]["bytes"] == 3000


def test_one_rank_moves_no_data_and_what_is_left_out_is_a_skip(tmp_path):
    result = run([*PREFLIGHT, *QUICK, "--skip", "dataloader,collectives.reform", "--json", "--report-dir", tmp_path])
    job = json.loads(result.out)
    assert (result.code, job["sweep"]) == (0, [])
    skipped = {finding["check"] for finding in findings(job, "skip")}
    assert {"collectives.bandwidth", "collectives.reform", "dataloader.stage"} <= skipped


def test_a_file_rendezvous_leaves_its_path_fresh_for_the_training(tmp_path):
    (tmp_path / "meet").mkdir()
    results = tasks(2, "--init-method", f"file://{tmp_path}/meet/store", "--report-dir", tmp_path / "reports")
    assert [result.code for result in results] == [0, 0]
    assert findings(summary(tmp_path / "reports"), "pass", "rendezvous.file")
    assert not list((tmp_path / "meet").iterdir())


def test_a_second_claimant_writes_beside_the_first(tmp_path):
    results = tasks(3, "--report-dir", tmp_path, ranks=[0, 0, 2])
    assert [result.code for result in results] == [1, 1, 1]
    assert [(r["rank"], r["verdict"]) for r in rank_reports(tmp_path)] == [(0, "fail"), (0, "fail"), (2, "blocked")]
    assert [finding["cause"] for finding in findings(summary(tmp_path), "fail")] == ["rank-duplicate"]


def test_strict_fails_every_task_for_one_tasks_warning_and_report_only_exits_0(tmp_path):
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = [*QUICK, "--only", "launch", "--strict", "--report-only", "--report-dir", tmp_path]
    started = [Process([*PREFLIGHT, *flags], place | {"RANK": rank, "NCCL_NTHREADS": 64 << rank}) for rank in (0, 1)]
    assert [process.finish().code for process in started] == [0, 0]
    assert [report["verdict"] for report in rank_reports(tmp_path)] == ["fail", "fail"]
    assert not findings(summary(tmp_path), "fail")


def test_an_ordinary_user_in_a_read_only_folder_gets_the_verdict():
    need("setpriv", root=True)
    # It may read anything, because the Python under test may be in root's home. It may write nothing more than usual.
    reader = ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]
    nobody = ["setpriv", "--reuid", 65534, "--regid", 65534, "--clear-groups", *reader]
    result = run([*nobody, *PREFLIGHT, *QUICK, "--nproc-per-node", 2], cwd="/usr")
    assert result.code == 0, result.text
    assert "PASSED" in result.out and "Permission denied" in result.err


def test_a_terminal_sees_progress_and_colour(tmp_path):
    ours, theirs = pty.openpty()
    command = [*PREFLIGHT, *QUICK, "--report-dir", tmp_path]
    with subprocess.Popen(command, env=clean_env(TERM="xterm"), stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        seen = b""
        with pytest.raises(OSError, match="Input/output"):  # The far end has closed.
            while True:
                seen += os.read(ours, 4096)
    assert process.returncode == 0
    assert b"host: import torch" in seen
    assert b"\x1b[" in seen.rpartition(b"\x1b[K")[2]


def test_check_returns_the_typed_report_and_leaves_the_script_clean(tmp_path):
    script = f"""
import sys, preflight
from preflight.model.report import RankReport
report = preflight.check(backend="gloo", max_bytes="1K", nproc_per_node=2, report_dir={str(tmp_path)!r})
assert isinstance(report, RankReport) and "torch" not in sys.modules
try:
    preflight.check(num_wrokers=2)
except ValueError as error:
    print("got", report.verdict, report.world_size, error)
"""
    result = run([sys.executable, "-c", script])
    assert result.out.splitlines()[-1] == "got pass 2 unknown option 'num_wrokers'. Did you mean num_workers?"


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_nothing_that_is_called_allocates_without_the_gil(tmp_path, store):
    """Python's debug allocator aborts at once, where the usual one would only now and then be corrupted."""
    address = f"tcp://127.0.0.1:{free_port()}" if store == "tcp" else f"file://{tmp_path}/meet"
    command = [*PREFLIGHT, "--backend", "gloo", "--max-bytes", "1K", "--init-method", address, "--report-dir", tmp_path]
    started = [Process(command, {"PYTHONMALLOC": "debug", "WORLD_SIZE": 2, "RANK": rank}) for rank in (0, 1)]
    results = [task.finish() for task in started]
    assert [result.code for result in results] == [0, 0], results[0].text
