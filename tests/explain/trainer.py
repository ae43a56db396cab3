"""A gloo training loop in which one rank goes wrong: trainer.py FAULT RANK."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def fail():
    raise ValueError("a label is out of range")


FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "raise": fail,
    "stall": lambda: time.sleep(600),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "none": lambda: None,
}


def main(fault, culprit):
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
    dist.barrier()
    # Only a stall needs a short timeout, and it starts once every rank is up.
    group = dist.new_group(timeout=timedelta(seconds=5 if fault == "stall" else 120))
    for step in range(5):
        if step == 3 and rank == culprit:
            FAULTS[fault]()
        dist.all_reduce(torch.ones(1024), group=group)
        print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
