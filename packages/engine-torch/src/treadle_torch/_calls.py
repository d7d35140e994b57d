"""How StandardUpdater hands a batch to a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from treadle import ConfigError, Trainer, arrays, intercept, tag
from treadle_torch._modules import walk

_TARGETS = ("labels", "label", "targets", "target", "y")


class Caller:
    """Spreads a batch's fields over the model's arguments, unless it has only one."""

    def __init__(self, model: nn.Module) -> None:
        self._only = _only_argument(next(walk({"": model})).module)
        self._lists = False  # whether a list has been passed whole, as a last one of one must be
        self._inputs: int | None = None  # how many of a training batch's fields the model takes

    def call(self, model: nn.Module, loss: Callable[[Any, Any], Any] | None, batch: Any) -> Any:
        if isinstance(batch, tuple | list) and batch.__class__ is not PackedSequence:
            if loss is None:
                return model(batch) if self._only and self._is_whole(batch) else model(*batch)
            if len(batch) > 1:
                return loss(model(*batch[:-1]), batch[-1])
        elif isinstance(batch, Mapping):
            if loss is None:
                whole = self._only and list(batch) != [self._only]
                return model(batch) if whole else model(**batch)
            if target := next((key for key in _TARGETS if key in batch), None):
                rest = {key: value for key, value in batch.items() if key != target}
                if len(rest) == 1:
                    return loss(model(*rest.values()), batch[target])
                return loss(model(batch) if self._only else model(**rest), batch[target])
        elif loss is None:
            return model(batch)
        elif target := next((k for k in _TARGETS if getattr(batch, k, None) is not None), None):
            return loss(model(batch), getattr(batch, target))
        got = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else "is a single value"
        raise ConfigError(
            f"cannot find the target in the batch, which {got}. With a loss function, a batch "
            f"must be (x, y), a dict with one of the keys {', '.join(_TARGETS)}, or an object "
            "with such an attribute"
        )

    def call_and_tag(
        self, model: nn.Module, loss: Callable[[Any, Any], Any] | None, batch: Any
    ) -> Any:
        """`call`, which shows metrics the output and the target, unless the model does so."""

        def show(output: Any, target: Any) -> None:
            for name, value in (("output", output), ("target", target)):
                if name not in tagged and value is not None:
                    tag(value, name)

        def shown_loss(output: Any, target: Any) -> Any:
            assert loss is not None
            result = loss(output, target)
            show(_logits(output), target)
            return result

        with _tags() as tagged:
            result = self.call(model, None if loss is None else shown_loss, batch)
        if loss is None and isinstance(result, Mapping) and isinstance(batch, Mapping):
            show(result.get("logits"), next((batch[k] for k in _TARGETS if k in batch), None))
        return result

    def outputs(self, model: nn.Module, batch: Any, trainer: Trainer | None) -> Any:
        """What the loss function would be given."""
        if isinstance(batch, tuple | list) and batch.__class__ is not PackedSequence:
            batch = batch[: self._count_inputs(model, batch, trainer)]
            return _logits(model(*batch))
        if not isinstance(batch, Mapping):
            return _logits(model(batch))
        if not any(key in batch for key in _TARGETS):
            batch = {**batch, _TARGETS[0]: None}
        return self.call(model, lambda output, _: _logits(output), batch)

    def own_outputs(self, model: nn.Module, batch: Any) -> Any:
        """Of a model that returns its loss: what it tags as "output", or else the rest."""
        if isinstance(batch, Mapping):
            unlabelled = {key: value for key, value in batch.items() if key not in _TARGETS}
            # Some models change their outputs for a target, and others cannot do without one.
            if not self._only and _takes(model, **unlabelled):
                needed = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
                batch = batch if needed else unlabelled
        with _tags() as tagged:
            result = self.call(model, None, batch)
        if "output" in tagged or not isinstance(result := _logits(result), Mapping):
            return tagged.get("output", result)
        rest = {key: value for key, value in result.items() if getattr(value, "ndim", 0)}
        return next(iter(rest.values())) if len(rest) == 1 else rest or result

    def _count_inputs(self, model: nn.Module, batch: Any, trainer: Trainer | None) -> int:
        """Whether the last field is a target shows in the model's arguments, or in training's."""
        if len(batch) == 1 or not _takes(model, *batch[:-1]):
            return len(batch)
        if not _takes(model, *batch) or trainer is None or isinstance(trainer.data, Iterator):
            return len(batch) - 1
        if self._inputs is None:
            with trainer.isolated():
                self._inputs = len(next(iter(trainer.data))) - 1
        return self._inputs

    def _is_whole(self, batch: tuple[Any, ...] | list[Any]) -> bool:
        if not isinstance(batch, list):
            return len(batch) > 1
        if len(batch) > 1:
            self._lists = True
        if self._lists or isinstance(batch[0], Tensor):
            return self._lists
        # One example, and not one field, if more of the same would count as more examples.
        example = isinstance(batch[0], str | Mapping)
        return example and (arrays.length(batch * 2), arrays.length(batch * 3)) == (2, 3)


def _logits(output: Any) -> Any:
    """A Hugging Face model returns them beside its cache and its hidden states."""
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else output


def _takes(model: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(next(walk({"": model})).module.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # a scripted module has no signature
        pass
    return True


@contextmanager
def _tags() -> Iterator[dict[str, Any]]:
    """What the block marks with `treadle.tag`, by name. Whoever listens still hears of it."""
    found: dict[str, Any] = {}

    def catch(value: Any, name: str) -> None:
        if not torch.compiler.is_compiling():
            found[name] = value
        if outer.tag:
            outer.tag(value, name)

    with intercept(tag=catch) as outer:
        yield found


def _only_argument(model: nn.Module) -> str | None:
    """The name of the one argument of a `forward` that the user wrote, if it has no other."""
    forward = getattr(model, "forward", None)
    if not inspect.ismethod(forward) or forward.__module__.startswith("torch."):
        return None
    given = list(inspect.signature(forward).parameters.values())
    single = len(given) == 1 and given[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    return given[0].name if single else None
