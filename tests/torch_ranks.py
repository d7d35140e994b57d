"""What the ranks run for test_torch_ranks.py: `torchrun ... torch_ranks.py FOLDER SCENARIO...`.

Starting PyTorch is slow, so one launch plays several scenarios. Each also runs in one process.
"""

import os
import signal
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import treadle
from treadle import SerialIterator, Trainer
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator, TrainingDataMonitoring
from treadle_torch import StandardUpdater, TorchUpdater, join

DEVICE = os.environ.get("RANKS_DEVICE")


def examples(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 4, generator=generator), torch.arange(count) % 3


def network(noisy=False):
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


def standard(model, loss=F.cross_entropy, **options):
    return StandardUpdater(model, sgd(model), loss, device=DEVICE, **options)


def shards(data, batch_size, **options):
    world, dataset = join(), TensorDataset(*data)
    sampler = DistributedSampler(dataset, world.size, world.rank, **options)
    return DataLoader(dataset, batch_size, sampler=sampler)


def shared(data, batch_size=32):
    """`batch_size` examples a step, over all ranks."""
    return SerialIterator(data, batch_size // join().size, shuffle=True)


def finish(out, updater, data, *plugins, budget="2 epochs", **options):
    plugins = [TrainingDataMonitoring(trigger="2 iterations"), *plugins]
    trainer = Trainer(updater, data, budget, out=out, plugins=plugins, **options)
    trainer.run()
    trainer.world.barrier()
    log = [{k: v for k, v in row.items() if k != "elapsed"} for row in treadle.read_log(out)]
    return {"weights": updater.state_dict()["model"], "log": log, "iteration": trainer.iteration}


# Scenarios that give the same result on any number of ranks.


def uneven_tail(out):
    validation = {"validation": SerialIterator(examples(21), 4)}
    return finish(out, standard(network()), shared(examples(69)), Evaluator(), eval_data=validation)


def empty_share(out):
    return finish(out, standard(network()), shared(examples(65)))


def accumulated(out):
    return finish(out, standard(network(), accumulate=3, clip_norm=0.1), shared(examples(33), 8))


def sampled(out):
    loader = shards(examples(38), 8 // join().size, shuffle=False)
    return finish(out, standard(network(), accumulate=2), loader)


def per_token(out):
    x, y = examples(41)
    y[torch.arange(41) % 5 > 0] = -100  # so that many a batch has no token at all
    updater = standard(network(), accumulate=2, weight=lambda batch: (batch[1] >= 0).sum())
    return finish(out, updater, shared((x, y), 4))


def unused_parameter(out):
    model = network()
    model.idle = nn.Parameter(torch.ones(2))
    return finish(out, standard(model), shared(examples(69)))


def without_searching(out):
    updater = standard(network(), ddp={"find_unused_parameters": False})
    return finish(out, updater, shared(examples(65)))


def thawed(out):
    class Thaw:
        @treadle.hookimpl
        def before_epoch(self, trainer):
            model[0].requires_grad_(trainer.epoch > 0)

    model = network()
    return finish(out, standard(model), shared(examples(69)), Thaw())


def recomputed(out):
    class Changing:
        @treadle.hookimpl
        def transform_batch(self, batch):
            return batch[0].flip(1), batch[1]

        @treadle.hookimpl
        def before_step(self, trainer):
            updater = trainer.updater
            (updater.freeze if trainer.iteration % 3 == 1 else updater.unfreeze)("main/0")

        @treadle.hookimpl
        def transform_gradients(self, trainer):
            updater = trainer.updater
            here = {name: p.clone() for name, p in updater.parameters().items()}
            updater.set_parameters(
                {name: here[name] + g for name, g in updater.gradients().items()}
            )
            updater.recompute_gradients()
            updater.set_parameters(here)

    return finish(out, standard(network(), accumulate=2), shared(examples(65), 16), Changing())


def compiled(out):
    model = torch.compile(network(), backend="aot_eager")
    return finish(out, standard(model), shared(examples(64)))


def custom(out):
    class Alternating(TorchUpdater):
        def update(self, batch):
            self.step("first", loss(self.to_device(batch)))
            self.step("last", loss)

    def loss(batch):
        treadle.report({"loss": (value := F.cross_entropy(model(batch[0]), batch[1]))})
        return value

    model = network()
    modules = {"first": model[0], "last": model[2]}
    optimizers = {name: sgd(module) for name, module in modules.items()}
    updater = Alternating(modules, optimizers, device=DEVICE)
    return finish(out, updater, shared(examples(65)))


def one_to_five(out):
    class Mean(nn.Linear):
        def forward(self, x):
            return x.mean() + 0 * self.bias.sum()

    values = torch.arange(1.0, 6.0)
    streams = {"serial": SerialIterator(values, 1), "loader": shards([values], 1, shuffle=False)}
    updater = standard(Mean(1, 1), None)
    return finish(out, updater, shared(values, 6), Evaluator(), eval_data=streams)


# Scenarios for several ranks.


def own_wrapper(out):
    def counting(_, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(None, bucket)

    join()
    exchanges, model = [], DistributedDataParallel(network())
    model.register_comm_hook(None, counting)
    updater = standard(model, accumulate=3, clip_norm=0.1)
    return finish(out, updater, shared(examples(33), 8)) | {"exchanges": len(exchanges)}


def noisy(out):
    torch.manual_seed(join().rank)  # the ranks build different weights...
    model, masks = network(noisy=True), []
    torch.manual_seed(0)  # ...and would draw the same masks
    model[2].register_forward_hook(lambda _, x, y: masks.append(y == 0))
    return finish(out, standard(model), shards(examples(24), 4)) | {"mask": masks[0]}


def one_rank_only(out):
    class Lonely:
        @treadle.hookimpl
        def after_step(self, trainer):
            treadle.report({f"rank{trainer.world.rank}": 7.0})
            if trainer.world.rank == 1 and trainer.iteration == 5:
                trainer.request_stop("rank 1 is done")

    return finish(out, standard(network()), shards(examples(48), 2), Lonely(), Checkpoint())


def same_data(out):
    x, y = examples(8)
    rank, found = join().rank, {}
    for name, data in {
        "shuffled": DataLoader(TensorDataset(x, y), 4, shuffle=True),
        "in order": DataLoader(TensorDataset(x, y), 4),
        "list": [(x, y)],
        "by hand": DataLoader(TensorDataset(x[rank::2], y[rank::2]), 4, shuffle=True),
        "sampler": shards((x, y), 4),
    }.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            finish(out / name, standard(network()), data)
        found[name] = [str(warning.message) for warning in caught]
    return found


def shared_sampler(out):
    loader = shards(examples(5), 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        finish(out, standard(network()), loader, Evaluator(), eval_data={"train": loader})
    return [str(warning.message) for warning in caught]


def unequal_lengths(out):
    try:
        finish(out, standard(network()), [examples(4)] * (2 + join().rank))
    except treadle.ConfigError as error:
        return str(error)


def resumed(out):
    def run(folder, budget):
        treadle.seed(0)
        model = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 4))
        updater = standard(model + network(noisy=True))
        return finish(out / folder, updater, shards(examples(36), 4), Checkpoint(), budget=budget)

    run("broken", "4 iterations")
    return run("whole", "3 epochs"), run("broken", "3 epochs")


def unbroken(out):
    config = out.with_suffix(f".{join().rank}.toml")
    config.write_text(CONFIG)
    treadle.load_config(config, out=out).run()


# For `treadle run`.

CONFIG = """
seed = 0
budget = "4 epochs"
experiment.factory = "torch_ranks:build"
[plugins]
monitor.trigger = "4 iterations"
evaluate = {}
print = {}
checkpoint = { trigger = "3 iterations", background = false, save_separately = ["model"] }
sabotage.use = "torch_ranks:Sabotage"
"""


def build() -> Trainer:
    validation = {"validation": shards(examples(11), 4, shuffle=False)}
    updater = standard(network(noisy=True), accumulate=2)
    return Trainer(updater, shards(examples(80), 4), eval_data=validation)


class Sabotage:
    """Rank 1 is killed in torchrun's first attempt, and raises in its second."""

    def __init__(self, on: bool = False):
        self.on = on

    @treadle.hookimpl
    def before_step(self, trainer):
        moment = os.environ["TORCHELASTIC_RESTART_COUNT"], trainer.iteration
        if self.on and trainer.world.rank == 1:
            if moment == ("0", 7):
                os.kill(os.getpid(), signal.SIGKILL)
            if moment == ("1", 13):
                raise RuntimeError("sabotage")


def play(name, folder):
    treadle.seed(0)
    return globals()[name](folder / name)


if __name__ == "__main__":
    warnings.simplefilter("error")
    folder, *names = sys.argv[1:]
    results = {name: play(name, Path(folder)) for name in names}
    torch.save(results, Path(folder) / f"{join().rank}.pt")
