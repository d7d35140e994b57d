"""A learning-rate scheduler, with when it steps and how it resumes."""

import copy
import logging
import re
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from treadle import ConfigError
from treadle_torch._dtensors import owned
from treadle_torch._groups import numbers, set_number
from treadle_torch._ranks import join

_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")


class Schedule:
    def __init__(self, scheduler: Any, optimizer: Optimizer, unit: str | None) -> None:
        # The first release's checkpoints name its generators by their path through this.
        self._scheduler = scheduler
        self.kind = type(scheduler).__name__
        own = getattr(scheduler, "optimizer", optimizer) is optimizer
        if not (own and hasattr(scheduler, "state_dict")):
            raise ConfigError(
                f"the scheduler, a {self.kind}, must work like those in torch.optim.lr_scheduler, "
                "and be made for the same optimizer"
            )
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau)
        if not (unit or self.follows_metric or isinstance(scheduler, CyclicLR | OneCycleLR)):
            raise ConfigError(
                f'say when the {self.kind} steps: scheduler_step="epoch" or "iteration"'
            )
        self.by_epoch = self.follows_metric or unit == "epoch"
        self.scheduler, self._optimizer, self._steps = scheduler, optimizer, 0
        self._first_state = copied(scheduler.state_dict())
        self._first_inner = [(x, copied(x.state_dict())) for x in _inner(self._first_state)]
        self._first_numbers = [numbers(group) for group in optimizer.param_groups]
        rates = [each.get("lr") for each in self._first_numbers]
        self._checksum = zlib.crc32(_ADDRESS.sub("", repr((*self._first(), rates))).encode())

    def _first(self) -> list[Any]:
        return [self._first_state, *(state for _, state in self._first_inner)]

    def step(self, *metric: float) -> None:
        self.scheduler.step(*metric)
        self._steps += 1

    def state_dict(self) -> dict[str, Any]:
        own = {"kind": self.kind, "steps": self._steps, "built": self._checksum}
        return own | {"state": self.scheduler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any], built: list[dict[str, Any]]) -> None:
        """Call it with the optimizer loaded. `built` is what the saved run's groups began with."""
        self._steps = saved["steps"]
        groups = self._optimizer.param_groups
        if saved["built"] != self._checksum and not self.follows_metric:
            return self._replay()
        self.scheduler.load_state_dict(saved["state"])
        for group, then, now in zip(groups, built, self._first_numbers, strict=False):
            # After a plateau's cuts, an edited rate is cut in the same proportion.
            if self.follows_metric and (old := then["lr"]) not in (0, now["lr"]):
                set_number(group, "lr", now["lr"] * (numbers(group)["lr"] / old))

    def _replay(self) -> None:
        """Bring an edited scheduler to where it would be, had the run begun with it."""
        groups = self._optimizer.param_groups
        loaded, driven = [numbers(group) for group in groups], {"lr"}
        for group, first in zip(groups, self._first_numbers, strict=False):
            for name, value in first.items():
                set_number(group, name, value)
        for inner, first in self._first_inner:
            inner.load_state_dict(copied(first))
        self.scheduler.load_state_dict(copied(self._first_state))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # before the optimizer's
            for step in range(self._steps):
                self.scheduler.step()
                if step in (0, self._steps - 1):  # a cycle may end where it began
                    for group, first in zip(groups, self._first_numbers, strict=False):
                        driven.update(name for name, _ in numbers(group).items() - first.items())
        # What the scheduler does not drive, and a group that the run added, stay as loaded.
        for number, (group, values) in enumerate(zip(groups, loaded, strict=True)):
            for name, value in values.items():
                if number >= len(self._first_numbers) or name not in driven:
                    set_number(group, name, value)
        if join().rank == 0:
            logging.getLogger("treadle").warning(
                "the %s or its learning rate has changed: training continues as if the run had "
                "begun with the new settings",
                self.kind,
            )


def copied(state: Any) -> Any:
    """A deep copy that still holds the same objects with states of their own."""
    tensors = {id(x): x for x in _leaves(state) if isinstance(x, Tensor)}
    known = {id(x): x for x in _holders(state)} | {key: owned(x) for key, x in tensors.items()}
    return copy.deepcopy(state, known)


def _leaves(state: Any) -> list[Any]:
    if isinstance(state, dict | list | tuple):
        items = state.values() if isinstance(state, dict) else state
        return [each for item in items for each in _leaves(item)]
    return [state]


def _holders(state: Any) -> list[Any]:
    return [each for each in _leaves(state) if hasattr(each, "load_state_dict")]


def _inner(state: Any) -> list[Any]:
    """The schedulers in a state, as a warm-up's holds the one that follows it."""
    found = [each for each in _holders(state) if not isinstance(each, Optimizer)]
    return [*found, *(x for each in found for x in _inner(each.state_dict()))]
