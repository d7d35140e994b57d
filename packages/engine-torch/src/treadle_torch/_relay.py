"""Reports made inside compiled code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle_torch._graph import UNDRAWN


class _Link:
    def __init__(self, earlier: "_Link | None", report: tuple[Any, ...]) -> None:
        self.earlier, self.report = earlier, report


class Relay:
    """Holds such reports until the code has returned, so that the compiler never meets the trainer.

    They form a chain rather than a list, whose every length would be compiled anew.
    """

    def __init__(self) -> None:
        self._held: _Link | None = None
        self._sink: Any = None

    @contextmanager
    def open(self) -> Iterator[None]:
        before = self._sink
        with treadle.intercept(report=self._report) as outer:
            if outer.report != self._report:
                self._sink = outer.report
            try:
                yield
                self.flush()
            finally:
                self._held, self._sink = None, before

    def _report(self, values: Mapping[str, Any], observer: Any, weight: Any) -> None:
        if torch.compiler.is_compiling():
            # An attached value would join the backward pass, where zero times infinity is NaN.
            values = {key: _detached(value) for key, value in values.items()}
            self._held = _Link(self._held, (values, observer, _detached(weight)))
        elif self._sink is not None:
            self.flush()
            self._send(values, observer, weight)

    def flush(self) -> None:
        reports = []
        while self._held is not None:
            reports.append(self._held.report)
            self._held = self._held.earlier
        if self._sink is not None:
            for report in reversed(reports):
                self._send(*report)

    def _send(self, values: Any, observer: Any, weight: Any) -> None:
        if isinstance(values, Mapping):
            values = {key: lasting(value) for key, value in values.items()}
        self._sink(values, observer, lasting(weight))


def lasting(value: Any) -> Any:
    """A result of compiled code, whose next call overwrites it if that is a CUDA graph."""
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    copy = value.clone()
    if copy.grad_fn is not None:
        copy.grad_fn.metadata[UNDRAWN] = True  # type: ignore[index]
    return copy


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
