"""Buffers that a run gives another size, such as a quantisation observer's, or adds or drops."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from treadle import arrays
from treadle_torch._internals import persistent_buffers
from treadle_torch._modules import plain_key
from treadle_torch._tensors import as_tensor, dtype_name

_ABSENT, _NONE = "absent", "None"


class Buffers:
    """A saved buffer of another form is taken if both runs were built with the same one.

    A model that was built differently is thus still refused.
    """

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self._roots = roots
        self._built = self._forms()

    def _forms(self) -> dict[str, str]:
        return {
            f"{name}.{plain_key(root, path + key)}": _form(buffer)
            for name, root in self._roots.items()
            for path, module in _owners(root)
            for key, buffer in persistent_buffers(module).items()
        }

    def changed(self) -> dict[str, str]:
        """The form, as it was built, of each buffer that now has another."""
        now, built = self._forms(), self._built
        keys = (key for key in built | now if built.get(key) != now.get(key))
        return {key: built.get(key, _ABSENT) for key in keys if built.get(key) != "lazy"}

    def fit(
        self,
        roots: Mapping[str, nn.Module],
        saved: Mapping[str, Any],
        changed: Mapping[str, str] | None,
        undo: list[tuple[Any, ...]],
    ) -> None:
        """Give the buffers of these roots, by their keys' prefix, the forms that are saved.

        `changed` is the saved run's; weights alone have none. `undo` gets what `put_back` needs.
        """
        names = {id(root): name for name, root in self._roots.items()}
        by_owner: dict[str, list[str]] = {}
        for key in saved:
            leaf = key.rpartition(".")[2]
            by_owner.setdefault(key.removesuffix(leaf), []).append(leaf)
        for start, root in roots.items():
            for wrapped_path, module in _owners(root):
                own, prefix = persistent_buffers(module), plain_key(root, wrapped_path)
                leaves = by_owner.get(start + prefix, ())
                new = (x for x in leaves if x not in own and getattr(module, x, None) is None)
                for leaf in (*own, *new):
                    path, key = f"{names[id(root)]}.{prefix}{leaf}", start + prefix + leaf
                    old, built = own.get(leaf), self._built.get(path, _ABSENT)
                    value = saved.get(key)
                    if _form(old) in ("lazy", _form(value)):
                        continue
                    if changed is None:
                        takes = value is not None and leaf in own and _awaits_size(old, value)
                    else:
                        same = (_ABSENT, _NONE) if value is None else (_form(value),)
                        takes = built == changed[path] if path in changed else built in same
                    if takes:
                        undo.append((module, leaf, arrays.detach(own.get(leaf, _ABSENT))))
                        gone = value is None and built == _ABSENT
                        _set(module, leaf, _ABSENT if gone else _room(value, old, module, root))


def put_back(undo: list[tuple[Any, ...]]) -> None:
    for each in reversed(undo):
        _set(*each)


def _owners(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module, with the prefix of its keys."""
    for path, module in nn.Module.named_modules(root, remove_duplicate=False):
        if not isinstance(module, torch.jit.ScriptModule):
            yield f"{path}." if path else "", module


def _form(value: Any) -> str:
    if value is None or is_lazy(value):
        return _NONE if value is None else "lazy"
    if not hasattr(value, "shape"):  # a module's extra state
        return _NONE
    return (
        f"{dtype_name(value.dtype) if torch.is_tensor(value) else value.dtype} {list(value.shape)}"
    )


def _awaits_size(old: torch.Tensor | None, value: Any) -> bool:
    """Whether it only holds a place, as an observer's does until the first batch."""
    return old is None or (old.numel() <= 1 and tuple(old.shape) != tuple(value.shape))


def _room(value: Any, old: torch.Tensor | None, *holders: nn.Module) -> torch.Tensor | None:
    if value is None:
        return None
    near = [old] if old is not None else (p for each in holders for p in each.parameters())
    return torch.empty_like(as_tensor(value), device=next((x.device for x in near), None))


def _set(module: nn.Module, name: str, value: Any) -> None:
    if isinstance(value, str):
        delattr(module, name)
    elif value is not None and (old := persistent_buffers(module).get(name)) is not None:
        old.data = value  # the same tensor, since others may hold it
    else:
        vars(module).pop(name, None)  # a plain None may have held its place
        module.register_buffer(name, value)
