"""The NumPy engine's updaters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np

from treadle import (
    ConfigError,
    Graph,
    StepOptions,
    Trainer,
    Updater,
    arrays,
    config,
    intercept,
    report,
    using_config,
)

from . import _replicas, _taps
from ._arrays import Array
from ._context import ShapeError, no_grad, state
from ._graph import graph_of
from ._model import Model, Switches
from ._module import Classifier, Module, load
from ._optimizer import Optimizer
from ._own_loop import standing_in
from ._parameter import Parameter, is_sized, reseed, seed_of
from ._rules import joint_norm
from ._stale import check_fresh
from ._tape import Variable, next_order


def _with_model(update: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Wrap a subclass's `update`, so that modules know their paths and `step` knows the batch."""

    @functools.wraps(update)
    def wrapped(self: NumpyUpdater, batch: Any) -> None:
        model = self._model.current()
        if model.updating:  # a subclass calling its parent's, perhaps with another batch
            outer_batch, self._batch = self._batch, batch
            update(self, batch)
            self._batch = outer_batch
            return
        self._drawn_batch = batch if config.keep_graph_on_report else None
        outer, state.model, model.updating, self._batch = state.model, model, True, batch
        try:
            update(self, batch)
        finally:
            state.model, model.updating, self._batch = outer, False, None
            self._changed.clear()

    return wrapped


class NumpyUpdater(Updater):
    """The base class for a custom training step on the NumPy engine.

    Write `update(batch)`, and call `step` in it once for each optimizer.

    Args:
        modules: The modules, by name.
        optimizers: The optimizers. Each is named after the module that it trains, by name or path.
            A single optimizer with any other name trains all modules.
        accumulate: How many batches make one step. The step equals that of one batch of their total
            size, except for batch norm.
        weight: A function from a batch to the number that its loss is a mean over, such as its
            tokens. It weights the accumulated batches, the ranks and the reported loss. By default,
            the number of examples.
        clip_norm: A limit on the norm of all gradients together. It applies after plugins have seen
            them. `inf` means no limit.

    Example:
        >>> class Fit(NumpyUpdater):
        ...     def update(self, batch):
        ...         self.step("main", functions.squared_error(model(batch), 2 * batch))
        >>> model = Linear(1, bias=False)
        >>> updater = Fit({"main": model}, {"main": SGD(lr=0.5)})
        >>> treadle.Trainer(updater, [np.ones((1, 1))], "1 epoch").run()
        >>> round(model.weight.item(), 3)
        2.0
    """

    treadle_ignore: Sequence[str] = (
        *("_step_options", "_optimizers", "_model", "_batch", "_drawn_batch", "_stepping"),
        *("_averagers", "_proven", "_changed", "_attempts", "_plain", "_in_place", "_switches"),
    )

    def __init__(
        self,
        modules: Mapping[str, Module],
        optimizers: Mapping[str, Optimizer],
        *,
        accumulate: int = 1,
        weight: Callable[[Any], float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        _check_parts("modules", modules, Module)
        _check_parts("optimizers", optimizers, Optimizer)
        self._step_options = StepOptions(weight=weight, clip_norm=clip_norm)
        if len(set(map(id, optimizers.values()))) < len(optimizers):
            raise ConfigError("one optimizer is given under two names: make one for each")
        self._optimizers = dict(optimizers)
        self.batches_per_step = accumulate
        # Checkpoints name a generator in `weight` by its path through this attribute.
        self._weight = weight
        self._model = Model(modules).current()
        self._switches = Switches(self._model)
        for name in optimizers:
            if len(optimizers) > 1 and name not in self._model.modules:
                raise ConfigError(
                    f"the optimizer {name!r} has no module to train: name each optimizer after "
                    f"one of {', '.join(self._model.modules)}"
                )
        self._batch: Any = None
        self._drawn_batch: Any = None  # kept past its step, to name the graph's inputs
        self._stepping: dict[str, Parameter] | None = None
        self._averagers: dict[str, _replicas.Averager] = {}
        self._attempts = 0  # updates, skipped ones too
        # What a hand-written loop leaves may count towards its next update, so it is saved.
        self._left: dict[str, Array] = {}
        self._in_place, self._plain = self._left, False
        self._proven: set[str] = set()  # optimizers whose loss has reached a parameter
        self._changed: dict[int, tuple[int, str]] = {}  # in this update, while any is unproven

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update" in vars(cls):
            cls.update = _with_model(cls.update)  # type: ignore[method-assign, assignment]

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        """The optimizers by name, read-only."""
        return MappingProxyType(self._optimizers)

    def step(
        self, name: str, loss: Variable | Callable[[Any], Variable], *, retain_graph: bool = False
    ) -> bool:
        """Run the backward pass, the gradient hooks, clipping and one optimizer.

        Args:
            name: The optimizer's name.
            loss: A scalar, or a function from a batch to a scalar. A function is applied to each of
                the step's batches, and the gradients are accumulated.
            retain_graph: Keep the loss's graph, so that another step can use it.

        Returns:
            Whether the weights were updated. They are not if a plugin skips the update, or if the
            step's batches have zero weight.
        """
        if name not in self._optimizers:
            raise ConfigError.unknown("optimizer", name, self._optimizers)
        model, self._plain = self._model.current(), False

        def again() -> None:
            self._average(name, self._stepping or {}, self._backward(name, loss, retain_graph))

        self.repeatable(again if callable(loss) else None, model.parameters.values())
        return self._apply(name, self._backward(name, loss, retain_graph))

    def _backward(self, name: str, loss: Any, retain_graph: bool) -> float | None:
        """Leave new gradients, and return their total weight, or None if they are a mean."""
        for p in self._model.current().parameters.values():
            p.grad = None
        if self.batches_per_step > 1 or self._weight is not None or self._averagers:
            return self._accumulate(name, loss, retain_graph)
        value = loss(self._batch) if callable(loss) else loss
        self._checked(name, value).backward(retain_graph=retain_graph)
        return None

    def _average(self, name: str, parameters: Mapping[str, Parameter], total: float | None) -> bool:
        """Turn those into the mean over all ranks. False means that nothing has any weight."""
        if self._averagers:
            assert total is not None
            total = self._averagers[name].average(self._model, parameters, total)
        elif total:
            _scale(parameters, 1 / total)
        return total != 0

    def _apply(self, name: str, total: float | None, chosen: set[int] | None = None) -> bool:
        """Step on gradients that are sums of that total weight, or with None, their mean."""
        model, self._attempts = self._model.current(), self._attempts + 1
        parameters = model.under(name if name in model.modules and chosen is None else "")
        if chosen is not None:
            parameters = {path: p for path, p in parameters.items() if id(p) in chosen}
        if not self._average(name, parameters, total):
            return False
        self._stepping = parameters
        try:
            if not self.gradient_hooks():
                return False
        finally:
            self._stepping = None
        if (limit := self._step_options.clip_norm) is not None:
            norm = joint_norm(p.grad for p in parameters.values() if p.grad is not None)
            if norm > limit:
                _scale(parameters, limit / norm)
        optimizer = self._optimizers[name]
        type(optimizer).update(optimizer, parameters)  # not a hand-written loop's stand-in
        if model.updating and len(self._proven) < len(self._optimizers):
            order, moved = next_order(), parameters.items()
            self._changed |= {id(p.data): (order, n) for n, p in moved if p.grad is not None}
        return True

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Callable[[], Any]]:
        model, attempts, order = self._model.current(), self._attempts, next_order()

        def progress() -> str:
            if self._attempts > attempts:
                return "updated"
            return "untouched" if next_order() == order - 1 else "begun"

        for path, gradient in self._left.items() if self._left is not self._in_place else ():
            model.parameters[path].grad = gradient
        self._drawn_batch, self._plain = batch if config.keep_graph_on_report else None, True
        outer, state.model, model.updating, self._batch = state.model, model, True, batch
        try:
            with standing_in(self._optimizers, self._plain_update):
                yield progress
        finally:
            state.model, model.updating, self._batch = outer, False, None
            self._changed.clear()
        left = model.parameters.items() if self._plain else ()
        self._left = self._in_place = {path: p.grad for path, p in left if p.grad is not None}

    def _plain_update(self, name: str, given: Module | Mapping[str, Parameter]) -> None:
        """`optimizer.update(given)` in a hand-written loop, whose gradients are a batch's mean."""
        chosen = given.parameters() if isinstance(given, Module) else given
        if unknown := [path for path, p in chosen.items() if not self._model.path_of(p)]:
            raise ConfigError(f"{unknown[0]} is in none of the modules that the updater was given")
        total = None
        if self._averagers:
            weigh, parts = self._step_options.weigh, self.micro_batches(self._batch)
            total = sum(n and (n if (w := weigh(part)) is None else w) for part, n in parts)
            _scale(chosen, total)
        self._apply(name, total, set(map(id, chosen.values())))

    def _accumulate(self, name: str, loss: Any, retain_graph: bool) -> float:
        """Leave the sum of the weighted gradients, and return the sum of the weights."""
        total = 0.0
        for part, examples in self.micro_batches(self._batch):
            weight = self._step_options.weigh(part) if examples else None
            weight = examples if weight is None else weight
            total += weight
            if callable(loss):
                self._add(name, loss(part), weight, retain_graph)
        if not callable(loss):
            self._add(name, loss, total, retain_graph)
        return total

    def _add(self, name: str, loss: Variable, weight: float, retain_graph: bool) -> None:
        if weight:  # a mean over nothing may be NaN
            self._checked(name, loss).backward(
                np.full(loss.shape, weight), retain_graph=retain_graph
            )

    def _checked(self, name: str, loss: Any) -> Variable:
        _check_loss(loss)
        if name not in self._proven:
            if not loss.requires_grad and self._model.current().parameters:
                raise ConfigError(
                    "the loss depends on no trainable parameter: they are all frozen, or the "
                    "graph is cut by no_grad(), detach() or .data"
                )
            if self._changed:
                check_fresh(name, loss, self._model.under(name), self._changed)
            self._proven.add(name)
        return loss  # type: ignore[no-any-return]

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        self._switches.first()

    def begin(self) -> None:
        self._averagers = {}
        if self.trainer is not None and (world := self.trainer.world).size > 1:
            _replicas.broadcast(self._model, world)
            self._averagers = {name: _replicas.Averager(world) for name in self._optimizers}

    def modules(self) -> Mapping[str, Any]:
        return self._model.current().modules

    def path_of(self, observer: Any) -> str:
        return self._model.path_of(observer) or "main"

    def parameters(self) -> dict[str, Array]:
        """Return the arrays of the trainable parameters, by name.

        A parameter that takes its size from its input appears once it has been used or loaded.
        """
        every = self._model.current().parameters
        return {name: p.data for name, p in every.items() if p.requires_grad and is_sized(p)}

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        load(self._model.current().values, values, partial=True)

    def recompute_gradients(self) -> None:
        super().recompute_gradients()

    def freeze(self, names: str | Iterable[str]) -> None:
        self._switches.switch(names, trains=False)

    def unfreeze(self, names: str | Iterable[str]) -> None:
        self._switches.switch(names, trains=True)

    def gradients(self) -> dict[str, Array]:
        every = self._model.current().parameters if self._stepping is None else self._stepping
        return {name: p.grad for name, p in every.items() if p.grad is not None}

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        every = self._model.current().parameters if self._stepping is None else self._stepping
        for name, value in values.items():
            if name not in every:
                raise ConfigError.unknown("parameter", name, every)
            if np.shape(value) != every[name].shape:
                raise ShapeError(
                    f"{name} has shape {every[name].shape}, but the gradient given for it has "
                    f"shape {np.shape(value)}"
                )
            if every[name].requires_grad:
                every[name].grad = np.array(value, every[name].dtype)

    def _knobs(self) -> dict[str, dict[str, float]]:
        return {name: each.hyperparameters() for name, each in self._optimizers.items()}

    def hyperparameters(self) -> dict[str, float]:
        return StepOptions.hyperparameters(self._knobs())

    def set_hyperparameter(self, name: str, value: Any) -> None:
        optimizer, key = StepOptions.locate(name, self._knobs())
        self._optimizers[optimizer].set_hyperparameter(key, value)

    def graph(self, value: Any) -> Graph:
        values = value if isinstance(value, list | tuple) else [value]
        return graph_of(values, self._model, self._drawn_batch)

    def _saved(self) -> dict[str, Parameter]:
        """A lone module's values go by its own paths, so that it can load them by itself."""
        model = self._model.current()
        prefix = f"{next(iter(model.roots))}/" if len(model.roots) == 1 else ""
        return {path.removeprefix(prefix): p for path, p in model.values.items()}

    def state_dict(self) -> dict[str, Any]:
        saved = self._saved()
        return {
            "model": {name: p.data for name, p in saved.items() if is_sized(p)},
            "seeds": {name: seed_of(p) for name, p in saved.items() if not is_sized(p)},
            "optimizers": {name: each.state_dict() for name, each in self._optimizers.items()},
        } | ({"switched": changed} if (changed := self._switches.changed()) else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, seeds = self._saved(), state.get("seeds", {})
        if set(state.get("optimizers", self._optimizers)) != set(self._optimizers):
            raise ConfigError(
                f"the saved optimizers are {', '.join(state['optimizers'])}, but this updater's "
                f"are {', '.join(self._optimizers)}; use the same ones, or load only the weights"
            )
        for name, value in state["model"].items() if "optimizers" in state else ():
            # Weights alone are converted, but a resume in another precision would not be exact.
            if name in saved and is_sized(saved[name]) and saved[name].dtype != value.dtype:
                raise ConfigError(
                    f"{name} is {saved[name].dtype}, but was saved as {value.dtype}; build the "
                    "model as it was, or load only the weights"
                )
        load({n: p for n, p in saved.items() if n not in seeds}, state["model"], partial=False)
        for name in seeds.keys() & saved.keys():
            reseed(saved[name], int(seeds[name]))
        for name, own in state.get("optimizers", {}).items():
            self._optimizers[name].load_state_dict(own)
        if "optimizers" in state:
            self._switches.restore(state.get("switched", {}))

    def state_roots(self) -> dict[str, Any]:
        modules = {f"modules/{path}": module for path, module in self.modules().items()}
        return modules | {f"optimizers/{name}": each for name, each in self._optimizers.items()}

    def state_holds(self) -> list[object]:
        return [*self.state_roots().values(), *self._saved().values()]

    def frozen(self) -> Sequence[str]:
        # Only what has been frozen from the start is sure to come out of the factory again.
        every, changed = self._model.current().parameters, self._switches.changed()
        fixed = {id(p) for name, p in every.items() if not (p.requires_grad or name in changed)}
        return [name for name, p in self._saved().items() if id(p) in fixed and is_sized(p)]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        outer, model = state.model, self._model.current()
        state.model, updating, model.updating = model, model.updating, False
        try:
            yield
        finally:
            state.model, model.updating = outer, updating

    def tapped(self) -> AbstractContextManager[Any]:
        return _taps.tapped(self._model, self.offer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_averagers": {}, "_drawn_batch": None}


class StandardUpdater(NumpyUpdater):
    """Train a model that returns its own loss. The loss is reported as `main/loss`.

    A tuple or a list of arrays is passed as `model(*batch)`, a dict as `model(**batch)`, and any
    other batch as `model(batch)`.

    Args:
        model: A module that returns a scalar loss, such as a `Classifier`. It may also return a
            dict with a `loss`, whose other scalars are reported too.
        optimizer: The optimizer, such as `Adam()`.
        accumulate: How many batches make one step. The step equals that of one batch of their total
            size, except for batch norm.
        weight: A function from a batch to the number that its loss is a mean over, such as its
            tokens. It weights the accumulated batches, the ranks and the reported loss. By default,
            the number of examples.
        clip_norm: A limit on the norm of all gradients together. It applies after plugins have seen
            them. `inf` means no limit.

    Example:
        >>> model, x, y = Classifier(Linear(2)), np.eye(2), np.array([1, 0])
        >>> treadle.Trainer(StandardUpdater(model, SGD(lr=1.0)), [(x, y)], "20 epochs").run()
        >>> model.predictor(x).argmax(1).data
        array([1, 0])
    """

    treadle_ignore = ("_fields",)
    _fields: int | None = None  # of a training batch

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        *,
        accumulate: int = 1,
        weight: Callable[[Any], float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        self._main = model
        modules, optimizers = {"main": model}, {"main": optimizer}
        super().__init__(
            modules, optimizers, accumulate=accumulate, weight=weight, clip_norm=clip_norm
        )

    @property
    def model(self) -> Module:
        """The model, read-only."""
        return self._main

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, read-only."""
        return self._optimizers["main"]

    def update(self, batch: Any) -> None:
        self.step("main", self._loss)

    def evaluate(self, batch: Any) -> None:
        with no_grad():
            self._loss(batch)

    def predict(self, batch: Any) -> Any:
        """Return the model's outputs for a batch, in evaluation mode.

        For a `Classifier`, these are its scores. For another model, they are the value that it tags
        as `"output"`, or else its result.

        Args:
            batch: The batch. For a `Classifier`, it does not need labels.
        """
        model, tagged = self._main, {}
        with (
            no_grad(),
            self.isolated(),
            using_config("train", False),
            intercept(report=lambda *_: None, tag=lambda x, name: tagged.update({name: x})),
        ):
            if isinstance(model, Classifier):
                model, batch = model.predictor, self._without_labels(batch)  # type: ignore[assignment]
            result = _call(model, batch)
        return arrays.map_fields(arrays.detach, tagged.get("output", result))

    def _without_labels(self, batch: Any) -> Any:
        """A batch has them if it has as many fields as one for training."""
        if not isinstance(batch, tuple | list) or len(batch) == 1:
            return batch
        if self._fields is None and self.trainer and not isinstance(self.trainer.data, Iterator):
            with self.trainer.isolated():
                self._fields = len(next(iter(self.trainer.data)))
        return batch[: (self._fields or len(batch)) - 1]

    def _loss(self, batch: Any) -> Variable:
        loss = _call(self._main, batch)
        weight = self._step_options.weigh(batch)
        if loss.__class__ is not Variable and isinstance(loss, Mapping):
            loss = _unpacked(loss, counts=weight != 0)
        _check_loss(loss)
        if weight != 0:
            report({"loss": loss.reshape(()) if loss.data.ndim else loss}, "main", weight)
        return loss  # type: ignore[no-any-return]


def _call(model: Callable[..., Any], batch: Any) -> Any:
    if isinstance(batch, tuple) or (
        isinstance(batch, list) and all(hasattr(part, "shape") for part in batch)
    ):
        return model(*batch)
    return model(**batch) if isinstance(batch, Mapping) else model(batch)


def _check_parts(what: str, parts: Any, kind: type) -> None:
    if not isinstance(parts, Mapping) or not parts:
        raise ConfigError(f'{what} must be a dict with at least one entry, as in {{"main": ...}}')
    for name, part in parts.items():
        if not isinstance(part, kind):
            got = f"the class {part.__name__}" if isinstance(part, type) else type(part).__name__
            raise ConfigError(
                f"the {what[:-1]} {name!r} must be an instance of treadle_numpy.{kind.__name__}, "
                f"but is {got}"
            )


def _unpacked(result: Mapping[str, Any], counts: bool) -> Any:
    if "loss" not in result:
        raise ConfigError(f"the model returned {list(result)} and no 'loss'")
    for key, value in result.items() if counts else ():  # a mean over nothing is NaN
        if key != "loss" and (isinstance(value, int | float) or getattr(value, "ndim", None) == 0):
            report({key: value}, "main")
    return result["loss"]


def _check_loss(loss: Any) -> None:
    if loss is None:
        raise ConfigError("the model returned no loss (None): end its forward with `return loss`")
    if not isinstance(loss, Variable):
        raise ConfigError(
            f"the loss must be a scalar Variable, but is a {type(loss).__name__}; return just the "
            "loss, computed with treadle_numpy.functions, and report() anything else"
        )
    if loss.data.size != 1:
        raise ConfigError(
            f"the loss must be a scalar, but has shape {loss.shape}; take its mean(), or wrap a "
            "model that gives scores in Classifier"
        )


def _scale(parameters: Mapping[str, Parameter], factor: float) -> None:
    for p in parameters.values():
        if p.grad is not None:
            p.grad *= factor
