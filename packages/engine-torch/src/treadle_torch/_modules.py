"""A model's modules and weights, under names that hold no wrapper's prefix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treadle import ConfigError, arrays
from treadle_torch._dtensors import laid_like
from treadle_torch._internals import COMPILED_CHILD, compiled_in_place, is_compiled, wraps_compiled
from treadle_torch._tensors import as_tensor, dense, dtype_name

_MAY_GROW = 1 << 20  # elements. A copy of a larger buffer would cost a save too much.


class Place(NamedTuple):
    """A module in the model. `called` is the module with its wrappers, as its parent holds it."""

    path: str
    module: nn.Module
    called: nn.Module
    compiled: bool  # it is the root of a compiled region
    hidden: bool  # it is inside one


def wrapped(module: object) -> str | None:
    """The attribute in which a wrapper holds its module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return COMPILED_CHILD if isinstance(module, nn.Module) and wraps_compiled(module) else None


def takes_hooks(module: nn.Module) -> bool:
    """Whether a hook on this module would run outside compiled code."""
    return not isinstance(module, torch.jit.ScriptModule) and not compiled_in_place(module)


def walk(roots: Mapping[str, nn.Module]) -> Iterator[Place]:
    """Each module once, parents first."""
    stack = [(name, root, False) for name, root in reversed(list(roots.items()))]
    seen = set()
    while stack:
        path, called, hidden = stack.pop()
        module, compiled = called, False
        while inner := wrapped(module):
            module, compiled = getattr(module, inner), compiled or inner == COMPILED_CHILD
        if id(module) not in seen:
            seen.add(id(module))
            forward = getattr(module, "forward", None)  # a scripted container has none
            compiled = compiled or not takes_hooks(module) or is_compiled(forward)
            yield Place(path, module, called, compiled and not hidden, hidden)
            children = reversed(list(module.named_children()))
            stack += [(f"{path}/{name}", child, hidden or compiled) for name, child in children]


def named_parameters(roots: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    """Every parameter, frozen ones too. A shared one has its first name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for place in walk(roots):
        # The stock method, since some libraries' modules override it with other arguments.
        for name, parameter in nn.Module.named_parameters(place.module, recurse=False):
            found.setdefault(id(parameter), (f"{place.path}/{name}", parameter))
    return dict(found.values())


def saved_buffers(roots: Mapping[str, nn.Module]) -> list[tuple[nn.Module, str]]:
    """Each as its module and its name there, since `forward` may replace the tensor."""
    saved = {id(x) for root in roots.values() for x in root.state_dict(keep_vars=True).values()}
    return [
        (place.module, name)
        for place in walk(roots)
        for name, buffer in place.module.named_buffers(recurse=False)
        if id(buffer) in saved
    ]


@contextmanager
def evaluating(roots: Mapping[str, nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for root in roots.values() for module in root.modules()]
    try:
        for root in roots.values():
            root.eval()
        yield
    finally:
        for module, training in modes:  # parents first, as `train` also sets the children
            if module.training != training:
                module.train(training)


def plain_key(root: nn.Module, key: str) -> str:
    module: object = root
    *path, name = key.split(".")
    parts = []
    for part in path:
        if part != wrapped(module):
            parts.append(part)
        module = getattr(module, part, None)
    return ".".join([*parts, name])


def live_weights(roots: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The very parameters and buffers, under the keys that the unwrapped model would give them.

    `roots` maps a prefix for the keys to a module.
    """
    return {
        prefix + plain_key(root, key): value
        for prefix, root in roots.items()
        for key, value in root.state_dict(keep_vars=True).items()
    }


def weights(roots: Mapping[str, nn.Module]) -> dict[str, Any]:
    found = live_weights(roots).items()
    return {key: _detached(value) for key, value in found if not is_lazy(value)}


def _detached(value: Any) -> Any:
    # Memory that NumPy has seen cannot grow again, and a buffer may be about to.
    buffer = value.__class__ is Tensor and value.is_cpu and value.numel() <= _MAY_GROW
    return value.detach().clone() if buffer else arrays.detach(value)


def check_weights(
    roots: Mapping[str, nn.Module], saved: Mapping[str, Any], where: str, *, cast: bool
) -> None:
    """With `cast`, as for weights to start from, another dtype is no change."""
    own = live_weights(roots)
    given = {id(own[key]) for key in saved if cast and key in own}  # tied weights need one name
    for key, value in own.items():
        if key not in saved:
            if not is_lazy(value) and id(value) not in given:
                raise ConfigError(f"the model has changed: {where}/{key} is not in the saved state")
        elif isinstance(value, Tensor) and not is_lazy(value):
            then, now = _describe(as_tensor(saved[key])), _describe(value)
            if then[0] != now[0] or (then != now and not cast):
                raise ConfigError(
                    f"the model has changed: {where}/{key} was saved as {then[1]} {then[0]}, "
                    f"and is now {now[1]} {now[0]}"
                )
    for key in saved:
        if key not in own:
            raise ConfigError(f"the model has changed: {where}/{key} was saved, and is now gone")


def _describe(tensor: Tensor) -> tuple[tuple[int, ...], str]:
    return tuple(tensor.shape), dtype_name(tensor.dtype)


def load_weights(roots: Mapping[str, nn.Module], saved: Mapping[str, Any]) -> None:
    for prefix, root in roots.items():
        state = root.state_dict(keep_vars=True)  # it carries the modules' version numbers
        for key, own in state.items():
            value = saved.get(prefix + plain_key(root, key), own)
            state[key] = (
                _like(value, own) if value is not own and isinstance(own, Tensor) else value
            )
        root.load_state_dict(state)


def _like(saved: Any, own: Tensor) -> Tensor:
    """A file holds a sparse tensor as a dense one."""
    value: Tensor = laid_like(as_tensor(saved), own)
    if value.layout == own.layout:
        return value
    value = dense(value).to(own.device, own.dtype)
    return own if value.equal(dense(own)) else value.to_sparse(layout=own.layout)


def switches(roots: Mapping[str, nn.Module]) -> dict[str, bool]:
    """Whether each module is in training mode, and each parameter is trained, by path."""
    modes = {place.path: place.module.training for place in walk(roots)}
    return modes | {name: p.requires_grad for name, p in named_parameters(roots).items()}


def set_switches(roots: Mapping[str, nn.Module], values: Mapping[str, bool]) -> None:
    for path, module, *_ in walk(roots):  # parents first, as `train` also sets the children
        if values.get(path, module.training) != module.training:
            module.train(values[path])
    for name, parameter in named_parameters(roots).items():
        parameter.requires_grad = values.get(name, parameter.requires_grad)
