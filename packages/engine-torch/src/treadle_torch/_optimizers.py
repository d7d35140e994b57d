"""An optimizer with what belongs to it: its scaler, its scheduler and its hyperparameters."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from treadle import ConfigError
from treadle_torch import _plain_state
from treadle_torch._groups import numbers, set_number
from treadle_torch._schedulers import Schedule, copied
from treadle_torch._search import load_in_place
from treadle_torch._tensors import beside, packed, unpacked

_KERNELS = ("foreach", "fused", "capturable")  # they suit a device, and a run may move
_OURS = (
    *("kind", "built", "scheduler", "scaler", "added_groups", "gradients", "plain_gradients"),
    "plain_state",
)


class Drive:
    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: Any,
        unit: str | None,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                "an optimizer must be an instance such as torch.optim.Adam(model.parameters()), "
                f"not a {type(optimizer).__name__}"
            )
        self.optimizer, self.scaler = optimizer, scaler
        self.schedule = None if scheduler is None else Schedule(scheduler, optimizer, unit)
        self.accumulating = self.has_stepped = False
        self.attempts, self.applying = 0, False  # updates begun, and whether one is under way
        #: Whether gradients are left for the user's own code to zero, and so are state.
        self.keeps_gradients = False
        self._own_zeroing = type(optimizer).zero_grad is not Optimizer.zero_grad
        self._initial = [numbers(group) for group in optimizer.param_groups]
        self._built = len(self._initial)  # the groups that a resume gets from the factory again

    def check_needs_no_closure(self) -> None:
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ConfigError(
                f"{type(self.optimizer).__name__} needs a closure: choose another optimizer, or "
                "call its step yourself, in a loop over trainer.steps() with a plain TorchUpdater"
            )

    def stepped(self) -> None:
        self.has_stepped = True
        if self.schedule and not self.schedule.by_epoch:
            self.schedule.step()

    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def zero_grad(self) -> None:
        if self._own_zeroing:
            self.optimizer.zero_grad()
            return
        # What the stock method does, less the profiler's bookkeeping that is most of its cost.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def check_gradients(self) -> None:
        if all(parameter.grad is None for parameter in self.parameters()):
            raise ConfigError(
                "the loss depends on none of the optimizer's parameters: "
                "they are frozen, unused or another module's"
            )

    def overflowed(self) -> bool:
        grads = [p.grad for p in self.parameters() if p.grad is not None]
        finite = [(g.coalesce().values() if g.is_sparse else g).isfinite().all() for g in grads]
        return not torch.stack([each.to(finite[0].device) for each in finite]).all()

    def _leader(self, name: str) -> int:
        """The group that stands for all: the first in which the value did not start at zero."""
        return next((i for i, values in enumerate(self._initial) if values.get(name)), 0)

    def hyperparameters(self) -> dict[str, Any]:
        groups = [numbers(group) for group in self.optimizer.param_groups]
        return {name: groups[self._leader(name)][name] for name in groups[0]}

    def set_hyperparameter(self, name: str, value: Any) -> None:
        """Set the leading group's value. The others keep the proportion that they began with."""
        if name == "lr" and self.schedule:
            raise ConfigError(
                f"the learning rate is already driven by the updater's {self.schedule.kind}: "
                "remove either that scheduler or the plugin that sets 'lr'"
            )
        if isinstance(value, np.number) and not isinstance(value, float):
            value = value.item()  # `numbers` would not find it again
        groups = self.optimizer.param_groups
        self._initial += [numbers(group) for group in groups[len(self._initial) :]]
        lead = self._initial[self._leader(name)][name]
        for group, initial in zip(groups, self._initial, strict=True):
            own = value if initial.get(name, lead) == lead else value * (initial[name] / lead)
            set_number(group, name, own)

    def state_dict(self, names: Mapping[int, str]) -> dict[str, Any]:
        """PyTorch's own state, with the parameters' names where it has their positions."""
        state = self.optimizer.state_dict()
        name_of = self._names_by_position(state, names)
        state["state"] = {
            name_of[number]: {key: packed(value) for key, value in each.items()}
            for number, each in state["state"].items()
        }
        for group in state["param_groups"]:
            group["params"] = [name_of[number] for number in group["params"]]
        if plain := _plain_state.wrap(state["state"], {names[id(p)]: p for p in self.parameters()}):
            state["plain_state"] = plain
        state["kind"] = type(self.optimizer).__name__
        for key, part in (("scheduler", self.schedule), ("scaler", self.scaler)):
            if part is not None:
                state[key] = part.state_dict()
        state["built"] = self._initial[: self._built]
        later = map(numbers, self.optimizer.param_groups[len(self._initial) :])
        if added := [*self._initial, *later][self._built :]:
            state["added_groups"] = added
        if self.accumulating or self.keeps_gradients:  # they may count towards the next update
            state |= {} if self.accumulating else {"plain_gradients": True}
            found = (p for p in self.parameters() if p.grad is not None)
            state["gradients"] = {names[id(p)]: packed(p.grad) for p in found}
        return state

    def _names_by_position(
        self, state: Mapping[str, Any], names: Mapping[int, str]
    ) -> dict[int, str]:
        places = (number for group in state["param_groups"] for number in group["params"])
        return {n: names[id(p)] for n, p in zip(places, self.parameters(), strict=True)}

    def check_state(self, saved: Mapping[str, Any], names: Mapping[int, str], where: str) -> None:
        def changed(what: str, then: object, now: object) -> ConfigError:
            return ConfigError(f"{where} has changed: {what} was {then}, and is now {now}")

        if saved["kind"] != (kind := type(self.optimizer).__name__):
            raise changed("its class", saved["kind"], kind)
        then = {name: i for i, g in enumerate(saved["param_groups"]) for name in g["params"]}
        groups, known = self.optimizer.param_groups, set(names.values())
        now = {n: i for n, i in then.items() if i >= self._kept(saved) and n in known}
        now |= {names[id(p)]: i for i, group in enumerate(groups) for p in group["params"]}
        for name in then | now:
            if then.get(name) != now.get(name):
                places = (f"in group {g[name]}" if name in g else "left out" for g in (then, now))
                raise changed(name, *places)
        was = saved["scheduler"]["kind"] if "scheduler" in saved else "absent"
        if was != (kind := self.schedule.kind if self.schedule else "absent"):
            raise changed("its scheduler", was, kind)

    def _kept(self, saved: Mapping[str, Any]) -> int:
        """How many of the saved groups must be there already. The run added the others."""
        built = len(saved["param_groups"]) - len(saved.get("added_groups", ()))
        return max(built, len(self.optimizer.param_groups))

    def load_state_dict(self, saved: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        saved = copied(dict(saved))  # PyTorch would keep the tensors, and write to them
        optimizer, groups = self.optimizer, saved["param_groups"]
        for group in groups[self._kept(saved) :]:
            optimizer.add_param_group({"params": [parameters[name] for name in group["params"]]})
        if added := saved.get("added_groups"):
            self._initial[len(groups) - len(added) :] = added
        own, names = optimizer.state_dict(), {id(p): name for name, p in parameters.items()}
        number_of = {name: n for n, name in self._names_by_position(own, names).items()}
        values = {
            name: {key: unpacked(value) for key, value in each.items()}
            for name, each in saved["state"].items()
        }
        for group, own_group in zip(groups, own["param_groups"], strict=True):
            group |= {key: own_group[key] for key in ("params", *_KERNELS) if key in own_group}
            for key, value in own_group.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    group[key] = group[key].to(value.device)
        self._take_edits(groups, saved["built"])
        state = {key: value for key, value in saved.items() if key not in _OURS}
        self.load_own(state | {"state": {number_of[n]: values[n] for n in values}})
        for name, each in values.items():
            plain = saved.get("plain_state", {}).get(name, {})
            _put_right(optimizer.state[parameters[name]], each, parameters[name], plain)
        if self.schedule:
            self.schedule.load_state_dict(saved["scheduler"], saved["built"])
        if self.scaler is not None and saved.get("scaler"):
            self.scaler.load_state_dict(saved["scaler"])
        self.keeps_gradients = "plain_gradients" in saved
        self.accumulating = "gradients" in saved and not self.keeps_gradients
        if "gradients" in saved:
            self.zero_grad()
            for name, value in saved["gradients"].items():
                parameters[name].grad = beside(unpacked(value), parameters[name])

    def load_own(self, state: dict[str, Any]) -> None:
        """Load a state in PyTorch's form. From 2.16 on, it warns unless told about the dtypes."""
        with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)():
            load_in_place(self.optimizer, state)

    def _take_edits(self, groups: list[dict[str, Any]], built: list[dict[str, Any]]) -> None:
        """What the saved run left as it was built follows the factory, so that an edit applies."""
        for group, then, now in zip(groups, built, self._initial, strict=False):
            for name, value in numbers(group).items():
                # RMSprop cannot begin to keep a momentum.
                unkept = name == "momentum" and not value and not isinstance(self.optimizer, SGD)
                scheduled = name == "lr" and self.schedule
                if value == then.get(name) and name in now and not (unkept or scheduled):
                    set_number(group, name, now[name])


def _put_right(
    loaded: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor, plain: Mapping[str, str]
) -> None:
    """PyTorch casts what it loads to the parameter's dtype, and a file keeps no memory format."""
    for key, value in saved.items():
        if key != "step" and isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor):
            loaded[key] = _plain_state.unwrapped(value, parameter, plain.get(key)).to(
                loaded[key].device
            )
