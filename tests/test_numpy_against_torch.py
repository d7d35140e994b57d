"""The NumPy engine's layers and optimizers follow PyTorch's for 100 steps, in float64."""

import numpy as np
import pytest
import torch
from torch import nn, optim

import treadle_numpy as tn
from treadle import using_config
from treadle_numpy import functions as F
from treadle_numpy import rules

STEPS = 100


def same(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours), theirs.detach().numpy(), rtol=1e-7, atol=1e-9)


def renamed(path):
    """PyTorch's name for one of our parameters."""
    for ours, suffix in (("input/", "_ih"), ("hidden/", "_hh")):
        if path.startswith(ours):
            return path.removeprefix(ours) + suffix
    return path.replace("/", ".")


def values_of(theirs, paths):
    state = theirs.state_dict()
    if isinstance(theirs, nn.MultiheadAttention):
        for kind in ("weight", "bias"):
            state[f"output.{kind}"] = state[f"out_proj.{kind}"]
            thirds = state[f"in_proj_{kind}"].chunk(3)
            state |= {f"{n}.{kind}": thirds[i] for i, n in enumerate(["query", "key", "value"])}
    return {path: state[renamed(path)] for path in paths}


def call(module, x):
    return module(x)


def unrolled(cell, xs):
    state = None
    for x in xs:
        state = cell(x, state)
    return state[0] + state[1] if isinstance(state, tuple) else state


SEEN = np.arange(5) < np.array([[5], [3], [1]])


def attend(module, x):
    if isinstance(module, tn.Module):
        return module(x[:, :4], x, mask=SEEN, causal=True)
    hidden = torch.from_numpy(~SEEN), torch.from_numpy(~np.tri(4, 5, dtype=bool))
    return module(x[:, :4], x, x, key_padding_mask=hidden[0], attn_mask=hidden[1])[0]


def convolutions():
    ours = tn.Sequential(
        tn.Conv2d(3, 3, padding=1),
        F.relu,
        tn.MaxPool2d(2),
        tn.Conv2d(4, (3, 2), stride=(2, 1), padding=(1, 2), bias=False),
        tn.BatchNorm(),
        tn.MaxPool2d(3, stride=2, padding=1),
        tn.AvgPool2d(2, stride=1, padding=1),
        F.flatten,
        tn.Linear(2),
    )
    return ours, nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(1, 2), bias=False),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.AvgPool2d(2, stride=1, padding=1),
        nn.Flatten(),
        nn.Linear(60, 2),
    )


LAYERS = {
    "linear": (lambda: (tn.Linear(3), nn.Linear(4, 3)), (2, 5, 4), call),
    "embedding": (lambda: (tn.Embedding(7, 3), nn.Embedding(7, 3)), (4, 5), call),
    "convolutions": (convolutions, (3, 2, 11, 8), call),
    "batch norm": (lambda: (tn.BatchNorm(), nn.BatchNorm1d(4)), (6, 4), call),
    "layer norm": (lambda: (tn.LayerNorm(), nn.LayerNorm(4)), (2, 3, 4), call),
    "gru": (lambda: (tn.GRUCell(3), nn.GRUCell(4, 3)), (3, 2, 4), unrolled),
    "lstm": (lambda: (tn.LSTMCell(3), nn.LSTMCell(4, 3)), (3, 2, 4), unrolled),
    "attention": (
        lambda: (tn.MultiHeadAttention(6, 2), nn.MultiheadAttention(6, 2, batch_first=True)),
        (3, 5, 6),
        attend,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_pytorchs_does(name):
    build, shape, run = LAYERS[name]
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    ours, theirs = build()
    ours.astype(np.float64), theirs.double()

    def batch():
        return rng.integers(0, 7, shape) if name == "embedding" else rng.normal(1, 2, shape)

    run(ours, batch())
    paths = list(ours.state_dict())
    ours.load_state_dict({path: v.numpy() for path, v in values_of(theirs, paths).items()})
    our_optimizer, their_optimizer = tn.SGD(0.02, 0.5), optim.SGD(theirs.parameters(), 0.02, 0.5)
    for _ in range(STEPS):
        x = batch()
        ours.clear_gradients(), theirs.zero_grad()
        y = run(ours, x)
        target = rng.normal(size=y.shape)
        F.squared_error(y, target).backward()
        their_y = run(theirs, torch.from_numpy(x))
        nn.functional.mse_loss(their_y, torch.from_numpy(target)).backward()
        same(y, their_y)
        our_optimizer.update(ours), their_optimizer.step()
    for path, value in values_of(theirs, paths).items():
        same(ours.state_dict()[path], value)
    with using_config("train", False):
        same(run(ours, x), run(theirs.eval(), torch.from_numpy(x)))


def clipped(parameters):
    def clip(*_):
        torch.nn.utils.clip_grad_norm_(parameters, 50.0)

    optimizer = optim.SGD(parameters, 0.01, 0.9)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def limited(parameters):
    @torch.no_grad()
    def limit(*_):
        for i, most in ((0, 0.7), (3, 0.7), (2, 0.4)):
            if (p := parameters[i]).grad is not None:
                p *= (most / p.norm(dim=-1, keepdim=True)).clamp(max=1)

    optimizer = optim.SGD(parameters, 0.05, 0.9)
    optimizer.register_step_post_hook(limit)
    return optimizer


OPTIMIZERS = {
    "sgd": (lambda: tn.SGD(0.05, weight_decay=0.1), lambda p: optim.SGD(p, 0.05, weight_decay=0.1)),
    "momentum": (lambda: tn.SGD(0.05, 0.9), lambda p: optim.SGD(p, 0.05, 0.9)),
    "nesterov": (
        lambda: tn.SGD(0.05, 0.9, nesterov=True, weight_decay=0.1),
        lambda p: optim.SGD(p, 0.05, 0.9, nesterov=True, weight_decay=0.1),
    ),
    "adagrad": (
        lambda: tn.Optimizer(rules.AdaGrad(), rules.Scale(0.1)),
        lambda p: optim.Adagrad(p, 0.1),
    ),
    "adadelta": (lambda: tn.Optimizer(rules.AdaDelta(0.95)), lambda p: optim.Adadelta(p, 1, 0.95)),
    "max-norm": (
        lambda: tn.Optimizer(
            tn.SGD(0.05, 0.9),
            rules.Restrict(rules.MaxNorm(0.7, axis=1), to=["p0", "p3"]),
            rules.Restrict(rules.MaxNorm(0.4), to="p2"),
        ),
        limited,
    ),
    "rmsprop": (
        lambda: tn.Optimizer(rules.RMSProp(), rules.Momentum(0.5), rules.Scale(0.001)),
        lambda p: optim.RMSprop(p, 0.001, momentum=0.5),
    ),
    "adam": (
        lambda: tn.Adam(0.01, weight_decay=0.1),
        lambda p: optim.Adam(p, 0.01, weight_decay=0.1),
    ),
    "adamw": (
        lambda: tn.AdamW(0.01, beta1=0.8, beta2=0.9),
        lambda p: optim.AdamW(p, 0.01, (0.8, 0.9)),
    ),
    "clipped": (lambda: tn.Optimizer(rules.ClipNorm(50.0), tn.SGD(0.01, 0.9)), clipped),
    "restricted": (
        lambda: tn.Optimizer(
            rules.AdaptiveMoments(),
            rules.Restrict(rules.WeightDecay(0.3), exclude="p0"),
            rules.Scale(0.01),
        ),
        lambda p: optim.AdamW(
            [{"params": p[:1], "weight_decay": 0}, {"params": p[1:]}], 0.01, weight_decay=0.3
        ),
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_steps_as_pytorchs_does_when_gradients_come_and_go(name):
    rng = np.random.default_rng(0)
    starts = [np.asarray(rng.normal(size=shape)) for shape in [(3, 2), (), (4,), (300, 250)]]
    ours = {f"p{i}": tn.Parameter(start) for i, start in enumerate(starts)}
    theirs = [nn.Parameter(torch.tensor(start)) for start in starts]
    our_optimizer, their_optimizer = OPTIMIZERS[name][0](), OPTIMIZERS[name][1](theirs)
    for step in range(STEPS):
        for p, q in zip(ours.values(), theirs, strict=True):
            p.grad = q.grad = None
            if step < 20 or rng.random() < 0.8:
                p.grad = np.asarray(0.1 * p.data + 0.2 * rng.normal(size=p.shape))
                q.grad = torch.tensor(p.grad)
        our_optimizer.update(ours), their_optimizer.step()
    for p, q in zip(ours.values(), theirs, strict=True):
        # PyTorch adds 1e-6 to the norm that it clips by.
        np.testing.assert_allclose(p.data, q.detach(), atol=1e-6 if name == "clipped" else 1e-10)


def test_weighted_cross_entropy_with_an_ignored_label_equals_pytorchs():
    rng = np.random.default_rng(0)
    scores, labels, weight = rng.normal(size=(30, 4)), rng.integers(-1, 4, 30), rng.random(4)
    ours, theirs = tn.Variable(scores), torch.tensor(scores, requires_grad=True)
    loss = F.cross_entropy(ours, labels, class_weights=weight, ignore_label=-1)
    their_loss = nn.functional.cross_entropy(
        theirs, torch.tensor(labels), torch.tensor(weight), ignore_index=-1
    )
    loss.backward(), their_loss.backward()
    same(loss, their_loss)
    same(ours.grad, theirs.grad)
