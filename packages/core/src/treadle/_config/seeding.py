"""A config's seed reaches a framework that the factory is first to import."""

import functools
import sys
from typing import Any

import numpy as np

from treadle import _discovery
from treadle._engine.engines import engines


class Seeding:
    """A block in which importing a framework seeds it, and uses up no random numbers."""

    def __init__(self, seed: int) -> None:
        points = _discovery.installed(_discovery.ENGINES)
        self._watched = {name for p in points for name in (p.name, p.module.partition(".")[0])}
        self._seed, self._seeded, self._depth = seed, set(engines()), 0

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None) if name in self._watched else None
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Any, module: Any) -> None:
        del module.__spec__.loader.exec_module
        self._depth += 1
        try:
            before = np.random.get_state()  # importing JAX draws from it
            execute(module)
            np.random.set_state(before)
        finally:
            self._depth -= 1
        # An engine's package imports its framework, and cannot be used until both are whole.
        for name in () if self._depth else engines().keys() - self._seeded:
            self._seeded.add(name)
            engines()[name].seed(self._seed)
