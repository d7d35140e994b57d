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
    """What an inner value is.

    `path` is its module's ("main/predictor/l1"). `role` is "input", "output", "tagged" (by
    `treadle.tag`), "weight", "bias" or, for any other parameter, "parameter". `name` is the
    parameter's, the tag's or the argument's; `method` is the one applied, such as "forward".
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
    """A subclass needs only `update`, and need not call `__init__`.

    An array that an updater hands out is valid until the next step. Names are paths that begin
    with the top module's name: "main/predictor/l1/weight".
    """

    #: Above 1, `update` gets a list of that many batches, or fewer at an epoch's end.
    batches_per_step: int = 1
    trainer: Trainer | None = None
    #: Attributes that are neither saved nor put back. Any class or instance may have this.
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
        """Take one step, and `report` what there is to see."""
        raise self._lacks("update")

    # What a subclass may offer.

    def evaluate(self, batch: Any) -> None:
        """Report one batch's values, with no update. `trainer.isolated()` sets the mode."""
        raise self._lacks("evaluate")

    def predict(self, batch: Any) -> Any:
        """The model's outputs for a batch, labelled or not: an array, or a dict or tuple of them.

        Each has a row for each example. A list, such as one of texts, has an item for each.
        """
        raise self._lacks("predict")

    def evaluating(
        self, stream: str, *, predicting: bool = False
    ) -> AbstractContextManager[Mapping[str, Any]]:
        """A block around one pass of `evaluate`, or of `predict`, over a stream of `eval_data`.

        Once it has closed, the mapping that it gave holds the updater's own scores of the stream.
        """
        return nullcontext({})

    def parameters(self) -> dict[str, Any]:
        """The trainable parameters by name, detached; a shared one appears once."""
        raise self._lacks("parameters")

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Copy these values, the engine's arrays or NumPy's, into the parameters named."""
        raise self._lacks("set_parameters")

    def gradients(self) -> dict[str, Any]:
        """In the gradient hooks, the gradients of the update at hand, by parameter name."""
        raise self._lacks("gradients")

    def set_gradients(self, values: Mapping[str, Any]) -> None:
        """In `transform_gradients`, replace the gradients named."""
        raise self._lacks("set_gradients")

    def recompute_gradients(self) -> None:
        """In `transform_gradients`: run the step's batch again, at the weights as they now are.

        It repeats the step's random draws, and leaves nothing changed but the gradients. To offer
        it, call `repeatable` before each pass, and override it to call this one.
        """
        if self.trainer is None:
            raise TreadleError("recompute_gradients() is for transform_gradients")
        with (
            switched(context, report=None, isolation=context.isolation + 1),
            switched(config, keep_graph_on_report=False),
        ):
            _parts_of(self.trainer).repeat.again()

    def freeze(self, names: str | Iterable[str]) -> None:
        """Stop these parameters from training. Their optimizer's state stays as it is.

        Args:
            names: Parameters' names, modules' paths or globs.

        Example:
            >>> updater.freeze(["main/encoder", "*/bias"])  # doctest: +SKIP
        """
        raise self._lacks("freeze")

    def unfreeze(self, names: str | Iterable[str]) -> None:
        """Let these parameters train again. `names` is as for `freeze`."""
        raise self._lacks("unfreeze")

    def hyperparameters(self) -> dict[str, Any]:
        """Values by name. The rate is "lr"; with several optimizers, "NAME/lr"."""
        raise self._lacks("hyperparameters")

    def set_hyperparameter(self, name: str, value: Any) -> None:
        raise self._lacks("set_hyperparameter")

    def graph(self, value: Any) -> Graph:
        """The graph of a value, or a list of them, reported under `keep_graph_on_report`.

        It can be asked for until the iteration ends.
        """
        raise self._lacks("graph")

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as a tree of plain values and arrays, which are not copies.

        Its "model" is a flat dict of weights and buffers under the framework's own names.
        """
        return {"model": self.parameters()} if self.implements("set_parameters") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` gave, or its "model" alone. A mismatch names its path."""
        if "model" in state:
            self.set_parameters(state["model"])

    def state_roots(self) -> Mapping[str, Any]:
        """The user's objects that an engine holds, by path, to be searched for changes."""
        return {}

    def state_holds(self) -> Iterable[object]:
        """The very arrays and objects that `state_dict` saves, so that nothing is saved twice."""
        return self.parameters().values() if self.implements("set_parameters") else ()

    def frozen(self) -> Sequence[str]:
        """The keys of `state_dict()["model"]` that training never changes."""
        return ()

    def modules(self) -> Mapping[str, Any]:
        """Every module of the model by its path, parents first."""
        return {}

    def attach(self, trainer: Trainer) -> None:
        """A run begins. It comes before any hook, so it may set `trainer.world` or add a plugin."""
        self.trainer = trainer

    def begin(self) -> None:
        """`world` is set and state restored, and no plugin has looked: make the ranks agree."""

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Callable[[], Progress]]:
        """A block around the body of a loop over `trainer.steps()`, in the place of `update`.

        It gives a function that says how far the body has come, which is asked after a `break`.
        This one sees only calls of `update`. Without that method, every body counts as an update.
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
        """An epoch is over, and its last row complete."""

    def isolated(self) -> AbstractContextManager[Any]:
        """The updater's part of `trainer.isolated()`: evaluation modes, and all put back after."""
        return nullcontext()

    def tapped(self) -> AbstractContextManager[Any]:
        """A block in which `offer` is given every inner value. It is open while anyone watches.

        This one passes on what `treadle.tag` marks; an engine adds what enters and leaves modules.
        """
        return switched(context, tag=lambda x, name: self.offer(Tag("main", "tagged", name), x))

    # What plugins and the core call.

    def implements(self, method: str) -> bool:
        """Whether this updater has its own version of that optional method."""
        return getattr(type(self), method) is not getattr(Updater, method) or method in vars(self)

    def path_of(self, observer: Any) -> str:
        """A module's path, or "main" for what is not one of `modules()`."""
        path, module = self._paths.get(id(observer), ("main", None))
        if module is not observer:
            self._paths = {id(m): (p, m) for p, m in reversed(list(self.modules().items()))}
            path, _ = self._paths.get(id(observer), ("main", None))
        return path

    @contextmanager
    def watch(self, filter: Callable[[Tag], bool]) -> Iterator[list[tuple[Tag, Any]]]:
        """Collect copies of the inner values whose tags `filter` accepts, while the block is open.

        The list is complete when it closes, which is when the parameters are added.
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
        """Show an inner value to whoever watches."""
        for watcher in self._watchers:
            watcher.offer(tag, value)

    def micro_batches(self, batch: Any) -> Iterator[tuple[Any, int]]:
        """Each batch of a step with its number of examples, which weighs its reports.

        The number is 0 for the filler that a rank gets when an epoch's tail has nothing for it.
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

    def keep_changes(self) -> None:
        """In an evaluation that is part of the training: do not put the model back afterwards."""
        if self.trainer is not None:
            _parts_of(self.trainer).memory.kept += 1

    def repeatable(
        self,
        compute: Callable[[], object] | None,
        weights: Iterable[object] | None = None,
        *,
        pure: bool = False,
    ) -> None:
        """Before a forward pass: say how `recompute_gradients` can repeat it.

        Args:
            compute: Replaces the gradients with new ones from the step's batch, averaged over
                ranks. None says that this step cannot be repeated.
            weights: The very arrays that are parameters, frozen ones too; by default, those of
                `parameters()`. All else that the pass changes is put back.
            pure: The pass changes nothing and draws from no generator, so nothing is copied.
        """
        if self.trainer is not None and self.trainer.hook.transform_gradients:
            weights = self.parameters().values() if weights is None and not pure else weights
            _parts_of(self.trainer).repeat.begin(compute, None if pure else weights)

    @property
    def has_gradient_hooks(self) -> bool:
        """Whether any plugin wants to see the gradients."""
        hook = self.trainer and self.trainer.hook
        return bool(hook and (hook.transform_gradients or hook.before_update))

    def gradient_hooks(self) -> bool:
        """Call it with the loss reported and the gradients ready. False means: skip the update."""
        return self.trainer is None or bool(_parts_of(self.trainer).gradient_hooks())

    def _lacks(self, method: str) -> ConfigError:
        return ConfigError(f"the updater {type(self).__name__} has no {method}(): define it")
