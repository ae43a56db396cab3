"""The usual smoke test, which preflight is measured against: form a group and add up one number."""

from datetime import timedelta

import torch
from torch import distributed

distributed.init_process_group("gloo", timeout=timedelta(seconds=20))
total = torch.ones(1)
distributed.all_reduce(total)
if total.item() != distributed.get_world_size():
    raise SystemExit("wrong sum")
distributed.barrier()
distributed.destroy_process_group()
