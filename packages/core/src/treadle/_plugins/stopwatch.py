"""Where the time goes."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any


class Stopwatch:
    """Adds up the seconds spent in functions, without those of timed functions inside them."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.seconds, self._inner = dict.fromkeys(keys, 0.0), 0.0

    def call(self, key: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._inner, start = self._inner, 0.0, perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent = perf_counter() - start
            self.seconds[key] = self.seconds.get(key, 0.0) + spent - self._inner
            self._inner = outer + spent
