"""The `average-weights` plugin."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from treadle import (
    ConfigError,
    Trainer,
    TreadleError,
    TreadleWarning,
    Trigger,
    TriggerSpec,
    arrays,
    hookimpl,
)
from treadle.files import write_npz
from treadle_schedule import _kinds, _positions
from treadle_schedule._positions import Written

_KINDS = ("exponential", "equal")


class AverageWeights:
    """Keep a running average of the trainable parameters (EMA or SWA), and evaluate with it.

    Training itself is not affected.

    Args:
        kind: `"exponential"` for an exponential moving average (EMA), or `"equal"` to give all
            samples the same weight (SWA).
        decay: For `"exponential"`: the fraction of the average that is kept at each sample. By
            default, 0.999.
        trigger: When to take a sample of the weights. The first sample becomes the average.
        after: Take no sample before this point, such as `"10 epochs"`.
        evaluate: Whether the `evaluate` plugin, `treadle evaluate` and `treadle predict` use the
            average. At most one instance may set it.
        out_name: An `.npz` file in the run's folder. The averaged model is exported to it when the
            run ends or is stopped.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> tiny_trainer(plugins=[AverageWeights(decay=0.9, out_name="average.npz")]).run()
        >>> with np.load("result/average.npz") as file:
        ...     sorted(file)
        ['main/bias', 'main/weight']
    """

    observer = True
    replicated = True

    def __init__(
        self,
        kind: Literal["exponential", "equal"] = "exponential",
        *,
        decay: float | None = None,
        trigger: TriggerSpec = "1 iteration",
        after: Written | None = None,
        evaluate: bool = True,
        out_name: str | None = None,
    ) -> None:
        if kind not in _KINDS:
            raise ConfigError.unknown("kind of average", kind, _KINDS)
        if decay is not None and kind == "equal":
            raise ConfigError(
                "the kind 'equal' does not use decay: remove decay, or change the kind"
            )
        if decay is not None and not (_kinds.is_number(decay) and 0 <= decay < 1):
            raise ConfigError(f"decay must be at least 0 and less than 1, not {decay!r}")
        if out_name is not None and not _is_npz_name(out_name):
            raise ConfigError(
                f'out_name must be an .npz file inside out, such as "average.npz", not {out_name!r}'
            )
        self.trigger = Trigger(trigger, reads_row=False)
        self._decay = None if kind == "equal" else 0.999 if decay is None else float(decay)
        self._after = None if after is None else _positions.parse("after", after)
        self._evaluate, self._out_name = evaluate, out_name and Path(out_name)
        self._averages: dict[str, Any] = {}
        self._samples: dict[str, int] = {}  # by name, since a parameter may be unfrozen later
        self._loaded = False  # whether the averages have yet to go to their parameters' devices
        self._behind = False  # whether the last step may still be due a sample
        self._wide: dict[str, Any] = {}
        self._evaluation: ExitStack | None = None
        self._applied = False

    @contextmanager
    def applied(self, trainer: Trainer) -> Iterator[None]:
        """Give the model the averaged weights for the length of a `with` block.

        Before the first sample, the model keeps its own weights.

        Args:
            trainer: The trainer that this plugin belongs to.
        """
        self._catch_up(trainer)
        updater = trainer.updater
        own = {n: arrays.copy(p) for n, p in updater.parameters().items() if n in self._averages}
        outer, self._applied = self._applied, True
        try:
            updater.set_parameters({name: self._averages[name] for name in own})
            yield
        finally:
            self._applied = outer
            updater.set_parameters(own)

    def save(self, trainer: Trainer, path: str | os.PathLike[str]) -> None:
        """Export the averaged model, with its buffers, under the framework's own names.

        With several ranks, call it on all of them. Rank 0 writes the file.

        Args:
            trainer: The trainer that this plugin belongs to.
            path: The `.npz` file to write.
        """
        if not self._averages and trainer.world.rank == 0:
            _warn(f"nothing has been averaged yet, so {path} holds the weights being trained")
        with self.applied(trainer):
            model = trainer.updater.state_dict()["model"]
            if trainer.world.rank == 0:
                if others := [name for name, value in model.items() if not arrays.is_array(value)]:
                    _warn(f"{path} holds only arrays, so it leaves out {', '.join(others)}")
                _write(Path(path), {k: v for k, v in model.items() if k not in others})
            else:  # rank 0 gathers each sharded array in turn
                for value in filter(arrays.layout, model.values()):
                    arrays.to_host(value)

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("parameters", "set_parameters")
        for name, other in trainer.plugins.items():
            sibling = isinstance(other, AverageWeights) and other is not self
            if sibling and (clash := self._clash_with(other)):
                both = f"the plugins {trainer.name_of(self)!r} and {name!r} both"
                raise ConfigError(f"{both} {clash}")

    def _clash_with(self, other: Self) -> str | None:
        if self._evaluate and other._evaluate:
            return "have their average evaluated: set evaluate = false for one"
        if self._out_name and self._out_name == other._out_name:
            return f"write {self._out_name}: change one's out_name"
        return None

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if self._after:
            _positions.check_countable(trainer, self._after)

    @hookimpl
    def after_step(self) -> None:
        # Too early to ask the trigger: in data without a length, an epoch's end isn't known yet.
        self._behind = True

    @hookimpl
    def on_report(self, trainer: Trainer) -> None:
        self._catch_up(trainer)

    @hookimpl(optionalhook=True)
    def evaluate_weights(self, trainer: Trainer) -> AbstractContextManager[None] | None:
        return self.applied(trainer) if self._evaluate else None

    @hookimpl(optionalhook=True)
    def evaluate_started(self, trainer: Trainer) -> None:
        if self._evaluate and not self._applied:  # for an evaluator that calls only this hook
            self._evaluation = ExitStack()
            self._evaluation.enter_context(self.applied(trainer))

    @hookimpl(optionalhook=True)
    def evaluate_finished(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation:
            evaluation.close()

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        if self._out_name and (self._averages or trainer.is_last):
            self.save(trainer, trainer.out / self._out_name)

    def state_dict(self) -> dict[str, Any]:
        """Return the averages and their numbers of samples, for a checkpoint."""
        return {"averages": dict(self._averages), "samples": dict(self._samples)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume.

        Args:
            state: What `state_dict` returned.
        """
        self._averages = {name: arrays.copy(value) for name, value in state["averages"].items()}
        self._samples, self._loaded, self._behind = dict(state["samples"]), True, False

    def _catch_up(self, trainer: Trainer) -> None:
        """Once a step: in `on_report`, or sooner if `evaluate` comes first in that phase."""
        behind, self._behind = self._behind, False
        begun = not self._after or _positions.reached(trainer, self._after)
        if behind and self.trigger(trainer) and begun:
            self._sample(trainer.updater.parameters())

    def _sample(self, parameters: Mapping[str, Any]) -> None:
        averages, samples = self._averages, self._samples
        for name in averages.keys() - parameters.keys():  # frozen since, and so used as they are
            del averages[name], samples[name]
        for name, parameter in parameters.items():
            value = self._widened(name, parameter)
            if name not in averages:
                averages[name], samples[name] = arrays.copy(value), 1
                continue
            if self._loaded:
                averages[name] = arrays.like(averages[name], value)
            samples[name] += 1
            change = value - averages[name]
            change *= 1 / samples[name] if self._decay is None else 1 - self._decay
            averages[name] += change
        self._loaded = False

    def _widened(self, name: str, parameter: Any) -> Any:
        """In half precision, a thousandth of a change is rounded away and the average stalls."""
        if parameter.dtype.itemsize >= 4:
            return parameter
        if name not in self._wide:  # a reduction is on the same device, in a wide enough type
            self._wide[name] = arrays.reduce(parameter, "sum")
        return arrays.like(parameter, self._wide[name])


def _is_npz_name(name: Any) -> bool:
    if not (isinstance(name, str) and name.isprintable() and name.endswith(".npz")):
        return False
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _write(path: Path, values: Mapping[str, Any]) -> None:
    try:
        write_npz(path, values)
    except OSError as error:
        raise TreadleError(f"cannot write {path}: {error.strerror}") from error


def _warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=3)
