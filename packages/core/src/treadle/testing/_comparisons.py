"""How the conformance suite reads an engine's results and compares them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_equal

import treadle
from treadle import ConfigError, Trainer, arrays
from treadle.testing import _reference as ref


def tokens(batch: ref.Batch) -> float:
    return float(batch[2].sum())


def joined(a: ref.Batch, b: ref.Batch) -> Any:
    return tuple(np.concatenate(pair) for pair in zip(a, b, strict=True))


def under_main(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"main/{name}": value for name, value in values.items()}


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arrays.to_host(value).copy() for name, value in values.items()}


def model_of(trainer: Trainer) -> dict[str, Any]:
    return on_host(trainer.updater.state_dict()["model"])


def reports_of(observation: Mapping[str, treadle.Report]) -> dict[str, tuple[Any, float]]:
    return {k: (float(arrays.to_host(r.value)), float(r.weight)) for k, r in observation.items()}


def assert_close(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    assert_equal(sorted(actual), sorted(expected))
    for name, value in expected.items():
        assert_allclose(actual[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def assert_weights(trainer: Trainer, expected: ref.Weights) -> None:
    assert_close(on_host(trainer.updater.parameters()), under_main(expected))


def check(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@contextmanager
def refused(words: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        check(words in str(error), f"the error does not say {words!r}: {error}")
    else:
        raise AssertionError(f"no ConfigError that says {words!r} was raised")
