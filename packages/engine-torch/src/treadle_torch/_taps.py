"""Hooks that see values enter and leave modules, for as long as someone looks."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

import treadle
from treadle import Tag, arrays
from treadle_torch._modules import Place, takes_hooks

Enter = Callable[[Place, tuple[Any, ...], dict[str, Any]], None]
Leave = Callable[[Place, Any], None]
_TRACKER = ModuleTracker()  # never entered, so it has no hooks


def _recomputing() -> bool:
    """Activation checkpointing calls modules a second time, from the backward pass."""
    return bool(_TRACKER.is_bw)


@contextmanager
def following(places: Iterable[Place], enter: Enter, leave: Leave) -> Iterator[None]:
    """Call `enter` and `leave` around each module's call, but never from compiled code."""

    def hook(place: Place) -> None:
        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not torch.compiler.is_compiling() and not _recomputing():
                enter(place, args, kwargs)

        def after(_: nn.Module, args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling() and not _recomputing():
                leave(place, output)

        hooks.enter_context(place.called.register_forward_pre_hook(before, with_kwargs=True))
        hooks.enter_context(place.called.register_forward_hook(after, always_call=True))

    with ExitStack() as hooks:
        for place in places:
            if not place.hidden and takes_hooks(place.called):
                hook(place)
        yield


@contextmanager
def tapping(places: list[Place], offer: Callable[[Tag, Any], None]) -> Iterator[None]:
    running: list[Place] = []

    def show(place: Place, role: str, name: str, value: Any) -> None:
        single = arrays.is_array(value)
        for field, array in arrays.fields(value):
            label = name if single else f"{name}_{field.replace('/', '_')}"
            offer(Tag(place.path, role, label, "forward", place.module), array)

    def enter(place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append(place)
        names = argument_names(place.module, len(args))
        for name, value in (*zip(names, args, strict=True), *kwargs.items()):
            show(place, "input", name, value)

    def leave(place: Place, output: Any) -> None:
        if running:
            running.pop()
        show(place, "output", "output", output)

    def tagged(value: Any, name: str) -> None:
        if torch.compiler.is_compiling() or _recomputing():
            return
        if running:
            offer(Tag(running[-1].path, "tagged", name, "forward", running[-1].module), value)
        else:
            offer(Tag("main", "tagged", name), value)

    with following(places, enter, leave), treadle.intercept(tag=tagged):
        yield


def argument_names(module: nn.Module, count: int) -> list[str]:
    """What `forward` calls its first `count` arguments. A nameless one goes by its position."""
    names = []
    if not isinstance(module, torch.jit.ScriptModule):
        found = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *map(str, range(len(names), count))]
