"""A config's seed reaches a framework when that is imported, wherever the import stands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle import _discovery
from treadle._engine.engines import engines


@contextmanager
def seeding_imports(seed: int | None) -> Iterator[None]:
    """A block in which importing a framework also seeds it."""
    points = _discovery.installed(_discovery.ENGINES) if seed is not None else []
    watched = {name for point in points for name in (point.name, point.module.partition(".")[0])}
    seeded, importing = set(engines()), []

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            others = (each.find_spec(name, path) for each in sys.meta_path if each is not finder)
            spec: Any = next(filter(None, others), None) if name in watched else None
            if spec is not None and spec.loader is not None:
                run = spec.loader.exec_module
                spec.loader.exec_module = lambda module: execute(run, module)
            return spec

    def execute(run: Any, module: Any) -> None:
        importing.append(module)
        try:
            run(module)
        finally:
            importing.pop()
        # An engine's package imports its framework, and cannot be used until both are whole.
        for name in () if importing else engines().keys() - seeded:
            seeded.add(name)
            engines()[name].seed(seed or 0)

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
