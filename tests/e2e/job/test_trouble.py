"""Bad input, broken software and signals: each ends on time, with a report and no process."""

import json
import os
import signal
import socket
import sys
import time

import psutil
import pytest

from tests.e2e.faults.matrix import ALL_REDUCE, sabotaged
from tests.lab.job import PREFLIGHT, ROOT, Process, findings, free_port, rank_reports, run, summary
from tests.lab.machines import v100_pcie

GLOO = ["--backend", "gloo"]


def causes(report):
    return [finding["cause"] for finding in findings(report, "fail")]


def fake_torch(folder, code):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text(code)
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


def waiting_for_a_peer(folder, *flags):
    """Rank 0 of 2, once it is hosting the store."""
    port = free_port()
    env = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    task = Process([*PREFLIGHT, *flags[:1], *GLOO, "--report-dir", folder, *flags[1:]], env)
    while task.popen.poll() is None:
        with socket.socket() as trial:
            if trial.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.05)
    return task


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, processes))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--join-timeut", "5"], "--join-timeout"),
        (["--timeout", "soon"], "--timeout = 'soon'"),
        (["--skip", "colectives"], "Did you mean collectives?"),
        (["--skip", "rendezvous"], "always run"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--baseline", "absent.txt"], "absent.txt"),
        (["run", "--", "no-such-program"], "no-such-program"),
    ],
)
def test_bad_input_exits_2_and_names_it(tmp_path, arguments, says):
    result = run([*PREFLIGHT, *arguments], cwd=tmp_path)
    assert result.code == 2
    assert says in result.err
    assert "Traceback" not in result.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env", "cause"), [({"RANK": 5, "WORLD_SIZE": 2}, "env-invalid"), ({"RANK": 1}, "env-missing")]
)
def test_a_broken_launcher_environment_fails_before_torch_is_imported(tmp_path, env, cause):
    result = run([*PREFLIGHT, "--report-dir", tmp_path], env | fake_torch(tmp_path, "import time; time.sleep(600)"))
    assert result.code == 1
    assert cause in result.out
    assert [causes(report) for report in rank_reports(tmp_path)] == [[cause]]


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "No module named"),
        ("import os; os.kill(os.getpid(), 11)", "SIGSEGV"),
        ("import time; time.sleep(600)", "more than 2 s"),
    ],
)
def test_a_torch_that_cannot_be_imported_is_software_broken(tmp_path, code, says):
    result = run([*PREFLIGHT, "--startup-timeout", 2, "--report-dir", tmp_path], fake_torch(tmp_path, code))
    assert (result.code, causes(summary(tmp_path))) == (1, ["software-broken"])
    assert says in result.out


def test_a_failure_from_before_the_roll_call_reaches_every_task(tmp_path):
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = [GLOO, ["--expect-gpus", 999]]
    started = [Process([*PREFLIGHT, *flags[r], "--report-dir", tmp_path], place | {"RANK": r}) for r in (0, 1)]
    assert [task.finish().code for task in started] == [1, 1]
    assert all("gpu-missing" in causes(report) for report in rank_reports(tmp_path))
    assert summary(tmp_path)["ranks"][1]["verdict"] == "fail"


def test_only_cannot_hide_that_the_group_crashed(tmp_path):
    command = sabotaged("process:SIGSEGV", ALL_REDUCE, "preflight")
    result = run([*command, *GLOO, "--only", "collectives.bandwidth", "--report-dir", tmp_path])
    assert (result.code, causes(summary(tmp_path))) == (1, ["rank-crashed"])


def test_a_run_with_no_leader_leaves_no_earlier_summary_to_be_taken_for_its_own(tmp_path):
    assert run([*PREFLIGHT, *GLOO, "--only", "launch", "--report-dir", tmp_path]).code == 0
    assert summary(tmp_path)["verdict"] == "pass"
    assert run([*PREFLIGHT, "--report-dir", tmp_path], {"RANK": 1, "WORLD_SIZE": 2}).code == 1
    assert (tmp_path / "rank-1.json").exists() and not (tmp_path / "summary.json").exists()


def test_a_python_without_memfd_passes(tmp_path):
    program = "import os, runpy; vars(os).pop('memfd_create', None); runpy.run_module('preflight', run_name='__main__')"
    assert run([sys.executable, "-c", program, *GLOO, "--report-dir", tmp_path]).code == 0


def test_node_exits_0_for_a_mistyped_flag():
    result = run([*PREFLIGHT, "node", "--bogus"])
    assert (result.code, "--bogus" in result.err) == (0, True)


def test_an_unwritable_folder_still_gives_the_verdict_and_the_report():
    result = run([*PREFLIGHT, *GLOO, "--report-dir", "/proc/nowhere"])
    assert result.code == 0
    assert "PASSED" in result.out
    *_, warning, report = result.err.splitlines()
    assert "cannot write the reports to /proc/nowhere" in warning
    assert json.loads(report)["verdict"] == "pass"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_report_and_no_process_and_never_starts_the_command(tmp_path, number):
    task = waiting_for_a_peer(tmp_path, "run", "--report-only", "--", "touch", tmp_path / "trained")
    family = psutil.Process(task.pid).children(recursive=True)
    os.killpg(task.pid, number)
    assert task.finish().code == 1
    assert causes(rank_reports(tmp_path)[0]) == ["interrupted"]
    assert findings(rank_reports(tmp_path)[0], "pass", "launch.detected")
    assert len(family) >= 2 and gone(family)
    assert not (tmp_path / "trained").exists()


def test_a_signal_leaves_nothing_beside_a_file_rendezvous(tmp_path):
    (meet := tmp_path / "meet").mkdir()
    flags = [*GLOO, "--init-method", f"file://{meet}/store", "--report-dir", tmp_path]
    task = Process([*PREFLIGHT, *flags], {"RANK": 0, "WORLD_SIZE": 2})
    while task.popen.poll() is None and not any(b"beat/leader" in path.read_bytes() for path in meet.iterdir()):
        time.sleep(0.05)
    os.kill(task.pid, signal.SIGTERM)
    assert (task.finish().code, causes(summary(tmp_path))) == (1, ["interrupted"])
    assert not list(meet.iterdir())


def test_children_die_with_a_killed_supervisor(tmp_path):
    task = waiting_for_a_peer(tmp_path)
    family = psutil.Process(task.pid).children(recursive=True)
    os.kill(task.pid, signal.SIGKILL)
    task.finish()
    assert family and gone(family)


def test_the_deadline_holds_while_a_rank_hangs(tmp_path):
    command = sabotaged("hang", ALL_REDUCE, "preflight")
    result = run(
        [*command, *GLOO, "--nproc-per-node", 2, "--timeout", 3, "--op-timeout", 600, "--report-dir", tmp_path]
    )
    assert (result.code, causes(summary(tmp_path))) == (1, ["time-limit"])


def test_a_master_that_accepts_and_never_answers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": silent.getsockname()[1]}
        flags = [*GLOO, "--join-timeout", 2, "--report-dir", tmp_path]
        started = [Process([*PREFLIGHT, *flags], env | {"RANK": rank}) for rank in (1, 2)]
        assert [task.finish().code for task in started] == [1, 1]
    assert [causes(report) for report in rank_reports(tmp_path)] == [["port-in-use"]] * 2


def test_a_runner_that_crashes_is_reported_with_its_signal(tmp_path):
    command = sabotaged("process:SIGSEGV", "preflight.node.interfaces.addresses", "preflight")
    result = run([*command, *GLOO, "--report-dir", tmp_path])
    (failure,) = findings(summary(tmp_path), "fail")
    assert (result.code, failure["check"], failure["cause"]) == (1, "interface.process", "rank-crashed")
    assert "SIGSEGV" in failure["message"]


def test_a_bug_in_a_stage_exits_3_and_the_other_stages_still_run(tmp_path):
    command = sabotaged("raise:token=hunter2", "preflight.node.interfaces.addresses", "preflight")
    result = run([*command, *GLOO, "--report-dir", tmp_path])
    assert result.code == 3
    assert any(finding["check"].startswith("dataloader") for finding in summary(tmp_path)["findings"])
    assert "hunter2" not in result.text + (tmp_path / "summary.json").read_text()


def test_a_workaround_that_succeeds_leaves_the_failure_standing_and_becomes_its_fix(tmp_path):
    result = run(
        [*PREFLIGHT, *GLOO, "--nproc-per-node", 2, "--report-dir", tmp_path], {"GLOO_DEVICE_TRANSPORT": "NONE"}
    )
    (failure,) = findings(summary(tmp_path), "fail")
    assert result.code == 1
    assert failure["fix"].startswith("export GLOO_DEVICE_TRANSPORT=TCP")


def test_the_termination_log_holds_the_verdict_within_its_limit(tmp_path):
    env = {"RANK": "x" * 9000, "WORLD_SIZE": 2, "PREFLIGHT_TERMINATION_LOG": tmp_path / "message"}
    assert run([sys.executable, "-m", "preflight", "--report-dir", tmp_path], env).code == 1
    assert "env-invalid" in (tmp_path / "message").read_text()
    assert (tmp_path / "message").stat().st_size <= 4096


def test_the_page_is_written_though_its_renderer_was_killed(tmp_path):
    command = sabotaged("process:SIGKILL", "preflight.report.html.compile_templates", "preflight")
    result = run([*command, *GLOO, "--only", "host", "--report-dir", tmp_path])
    assert (result.code, "cannot write" in result.err) == (0, False)
    assert "</html>" in (tmp_path / "report.html").read_text()


def test_nvml_is_started_before_torch_has_been_imported(tmp_path):
    """This torch gives up as soon as some process of the task has loaded the driver's library."""
    code = """
import psutil, time
while not any("libnvidia-ml" in open(f"/proc/{p.pid}/maps").read() for p in psutil.Process().children(True)):
    time.sleep(0.05)
raise ImportError("NVML came first")
"""
    env = v100_pcie().env(tmp_path) | fake_torch(tmp_path, code)
    result = run([*PREFLIGHT, "--startup-timeout", 30, "--report-dir", tmp_path], env)
    assert "NVML came first" in result.out
