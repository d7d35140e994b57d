"""Where `self.log` sends its values."""

from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle import ConfigError

_WAYS: dict[str, Any] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Logs:
    """What has been logged in one epoch of training, or in one pass over an evaluation stream.

    A step's values are reported. An epoch's are summed as Lightning does it, so that a scheduler
    that follows one decides alike.
    """

    def __init__(self, module: nn.Module, latest: dict[str, Tensor], training: bool) -> None:
        self._module, self._latest, self._training = module, latest, training
        self.batch: Any = None  # the one in hand, if there is one
        self.suffix = ""  # of names in `latest`, if there are several streams
        self._in_batch: set[str] = set()
        self._filler = False
        #: By name: [way, total, weight] or, for a torchmetrics object, ["metric", its path, ""].
        self.sums: dict[str, list[Any]] = {}
        self.reported: set[str] = set()
        self.hidden: set[str] = set()  # logged with logger=False

    def begin_batch(self, batch: Any, filler: bool = False) -> None:
        """A filler stands in for a rank's empty share of an epoch's last batch."""
        self.batch, self._in_batch, self._filler = batch, set(), filler

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(
        self,
        hook: str,
        name: str,
        value: Any,
        *,
        on_step: bool,
        on_epoch: bool,
        reduce_fx: Any,
        logger: bool,
        batch_size: int | None,
        metric_attribute: str | None,
        **_: Any,
    ) -> None:
        """The module has checked the value, and has filled in its hook's defaults."""
        way = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        if way not in _WAYS or isinstance(value, dict):
            raise ConfigError(f"self.log({name!r}) takes one value, reduced by {', '.join(_WAYS)}")
        if not logger:
            self.hidden.add(name)
        now = value
        if not isinstance(value, Tensor):
            self.sums[name] = ["metric" if on_epoch else "reset", metric_attribute, ""]
            now = value._forward_cache if on_step else None  # noqa: SLF001
        elif on_epoch and not self._filler:
            self._add(name, way, value, batch_size)
        if self._training and on_step and now is not None:
            self._latest |= dict.fromkeys([name, *[f"{name}_step"] * on_epoch], now.detach())
        # The evaluate plugin takes a mean itself, and so its options apply.
        shown = on_step if self._training else now is value and (way == "mean" or not on_epoch)
        if shown and logger and now is not None and self.batch is not None:
            self._report(name, now, batch_size)

    def returned(self, output: Any) -> None:
        """Report a step's loss, or in an evaluation its scalars, unless they have been logged."""
        for name, value in output.items() if isinstance(output, dict) else [("loss", output)]:
            wanted = name == "loss" if self._training else name not in self.sums
            scalar = isinstance(value, Tensor) and value.numel() == 1
            if wanted and scalar and name not in self._in_batch:
                self._report(name, value.reshape(()) if value.dim() else value, None)

    def close(self, world: treadle.World) -> dict[str, Any]:
        """The whole epoch's values by key, over all ranks. The logged metrics are reset."""
        mine: dict[str, Any] = {
            name: [x.cpu() if isinstance(x, Tensor) else x for x in each]
            for name, each in self.sums.items()
        }
        ranks, self.sums, scores = world.gather_data((mine, self.reported, self.hidden)), {}, {}
        reported, hidden = (set().union(*(each[i] for each in ranks)) for i in (1, 2))
        metrics = []
        for name in dict.fromkeys(name for each in ranks for name in each[0]):
            (way, total, weight), *others = (each[0][name] for each in ranks if name in each[0])
            if way in _WAYS:
                for _, more, more_weight in others:
                    total, weight = _WAYS[way](total, more), weight + more_weight
                value = total / weight if way == "mean" else total
            else:
                metrics.append(self._module.get_submodule(total))
                if way == "reset":
                    continue
                value = metrics[-1].compute()  # type: ignore[operator]
            forked = self._training and name in reported
            for key in (name, *[f"{name}_epoch"] * forked):
                self._latest[key + self.suffix] = value
            if name not in hidden and (forked or name not in reported):
                scores[f"main/{name}{'_epoch' * forked}"] = value.tolist()
        for metric in metrics:
            metric.reset()  # type: ignore[operator]
        return scores

    def reset(self, **_: Any) -> None:
        """Lightning's own collection needs this between hooks."""

    def _add(self, name: str, way: str, value: Tensor, weight: int | None) -> None:
        value = value if value.dtype in (torch.float32, torch.float64) else value.float()
        if weight is None:
            weight = 1 if self.batch is None else treadle.arrays.length(self.batch)
        value = value * weight if way == "mean" else value
        if name in self.sums:
            _, total, before = self.sums[name]
            value, weight = _WAYS[way](total.to(value.device), value), before + weight
        self.sums[name] = [way, value, weight]

    def _report(self, name: str, value: Tensor, weight: int | None) -> None:
        self._in_batch.add(name)
        self.reported.add(name)
        treadle.report({name: value}, "main", weight)
