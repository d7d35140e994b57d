"""A LightningModule's hooks: which it has, which are refused, and how each is called."""

import functools
import importlib
import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle import ConfigError, arrays

TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_CALLED = {
    *("on_fit_start", "on_fit_end", "on_save_checkpoint", "on_load_checkpoint", *TRANSFERS),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_validation_model_zero_grad", "on_validation_model_train", "on_test_model_train"),
    *(f"on_{stage}_model_eval" for stage in ("validation", "test", "predict")),
    *(
        f"on_{stage}_{part}{end}"
        for stage in ("train", "validation", "test", "predict")
        for part in ("", "epoch_", "batch_")
        for end in ("start", "end")
    ),
}
_GIVEN = ("state_dict", "hyper_parameters")
_REFUSED = {
    "configure_sharded_model": "build the model in __init__, setup or configure_model",
    **{
        f"{stage}_{part}_end": "Lightning 2 has dropped it too; use the on_* hooks"
        for stage in ("training", "validation", "test")
        for part in ("step", "epoch")
    },
}


class Hooks:
    """Calls a module's methods as Lightning does. `lightning` and `pytorch_lightning` both fit."""

    def __init__(self, module: Any, datamodule: Any) -> None:
        bases = [cls for cls in type(module).__mro__ if cls.__name__ == "LightningModule"]
        if not bases or not bases[-1].__module__.endswith(".core.module"):
            raise ConfigError(
                f"LightningUpdater takes a LightningModule, not a {type(module).__name__}. For a "
                "plain module, use StandardUpdater."
            )
        self.module, self.datamodule, self._base = module, datamodule, bases[-1]
        self._indexed: dict[str, bool] = {}
        self._check()

    def lightning(self, path: str) -> Any:
        """One of the modules of the package that the LightningModule is from."""
        return importlib.import_module(self._base.__module__.replace("core.module", path))

    def has(self, name: str) -> bool:
        """Whether the module has its own version of a method."""
        own = getattr(self.module, name, None)
        return callable(own) and getattr(own, "__func__", own) is not getattr(
            self._base, name, None
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """`self.log` reads the name of the running hook."""
        own = vars(self.module)
        outer, own["_current_fx_name"] = own["_current_fx_name"], name
        try:
            return getattr(self.module, name)(*args, **kwargs)
        finally:
            own["_current_fx_name"] = outer

    def step(self, name: str, batch: Any, index: int, *loader: int) -> Any:
        """Call a `*_step`, which may do without the batch's index."""
        if name not in self._indexed:
            takes = self.lightning("utilities.signature_utils").is_param_in_hook_signature
            self._indexed[name] = takes(getattr(self.module, name), "batch_idx", min_args=2)
        return self.call(name, batch, *[index] * self._indexed[name], *loader)

    def transferred(self, batch: Any, device: Any, loader: int) -> Any:
        before, move, after = self._transfers
        return after(move(before(batch, loader), device, loader), loader)

    @functools.cached_property
    def _transfers(self) -> list[Any]:
        """A data module's version of a hook comes before the module's."""
        overrides, data = self.lightning("utilities.model_helpers").is_overridden, self.datamodule
        owners = (data if data and overrides(name, data) else self.module for name in TRANSFERS)
        return [getattr(owner, name) for owner, name in zip(owners, TRANSFERS, strict=True)]

    def optimizers(self) -> tuple[list[Optimizer], list[Any]]:
        """What `configure_optimizers` gives: optimizers, and each scheduler's LRSchedulerConfig."""
        given = self.call("configure_optimizers")
        items = [] if given is None else given if isinstance(given, list | tuple) else [given]
        if len(items) == 2 and isinstance(items[0], list):
            optimizers, schedulers = items[0], items[1]
            tables = [{"lr_scheduler": x} for x in _listed(schedulers)]
        else:
            tables = [each if isinstance(each, dict) else {"optimizer": each} for each in items]
            optimizers = [each.get("optimizer") for each in tables]
        if len(optimizers) > 1 and self.module.automatic_optimization:
            raise ConfigError(
                "configure_optimizers gives several optimizers, which needs "
                "self.automatic_optimization = False"
            )
        return optimizers, [self._config(each) for each in tables if "lr_scheduler" in each]

    def _config(self, table: dict[str, Any]) -> Any:
        make, given = self.lightning("utilities.types").LRSchedulerConfig, table["lr_scheduler"]
        given = given if isinstance(given, dict) else {"scheduler": given}
        known = {key: value for key, value in given.items() if key in make.__dataclass_fields__}
        if "scheduler" not in known or known.get("interval", "epoch") not in ("step", "epoch"):
            raise ConfigError(
                'an lr_scheduler dict must have a "scheduler", and its "interval" must be "step" '
                f'or "epoch"; this one is {given}'
            )
        plateau = isinstance(known["scheduler"], ReduceLROnPlateau)
        config = make(**{"reduce_on_plateau": plateau, "monitor": table.get("monitor")} | known)
        if config.reduce_on_plateau and not config.monitor and self.module.automatic_optimization:
            raise ConfigError('a ReduceLROnPlateau needs a "monitor" in configure_optimizers')
        return config

    def saved(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The plain values that `on_save_checkpoint` adds.

        Its objects are the module's own, which a resume builds again and searches for changes.
        """
        added = self._checkpoint(weights).items()
        return {key: value for key, value in added if key not in _GIVEN and _is_plain(value)}

    def load(self, weights: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        self.call("on_load_checkpoint", self._checkpoint(weights) | dict(saved))

    def _checkpoint(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Treadle saves every weight, whatever the hook does to this copy."""
        module = self.module
        checkpoint = dict(zip(_GIVEN, (dict(weights), dict(module.hparams)), strict=True))
        checkpoint |= {"epoch": module.current_epoch, "global_step": module.global_step}
        self.call("on_save_checkpoint", checkpoint)
        return checkpoint

    def _check(self) -> None:
        name = type(self.module).__name__
        newer = {x for x in dir(self._base) if x.startswith("on_") and x not in _CALLED}
        refused = dict.fromkeys(newer, "move its code to another hook, or to a plugin") | _REFUSED
        for hook, fix in refused.items():
            if self.has(hook):
                raise ConfigError(f"{name} defines {hook}, which Treadle would not call: {fix}")
        if self.module.configure_callbacks():
            raise ConfigError(
                f"{name} defines configure_callbacks, and Treadle runs no Lightning callback: "
                "replace each with a plugin"
            )
        for hook in ("training_step", "configure_optimizers"):
            if not self.has(hook):
                raise ConfigError(f"{name} has no {hook}: define it")
        for hook in ("training_step", "validation_step", "test_step", "predict_step"):
            arguments = inspect.signature(getattr(self.module, hook)).parameters
            for argument in {"dataloader_iter", "optimizer_idx"} & arguments.keys():
                raise ConfigError(f"{name}.{hook} takes {argument}, which Treadle does not pass")


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict, list, tuple, set):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | bytes | None) or arrays.is_array(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
