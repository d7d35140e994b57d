"""A training step on PyTorch and JAX: by hand, and under Treadle, Lightning, Ignite and Keras.

The network is 64-64-10 with ReLU, cross-entropy and Adam, on batches of 32 in float32. It is so
small that a step is nearly all overhead, which is the hardest case for a trainer. Everyone gets
the same ready-made batches, 200 to an epoch, and averages the loss over each epoch: Treadle with
its `monitor` plugin and log file, the loops by hand by keeping each step's loss where it is and
reading them all at the epoch's end. Progress bars, checkpoints and the peers' loggers are off.

Whole epochs are timed, from the end of one to the end of the next, so that nobody pays for
starting up or compiling. The contenders take turns, and the figure is the median epoch. The JAX
loop is one jitted call with donated buffers, which waits for the device only at an epoch's end.
Keras runs on each backend in a process of its own, as it can load only one.
"""

import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import harness

# isort: split
import numpy as np

import treadle
from treadle_monitoring import TrainingDataMonitoring

STEPS, EPOCHS, LR = 200, 3, 1e-3
RANDOM = np.random.default_rng(0)
BATCHES = [
    (RANDOM.normal(size=(32, 64)).astype("float32"), RANDOM.integers(10, size=32, dtype="int32"))
    for _ in range(STEPS)
]
Lap = Callable[[], None]


def contender(train: Callable[[Lap], object]) -> Callable[[], float]:
    """Seconds a step, for a function that trains for `EPOCHS` and calls a lap after each."""

    def run() -> float:
        laps: list[float] = []
        train(lambda: laps.append(harness.clock()))
        assert len(laps) == EPOCHS
        return statistics.median(b - a for a, b in itertools.pairwise(laps)) / STEPS

    return run


def with_treadle(updater: treadle.Updater, data: list[Any], lap: Lap) -> None:
    class Laps:
        @treadle.hookimpl
        def on_log(self) -> None:
            lap()

    with tempfile.TemporaryDirectory() as out:
        plugins = [TrainingDataMonitoring(trigger="1 epoch"), Laps()]
        treadle.Trainer(updater, data, (EPOCHS, "epoch"), out=out, plugins=plugins).run()


def with_keras(data: list[Any]) -> Callable[[Lap], object]:
    import keras

    layers = [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(LR), loss)

    def train(lap: Lap) -> None:
        laps = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: lap())
        batches = (batch for batch in itertools.cycle(data))
        options = {"steps_per_epoch": STEPS, "shuffle": False, "verbose": 0}
        model.fit(batches, epochs=EPOCHS, callbacks=[laps], **options)

    return train


def on_torch() -> tuple[dict[str, Callable[[Lap], object]], dict[str, Callable[[Lap], object]]]:
    import lightning
    import torch
    from ignite.engine import Events, create_supervised_trainer
    from ignite.metrics import Average
    from torch.nn.functional import cross_entropy

    from treadle_torch import StandardUpdater

    torch.set_num_threads(harness.THREADS)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    data = [(torch.tensor(x), torch.tensor(y).long()) for x, y in BATCHES]

    def parts() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        return model, torch.optim.Adam(model.parameters(), LR)

    def by_hand(lap: Lap) -> None:
        model, optimizer = parts()
        for _ in range(EPOCHS):
            losses = []
            for x, y in data:
                loss = cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            torch.stack(losses).mean().item()
            lap()

    def with_ignite(lap: Lap) -> None:
        engine = create_supervised_trainer(*parts(), cross_entropy)
        Average().attach(engine, "loss")
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: lap())
        engine.run(data, EPOCHS)

    def with_lightning(lap: Lap) -> None:
        model, optimizer = parts()

        class Module(lightning.LightningModule):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def training_step(self, batch: Any, index: int) -> torch.Tensor:
                loss = cross_entropy(self.model(batch[0]), batch[1])
                self.log("loss", loss, on_step=False, on_epoch=True, batch_size=32)
                return loss

            def on_train_epoch_end(self) -> None:
                lap()

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return optimizer

        class Batches:  # Lightning would take a list for several loaders
            __iter__, __len__ = data.__iter__, data.__len__

        off = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=EPOCHS, **dict.fromkeys(off, False)
        )
        trainer.fit(Module(), Batches())

    return {
        "by hand": by_hand,
        "Treadle": lambda lap: with_treadle(StandardUpdater(*parts(), cross_entropy), data, lap),
        "Ignite": with_ignite,
    }, {"Lightning": with_lightning, "Keras": with_keras(data)}


def on_jax() -> tuple[dict[str, Callable[[Lap], object]], dict[str, Callable[[Lap], object]]]:
    import jax
    import jax.numpy as jnp
    import optax

    from treadle_jax import StandardUpdater

    optimizer = optax.adam(LR)
    weights = [RANDOM.normal(0, 0.125, (64, size)).astype("float32") for size in (64, 10)]
    initial = [{"w": w, "b": np.zeros_like(w[0])} for w in weights]

    def loss(params: Any, batch: Any, key: Any = None) -> jax.Array:
        hidden = jax.nn.relu(batch[0] @ params[0]["w"] + params[0]["b"])
        logits = hidden @ params[1]["w"] + params[1]["b"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def one_step(params: Any, state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    step = jax.jit(one_step, donate_argnums=(0, 1))

    def by_hand(lap: Lap) -> None:
        params = jax.tree.map(jnp.array, initial)
        state = optimizer.init(params)
        for _ in range(EPOCHS):
            losses = []
            for batch in BATCHES:
                params, state, value = step(params, state, batch)
                losses.append(value)
            np.mean([np.asarray(value) for value in losses])
            lap()

    updater = StandardUpdater(loss, initial, optimizer)
    start = jax.tree.map(treadle.arrays.copy, updater.state_dict())

    def ours(lap: Lap) -> None:
        updater.load_state_dict(start)  # rather than a new one, which would compile again
        with_treadle(updater, BATCHES, lap)

    return {"by hand": by_hand, "Treadle": ours}, {"Keras": with_keras(BATCHES)}


def main(framework: str) -> None:
    harness.pin()
    warnings.simplefilter("ignore")  # the peers' advice on loaders
    os.environ["KERAS_BACKEND"] = framework
    title, limit, make = {"torch": ("PyTorch", 1.12, on_torch), "jax": ("JAX", 1.25, on_jax)}[
        framework
    ]
    close, peers = ({name: contender(f) for name, f in group.items()} for group in make())
    # The close race needs many rounds, and the slow peers can afford few.
    times = harness.race(close, rounds=15)
    others = harness.race({"by hand": close["by hand"], **peers}, rounds=5)
    bars = {"Treadle": limit}
    rows = [
        (name, harness.seconds(time), harness.bar(time / times["by hand"], at_most=bars.get(name)))
        for name, time in times.items()
    ]
    rows += [
        (name, harness.seconds(others[name]), harness.bar(others[name] / others["by hand"]))
        for name in peers
    ]
    harness.table([title, "A step", "Against the loop by hand"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        for framework in ("torch", "jax"):
            subprocess.run([sys.executable, __file__, framework], check=True)
