"""What programs in the manner of research code change, through real checkpoints on each engine."""

import copy
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from resume_experiments import rows
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import treadle
import treadle_jax
import treadle_numpy as tn
from treadle._cli import main
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator, TrainingDataMonitoring
from treadle_torch import StandardUpdater, TorchUpdater

X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")
Y = X.sum(1, keepdims=True)


def standard(model, loss=F.mse_loss, optimizer=torch.optim.Adam, **options):
    return StandardUpdater(model, optimizer(model.parameters(), 0.01), loss, **options)


def ending(*layers):
    return standard(nn.Sequential(*layers, nn.Linear(4, 1)))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.steps, self.last, self.noise = 0, None, None

    def forward(self, x):
        self.steps += 1
        self.noise = self.noise or torch.Generator().manual_seed(3)
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        self.register_buffer("peak", x.abs().max().maximum(getattr(self, "peak", x[0, 0])), False)
        x = x if self.last is None else x + self.last
        self.last = x.detach().mean(0)
        return (x - self.mean + torch.rand(4, generator=self.noise)) * self.steps / self.peak


class Carried(nn.Module):
    """Truncated backpropagation: the state has a graph until the next step cuts it off."""

    def __init__(self):
        super().__init__()
        self.lstm, self.state = nn.LSTM(4, 4), None

    def forward(self, x):
        y, self.state = self.lstm(x, self.state and tuple(each.detach() for each in self.state))
        return y


class Renormed(nn.Embedding):
    def forward(self, x):
        return super().forward((x[:, 0].abs() * 9).long())


class Teaching(TorchUpdater):
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.pairs = list(zip(self.teacher.parameters(), self.net.parameters(), strict=True))
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.other = torch.optim.Adam([self.log_alpha], 0.1)
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.other, 0.8)
        super().__init__({"net": self.net}, {"net": torch.optim.Adam(self.net.parameters())})

    def loss(self, x, y):
        return F.mse_loss(self.net(x), y) + self.log_alpha.exp() * F.mse_loss(self.teacher(x), y)

    def update(self, batch):
        self.other.zero_grad()
        self.step("net", loss := self.loss(*batch))
        self.other.step()
        self.decay.step()
        for slow, fast in self.pairs:
            slow.data.lerp_(fast.data, 0.2)
        treadle.report({"loss": loss})

    def evaluate(self, batch):
        treadle.report({"loss": self.loss(*batch)})


class Lookahead(torch.optim.Optimizer):
    """It wraps another optimizer, and has no state_dict of its own."""

    def __init__(self, parameters, lr):
        self.inner = torch.optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.param_groups, self.slow, self.count = self.inner.param_groups, {}, 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p in self.param_groups[0]["params"] if self.count % 3 == 1 else ():
            p.copy_(self.slow.setdefault(p, p.clone()).lerp_(p, 0.5))


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its state holds the scheduler that follows it."""

    def __init__(self, optimizer):
        self.after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [0.005 * (1 + self.last_epoch)]
        with warnings.catch_warnings(action="ignore"):
            self.after.step()
        return [self.after.get_last_lr()[0] + 0.001 * self.after.last_epoch]


def warming():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"scheduler": WarmUp(optimizer), "scheduler_step": "iteration"}
    return StandardUpdater(model, optimizer, F.mse_loss, **options)


def balanced():
    scale = torch.ones(())

    def loss(output, target):
        value = F.mse_loss(output, target)
        scale.lerp_(value.detach(), 0.3)
        return value / scale.clone()

    return standard(nn.Linear(4, 1), loss)


def filtered():
    model, means = nn.Linear(4, 1), {}

    def amplify(name, gradient):
        means[name] = 0.8 * means.get(name, gradient) + 0.2 * gradient
        return gradient + 2 * means[name]

    for name, parameter in model.named_parameters():
        parameter.register_hook(functools.partial(amplify, name))
    return standard(model)


class Codebook(nn.Linear):
    """From its second step on, its bias is a new parameter, which no optimizer has."""

    steps = 0

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps == 2:
            self.bias = nn.Parameter(self.bias.detach() + x.detach().mean(0))
        return super().forward(x)


def derived():
    with warnings.catch_warnings(action="ignore"):
        normed = nn.utils.weight_norm(nn.Linear(4, 4))
    pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.3)
    return ending(normed, nn.utils.spectral_norm(nn.Linear(4, 4)), pruned)


class Annealed(tn.Module):
    def __init__(self):
        self.line, self.heat, self.last = tn.Linear(1), 2.0, None

    def forward(self, x, y):
        self.heat *= 0.9
        out = self.line(x) / self.heat
        out, self.last = out if self.last is None else out + self.last.data, out.mean()
        return ((out - y) ** 2).mean()


class Averaging(treadle_jax.JaxUpdater):
    def __init__(self):
        super().__init__({"main": {"w": jnp.zeros((4, 1))}}, {"main": optax.adam(0.1)})
        self.target, self.own_key = self.params["main"], jax.random.key(1)

    @staticmethod
    def loss(params, batch, key):
        return jnp.mean((batch[0] @ params["main"]["w"] - batch[1]) ** 2)

    def batch(self, x, y):
        self.own_key, key = jax.random.split(self.own_key)
        return x, y + x @ self.target["w"] + jax.random.normal(key)

    def update(self, batch):
        self.step("main", self.loss, self.batch(*batch))
        self.target = optax.incremental_update(self.params["main"], self.target, 0.3)

    def evaluate(self, batch):
        self.measure("main", self.loss, self.batch(*batch))


PROGRAMS = {
    "attributes and buffers": lambda: ending(Centred()),
    "carried state": lambda: ending(Carried()),
    "teacher and second optimizer": Teaching,
    "wrapping optimizer": lambda: standard(nn.Linear(4, 1), optimizer=Lookahead),
    "nested scheduler": warming,
    "loss in a closure": balanced,
    "gradient hook": filtered,
    "replaced parameter": lambda: ending(Codebook(4, 4)),
    "derived weights": derived,
    "observer": lambda: ending(FakeQuantize()),
    "max_norm": lambda: ending(Renormed(99, 4, max_norm=0.5)),
    "numpy": lambda: tn.StandardUpdater(Annealed(), tn.SGD(0.01)),
    "jax": Averaging,
}


def run(name, out, steps, *plugins):
    treadle.seed(0)
    updater = PROGRAMS[name]()
    if isinstance(updater, TorchUpdater):
        data = DataLoader(TensorDataset(*map(torch.from_numpy, (X, Y))), 4, shuffle=True)
        held_out = [(torch.from_numpy(X * 3), torch.from_numpy(Y))]
    else:
        data, held_out = treadle.SerialIterator((X, Y), 4, shuffle=True), [(X * 3, Y)]
    plugins = [TrainingDataMonitoring(trigger="1 iteration"), Checkpoint([]), *plugins]
    options = {"out": out, "eval_data": {"validation": held_out}, "plugins": plugins}
    (trainer := treadle.Trainer(updater, data, (steps, "iteration"), **options)).run()
    return trainer


def losses(out):
    return [row["main/loss"] for row in rows(out)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_that_is_evaluated_and_resumed_equals_a_plain_one(name, tmp_path, caplog):
    run(name, tmp_path / "plain", 9)
    for steps in (2, 3, 5, 9):
        run(name, tmp_path / "broken", steps, Evaluator(trigger="2 iterations"))
    assert losses(tmp_path / "broken") == losses(tmp_path / "plain")
    assert not [text for text in caplog.messages if not text.startswith(("resuming", "replaying"))]


@pytest.mark.parametrize("name", ["derived weights", "observer"])
def test_stock_modules_have_nothing_to_add(name, tmp_path):
    assert run(name, tmp_path, 3).state_dict()["changed"] == {}


def test_a_teacher_adds_only_itself_and_a_recurrent_layer_only_its_state(tmp_path):
    def found(name):
        return set(run(name, tmp_path / name, 2).state_dict()["changed"]["updater"])

    assert found("carried state") == {"modules/main/0/state"}
    assert not [key for key in found("teacher and second optimizer") if "modules/net" in key]


def test_inspect_shows_what_was_found(tmp_path, capsys):
    run("attributes and buffers", tmp_path, 4)
    assert main(["inspect", str(tmp_path)]) == 0
    shown = " ".join(capsys.readouterr().out.split("Changed by the run")[1].split())
    assert "modules/main/0/steps 4" in shown and "modules/main/0/last float32 (4,)" in shown


def test_parameters_that_a_run_adds_are_mentioned_on_saving(tmp_path, caplog):
    class Pruning:
        @treadle.hookimpl
        def after_epoch(self, trainer):
            prune.l1_unstructured(trainer.updater.model, "weight", 0.5)

    run("loss in a closure", tmp_path, 3, Pruning())
    assert "such as main/weight. A resume will fail" in caplog.text
