"""`python sharded_jobs.py MODULE JOBS`: play a module's scenarios, and pickle what each rank gave.

JOBS is a JSON list of `[ranks, [[scenario, layout], ...]]`. They run in order, in this folder.
"""

import importlib
import json
import pickle
import sys
import time
import warnings
from pathlib import Path

import forked_ranks
import torch._dynamo  # which an optimizer's first step would import on every rank
import torch.distributed as dist


def play(module, number, scenarios):
    warnings.simplefilter("error")
    size, results = dist.get_world_size(), {}
    for name, layout in scenarios:
        if dist.get_rank() == 0:
            print(f"after {time.process_time():.1f} s: {name} on {size}, {layout}", flush=True)
        out = Path(f"{name} {size} {layout}").absolute()
        results[name, size, layout] = getattr(module, name)(out, layout)
    Path(f"{number}-{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    torch.set_num_threads(1)
    module = importlib.import_module(sys.argv[1])
    for number, (size, scenarios) in enumerate(json.loads(sys.argv[2])):
        if not forked_ranks.finish(forked_ranks.start(size, play, module, number, scenarios)):
            sys.exit(1)
