"""Marking the calls of modules while a loss is traced.

Neither Equinox nor Flax NNX has hooks, or tells a module its name. So while a trace is made, the
`__call__` of their classes opens a scope and marks its inputs and outputs. `_scopes.py` then works
out which module each call was.
"""

import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from treadle_jax._batches import path_name
from treadle_jax._engine import is_key
from treadle_jax._marks import Call, Mark, mark_p
from treadle_jax._trees import is_float

_PLAIN = (tuple, list, dict)
_numbers = itertools.count()
_patching = threading.RLock()  # all threads share the classes


@contextmanager
def marking_calls(modules: Mapping[str, Any]) -> Iterator[None]:
    """A block in which calls are marked. `modules` are the parameters' containers, by path."""
    paths, thread = {id(node): path for path, node in modules.items()}, threading.get_ident()
    running: list[tuple[Any, dict[int, str]]] = []  # each module, and its members' paths in it

    def marked(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller, siblings = running[-1] if running else (None, {})
            if threading.get_ident() != thread or self is caller:  # as through super()
                return method(self, *args, **kwargs)
            members = dict(_members(self, "", set()))
            weights = {path: x for path, x in members.items() if is_float(x)}
            this = Call(
                f"{type(self).__name__}#{next(_numbers)}",
                _without_arrays(self),
                paths.get(id(self)),
                siblings.get(id(self)),
                tuple(weights),
            )
            running.append((self, {id(x): path for path, x in members.items()}))
            try:
                with jax.named_scope(this.scope):
                    mark_p.bind(*weights.values(), mark=Mark("", call=this))
                    for name, value in (*_named(method, args), *kwargs.items()):
                        _show("input", name, value)
                    result = method(self, *args, **kwargs)
                    _show("output", "output", result)
            finally:
                running.pop()
            return result

        return call

    with _patching, ExitStack() as patches:
        for owner in _owners({*map(type, modules.values()), *_library_classes()}):
            method = vars(owner)["__call__"]
            patches.callback(setattr, owner, "__call__", method)
            owner.__call__ = marked(method)
        yield


def _library_classes() -> list[type]:
    """Modules that need not be among the parameters: `nnx.merge` makes them in the loss."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    layers = _subclasses(equinox.Module) if equinox else []
    return [
        *(_subclasses(nnx.Module) if nnx else []),
        *(each for each in layers if each.__module__.startswith("equinox.nn")),
    ]


def _subclasses(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [each for child in children for each in (child, *_subclasses(child))]


def _owners(classes: set[type]) -> list[Any]:
    """The classes that define these classes' `__call__`, without wrappers such as `Partial`."""
    owners = {next((c for c in each.__mro__ if "__call__" in vars(c)), None) for each in classes}
    return [
        owner
        for owner in filter(None, owners)
        if inspect.isfunction(vars(owner)["__call__"])
        and not owner.__module__.startswith(("jax.", "equinox._"))
    ]


def _members(node: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """All that is in a module, each once: an NNX module may refer back to its parent."""
    seen.add(id(node))
    for key, child in jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)[0]:
        if id(child) not in seen:
            yield (inner := f"{path}/{path_name(key)}"), child
            yield from _members(child, inner, seen)


def _without_arrays(module: Any) -> Any:
    """A module with only its settings, for filters to test. Tracers must not outlive a trace."""
    bare = object.__new__(type(module))
    for name, value in getattr(module, "__dict__", {}).items():
        parts = value if type(value) is tuple else (value,)
        if all(isinstance(part, int | float | str | None) for part in parts):
            vars(bare)[name] = value
    return bare


def _named(method: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """The arguments by name. A nameless one goes by its position."""
    found = [*inspect.signature(method).parameters.values()][1:]
    names = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return zip([*names, *map(str, range(len(names), len(args)))], args, strict=False)


def _show(role: str, name: str, value: Any) -> None:
    """Mark the arrays in plain containers, but not in a model's state or its random streams."""
    for path, array in jax.tree.leaves_with_path(value, lambda x: not isinstance(x, _PLAIN)):
        if isinstance(array, jax.Array) and not is_key(array):
            label = "_".join([name, *(path_name([key]) for key in path)])
            mark_p.bind(array, mark=Mark(label, role=role))
