"""Every random generator that a run draws from."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType
from typing import Any

import numpy as np

from treadle._engine.engines import Engine, engines
from treadle._engine.world import World
from treadle._errors import ConfigError, logger


def seed(seed: int) -> None:
    """Seed the global generators of Python, NumPy and every framework imported so far.

    Args:
        seed: A whole number from 0 to 2**32 - 1.

    Example:
        >>> seed(0)
        >>> np.random.randint(100)
        44
    """
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ConfigError(f"a seed is a whole number from 0 to {2**32 - 1}, not {seed!r}")
    random.seed(int(seed))
    np.random.seed(seed)
    for engine in engines().values():
        engine.seed(int(seed))


def diverge(world: World, generators: "Generators") -> None:
    """Give each data rank draws of its own. The first keeps those of a single process."""
    if rank := world.data_rank:
        seed(int(np.random.SeedSequence([np.random.randint(2**31), rank]).generate_state(1)[0]))
    if world.data_size < world.size:  # ranks that read the same batches must drop the same units
        generators.set(world.gather_data(generators.get())[rank])


class _Builtin(Engine):
    """Python's and NumPy's generators."""

    generator_types = (random.Random, np.random.RandomState, np.random.Generator)

    def get_random_state(self, generator: Any = None) -> Any:
        if generator is None:
            return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        if isinstance(generator, random.Random):
            return None if isinstance(generator, random.SystemRandom) else generator.getstate()
        return generator.get_state(legacy=False)

    def set_random_state(self, state: Any, generator: Any = None) -> None:
        if generator is None:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (getattr(generator, "setstate", None) or generator.set_state)(state)


def sources() -> dict[str, Engine]:
    return {"builtin": _Builtin(), **engines()}


def generator_types() -> tuple[type, ...]:
    return sum((source.generator_types for source in engines().values()), _Builtin.generator_types)


def source_of(generator: object) -> Engine | None:
    return next((s for s in sources().values() if isinstance(generator, s.generator_types)), None)


def described(generator: Any) -> list[Any]:
    """A generator as plain values, from which `made` makes it again."""
    source: Any = source_of(generator)
    return [
        type(generator).__module__,
        type(generator).__name__,
        source.get_random_state(generator),
    ]


def made(module: str, name: str, state: Any) -> Any:
    """Only the known classes of generator are made, whatever a checkpoint names."""
    cls = {(each.__module__, each.__name__): each for each in generator_types()}[module, name]
    bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
    generator = cls(bits[state["bit_generator"]]()) if module.startswith("numpy") else cls()
    source: Any = source_of(generator)
    source.set_random_state(state, generator)
    return generator


class Generators:
    """The global generators, and those that `held` gives by path."""

    def __init__(self, held: Callable[[], Mapping[str, Any]] = dict, roots: Any = dict) -> None:
        self._held, self._roots = held, roots

    def get(self) -> dict[str, Any]:
        states = {name: source.get_random_state() for name, source in sources().items()}
        states |= {path: described(generator)[2] for path, generator in self._held().items()}
        return {name: state for name, state in states.items() if state is not None}

    def set(self, states: Mapping[str, Any]) -> None:
        held = self._held()
        for path, state in states.items():
            generator = held.get(path)
            if path[0] == "/":
                generator = _along(path.split("/")[1:], self._roots() | {"globals": sys.modules})
                if generator is None:
                    logger.warning("the resume may not be exact: the generator %s is gone", path)
            if source := source_of(generator):
                source.set_random_state(state, generator)
            elif hasattr(generator, "_passes"):  # a SerialIterator inside other data
                vars(generator).update(_seed=state[0], _passes=state[1])
        for name, source in sources().items():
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


def _along(parts: list[str], value: Any) -> Any:
    """What a path of the first release's leads to, by attributes, keys and places; or None."""
    if not parts or value is None:
        return value
    if isinstance(value, list | tuple):
        value = {str(place): item for place, item in enumerate(value)}
    if not isinstance(value, dict):
        name = "cell_contents" if isinstance(value, CellType) else parts[0]
        return _along(parts[1:], getattr(value, name, None))
    ends = range(len(parts), 0, -1)  # a key may have slashes of its own
    found = (_along(parts[end:], value.get("/".join(parts[:end]))) for end in ends)
    return next((each for each in found if each is not None), None)
