"""The one seam between the loop and a framework."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from treadle import arrays
from treadle._engine.graph import Graph
from treadle._errors import ConfigError, TreadleError
from treadle._step.reports import config, context, examples_in, switched

if TYPE_CHECKING:  # for the annotations of `attach` and `trainer` alone
    from treadle._training.trainer import Trainer

Progress = Literal["untouched", "begun", "updated"]
_ROLES = {"weight": "weight", "kernel": "weight", "w": "weight", "bias": "bias", "b": "bias"}


@dataclass(frozen=True)
class Tag:
    """Describes a value inside the model, for `Updater.watch`.

    Args:
        path: The path of its module, such as "main/predictor/l1".
        role: "input", "output", "weight", "bias", "parameter" for any other parameter, or
            "tagged" for a value marked with `treadle.tag`.
        name: The name of the parameter, tag or argument.
        method: The module's method that was called, such as "forward".
        module: The module itself.

    Example:
        >>> updater = tiny_trainer().updater
        >>> with updater.watch(lambda tag: tag.role == "bias") as found:
        ...     pass
        >>> found[0][0]
        Tag(path='main', role='bias', name='bias', method=None)
    """

    path: str
    role: str
    name: str
    method: str | None = None
    module: Any = field(default=None, compare=False, repr=False)


@dataclass(eq=False)
class _Watcher:
    filter: Callable[[Tag], bool]
    isolation: int
    found: list[tuple[Tag, Any]] = field(default_factory=list)

    def offer(self, tag: Tag, value: Any) -> None:
        if self.isolation == context.isolation and self.filter(tag):
            self.found.append((tag, arrays.copy(value)))


def _parts_of(trainer: Trainer) -> Any:
    return trainer._parts  # noqa: SLF001 (`attach` is public, and hands over nothing but the trainer)


class Updater:
    """Takes one training step. It is all that the trainer knows of your model and framework.

    Each engine has ready-made updaters. To write your own, subclass this one and define `update`.
    You need not call `__init__`. The other methods are optional, and plugins use those you define.

    Parameters are named by paths such as "main/predictor/l1/weight". An array that an updater
    returns is not a copy, so it is valid only until the next step.

    Attributes:
        batches_per_step: The number of batches in a step. Above 1, `update` gets a list of that
            many batches, or fewer at the end of an epoch.
        trainer: The trainer, once a run has begun.
        treadle_ignore: The names of attributes that should not be saved or restored. Any class
            or instance may have this attribute.

    Example:
        >>> class Mean(Updater):
        ...     estimate = 0.0
        ...
        ...     def update(self, batch):
        ...         error = batch - self.estimate
        ...         self.estimate += 0.5 * error
        ...         report({"loss": error**2})
        >>> Trainer(updater := Mean(), [4.0], "2 epochs").run()
        >>> updater.estimate
        3.0
    """

    batches_per_step: int = 1
    trainer: Trainer | None = None
    treadle_ignore: Sequence[str] = ("trainer", "_watchers", "_paths", "_taps", "update")
    _watchers: tuple[_Watcher, ...] = ()
    _paths: Mapping[int, tuple[str, Any]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if setter := vars(cls).get("set_hyperparameter"):
            # So that two plugins driving one hyperparameter are caught with any updater.
            @functools.wraps(setter)
            def claiming(self: Updater, name: str, value: Any) -> None:
                if self.trainer is not None:
                    _parts_of(self.trainer).position.claim("hyperparameter", name)
                setter(self, name, value)

            cls.set_hyperparameter = claiming  # type: ignore[method-assign]

    def update(self, batch: Any) -> None:
        """Take one training step, and `report` its loss and any other values.

        Args:
            batch: The batch, or a list of batches if `batches_per_step` is above 1.
        """
        raise self._lacks("update")

    # What a subclass may offer.

    def evaluate(self, batch: Any) -> None:
        """Report one batch's values without updating. `trainer.isolated()` sets evaluation mode.

        Args:
            batch: The batch.
        """
        raise self._lacks("evaluate")

    def predict(self, batch: Any) -> Any:
        """Return the model's outputs for a batch: an array, or a dict or tuple of arrays.

        Each array has one row per example. A list, such as one of texts, has one item per example.

        Args:
            batch: The batch, with or without labels.
        """
        raise self._lacks("predict")

    def evaluating(
        self, stream: str, *, predicting: bool = False
    ) -> AbstractContextManager[Mapping[str, Any]]:
        """Return a block that surrounds one pass over a stream of `eval_data`.

        The block gives a mapping. After the block, it holds the updater's own scores for the pass.

        Args:
            stream: The stream's name.
            predicting: Whether the pass calls `predict` instead of `evaluate`.
        """
        return nullcontext({})

    def parameters(self) -> dict[str, Any]:
        """Return the trainable parameters by name, detached. A shared parameter appears once."""
        raise self._lacks("parameters")

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Copy new values into parameters.

        Args:
            values: The engine's or NumPy's arrays, by parameter name.
        """
        raise self._lacks("set_parameters")

    def gradients(self) -> dict[str, Any]:
        """Return this step's gradients by parameter name. Call it in a gradient hook."""
        raise self._lacks("gradients")

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        """Replace some of this step's gradients. Call it in `transform_gradients`.

        Args:
            values: The new gradients, by parameter name.
        """
        raise self._lacks("set_gradients")

    def recompute_gradients(self) -> None:
        """Compute this step's gradients again at the current weights, in `transform_gradients`.

        The second pass makes the same random draws as the first, and changes only the gradients.
        To support this in your own updater, call `repeatable` before each forward pass, and
        override this method with one that calls `super()`.
        """
        if self.trainer is None:
            raise TreadleError("recompute_gradients() can only be called in transform_gradients")
        with (
            switched(context, report=None, isolation=context.isolation + 1),
            switched(config, keep_graph_on_report=False),
        ):
            _parts_of(self.trainer).repeat.again()

    def freeze(self, names: str | Iterable[str]) -> None:
        """Stop training some parameters. Their optimizer state is kept as it is.

        Args:
            names: Parameter names, module paths or globs.

        Example:
            >>> updater = tiny_trainer().updater
            >>> updater.freeze("*/bias")
            >>> list(updater.parameters())
            ['main/weight']
        """
        raise self._lacks("freeze")

    def unfreeze(self, names: str | Iterable[str]) -> None:
        """Train frozen parameters again.

        Args:
            names: Parameter names, module paths or globs.
        """
        raise self._lacks("unfreeze")

    def hyperparameters(self) -> dict[str, Any]:
        """Return the hyperparameters: the learning rate is "lr", or "NAME/lr" per optimizer."""
        raise self._lacks("hyperparameters")

    def set_hyperparameter(self, name: str, value: Any) -> None:
        """Change a hyperparameter. It is an error for two plugins to set one in the same step.

        Args:
            name: A key of `hyperparameters()`.
            value: The new value.
        """
        raise self._lacks("set_hyperparameter")

    def graph(self, value: Any) -> Graph:
        """Return the graph that computed a reported value. Call it before the iteration ends.

        Args:
            value: A value, or a list of values, reported under `config.keep_graph_on_report`.
        """
        raise self._lacks("graph")

    def state_dict(self) -> dict[str, Any]:
        """Return the updater's state, as nested plain values and arrays, which are not copies.

        Its "model" entry is a flat dict of weights and buffers, under the framework's own names.
        """
        return {"model": self.parameters()} if self.implements("set_parameters") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in a saved state. If it does not fit, the error names the path that differs.

        Args:
            state: What `state_dict` returned, or a dict with only its "model" entry.
        """
        if "model" in state:
            self.set_parameters(state["model"])

    def state_roots(self) -> Mapping[str, Any]:
        """Return the user's objects in this updater, by path, to be searched for changes."""
        return {}

    def state_holds(self) -> Iterable[object]:
        """Return the arrays and objects that `state_dict` saves, so that none is saved twice."""
        return self.parameters().values() if self.implements("set_parameters") else ()

    def frozen(self) -> Sequence[str]:
        """Return the keys of `state_dict()["model"]` that training never changes."""
        return ()

    def modules(self) -> Mapping[str, Any]:
        """Return every module of the model by its path, parents first."""
        return {}

    def attach(self, trainer: Trainer) -> None:
        """Prepare for a run. It is called before any hook, so it may set `world` or add plugins.

        Args:
            trainer: The trainer.
        """
        self.trainer = trainer

    def begin(self) -> None:
        """Make all ranks' weights agree. It is called after a restore, before `before_training`."""

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Callable[[], Progress]]:
        """Return a block that surrounds the body of a loop over `trainer.steps()`.

        The block gives a function that says how far the body has come: "untouched", "begun" or
        "updated". It is asked after a `break`. The default sees only calls of `update`. If there
        is no such method, every body counts as an update.

        Args:
            batch: The batch that the body is given.
        """
        progress: Progress = "untouched" if self.implements("update") else "updated"
        update, own = self.update, vars(self).get("update")

        def noted(batch: Any) -> None:
            nonlocal progress
            progress = "begun"
            update(batch)
            progress = "updated"

        vars(self)["update"] = noted
        try:
            yield lambda: progress
        finally:
            vars(self).update(update=own) if own else vars(self).pop("update")

    def end_epoch(self) -> None:
        """React to the end of an epoch. It is called once the epoch's last row is complete."""

    def isolated(self) -> AbstractContextManager[Any]:
        """Return a block that puts the model in evaluation mode, for `trainer.isolated()`."""
        return nullcontext()

    def tapped(self) -> AbstractContextManager[Any]:
        """Return a block in which inner values are passed to `offer`. It is open during `watch`.

        The default passes on values marked with `treadle.tag`. An engine adds the inputs and
        outputs of modules.
        """
        return switched(context, tag=lambda x, name: self.offer(Tag("main", "tagged", name), x))

    # What plugins and the core call.

    def implements(self, method: str) -> bool:
        """Return whether this updater defines an optional method.

        Args:
            method: The method's name, such as "gradients".
        """
        return getattr(type(self), method) is not getattr(Updater, method) or method in vars(self)

    def path_of(self, observer: Any) -> str:
        """Return a module's path, or "main" for an object that is not in `modules()`.

        Args:
            observer: The module.
        """
        path, module = self._paths.get(id(observer), ("main", None))
        if module is not observer:
            self._paths = {id(m): (p, m) for p, m in reversed(list(self.modules().items()))}
            path, _ = self._paths.get(id(observer), ("main", None))
        return path

    @contextmanager
    def watch(self, filter: Callable[[Tag], bool]) -> Iterator[list[tuple[Tag, Any]]]:
        """Collect copies of values from inside the model, during a `with` block.

        The block gives a list of `(tag, value)` pairs. Parameters are added when the block ends.

        Args:
            filter: Takes a value's `Tag`, and returns whether to collect the value.
        """
        watcher = _Watcher(filter, context.isolation)
        if not self._watchers:
            self._taps = ExitStack()
            self._taps.enter_context(self.tapped())
        self._watchers += (watcher,)
        try:
            yield watcher.found
        finally:
            self._watchers = tuple(other for other in self._watchers if other is not watcher)
            if not self._watchers:
                vars(self).pop("_taps").close()
        if self.implements("parameters"):
            modules = self.modules()
            for key, value in self.parameters().items():
                path, _, name = key.rpartition("/")
                role = _ROLES.get(name, "parameter")
                watcher.offer(Tag(path, role, name, None, modules.get(path)), value)

    # What a subclass's `update` calls.

    def offer(self, tag: Tag, value: Any) -> None:
        """Pass a value from inside the model to every open `watch` block.

        Args:
            tag: What the value is.
            value: The array.
        """
        for watcher in self._watchers:
            watcher.offer(tag, value)

    def micro_batches(self, batch: Any) -> Iterator[tuple[Any, int]]:
        """Iterate over the batches of a step, each with its number of examples.

        Values reported in the loop are weighted by that number. It is 0 for the filler batch that
        a rank gets when the end of an epoch has no examples left for it.

        Args:
            batch: What `update` was given.
        """
        parts, total = self.trainer and _parts_of(self.trainer), 0
        collector = parts and parts.collector
        pooled = self.batches_per_step > 1 or context.world.size > 1
        by_count = pooled and not callable(getattr(self, "_weight", None))
        for part in batch if self.batches_per_step > 1 else (batch,):
            examples = examples_in(part)
            total += examples
            if parts and by_count and examples:
                parts.tally.see(part, "", parts.feed.data)
            if collector:
                collector.weight = examples
            yield part, examples
        if collector:
            collector.weight = total

    def _keep_changes(self) -> None:
        """Keep what the current evaluation changes in the model, instead of restoring it."""
        if self.trainer is not None:
            _parts_of(self.trainer).memory.kept += 1

    def repeatable(
        self,
        compute: Callable[[], object] | None,
        weights: Iterable[object] | None = None,
        *,
        pure: bool = False,
    ) -> None:
        """Tell `recompute_gradients` how to repeat the forward pass that is about to run.

        Args:
            compute: Replaces the gradients with new ones from the step's batch, averaged over
                ranks. None means that this step cannot be repeated.
            weights: The arrays that are parameters, frozen ones included, and not copies of them.
                The default is `parameters()`. Everything else that the pass changes is restored.
            pure: True if the pass changes nothing and draws from no generator. Nothing is
                copied then.
        """
        if self.trainer is not None and self.trainer.hook.transform_gradients:
            weights = self.parameters().values() if weights is None and not pure else weights
            _parts_of(self.trainer).repeat.begin(compute, None if pure else weights)

    @property
    def has_gradient_hooks(self) -> bool:
        """Whether any plugin implements `transform_gradients` or `before_update`."""
        hook = self.trainer and self.trainer.hook
        return bool(hook and (hook.transform_gradients or hook.before_update))

    def gradient_hooks(self) -> bool:
        """Run the gradient hooks, and return False if the update should be skipped.

        Call it in `update`, once the loss is reported and the gradients are ready.
        """
        return self.trainer is None or bool(_parts_of(self.trainer).gradient_hooks())

    def _lacks(self, method: str) -> ConfigError:
        return ConfigError(f"the updater {type(self).__name__} has no {method}(): define it")
