"""What the ranks run for test_sharded_training.py: each scenario, on a layout."""

import random
import warnings
from unittest import mock

import numpy as np
import torch
from sharded_models import (
    Network,
    adam,
    batches,
    examples,
    mesh_of,
    network,
    on_host,
    outcome,
    shard,
    standard,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import treadle
from treadle import SerialIterator, Trainer, arrays
from treadle_graphdump import DumpGraph
from treadle_monitoring import (
    Evaluator,
    NanGuard,
    Probe,
    Statistics,
    Timing,
    TrainingDataMonitoring,
)
from treadle_schedule import AverageWeights
from treadle_torch import StandardUpdater, TorchUpdater, join
from treadle_torch._blocks import blocks

REDUCTIONS = ("sum", "mean", "std", "min", "max", "norm", "zeros", "nonfinite")


def loader(model, data, batch_size):
    world, dataset = join(model), TensorDataset(*data)
    sampler = DistributedSampler(dataset, world.data_size, world.data_rank, shuffle=False)
    return DataLoader(dataset, batch_size, sampler=sampler)


class Stranger:
    """It knows `treadle.arrays`, and nothing of shards."""

    @treadle.hookimpl
    def transform_gradients(self, trainer):
        gradients = trainer.updater.gradients()
        head = gradients["main/head/weight"]
        centered = head - arrays.like(arrays.to_host(head).mean(0) + np.zeros((3, 1)), head)
        halved = arrays.to_host(gradients["main/blocks/0/up/weight"]) / 2
        changed = {"main/head/weight": centered, "main/blocks/0/up/weight": halved}
        trainer.updater.set_gradients(changed)

    @treadle.hookimpl
    def after_epoch(self, trainer):
        for name in ("main/head/weight", "main/blocks/1/up/weight"):
            value = trainer.updater.parameters()[name]
            trainer.log.record({f"{name}/{how}": arrays.reduce(value, how) for how in REDUCTIONS})
        with trainer.isolated():
            seen = [trainer.observe(batch, "own") for batch in trainer.eval_data["serial"]]
            counts = trainer.world.gather_data(sum(each["own/main/loss"].weight for each in seen))
        trainer.log.record({"seen": sum(counts)})


def every_plugin(out, layout):
    def loss(logits, y):
        if not treadle.config.train:
            treadle.report({"targets": y})
        return {"loss": F.cross_entropy(logits, y), "count": len(y)}

    model = network(layout)
    streams = {
        "serial": batches(model, examples(9), 4, shuffle=False),
        "loader": loader(model, examples(5), 1),
        "single": batches(model, examples(1), 4),
    }
    plugins = [
        TrainingDataMonitoring(trigger="2 iterations", aggregate={"main/count": "sum"}),
        Evaluator(aggregate={"main/count": "sum"}, metrics={"n": lambda x: len(x["main/targets"])}),
        Statistics("3 iterations", histograms="main/head/*"),
        Probe(modules=["main/blocks/0/*"], statistics=["mean", "std", "norm"], trigger="1 epoch"),
        NanGuard(),
        AverageWeights(decay=0.5, out_name="average.npz"),
        DumpGraph("main/loss", picture=False),
        Timing(),
        Stranger(),
    ]
    updater = standard(model, loss, clip_norm=0.3)
    data = batches(model, examples(17))  # the last batch leaves some ranks nothing
    result = outcome(
        Trainer(updater, data, "2 epochs", out=out, eval_data=streams, plugins=plugins)
    )
    with np.load(out / "average.npz") as average:
        return result | {"average": dict(average), "graph": (out / "cg.dot").read_text()}


def monitored(out, updater, data, *plugins, budget="2 epochs", **options):
    plugins = [TrainingDataMonitoring(trigger="2 iterations"), *plugins]
    return outcome(Trainer(updater, data, budget, out=out, plugins=plugins, **options))


def per_token(out, layout):
    def loss(logits, y):  # over no token, both it and its gradient are NaN
        return (F.cross_entropy(logits, y, reduction="none") * (y >= 0)).sum() / (y >= 0).sum()

    x, y = examples(41)
    y[torch.arange(41) % 5 > 0] = -100
    model = network(layout)
    updater = standard(model, loss, accumulate=2, weight=lambda batch: (batch[1] >= 0).sum())
    return monitored(out, updater, batches(model, (x, y), 4), budget="1 epoch")


def penalized(out, layout):
    """The loss uses a sharded weight itself, and the ranks weigh differently, or nothing."""

    def loss(logits, y):
        whole = weight.full_tensor() if layout != "whole" else weight
        return F.cross_entropy(logits, y) + whole.square().sum()

    weight = (model := network(layout)).blocks[0].up.weight
    updater = standard(model, loss, accumulate=2)
    return monitored(out, updater, batches(model, examples(13), 4))


def recomputed(out, layout):
    treadle.seed(0)
    model = Network()
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    updater = standard(shard(model, layout), accumulate=3, clip_norm=0.1)
    return monitored(out, updater, loader(model, examples(32), 4 // join(model).data_size))


def from_meta(out, layout):
    with torch.device("meta"):
        model = shard(Network(), layout)
    model.to_empty(device="cpu")
    updater = standard(model)
    updater.load_state_dict({"model": network("whole").state_dict()})
    return monitored(out, updater, batches(model, examples(17)))


def half(out, layout):
    model = network(layout)
    return monitored(out, standard(model, precision="bf16"), batches(model, examples(17)))


def half_parameters(out, layout):
    model = network(layout, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    updater = standard(model, lambda logits, y: F.cross_entropy(logits.float(), y))
    return monitored(out, updater, batches(model, examples(17)))


def own_step(out, layout):
    class Alternating(TorchUpdater):
        def update(self, batch):
            self.backward("second", loss(batch))
            self.step("first", loss(batch) * 3)
            self.step("second", loss)

    def loss(batch):
        value = F.cross_entropy(first(batch[0]) + second(batch[0]), batch[1])
        treadle.report({"loss": value, "norm": second.head.weight.detach().float().norm() * 0})
        return value

    first, second = network(layout), network(layout, seed=1)
    modules = {"first": first, "second": second}
    updater = Alternating(modules, {name: adam(each) for name, each in modules.items()})
    return monitored(out, updater, batches(first, examples(17)))


def own_loop(out, layout, model=None, call=lambda model, x: model(x)):
    model = model or network(layout)
    updater = TorchUpdater({"main": model}, {"main": (optimizer := adam(model))})
    plugins = [TrainingDataMonitoring(trigger="2 iterations")]
    trainer = Trainer(updater, batches(model, examples(17)), "1 epoch", out=out, plugins=plugins)
    with trainer.steps() as steps:
        for x, y in steps:
            optimizer.zero_grad()
            (loss := F.cross_entropy(call(model, x), y)).backward()
            optimizer.step()
            treadle.report({"loss": loss})
    return outcome(trainer, run=False)


def own_method(out, layout):
    """The loop calls another method than `forward`, and two blocks are one unit."""
    model = network("whole")
    model.encode = model.forward
    if layout != "whole":
        for unit in (list(model.blocks), model):
            fully_shard(unit, mesh=mesh_of(("dp", -1)))
        register_fsdp_forward_method(model, "encode")
    return own_loop(out, layout, model, lambda model, x: model.encode(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.heads = nn.Linear(5, 4), nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])

    def forward(self, x):
        hidden, logits = self.first(x), x.new_zeros(len(x), 3)
        for number, head in enumerate(self.heads):
            if (rows := x[:, 0] == number).any():
                logits[rows] = head(hidden[rows])
        return logits


def routed(out, layout, units=False, with_unused=True):
    """In the last batch, each of two ranks uses another head."""
    treadle.seed(0)
    model, (x, y) = Experts(), examples(8)
    x[:, 0] = torch.tensor([0, 0, 1, 1, 0, 1, 0, 1])
    if layout != "whole":
        for unit in (*(model.heads if units else ()), model):
            fully_shard(unit, mesh=mesh_of(("dp", -1)))
        if with_unused:
            model.set_reduce_scatter_unused_params(True)
    return monitored(out, standard(model), batches(model, (x, y), 4, shuffle=False))


def sharpness_aware(out, layout):
    class Recipe:
        @treadle.hookimpl
        def before_step(self, trainer):
            updater = trainer.updater
            (updater.unfreeze if trainer.iteration else updater.freeze)("main/blocks/0/up/*")

        @treadle.hookimpl
        def transform_gradients(self, trainer):
            updater = trainer.updater
            before = {name: arrays.copy(p) for name, p in updater.parameters().items()}
            updater.set_parameters({n: before[n] + g for n, g in updater.gradients().items()})
            updater.recompute_gradients()
            updater.set_parameters(before)

    model = network(layout)
    return monitored(out, standard(model), batches(model, examples(17)), Recipe(), budget="1 epoch")


def skipped_nan(out, layout):
    x, y = examples(24)
    x[9, 2] = torch.nan
    model = network(layout)
    data = batches(model, (x, y), shuffle=False)
    return monitored(out, standard(model), data, NanGuard(skip=True), budget="1 epoch")


# Scenarios for several ranks.


def explained_nan(out, layout):
    x, y = examples(9)
    x[8, 2] = 3e38  # in the last batch, which only the first rank has a share of
    model = network(layout)
    try:
        monitored(out, standard(model), batches(model, (x, y), shuffle=False), NanGuard())
    except treadle.TreadleError as error:
        return str(error)


def searching(out, layout):
    """With and without DDP: a parameter that one rank uses, and one that none does."""

    class Sometimes(nn.Linear):
        def forward(self, x):
            rare = x[:, :1] > 1.5
            return super().forward(x) + (self.rare * rare if rare.any() else 0)

    found = []
    for ddp in (None, {}):
        treadle.seed(0)
        model = Sometimes(5, 3)
        model.rare, model.idle = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2))
        updater = standard(model, accumulate=2, ddp=ddp)
        found.append(monitored(out / str(ddp), updater, batches(model, examples(65), 4)))
    return found


def stopped(out, layout):
    class Stop:
        def __init__(self, ranks):
            self.ranks = ranks

        @treadle.hookimpl
        def should_stop(self, trainer):
            return trainer.world.rank in self.ranks and trainer.iteration == 2

    found = []
    for ranks, budget in (([0, 1], 9), ([1], 9), ([1], 2)):
        model = network(layout)
        data, plugins = batches(model, examples(64)), [Stop(ranks)]
        trainer = Trainer(standard(model), data, (budget, "iteration"), out=out, plugins=plugins)
        trainer.run()
        found.append((trainer.iteration, trainer.stop_reason is not None))
    return found


def held_back(out, layout):
    """The warnings on loading the state after each of two steps, of which only the second syncs."""
    model, found = network(layout), []
    updater = TorchUpdater({"main": model}, {"main": (optimizer := adam(model))})
    trainer = Trainer(updater, batches(model, examples(24)), "3 iterations", out=out)
    with trainer.steps() as steps:
        for x, y in steps:
            model.set_requires_gradient_sync(trainer.iteration > 0)
            F.cross_entropy(model(x), y).backward()
            if trainer.iteration:
                optimizer.step()
            with mock.patch("treadle_torch._updater.logger") as logger:
                updater.load_state_dict(updater.state_dict())
            found.append(" ".join(call.args[0] for call in logger.warning.call_args_list))
    return found[:2]


def unseeded(out, layout):
    model, masks = network(layout, dropout=0.5, seed=join().rank), []
    model.blocks[0].drop.register_forward_hook(lambda _, x, y: masks.append((y == 0).numpy()))
    trainer = Trainer(standard(model), batches(model, examples(16)), "1 epoch", out=out)
    return outcome(trainer, mask=masks, share=(join(model).data_rank, join(model).data_size))


def refusals(out, layout):
    def older():
        model = FullyShardedDataParallel(Network(), device_id=torch.device("cpu"))
        TorchUpdater({"main": model}, {"main": adam(model)})

    def pipeline():
        from torch.distributed.pipelining import PipelineStage

        model = nn.Linear(5, 5)
        stage = PipelineStage(model, join().rank, 2, torch.device("cpu"))
        return stage, standard(model)

    def stages():
        train(nn.Linear(5, 3 + join().rank))

    def wrapped():
        model = nn.parallel.DistributedDataParallel(Network())
        shard(model.module, "tp")
        standard(model)

    def meta():
        with torch.device("meta"):
            standard(shard(Network(), "fsdp"))

    def early_optimizer():
        optimizer = adam(model := Network())
        StandardUpdater(shard(model, "fsdp"), optimizer)

    def fp16():
        train(network("fsdp"), precision="fp16")

    def by_rank():
        x, y = examples(8)
        train(network("tp"), [(x[join().rank :: 2], y[join().rank :: 2])])

    def evaluated_by_rank():
        x, y = examples(8)
        streams = {"validation": [(x[join().rank :: 2], y[join().rank :: 2])]}
        monitored(out, standard(network("tp")), [(x, y)], Evaluator(), eval_data=streams)

    def both_on_one_axis():
        model = network("tp")
        fully_shard(model.head, mesh=mesh_of(("dp", -1)))
        train(model)

    def outside_the_plan():
        treadle.seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.PReLU(), nn.Linear(8, 3))
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        train(parallelize_module(model, mesh_of(("tp", -1)), plan))

    def other_parameters():
        routed(out, "fsdp", with_unused=False)

    def other_units():
        routed(out, "fsdp", units=True, with_unused=False)

    def other_units_evaluated():
        model, (x, y) = Experts(), examples(4)
        for unit in (*model.heads, model):
            fully_shard(unit, mesh=mesh_of(("dp", -1)))
        x[:, 0] = torch.tensor([0, 1, 0, 1])
        streams = {"validation": SerialIterator((x, y), 2)}
        monitored(
            out, standard(model), SerialIterator((x * 0, y), 2), Evaluator(), eval_data=streams
        )

    def equal_shards():
        model = fully_shard(nn.Linear(5, 8), mesh=mesh_of(("dp", -1)))
        treadle.seed(0)
        with torch.no_grad():
            model.weight.to_local().normal_()
        warned(lambda: train(model))

    def sliced_buffer():
        treadle.seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(4, affine=False), nn.Linear(8, 3))
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        train(parallelize_module(model, mesh_of(("tp", -1)), plan))

    def empty_buffer():
        with torch.device("meta"):
            model = Network()
            model.register_buffer("angles", torch.arange(3.0), persistent=False)
        shard(model, "fsdp").to_empty(device="cpu").angles.zero_()  # as new memory often is
        updater = standard(model)
        updater.load_state_dict({"model": Network().state_dict()})
        warned(lambda: monitored(out, updater, SerialIterator(examples(2), 1), budget="1 epoch"))

    def context_parallel(data=None):
        from torch.distributed.tensor.experimental import _context_parallel, context_parallel

        def loss(logits, y):
            with context_parallel(mesh, buffers=[torch.ones(1, 4)], buffer_seq_dims=[1]):
                return F.cross_entropy(logits, y)

        mesh = mesh_of(("cp", -1))
        with mock.patch.dict(_context_parallel._attention._replaced_functions):
            train(nn.Linear(5, 3), data, loss=loss)

    def context_parallel_by_hand():
        warned(lambda: context_parallel([examples(4)]))

    def context_parallel_style():
        from torch.distributed.tensor.experimental._context_parallel import _ContextParallel

        style = _ContextParallel(2, _ContextParallel.AttentionType.SDPA)
        standard(parallelize_module(nn.Linear(5, 3), mesh_of(("cp", -1)), style))

    def warned(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
        raise treadle.ConfigError(" ".join(str(each.message) for each in caught))

    def train(model, data=None, **options):
        monitored(out, standard(model, **options), data or SerialIterator(examples(8), 4))

    found = {}
    for name, attempt in dict(locals()).items():
        if callable(attempt) and attempt not in (train, warned):
            try:
                attempt()
            except treadle.ConfigError as error:
                found[name] = str(error)
    return found


def blocks_of_placements(out, layout):
    """Each rank's elements by PyTorch's own splitting, and as put together from our blocks."""
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    rng, found = random.Random(0), []
    kinds = [Replicate(), Shard(0), Shard(1)]
    kinds += [_StridedShard(dim, split_factor=factor) for dim in (0, 1) for factor in (2, 3)]
    for _ in range(200):
        shape, placements = (rng.randint(1, 13), rng.randint(1, 13)), tuple(rng.choices(kinds, k=2))
        sizes = rng.randint(1, 3), rng.randint(1, 3)
        coordinate = tuple(map(rng.randrange, sizes))
        theirs = whole = torch.arange(shape[0] * shape[1]).view(shape)
        for placement, size, at in zip(placements, sizes, coordinate, strict=True):
            if not placement.is_replicate():
                theirs = placement._split_tensor(theirs, size, with_padding=False)[0][at]
        size, own = blocks(shape, placements, sizes, coordinate)
        ours = torch.full(size, -1)
        for (row, column), (rows, columns), place in own:
            ours[place] = whole[row : row + rows, column : column + columns]
        found.append((ours.numpy(), theirs.numpy(), len(own)))
    return found


def dtensors(out, layout):
    """Arrays of other types and shapes, with empty parts, through `treadle.arrays`."""
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, found = mesh_of(("dp", -1)), []
    for whole in (
        torch.tensor([[1.0, -2.0, 0.0]]),
        torch.tensor([3.0, torch.nan, 1.0]),
        torch.arange(-2, 5),
        torch.tensor([True]),
        torch.arange(1000.0, 1012.0).view(3, 4).bfloat16(),
    ):
        sharded = distribute_tensor(whole, mesh, [Shard(0)])
        pair = [{how: arrays.reduce(x, how) for how in REDUCTIONS} for x in (whole, sharded)]
        found.append(
            [on_host(each | {"whole": x}) for each, x in zip(pair, (whole, sharded), strict=True)]
        )
    return found
