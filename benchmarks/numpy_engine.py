"""A whole training step of the NumPy engine, beside PyTorch, JAX and hand-written NumPy.

    python benchmarks/numpy_engine.py [small] [medium] [conv]
    BENCH_THREADS=2 python benchmarks/numpy_engine.py

A step is the forward pass, softmax cross-entropy, the backward pass and Adam, in float32, on
batches that are already in memory. Treadle's goes through `Trainer.run()` and reports its loss; the
others are bare loops. All start from the same weights, and must agree on the loss after five steps.

- PyTorch runs eagerly, with its defaults, and tuned: fused Adam, and channels-last for images.
- JAX runs one jitted step with donated buffers, channels-last, and optax's Adam.
- The hand-written NumPy has its backward pass written out, Adam in place, and the same memory
  layout for images as the engine.
- The last two columns time only a dense step's matrix products in NumPy, and those with Adam's ten
  passes over the weights, which NumPy cannot fuse: the least a step can cost.

Times are medians of interleaved rounds. All share one process, so the engine's setting of the
allocator, which spares large arrays their page faults, helps the others too.
"""

import sys
import tempfile
from dataclasses import dataclass

import harness

harness.pin()

import jax  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
import torch  # noqa: E402
from numpy.lib.stride_tricks import as_strided  # noqa: E402

import treadle_numpy as tn  # noqa: E402
from treadle import Trainer  # noqa: E402
from treadle_numpy import functions as F  # noqa: E402

LR = 1e-3
FLOORS = {"NumPy's products alone": False, "Products and Adam alone": True}


@dataclass(frozen=True)
class Network:
    title: str
    batch: tuple[int, ...]
    weights: list[tuple[int, ...]]  # four axes: a 3x3 convolution, ReLU and 2x2 max pooling
    steps: int  # in a round
    bars: tuple[float | None, float]  # of PyTorch's time, and of hand-written NumPy's


NETWORKS = {
    "small": Network("64-64-10, batch 32", (32, 64), [(64, 64), (10, 64)], 500, (0.35, 2.2)),
    "medium": Network(
        "784-256-256-10, batch 128",
        (128, 784),
        [(256, 784), (256, 256), (10, 256)],
        40,
        (None, 1.1),
    ),
    "conv": Network(
        "28×28, conv 16, pool, conv 32, pool, linear, batch 64",
        (64, 1, 28, 28),
        [(16, 1, 3, 3), (32, 16, 3, 3), (10, 32 * 7 * 7)],
        8,
        (0.9, 1.3),
    ),
}

# Each contender takes the first weights and the batches, and returns a function that trains on
# all of the batches and gives the last loss.


class WithLoss(tn.Module):
    def __init__(self, predictor):
        self.predictor = predictor

    def forward(self, x, y):
        self.loss = F.cross_entropy(self.predictor(x), y)
        return self.loss


def treadle(weights, batches, out):
    layers = []
    for w in weights:
        init = tn.initializers.Constant(w)
        if w.ndim == 4:
            layers += [tn.Conv2d(len(w), 3, padding=1, weight_init=init), F.relu, tn.MaxPool2d(2)]
        elif weights[0].ndim == 4:
            layers += [F.flatten, tn.Linear(len(w), weight_init=init), F.relu]
        else:
            layers += [tn.Linear(len(w), weight_init=init), F.relu]
    model = WithLoss(tn.Sequential(*layers[:-1]))
    trainer = Trainer(tn.StandardUpdater(model, tn.Adam(LR)), batches, out=out)

    def train():
        trainer.budget = (trainer.epoch + 1, "epoch")
        trainer.run()
        return model.loss.item()

    return train


def pytorch(weights, batches, tuned):
    nn, layers = torch.nn, []
    for w in weights:
        layer = nn.Conv2d(*w.shape[1::-1], 3, padding=1) if w.ndim == 4 else nn.Linear(*w.T.shape)
        layer.load_state_dict({"weight": torch.tensor(w), "bias": torch.zeros(len(w))})
        if w.ndim == 4:
            layers += [layer, nn.ReLU(), nn.MaxPool2d(2)]
        else:
            layers += [nn.Flatten(), layer, nn.ReLU()][weights[0].ndim != 4 :]
    model = nn.Sequential(*layers[:-1])
    batches = [(torch.from_numpy(x), torch.from_numpy(y)) for x, y in batches]
    if tuned and weights[0].ndim == 4:
        model = model.to(memory_format=torch.channels_last)
        batches = [(x.to(memory_format=torch.channels_last), y) for x, y in batches]
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=tuned or None)

    def train():
        for x, y in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        return loss.item()

    return train


def jitted_jax(weights, batches):
    def loss_of(parameters, x, y):
        for w, b in parameters:
            if w.ndim == 4:
                layout = ("NHWC", "HWIO", "NHWC")
                x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
                n, height, width, c = x.shape
                x = jax.nn.relu(x + b).reshape(n, height // 2, 2, width // 2, 2, c).max((2, 4))
            else:
                scores = (x.transpose(0, 3, 1, 2).reshape(len(x), -1) if x.ndim == 4 else x) @ w + b
                x = jax.nn.relu(scores)
        return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean()

    def step(state, x, y):
        parameters, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, x, y)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments), loss

    optimizer, step = optax.adam(LR), jax.jit(step, donate_argnums=0)
    turned = [w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T for w in weights]
    parameters = [(jax.numpy.array(w), jax.numpy.zeros(w.shape[-1])) for w in turned]
    state = parameters, optimizer.init(parameters)
    batches = jax.device_put([(np.moveaxis(x, 1, -1), y) for x, y in batches])

    def train():
        nonlocal state
        for x, y in batches:
            state, loss = step(state, x, y)
        return float(loss)

    return train


def _patches(x):
    """Each output row's 3×3 patches as a matrix, from images shaped (height, in, width, batch)."""
    height, channels, width, n = x.shape
    shifted = np.zeros((height + 2, 3, channels, width, n), x.dtype)
    shifted[1:-1, 0, :, 1:] = x[:, :, :-1]
    shifted[1:-1, 1] = x
    shifted[1:-1, 2, :, :-1] = x[:, :, 1:]
    strides = shifted.strides
    return as_strided(shifted, (height, 9 * channels, width * n), (*strides[:3:2], strides[4]))


def _conv_block(x, w, b):
    """Convolution, ReLU and pooling, and the function that gives their gradients."""
    (height, channels, width, n), patches = x.shape, _patches(x)
    y = w.transpose(0, 2, 3, 1).reshape(len(w), -1) @ patches
    y += b[:, None]
    y = np.maximum(y, np.zeros_like(y), out=y).reshape(height, len(w), width, n)
    across = np.maximum(y[:, :, ::2], y[:, :, 1::2])
    pooled = np.maximum(across[::2], across[1::2])

    def backward(g, first):
        g, top, g_across = g * (pooled > 0), across[::2] == pooled, np.empty_like(across)
        np.multiply(g, top, out=g_across[::2])
        np.subtract(g, g_across[::2], out=g_across[1::2])
        gy = np.empty_like(y)
        np.multiply(g_across, y[:, :, ::2] == across, out=gy[:, :, ::2])
        np.subtract(g_across, gy[:, :, ::2], out=gy[:, :, 1::2])
        gw = (patches @ gy.reshape(height, len(w), -1).transpose(0, 2, 1)).sum(0)
        gw, gb = gw.reshape(3, 3, channels, -1).transpose(3, 2, 0, 1), g.sum((0, 2, 3))
        if first:
            return None, gw, gb
        flipped = w[:, :, ::-1, ::-1].transpose(1, 2, 3, 0).reshape(channels, -1)
        return (flipped @ _patches(gy)).reshape(x.shape), gw, gb

    return pooled, backward


def by_hand(weights, batches):
    layers = [(w.copy(), np.zeros(len(w), np.float32)) for w in weights]
    convolutions = [layer for layer in layers if layer[0].ndim == 4]
    dense = layers[len(convolutions) :]
    slots = [(p, *np.zeros((3, *p.shape), np.float32)) for layer in layers for p in layer]
    count = 0

    def gradients_of(x, y):
        blocks, inputs, gradients = [], [], []
        if convolutions:
            x = np.ascontiguousarray(x.transpose(2, 1, 3, 0))
            for w, b in convolutions:
                x, backward = _conv_block(x, w, b)
                blocks.append(backward)
            side = len(x)
            x = x.transpose(3, 1, 0, 2).reshape(len(y), -1)
        for i, (w, b) in enumerate(dense):
            inputs.append(np.maximum(x, 0, out=x) if i else x)
            x = x @ w.T
            x += b
        x -= x.max(1, keepdims=True)
        g, right = np.exp(x), (np.arange(len(y)), y)
        totals = g.sum(1)
        loss = (np.log(totals) - x[right]).sum() / len(y)
        g /= totals[:, None]
        g[right] -= 1
        g /= len(y)
        for i in reversed(range(len(dense))):
            gradients[:0] = g.T @ inputs[i], g.sum(0)
            if i or blocks:
                g = g @ dense[i][0]
            if i:
                g *= inputs[i] > 0
        if blocks:
            g = np.ascontiguousarray(g.reshape(len(y), -1, side, side).transpose(2, 1, 3, 0))
        for i in reversed(range(len(blocks))):
            g, *gradients[:0] = blocks[i](g, first=not i)
        return loss, gradients

    def train():
        nonlocal count
        for x, y in batches:
            loss, gradients = gradients_of(x, y)
            count += 1
            correction = (1 - 0.999**count) ** 0.5
            for (p, mean, square, t), g in zip(slots, gradients, strict=True):
                mean *= 0.9
                mean += np.multiply(g, 0.1, out=t)
                square *= 0.999
                square += np.multiply(np.square(g, out=t), 0.001, out=t)
                np.sqrt(square, out=t)
                t += 1e-8 * correction
                np.divide(mean, t, out=t)
                t *= LR * correction / (1 - 0.9**count)
                p -= t
        return float(loss)

    return train


def floor(network, adam):
    """A dense step's matrix products, and perhaps Adam: no NumPy program can do without them."""
    shapes = [((network.batch[0], i), (o, i), (network.batch[0], o)) for o, i in network.weights]
    layers = [[np.ones(shape, np.float32) for shape in layer] for layer in shapes]
    weights, optimizer = {str(i): tn.Parameter(w) for i, (_, w, _) in enumerate(layers)}, tn.Adam()

    def train():
        for _ in range(network.steps):
            for i, ((x, _, g), w) in enumerate(zip(layers, weights.values(), strict=True)):
                w.grad = None
                _, w.grad, _ = x @ w.data.T, g.T @ x, i and g @ w.data
            if adam:
                optimizer.update(weights)

    return train


def contenders(network, steps, out):
    rng = np.random.default_rng(0)
    weights = [np.float32(tn.initializers.Glorot()(shape, rng)) for shape in network.weights]
    batches = [
        (rng.standard_normal(network.batch, np.float32), rng.integers(0, 10, network.batch[0]))
        for _ in range(steps)
    ]
    return {
        "Treadle": treadle(weights, batches, out),
        "PyTorch": pytorch(weights, batches, tuned=False),
        "PyTorch, tuned": pytorch(weights, batches, tuned=True),
        "JAX, jitted": jitted_jax(weights, batches),
        "NumPy by hand": by_hand(weights, batches),
    }


def measure(network, out):
    losses = {name: train() for name, train in contenders(network, 5, out).items()}
    if not np.allclose(list(losses.values()), losses["PyTorch"], rtol=1e-3):
        raise SystemExit(f"{network.title}: the contenders compute different things: {losses}")
    trains = contenders(network, network.steps, out)
    if len(network.batch) == 2:
        trains |= {name: floor(network, adam) for name, adam in FLOORS.items()}
    return harness.race({name: harness.timed(f, network.steps) for name, f in trains.items()})


def main(names):
    if unknown := set(names) - set(NETWORKS):
        raise SystemExit(f"unknown network {unknown.pop()!r}: choose from {', '.join(NETWORKS)}")
    torch.set_num_threads(harness.THREADS)
    times, ratios = [], []
    with tempfile.TemporaryDirectory() as out:
        for network in (NETWORKS[name] for name in names):
            result = measure(network, out)
            least = [harness.seconds(result.pop(f)) if f in result else "" for f in FLOORS]
            times.append([network.title, *map(harness.seconds, result.values()), *least])
            peers = list(result)[1:]
            bars = dict(zip(["PyTorch", "NumPy by hand"], network.bars, strict=True))
            bars = bars if harness.THREADS == 1 else {}  # they are set for one thread
            row = [harness.bar(result["Treadle"] / result[p], at_most=bars.get(p)) for p in peers]
            ratios.append([network.title, *row])
    harness.table([f"A step, {harness.THREADS} thread(s)", *result, *FLOORS], times)
    harness.table(["Treadle's time over that of", *peers], ratios)


if __name__ == "__main__":
    main(sys.argv[1:] or list(NETWORKS))
