"""A small network, and the ways to shard it. Few of its sizes divide by the number of ranks."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

import treadle
from treadle import SerialIterator, arrays
from treadle_torch import StandardUpdater, join

#: Each layout's mesh, by the number of ranks. "copy" is an axis that the model knows nothing of.
LAYOUTS = {
    "whole": {},
    "fsdp": {"dp": -1},
    "blocks only": {"dp": -1},
    "tp": {"tp": -1},
    "fsdp and tp": {"dp": 2, "tp": 2},
    "hybrid": {"replicate": 2, "dp": 2},
    "copies of tp": {"copy": 2, "tp": 2},
    "copies of fsdp": {"copy": 2, "dp": 2},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(7), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(7, 10), nn.Linear(10, 7)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])
        self.head = nn.Linear(7, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@functools.cache
def mesh_of(*axes):
    sizes = tuple(dist.get_world_size() if size < 0 else size for _, size in axes)
    return init_device_mesh("cpu", sizes, mesh_dim_names=tuple(name for name, _ in axes))


def shard(model, layout, **options):
    axes = LAYOUTS[layout]
    mesh = mesh_of(*axes.items()) if axes else None
    for block in model.blocks if "tp" in axes else ():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if "dp" in axes:
        mesh = mesh if "replicate" in axes else mesh["dp"]
        for module in (*model.blocks, *[model] * (layout != "blocks only")):
            fully_shard(module, mesh=mesh, **options)
    return model


def network(layout, dropout=0.0, seed=0, **options):
    treadle.seed(seed)
    return shard(Network(dropout), layout, **options)


def examples(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 5, generator=generator), torch.arange(count) % 3


def batches(model, data, batch_size=8, shuffle=True):
    """`batch_size` examples at a time, over all ranks."""
    return SerialIterator(data, batch_size // join(model).data_size, shuffle=shuffle)


def adam(model):
    # With the default epsilon, a gradient that is only rounding would make a whole step.
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)


def standard(model, loss=F.cross_entropy, **options):
    return StandardUpdater(model, adam(model), loss, **options)


def on_host(values):
    return {name: arrays.to_host(value).copy() for name, value in values.items()}


def outcome(trainer, run=True, **more):
    """Run it, and give its weights and its log."""
    if run:
        trainer.run()
    trainer.world.barrier()
    rows = treadle.read_log(trainer.out)
    log = [{k: v for k, v in row.items() if not k.startswith(("elapsed", "time/"))} for row in rows]
    return {"weights": on_host(trainer.updater.state_dict()["model"]), "log": log, **more}
