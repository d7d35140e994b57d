"""Showing probes what enters and leaves each module."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from treadle import Tag, intercept

from ._context import state
from ._model import Model
from ._module import Module
from ._tape import Variable

Offer: TypeAlias = Callable[[Tag, Any], None]


@contextmanager
def tapped(model: Model, offer: Offer) -> Iterator[None]:
    """Shadow the modules' public methods for a while, so that unwatched steps pay nothing."""

    def show(tag: Tag, value: Any) -> None:
        if state.trace is not None and isinstance(value, Variable):
            state.trace.watched.append((value, functools.partial(show, tag)))
        else:
            offer(tag, value)

    def tagged(value: Any, name: str) -> None:
        path = model.scope(state.frame) or "main"
        show(Tag(path, "tagged", name, None, model.current().modules.get(path)), value)

    shadowed = [
        (module, path, method, names)
        for path, module in model.current().modules.items()
        for method, names in _methods(type(module)).items()  # type: ignore[arg-type]
        if method not in vars(module)
    ]
    for module, path, method, names in shadowed:
        vars(module)[method] = _tap(module, path, method, names, show)
    try:
        with intercept(tag=tagged):
            yield
    finally:
        for module, _, method, _ in shadowed:
            vars(module).pop(method, None)


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> dict[str, tuple[list[str], str]]:
    """The methods to tap, each with the names of its positional arguments and of its `*args`."""
    methods = {}
    for name, function in inspect.getmembers_static(kind, inspect.isfunction):
        if name == "forward" or not (name.startswith("_") or hasattr(Module, name)):
            spec = inspect.getfullargspec(inspect.unwrap(function))
            methods[name] = spec.args[1:], spec.varargs or "input"
    return methods


def _tap(
    module: Module, path: str, method: str, names: tuple[list[str], str], show: Offer
) -> Callable[..., Any]:
    inner, (positional, rest) = getattr(module, method), names

    def show_all(role: str, name: str, value: Any) -> None:
        if isinstance(value, Variable | np.ndarray):
            show(Tag(path, role, name, method, module), value)
        elif isinstance(value, tuple | list | Mapping):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                show_all(role, f"{name}_{key}", item)

    @functools.wraps(inner)
    def tap(*args: Any, **kwargs: Any) -> Any:
        given = [*zip(positional, args, strict=False), (rest, args[len(positional) :])]
        for name, value in (*given, *kwargs.items()):
            show_all("input", name, value)
        result = inner(*args, **kwargs)
        show_all("output", "output", result)
        return result

    return tap
