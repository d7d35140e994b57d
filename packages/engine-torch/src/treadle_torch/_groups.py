"""The numbers in an optimizer's parameter groups."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_BETAS = ("beta1", "beta2")


def numbers(group: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(group) | dict(zip(_BETAS, group.get("betas", ()), strict=False))
    return {
        name: value.item() if isinstance(value, Tensor) else value
        for name, value in values.items()
        if isinstance(value, int | float | Tensor) and not isinstance(value, bool)
    }


def set_number(group: dict[str, Any], name: str, value: Any) -> None:
    if name in _BETAS and name not in group:
        betas, at = list(group["betas"]), _BETAS.index(name)
        betas[at] = betas[at].fill_(value) if isinstance(betas[at], Tensor) else value
        group["betas"] = tuple(betas)
    elif isinstance(group.get(name), Tensor):
        group[name].fill_(value)
    else:
        group[name] = value
