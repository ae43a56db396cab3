import json
import sys

from tests.lab.job import PREFLIGHT, findings, free_port, run, summary


def crowd(tasks, bad):
    result = run([sys.executable, "-m", "tests.lab.crowd", tasks, bad])
    assert result.code == 0, result.text[-3000:]
    return json.loads(result.out)


def test_a_followers_cost_is_flat_and_one_bad_task_is_named_on_one_screen():
    small, large = crowd(33, 7), crowd(129, 77)
    assert large["follower"]["operations"] <= small["follower"]["operations"] + 2
    assert large["follower"]["bytes"] < 1.1 * small["follower"]["bytes"]
    assert large["leader"]["bytes"] < 1.2 * small["leader"]["bytes"] * 129 / 33
    assert large["verdicts"] == {"fail": 1, "blocked": 128}
    assert "version-mismatch on node0077 (ranks 616-623)" in large["screen"]
    assert len(large["screen"].splitlines()) <= 48


def test_a_leader_with_too_few_descriptors_says_so(tmp_path):
    env = {"RANK": 0, "WORLD_SIZE": 1000, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = ["--backend", "gloo", "--op-timeout", 2, "--report-dir", tmp_path]
    assert run(["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *PREFLIGHT, *flags], env).code == 1
    assert [finding["cause"] for finding in findings(summary(tmp_path), "fail", "rendezvous.port")] == ["fd-limit"]
