"""Agreement among many simulated tasks, on a real TCPStore: `python -m benchmarks.scale [TASKS...]`."""

import json
import sys

from tests.lab.job import run


def main(sizes):
    print("| Tasks | Ranks | Agree, s | Path rounds, s | Render, s | Follower: operations, bytes | Leader: CPU s, MB |")
    print("|---" * 7 + "|")
    for tasks in sizes:
        result = run([sys.executable, "-m", "tests.lab.crowd", tasks, tasks // 3], timeout=600)
        assert result.code == 0, result.text[-3000:]
        seen = json.loads(result.out)
        assert seen["verdicts"] == {"fail": 1, "blocked": tasks - 1}, seen["screen"]
        leader, follower = seen["leader"], seen["follower"]
        print(
            f"| {tasks:,} | {seen['ranks']:,} | {seen['agree_s']:.2f} | {seen['paths_s']:.2f} | {seen['render_s']:.2f} "
            f"| {follower['operations']}, {follower['bytes']:,} | {leader['cpu_s']:.2f}, {leader['bytes'] / 1e6:.1f} |",
            flush=True,
        )
    print(f"\n{seen['screen']}")


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [128, 1024, 4096])
