"""The values that `optax.inject_hyperparams` keeps in an optimizer's state."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from treadle import ConfigError, arrays
from treadle_jax._batches import path_name
from treadle_jax._programs import Optimizer
from treadle_jax._trees import Tree, check_fit, fitted, is_injected


class Hyperparameter(NamedTuple):
    state: Tree
    place: int  # among the buffers
    scheduled: bool  # optax then writes it anew at each step

    def get(self) -> Any:
        value = arrays.to_host(self.state.buffers[self.place])
        if value.shape or value.dtype.kind != "f":
            return value.tolist()
        return float(str(value))  # 0.1, and not single precision's 0.10000000149

    def set(self, name: str, value: Any) -> None:
        leaves: list[Any] = list(self.state.buffers)
        old = leaves[self.place]
        if self.scheduled:
            raise ConfigError(
                f"{name!r} follows an optax schedule, which would overwrite this value: give "
                "inject_hyperparams a number for it, or leave it to the schedule"
            )
        if old.dtype.kind in "iu" and np.any(np.mod(value, 1)):
            raise ConfigError(
                f"{name!r} was given to optax as an integer, and cannot take {value}: write its "
                "first value with a decimal point"
            )
        placed = getattr(old, "committed", False)
        if isinstance(value, float) and old.dtype.kind == "f" and not (old.shape or placed):
            # The next step takes it from the host, for a small part of what `device_put` costs.
            leaves[self.place] = np.array(value, old.dtype)
        else:
            check_fit("hyperparameter", {name: value}, {name: old})
            leaves[self.place] = fitted(value, old)
        self.state.buffers = leaves


def injected(state: Tree, prefix: str) -> dict[str, jax.Array]:
    """Those of the state's leaves that are hyperparameters."""
    return {
        prefix + name: state.buffers[state.layout.loose.index(place)]
        for place, (name, path) in enumerate(zip(state.names, state.paths, strict=True))
        if is_injected(path)
    }


def find(optimizers: Mapping[str, Optimizer]) -> dict[str, dict[str, Hyperparameter]]:
    """Each optimizer's hyperparameters, by name."""
    found: dict[str, dict[str, Hyperparameter]] = {group: {} for group in optimizers}
    for group, optimizer in optimizers.items():
        state = optimizer.state
        places = [
            (state.layout.loose.index(place), path[:-2], path_name(path[-1:]))
            for place, path in enumerate(state.paths)
            if is_injected(path)
        ]
        counts = Counter(name for _, _, name in places)
        for place, owner, name in places:
            schedule = f"{path_name(owner)}/hyperparams_states/{name}/".lstrip("/")
            # The parts of an optax.chain or optax.partition may each have a rate.
            labels = [key for key in owner if not isinstance(key, jax.tree_util.GetAttrKey)]
            part = f"{path_name(labels or owner)}/" if counts[name] > 1 and owner else ""
            found[group][part + ("lr" if name == "learning_rate" else name)] = Hyperparameter(
                state, place, any(other.startswith(schedule) for other in state.names)
            )
    if not any(found.values()):
        raise ConfigError(
            "an optax optimizer shows its hyperparameters only if it is made with "
            "optax.inject_hyperparams, as in optax.inject_hyperparams(optax.adam)"
            "(learning_rate=1e-3)"
        )
    return found
