"""busbw against iperf3 on a link shaped to 200 Mbit/s: `python -m benchmarks.shaped_link`."""

import json
import time

from tests.lab.hosts import Lab
from tests.lab.job import need, summary


def main():
    need("iperf3")
    with Lab(2) as lab:
        lab.slow_host(1, "200mbit")
        server = lab.start(1, ["iperf3", "--server", "--one-off"])
        while not lab.sh(1, "ss -Hltn 'sport = 5201'"):
            time.sleep(0.05)
        measured = json.loads(lab.start(0, ["iperf3", "--client", "h1", "--time", 3, "--json"]).finish().out)
        server.finish()
        iperf = measured["end"]["sum_received"]["bits_per_second"] / 1e6
        for task in [lab.start_task(host, "--backend", "gloo", "--report-dir", lab.folder) for host in range(2)]:
            assert task.finish().code == 0
        row = summary(lab.folder)["sweep"][-1]
    busbw = row["busbw_GBps"] * 8000
    print(f"iperf3 {iperf:.1f} Mbit/s; busbw {busbw:.1f} Mbit/s at {row['bytes']} B ({busbw / iperf - 1:+.1%})")


if __name__ == "__main__":
    main()
