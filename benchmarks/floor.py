"""The least that one task on gloo can cost: preflight's libraries, processes and traffic, with none of its code.

It compares no value, judges nothing and writes no report. `benchmarks.speed` runs it beside the smoke test.
"""

import gc
import os

gc.disable()

SIZES = [8 << power for power in range(20)]
"""The all-reduces that no budget cuts: up to 4 MiB."""
OTHER_SIZES = (2**16, 2**20)


def in_child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def supervisor():
    import psutil  # noqa: F401
    import pydantic
    import typer  # noqa: F401

    pydantic.create_model("Finding", message=(str, ...))  # pydantic loads most of itself at the first model.
    in_child(runner)


def runner():
    import torch.distributed  # noqa: F401

    in_child(lambda: in_child(worker))


def worker():
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    for size in SIZES:
        dist.all_reduce(torch.ones(size // 4))
    for size in OTHER_SIZES:
        sent, received = torch.ones(size // 4), torch.empty(size // 4)
        dist.all_gather_into_tensor(received, sent.chunk(world)[0])
        dist.reduce_scatter_tensor(received.chunk(world)[0], sent)
        dist.all_to_all_single(received, sent)
        for work in (dist.isend(sent, (rank + 1) % world), dist.irecv(received, (rank - 1) % world)):
            work.wait()
    dist.barrier()


if __name__ == "__main__":
    supervisor()
