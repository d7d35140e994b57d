"""Batches in the containers that people use, on each engine."""

import copy
import dataclasses
from collections import UserDict, namedtuple
from types import SimpleNamespace

import attrs
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import treadle
import treadle_jax
import treadle_numpy
import treadle_torch
from treadle_monitoring import Evaluator, NanGuard
from treadle_torch._tensors import to_device

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = np.float32([0] * 8 + [5] * 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Rows:
    x: object
    y: object
    origin: str = dataclasses.field(init=False, default="lab")


@attrs.frozen
class Attrs:
    x: object
    y: object


class Encoding(UserDict):
    def __init__(self, x, y):
        super().__init__(x=x, y=y)
        self.words = [str(row) for row in x]

    def __getattr__(self, name):
        if name not in ("x", "y"):
            raise AttributeError(name)
        return self[name]


KINDS = [Rows, Attrs, SimpleNamespace, Encoding]


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(3))

    def forward(self, batch):
        return (batch.x @ self.w - batch.y).square().mean()


class NumpyLine(treadle_numpy.Module):
    def __init__(self):
        super().__init__()
        self.w = treadle_numpy.Parameter(np.zeros(3, np.float32))

    def forward(self, batch):
        return (((self.w * batch.x).sum(1) - batch.y) ** 2).mean()


def updater_on(engine):
    if engine == "torch":
        net = Line()
        return treadle_torch.StandardUpdater(
            net, torch.optim.SGD(net.parameters(), 0.1), accumulate=2
        )
    if engine == "numpy":
        return treadle_numpy.StandardUpdater(NumpyLine(), treadle_numpy.SGD(0.1), accumulate=2)

    def loss(params, batch, key):
        return jnp.mean((batch.x @ params["w"] - batch.y) ** 2)

    return treadle_jax.StandardUpdater(loss, {"w": jnp.zeros(3)}, optax.sgd(0.1), accumulate=2)


@pytest.mark.parametrize(
    ("engine", "kind"),
    [*(("torch", kind) for kind in KINDS), ("jax", Rows), ("jax", Encoding), ("numpy", Rows)],
)
def test_unequal_batches_train_and_score_as_one_whole_batch(engine, kind, tmp_path):
    x, y = map(torch.tensor, (X, Y)) if engine == "torch" else (X, Y)
    data = [kind(x=x[part], y=y[part]) for part in (slice(8), slice(8, 10))]
    plugins = [Evaluator(at_start=True)]
    trainer = treadle.Trainer(
        updater_on(engine), data, "1 epoch", eval_data={"v": data}, plugins=plugins, out=tmp_path
    )
    trainer.run()
    assert trainer.log[0]["v/main/loss"] == pytest.approx(5)
    weights = treadle.arrays.to_host(trainer.updater.parameters()["main/w"])
    np.testing.assert_allclose(weights, 0.1 * 2 * Y @ X / 10, rtol=1e-5)


def test_jax_compiles_once_for_a_form_and_sees_each_batchs_values():
    traced, seen = [], []

    def loss(params, batch, key):
        traced.append(batch.task)
        return params["w"].sum() * 0 + batch.x.sum() * batch.scale * len(batch.task)

    updater = treadle_jax.StandardUpdater(loss, {"w": jnp.zeros(3)}, optax.sgd(0.1))
    with treadle.intercept(report=lambda values, *_: seen.append(float(values["loss"]))):
        for scale, task in [(1, "a"), (2, "a"), (2, "bb")]:
            updater.update(SimpleNamespace(x=np.ones(2), scale=scale, task=task, ids=[str(scale)]))
    assert (traced, seen) == (["a", "bb"], [2, 4, 8])


@pytest.mark.parametrize("kind", [*KINDS, namedtuple("Pair", "x y")])
def test_a_moved_batch_has_its_type_and_leaves_the_original(kind):
    batch = kind(x=torch.ones(2, 3), y=torch.ones(2))
    [moved] = to_device([batch], torch.device("meta"))
    assert type(moved) is kind
    assert (moved.x.is_meta, moved.y.is_meta, batch.x.is_meta) == (True, True, False)


def test_a_batch_that_moves_itself_decides_what_stays():
    class Own(Rows):
        def to(self, device):
            return Own(self.x.to(device), self.y)

    packed = pack_sequence([torch.ones(4), torch.ones(2), torch.ones(1)])
    assert treadle.arrays.length(packed) == treadle.arrays.length((packed, torch.ones(3))) == 3
    own, packed = to_device((Own(torch.ones(1), torch.ones(1)), packed), torch.device("meta"))
    assert [x.is_meta for x in (own.x, own.y, *packed[:2])] == [True, False, True, False]


def test_the_target_is_found_in_a_mapping_or_an_object_and_left_there():
    class Scores(Line):
        def forward(self, batch):
            return getattr(batch, "x", batch) @ self.w

    x, y, seen = torch.tensor(X), torch.tensor(Y), []
    net = Scores()
    updater = treadle_torch.StandardUpdater(net, torch.optim.SGD(net.parameters()), nn.MSELoss())
    with treadle.intercept(report=lambda values, *_: seen.append(float(values["loss"]))):
        for batch in [Rows(x, y), Encoding(x, y), {"x": x, "y": y}] * 2:
            updater.evaluate(batch)
    assert seen == [5] * 6


def test_a_model_of_one_argument_gets_a_list_of_examples_whole(tmp_path):
    class Detector(Line):
        def forward(self, examples):
            return torch.stack([(e["boxes"] @ self.w).sum() + e["id"] for e in examples]).mean()

    net = Detector()
    examples = [{"boxes": torch.ones(2, 3), "id": i} for i in range(4)]
    data = [examples[:1], examples[1:]]
    updater = treadle_torch.StandardUpdater(net, torch.optim.SGD(net.parameters(), 0))
    trainer = treadle.Trainer(
        updater, data, "1 epoch", eval_data={"v": data}, plugins=[Evaluator()], out=tmp_path
    )
    trainer.run()
    assert trainer.log.last["v/main/loss"] == 1.5


def test_nan_guard_names_and_keeps_an_objects_fields(tmp_path):
    x = copy.copy(X)
    x[4, 0] = np.nan
    data = [Rows(torch.tensor(x), torch.tensor(Y))]
    trainer = treadle.Trainer(
        updater_on("torch"), data, "1 epoch", plugins=[NanGuard()], out=tmp_path
    )
    with pytest.raises(treadle.TreadleError, match="field '0/x' of the batch holds 1"):
        trainer.run()
    assert list(np.load(tmp_path / "nan-guard/batch-1.npz")) == ["0/x", "0/y"]
