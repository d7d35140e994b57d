"""What the ranks run for test_sharded_checkpoints.py."""

import copy
import errno
import io
import os
import shutil
import subprocess
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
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
)
from torch import nn
from torch.nn import functional as F

import treadle
from treadle import SerialIterator, Trainer, arrays
from treadle._cli import main
from treadle_checkpoint import Checkpoint, _tensors
from treadle_checkpoint._verify import trial
from treadle_monitoring import Evaluator, TrainingDataMonitoring
from treadle_schedule import AverageWeights
from treadle_torch import StandardUpdater, join

FIXTURES = Path(__file__).parent / "fixtures"


class Taught(StandardUpdater):
    """Its teacher, a moving average of the model, is in no `state_dict`."""

    def __init__(self, model, teacher):
        super().__init__(model, adam(model), self.loss)
        self.teacher, self.targets = teacher.eval(), list(teacher.parameters())

    def loss(self, logits, y):
        taught = F.mse_loss(logits, self.guess) if treadle.config.train else 0
        return F.cross_entropy(logits, y) + taught

    def update(self, batch):
        with torch.no_grad():
            self.guess = self.teacher(batch[0])
        super().update(batch)
        del self.guess
        with torch.no_grad():
            for target, parameter in zip(self.targets[:-1], self.model.parameters(), strict=False):
                target.lerp_(parameter, 0.3)
            # Of this one, only the first rank's part ever changes.
            self.targets[-1].add_(arrays.like(torch.tensor([0.01, 0, 0]), self.targets[-1]))


class Drift:
    """A stranger's plugin, whose state is a list of arrays with no names."""

    def __init__(self):
        self.start = []

    @treadle.hookimpl
    def after_step(self, trainer, batch):
        now = list(trainer.updater.parameters().values())[-4:]
        self.start = self.start or [arrays.copy(value) for value in now]
        moved = (p - arrays.like(q, p) for p, q in zip(now, self.start, strict=True))
        drift = sum(float(arrays.reduce(each, "norm")) for each in moved)
        seen = trainer.world.gather_data(
            [x[0][:, 0].tolist() for x, n in trainer.updater.micro_batches(batch) if n]
        )
        trainer.log.record({"drift": drift, "seen": sorted(x for a in seen for b in a for x in b)})

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = [arrays.copy(value) for value in state["start"]]


def build(out, layout, steps, dropout=0.0, **options):
    treadle.seed(0)
    model = Network(dropout)
    teacher = shard(copy.deepcopy(model), layout)
    updater = Taught(shard(model, layout), teacher)
    plugins = [TrainingDataMonitoring(trigger="2 iterations"), Evaluator(), Drift()]
    plugins += [AverageWeights(decay=0.5), Checkpoint("2 iterations", **options)]
    streams = {"validation": batches(model, examples(5), 4)}
    data, budget = batches(model, examples(17)), (steps, "iteration")
    return Trainer(updater, data, budget, out=out, eval_data=streams, plugins=plugins)


def caught(function):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        return function() | {"warnings": [str(each.message) for each in found]}


def resumed(out, layout):
    build(out / "broken", layout, 2, 0.3).run()
    return [outcome(build(out / name, layout, 4, 0.3)) for name in ("whole", "broken")]


def relay(out, layout):
    """Take the one run that all layouts share two steps further."""
    out = out.with_name("relay")
    steps = 2 + max(
        [0, *(row["iteration"] for row in treadle.read_log(out))] if out.exists() else [0]
    )
    join().barrier()
    return caught(lambda: outcome(build(out, layout, steps, keep="all")))


def unbroken(out, layout):
    return outcome(build(out, layout, 12))


def simple(out, layout, steps, *plugins, seed=0, **options):
    model = network(layout, seed=seed)
    model.first.requires_grad_(False)
    plugins = [Checkpoint("1 iteration", **options), *plugins]
    updater, data = (
        StandardUpdater(model, adam(model), F.cross_entropy),
        batches(model, examples(17)),
    )
    return Trainer(updater, data, (steps, "iteration"), out=out, plugins=plugins)


class LocalMomentum(torch.optim.Optimizer):
    """It works on each rank's own parts, so it keeps plain tensors."""

    def __init__(self, parameters, measures):
        super().__init__(parameters, {"lr": 0.1})
        self.measures = measures

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, grad = self.state[parameter], parameter.grad.to_local()
            state.setdefault("whole", torch.zeros(parameter.shape)).add_(1)
            state.setdefault("momentum", torch.zeros_like(grad)).lerp_(grad, 0.1)
            parameter.to_local().sub_(state["momentum"] / state["whole"].mean())
        if self.measures:
            state["norm"], self.param_groups[0]["size"] = grad.norm(), float(grad.sum())


def unusual_state(out, layout):
    """A parameter whose ranks interleave, as in a fused projection, and plain optimizer state."""
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    def trainer(name, steps, measures=False):
        def loss(logits, y):
            return F.cross_entropy(logits, y) + fused.to_local().square().sum()

        treadle.seed(0)
        mesh, placements = mesh_of(("dp", -1)), [_StridedShard(1, split_factor=2)]
        model = nn.Linear(5, 3)
        model.fused = fused = nn.Parameter(distribute_tensor(torch.randn(3, 8), mesh, placements))
        optimizer = LocalMomentum([fused], measures)
        updater, data = StandardUpdater(model, optimizer, loss), SerialIterator(examples(8), 2)
        return Trainer(updater, data, (steps, "iteration"), out=out / name, plugins=[Checkpoint()])

    trainer("broken", 2).run()
    found = {name: outcome(trainer(name, 4)) for name in ("whole", "broken")}
    return found | {n: caught(lambda n=n: outcome(trainer("unequal", n, True))) for n in (1, 2)}


def damaged(out, layout):
    def flip(path):
        content = bytearray(path.read_bytes())
        content[-1] ^= 1
        path.write_bytes(content)

    def stale(path):
        shutil.copy(path.with_name("checkpoint-00000001.shard-1.safetensors"), path)

    def cut(path):
        path.write_bytes(path.read_bytes()[:-9])

    def killed(path):
        path.with_name("checkpoint-00000002.safetensors").unlink()

    found = {"whole": outcome(simple(out / "whole", layout, 2))}
    for name, harm in {
        "flip": flip,
        "stale": stale,
        "cut": cut,
        "gone": Path.unlink,
        "killed": killed,
    }.items():
        if join().rank == 0:
            shutil.copytree(out / "whole", out / name)
            harm(out / name / "checkpoints/checkpoint-00000002.shard-1.safetensors")
        join().barrier()
        budget = 1 if name == "killed" else 2  # so that the leftovers are not simply overwritten
        found[name] = caught(
            lambda name=name, budget=budget: outcome(simple(out / name, layout, budget))
        )
    return found


def options(out, layout):
    class Listener:
        @treadle.hookimpl
        def checkpoint_saved(self, paths):
            heard.append([path.name for path in paths if path.exists()])

    class Stop:
        @treadle.hookimpl
        def before_training(self, trainer):
            trainer.request_stop("only the weights are wanted")

    heard = []
    found = outcome(simple(out / "full", layout, 3, Listener(), keep=1, save_separately=["model"]))
    simple(out / "light", layout, 2, frozen=False).run()
    found["light"] = outcome(simple(out / "light", layout, 3, frozen=False))
    plain = out / "full/checkpoints/checkpoint-00000003.model.safetensors"
    for name, source in {"from run": out / "full", "from plain": plain}.items():
        found[name] = outcome(simple(out / name, "tp", 1, Stop(), seed=1, init_from=source))
    trainer = simple(out / "full", layout, 3, seed=1)
    with trainer.prepared():
        trainer.plugins["checkpoint"].evaluate_load(trainer, None)
        found["evaluated"] = {"weights": on_host(trainer.updater.state_dict()["model"])}
    return found | {"heard": heard}


def full_disk(out, layout):
    simple(out, layout, 1).run()
    trainer, full = simple(out, layout, 2), OSError(errno.ENOSPC, "No space left on device")
    write = mock.Mock(side_effect=full) if join().rank else _tensors.write
    try:
        with mock.patch.object(_tensors, "write", write):
            trainer.run()
    except treadle.TreadleError as error:
        return str(error)


def fixture(out, layout):
    if join().rank == 0:
        shutil.copytree(FIXTURES / "run-v2/torch", out)
    join().barrier()
    # With another seed, only the checkpoint can lead to the unbroken run's log.
    trainer = treadle.load_config(FIXTURES / "run-v2/train.toml", ["seed=1"], out=out)
    return caught(lambda: outcome(trainer))


def for_commands() -> Trainer:
    model = network("fsdp" if join().size > 1 else "whole")
    updater = StandardUpdater(model, adam(model), F.cross_entropy)
    streams = {"validation": batches(model, examples(5), 4, shuffle=False)}
    return Trainer(updater, batches(model, examples(17)), eval_data=streams)


def commands(out, layout):
    """Train, lose the disk, go on from the mirror, and use the result."""
    config, mirror = Path(f"{join().rank}.toml"), out.with_name(f"mirror-{layout}")
    config.write_text(
        'budget = "4 iterations"\nexperiment.factory = "sharded_resuming:for_commands"\n[plugins]\n'
        f'monitor.trigger = "1 iteration"\ncheckpoint = {{}}\nmirror.url = "{mirror.as_uri()}"\n'
    )
    lost, new = ([str(config), "--out", str(out / name)] for name in ("lost", "new"))
    codes = [main(["run", *lost, "--set", "budget=2 iterations"]), main(["run", *new])]
    codes += [main(["predict", *new, "--output", str(out / "outputs.npz")])]
    codes += [main(["replay", *new, "--iterations", "4..4", "--output", str(out / "replay")])]
    with np.load(out / "outputs.npz") as outputs:
        log = list(treadle.read_log(out / "new"))
        return {"codes": codes, "outputs": outputs["output"], "log": log}


class Forked:
    """Stands in for Popen in `treadle verify`, whose processes would each import PyTorch."""

    def __init__(self, command, env, stdout, **_):
        self.pid, self.code = os.fork(), None
        if not self.pid:
            try:
                os.setsid()
                os.environ.update(env)
                os._exit(trial.main(Path(command[-1])))
            finally:
                traceback.print_exc(file=stdout)
                stdout.flush()
                os._exit(1)

    def poll(self, options=os.WNOHANG):
        if self.code is None and (ended := os.waitpid(self.pid, options))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code

    def wait(self):
        return self.poll(0)


class Meddler:
    """It claims to observe, but changes a weight that only the last rank holds."""

    observer = True

    @treadle.hookimpl
    def after_step(self, trainer):
        bias = trainer.updater.parameters()["main/head/bias"]
        bias += arrays.like(torch.tensor([0, 0, 0.1]), bias)


def verified(out, layout):
    """This process leaves its own group, and is the launcher of two ranks."""
    Path("verify.toml").write_text(
        'seed = 0\nbudget = "2 epochs"\nexperiment.factory = "sharded_resuming:for_commands"\n'
        '[plugins]\nevaluate = {}\nmeddler.use = "sharded_resuming:Meddler"\n'
    )
    dist.destroy_process_group()
    with (
        mock.patch.dict(os.environ, WORLD_SIZE="2"),
        mock.patch.object(subprocess, "Popen", Forked),
        redirect_stdout(io.StringIO()) as printed,
    ):
        code = main(["verify", "verify.toml", "--iterations", "6"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return code, " ".join(printed.getvalue().split())
