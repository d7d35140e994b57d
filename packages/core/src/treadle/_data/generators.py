"""Every random generator that a run draws from."""

import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle._data.iterator import SerialIterator, Shuffles
from treadle._engine.engines import Engine, engines
from treadle._errors import ConfigError

# The search for generators stays clear of the examples themselves.
_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 20_000, 10, 256
_NESTED: dict[type, Engine] = {SerialIterator: Shuffles()}
_INNER: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__self__",),
    BuiltinMethodType: ("__self__",),
}


def seed(seed: int) -> None:
    """Seed Python, NumPy and every framework that has been imported."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ConfigError(f"a seed is a whole number from 0 to {2**32 - 1}, not {seed!r}")
    random.seed(int(seed))
    np.random.seed(seed)
    for engine in engines().values():
        engine.seed(int(seed))


def diverge(rank: int) -> None:
    """Give this rank draws of its own. Rank 0 keeps those of a single process."""
    if rank:
        seed(int(np.random.SeedSequence([np.random.randint(2**31), rank]).generate_state(1)[0]))


class _Builtin(Engine):
    """Python's and NumPy's generators."""

    generator_types = (random.Random, np.random.RandomState, np.random.Generator)

    def get_random_state(self, generator: Any = None) -> Any:
        if generator is None:
            return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        python = isinstance(generator, random.Random)
        return generator.getstate() if python else generator.get_state(legacy=False)

    def set_random_state(self, state: Any, generator: Any = None) -> None:
        if generator is None:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (getattr(generator, "setstate", None) or generator.set_state)(state)


def _sources() -> dict[str, Engine]:
    return {"builtin": _Builtin(), **engines()}


class Generators:
    """The global generators, and those that the owners hold, or their functions and modules do."""

    def __init__(self, owners: Callable[[], Mapping[str, object]], *skip: object) -> None:
        self._owners, self._skip = owners, skip

    @functools.cached_property
    def held(self) -> dict[str, tuple[Engine, Any]]:
        kinds = {kind: source for source in _sources().values() for kind in source.generator_types}
        found = dict(_walk(self._owners(), self._skip))
        return {
            path: (source, value)
            for path, value in (found | _globals_of(found.values())).items()
            for kind, source in (kinds | _NESTED if path.startswith("/data/") else kinds).items()
            if issubclass(type(value), kind) and not isinstance(value, random.SystemRandom)
        }

    def get(self) -> dict[str, Any]:
        states = {name: source.get_random_state() for name, source in _sources().items()}
        states |= {path: source.get_random_state(g) for path, (source, g) in self.held.items()}
        return {name: state for name, state in states.items() if state is not None}

    def set(self, states: Mapping[str, Any]) -> None:
        for path in self.held.keys() & states:
            self.held[path][0].set_random_state(states[path], self.held[path][1])
        for name, source in _sources().items():
            if name in states:
                source.set_random_state(states[name])

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A block whose draws are put back."""
        states = self.get()
        try:
            yield
        finally:
            self.set(states)

    def __getstate__(self) -> dict[str, Any]:
        return {"_owners": self._owners, "_skip": self._skip}


def _walk(owners: Mapping[str, object], skip: Iterable[object]) -> Iterator[tuple[str, object]]:
    queue = deque((f"/{name}", owner, 0) for name, owner in owners.items())
    seen = set(map(id, [*skip, *owners.values()]))
    while queue:
        path, value, depth = queue.popleft()
        yield path, value
        if depth < _MAX_DEPTH and len(seen) < _MAX_OBJECTS:
            for name, child in _children(value):
                if id(child) not in seen and not isinstance(child, int | float | str | None):
                    seen.add(id(child))
                    queue.append((f"{path}/{name}", child, depth + 1))


def _globals_of(values: Iterable[object]) -> dict[str, object]:
    """The variables of the modules that define these objects' classes, and these functions."""
    names = {(v if isinstance(v, FunctionType) else type(v)).__module__ for v in values}
    libraries = {*sys.stdlib_module_names, "numpy", *engines()}
    return {
        f"/globals/{name}/{variable}": value
        for name in sorted(name for name in names if isinstance(name, str))  # a proxy's may not be
        if name in sys.modules and name.partition(".")[0] not in libraries
        for variable, value in vars(sys.modules[name]).items()
    }


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _MAX_ITEMS else []
    if isinstance(value, dict):
        small = len(value) <= _MAX_ITEMS
        return [item for item in value.items() if isinstance(item[0], str)] if small else []
    if isinstance(value, CellType):
        with suppress(ValueError):  # a variable that has no value yet
            return [("value", value.cell_contents)]
    if isinstance(value, type | ModuleType):
        return []
    inner = [(name, getattr(value, name, None)) for name in _INNER.get(type(value), ())]
    return [*getattr(value, "__dict__", {}).items(), *inner]
