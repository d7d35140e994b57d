"""What the PyTorch engine's tests share."""

import copy
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional as F

import treadle
from treadle_torch import StandardUpdater


def examples(count=23):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 4, generator=generator), torch.arange(count) % 3


def batches(size=4, count=23):
    return list(zip(*(each.split(size) for each in examples(count)), strict=True))


def network(noisy=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def standard(model=None, lr=0.1, **options):
    model = network() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    return StandardUpdater(model, optimizer, F.cross_entropy, **options)


def train(updater, data=None, budget="1 epoch", *plugins, **options):
    data = batches() if data is None else data
    trainer = treadle.Trainer(updater, data, budget, plugins=plugins, **options)
    trainer.run()
    return trainer


def assert_same(one, other, tolerance=0.0):
    one, other = (x.state_dict() if hasattr(x, "state_dict") else x for x in (one, other))
    one, other = (x.get("model", x) for x in (one, other))
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=tolerance)


class Seen:
    """Keeps each step's reports, and the state after it."""

    def __init__(self):
        self.reports, self.states = [], {}

    @treadle.hookimpl
    def on_report(self, observation):
        self.reports.append(dict(observation))

    @treadle.hookimpl
    def after_iteration(self, trainer):
        self.states[trainer.iteration] = copy.deepcopy(trainer.state_dict())


class Restore:
    def __init__(self, state):
        self.state = state

    @treadle.hookimpl
    def restore(self, trainer):
        trainer.load_state_dict(self.state)


class Look:
    """Takes the graph and the inner values of the first step."""

    def __init__(self, root="main/loss"):
        self.root, self.open = root, ExitStack()

    @treadle.hookimpl
    def before_step(self, trainer):
        if trainer.iteration == 0:
            self.open.enter_context(treadle.using_config("keep_graph_on_report", True))
            self.values = self.open.enter_context(trainer.updater.watch(lambda tag: True))

    @treadle.hookimpl
    def on_report(self, trainer, observation):
        if trainer.iteration == 1:
            self.open.close()
            self.graph = trainer.updater.graph(observation[self.root].value)

    @treadle.hookimpl
    def finalize(self):
        self.open.close()


class OnGradients:
    def __init__(self, function):
        self.function = function

    @treadle.hookimpl
    def transform_gradients(self, trainer):
        self.function(trainer)
