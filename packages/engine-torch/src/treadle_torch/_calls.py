"""How StandardUpdater hands a batch to a model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from treadle import ConfigError, arrays
from treadle_torch._modules import walk

_TARGETS = ("labels", "label", "targets", "target", "y")


class Caller:
    """Spreads a batch's fields over the model's arguments, unless it has only one."""

    def __init__(self, model: nn.Module) -> None:
        self._only = _only_argument(next(walk({"": model})).module)
        self._lists = False  # whether a list has been passed whole, as a last one of one must be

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
            f"with a loss function, a batch is (x, y), or a dict with one of the keys "
            f"{', '.join(_TARGETS)}, or an object with such an attribute; this one {got}"
        )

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


def _only_argument(model: nn.Module) -> str | None:
    """The name of the one argument of a `forward` that the user wrote, if it has no other."""
    forward = getattr(model, "forward", None)
    if not inspect.ismethod(forward) or forward.__module__.startswith("torch."):
        return None
    given = list(inspect.signature(forward).parameters.values())
    single = len(given) == 1 and given[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    return given[0].name if single else None
