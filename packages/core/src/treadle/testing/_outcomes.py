"""What `check_plugin` reads of a run, and how it compares two."""

import enum
import fnmatch
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np

import treadle

_PLAIN = (type(None), int, float, complex, str, bytes, enum.Enum, Fraction, PurePath)


def outcome(trainer: treadle.Trainer) -> dict[str, Any]:
    state = saveable_state(trainer)
    files = (path for path in trainer.out.rglob("*") if path.is_file())
    return {
        "files": {path.relative_to(trainer.out).as_posix(): path.read_bytes() for path in files},
        "log": {row["iteration"]: row for row in trainer.log},
        "weights": state["updater"],
        "random state": state["random"],
        "state": state["plugins"],
        "iterations": trainer.iteration,
    }


def saveable_state(trainer: treadle.Trainer) -> dict[str, Any]:
    state = trainer.state_dict()
    for path, value in leaves(state["plugins"], "state"):
        if not (isinstance(value, _PLAIN) or treadle.arrays.is_array(value)):
            raise AssertionError(
                f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Have "
                "state_dict return numbers, strings, arrays, lists and dicts."
            )
    return state


def surroundings() -> dict[str, set[Any]]:
    config = treadle.config
    files = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()
    return {
        "a changed treadle.config": {(config.train, config.keep_graph_on_report)},
        "a running thread": set(threading.enumerate()),
        "an open file": {*range(len(files))},
        "a replaced stdout or stderr": {id(sys.stdout), id(sys.stderr)},
        "a signal handler": {(n, signal.getsignal(n)) for n in signal.valid_signals()},
        "another working directory": {os.getcwd()},
    }


def leaves(tree: Any, path: str, ignore: Iterable[str] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, set | frozenset):
        tree = sorted(tree, key=repr)
    if type(tree) is tuple and len(tree) > 100 and {*map(type, tree)} == {int}:
        yield path, np.array(tree)  # Python's random state, which is slow to walk
    elif isinstance(tree, Mapping | list | tuple | deque):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if not any(fnmatch.fnmatchcase(str(key), pattern) for pattern in ignore):
                yield from leaves(item, f"{path}[{key!r}]", ignore)
    else:
        yield path, tree


def equal(one: Any, other: Any) -> bool:
    if treadle.arrays.is_array(one) or treadle.arrays.is_array(other):
        a, b = treadle.arrays.to_host(one), treadle.arrays.to_host(other)
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    return bool(one == other or (one != one and other != other))


def close(one: Any, other: Any) -> bool:
    """Equal to rounding. Text is not compared, as it may show an array's type."""
    a, b = treadle.arrays.to_host(one), treadle.arrays.to_host(other)
    if a.dtype.kind in "biuf" and b.dtype.kind in "biuf":
        return a.shape == b.shape and np.allclose(a, b, equal_nan=True)
    return a.dtype.kind == b.dtype.kind
