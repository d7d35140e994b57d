"""Plain tensors that an optimizer keeps for sharded parameters, as it may if it uses `to_local`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle_torch._dtensors import from_local, is_sharded, local
from treadle_torch._tensors import beside


def wrap(
    state: Mapping[str, dict[str, Any]], parameters: Mapping[str, Tensor]
) -> dict[str, dict[str, str]]:
    """Make DTensors of those that are a rank's part, and say of each if it is a "part" or "whole".

    One tensor could have the shape of its parameter's part by chance, so all of a key's must.
    """
    plain = [
        (name, key)
        for name, values in state.items()
        if is_sharded(parameters[name])
        for key, value in values.items()
        if isinstance(value, Tensor) and not is_sharded(value) and value.dim()
    ]
    wholes = {key for name, key in plain if state[name][key].shape != local(parameters[name]).shape}
    kinds: dict[str, dict[str, str]] = {}
    for name, key in plain:
        kinds.setdefault(name, {})[key] = "whole" if key in wholes else "part"
        if key not in wholes:
            state[name][key] = from_local(state[name][key], parameters[name])
    return kinds


def unwrapped(value: Tensor, parameter: Tensor, kind: str | None) -> Tensor:
    """A saved tensor as the optimizer kept it. `kind` is what `wrap` said of it, if anything."""
    if kind == "whole":
        return value
    return local(beside(value, parameter)) if kind else beside(value, parameter)
