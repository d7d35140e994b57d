"""A whole training run that needs no engine."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import treadle
from treadle._plugins.specs import CORE

_WEIGHT, _BIAS = "main/weight", "main/bias"


class TinyUpdater(treadle.Updater):
    """A small updater for tests: linear regression on 3 features, with dropout and momentum.

    It has the optional `Updater` methods that plugins use, and needs no engine. Its first weights
    are fixed, and its dropout draws from NumPy's global generator. It reports `main/loss`, and
    tags `prediction`.

    Attributes:
        losses: The loss of each step so far.

    Example:
        >>> updater = TinyUpdater()
        >>> updater.update((np.zeros((2, 3)), np.ones(2)))
        >>> updater.losses
        [1.0]
    """

    treadle_ignore = ("_gradients", "_frozen")

    def __init__(self) -> None:
        self._parameters = {_WEIGHT: np.array([0.5, -0.5, 0.25]), _BIAS: np.zeros(1)}
        self._velocities = {name: np.zeros_like(p) for name, p in self._parameters.items()}
        self._gradients: dict[str, Any] = {}
        self._frozen: set[str] = set()
        self._hyperparameters = {"lr": 0.05, "momentum": 0.5}
        self.losses: list[float] = []

    def _forward(self, batch: Any) -> tuple[Any, Any, float]:
        x, y = batch
        if treadle.config.train:
            x = x * (np.random.random(x.shape) > 0.2) / 0.8
        prediction = x @ self._parameters[_WEIGHT] + self._parameters[_BIAS]
        error = treadle.tag(prediction, "prediction") - y
        loss = float(np.mean(error**2))
        treadle.report({"loss": loss})
        return x, error, loss

    def _differentiate(self, batch: Any) -> float:
        x, error, loss = self._forward(batch)
        self._gradients = {_WEIGHT: 2 * error @ x / len(x), _BIAS: 2 * error.mean(keepdims=True)}
        return loss

    def update(self, batch: Any) -> None:
        self.repeatable(lambda: self._differentiate(batch), self._parameters.values())
        self.losses.append(self._differentiate(batch))
        if self.gradient_hooks():
            for name, velocity in self._trained(self._velocities).items():
                velocity *= self._hyperparameters["momentum"]
                velocity += self._gradients[name]
                self._parameters[name] -= self._hyperparameters["lr"] * velocity

    def _trained(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in self._frozen}

    def recompute_gradients(self) -> None:
        super().recompute_gradients()

    def freeze(self, names: str | Iterable[str]) -> None:
        self._frozen.update(treadle.StepOptions.select(names, self._parameters))

    def unfreeze(self, names: str | Iterable[str]) -> None:
        self._frozen.difference_update(treadle.StepOptions.select(names, self._parameters))

    def evaluate(self, batch: Any) -> None:
        self._forward(batch)

    def parameters(self) -> dict[str, Any]:
        return self._trained(self._parameters)

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._parameters[name][...] = value

    def gradients(self) -> dict[str, Any]:
        return self._trained(self._gradients)

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        self._gradients.update(values)

    def hyperparameters(self) -> dict[str, Any]:
        return dict(self._hyperparameters)

    def set_hyperparameter(self, name: str, value: Any) -> None:
        if name not in self._hyperparameters:
            raise treadle.ConfigError.unknown("hyperparameter", name, self._hyperparameters)
        self._hyperparameters[name] = value

    def graph(self, value: Any) -> treadle.Graph:
        nodes = [
            treadle.Node("input", "x"),
            treadle.Node("parameter", _WEIGHT, (), (3,), "float64", "main"),
            treadle.Node("parameter", _BIAS, (), (1,), "float64", "main"),
            treadle.Node("operation", "SquaredError", (0, 1, 2), scope="main"),
            treadle.Node("value", "", (3,), (), "float64", "main"),
        ]
        return treadle.Graph(nodes, (4,) * (len(value) if isinstance(value, list) else 1))

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._parameters | self.parameters(),
            "velocities": dict(self._velocities),
            "hyperparameters": self.hyperparameters(),
        } | ({"frozen": sorted(self._frozen)} if self._frozen else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.set_parameters(state["model"])
        self._velocities |= {name: np.array(v) for name, v in state.get("velocities", {}).items()}
        self._hyperparameters.update(state.get("hyperparameters", {}))
        if "velocities" in state:
            self._frozen = set(state.get("frozen", ()))

    def state_holds(self) -> Iterable[object]:
        return self._parameters.values()


def tiny_trainer(
    budget: str | tuple[Any, str] | None = "3 epochs",
    *,
    out: str | os.PathLike[str] = "result",
    plugins: Iterable[Any] = (),
) -> treadle.Trainer:
    """Return a small trainer for testing plugins, with a `TinyUpdater` and "validation" data.

    An epoch has four shuffled batches, of which the last is short. You can also use this function
    in a config: `factory = "treadle.testing:tiny_trainer"`.

    Args:
        budget: How long to train.
        out: The run's folder.
        plugins: The plugins.

    Example:
        >>> trainer = tiny_trainer("2 epochs")
        >>> trainer.run()
        >>> trainer.iteration
        8
    """
    return trainer_of(TinyUpdater(), np.asarray, budget, out=out, plugins=plugins)


def trainer_of(
    updater: treadle.Updater,
    convert: Callable[[Any], Any],
    budget: Any = "3 epochs",
    **options: Any,
) -> treadle.Trainer:
    """`tiny_trainer` with another updater, and the arrays that `convert` makes of its data."""
    x = np.random.default_rng(0).normal(size=(19, 3))
    y = x @ [1.0, 2.0, -1.0] + 0.5
    return treadle.Trainer(
        updater,
        treadle.SerialIterator((convert(x[:14]), convert(y[:14])), 4, shuffle=True),
        budget,
        eval_data={"validation": treadle.SerialIterator((convert(x[14:]), convert(y[14:])), 3)},
        **options,
    )


class HookRecorder:
    """A plugin that records every call of the core's hooks.

    Attributes:
        calls: Each call so far, as the hook's name and the iteration.

    Example:
        >>> tiny_trainer(plugins=[recorder := HookRecorder()]).run()
        >>> recorder.calls[0], recorder.calls[-1]
        (('setup', 0), ('finalize', 12))
    """

    def __init__(self) -> None:
        self.calls: list[tuple[str, int]] = []


def _recording(hook: str) -> Any:
    def record(self: HookRecorder, trainer: treadle.Trainer) -> None:
        self.calls.append((hook, trainer.iteration))

    return treadle.hookimpl(record)


for _hook in CORE:
    setattr(HookRecorder, _hook, _recording(_hook))
