"""How far apart the tensors of two checkpoints are. It holds one pair at a time."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.arrays import Bits
from treadle_checkpoint import _snapshot, _tree
from treadle_checkpoint._format import TREE, Contents

WEIGHTS = "state/updater/model/"
_UPDATER = ("state/updater/", "state/changed/updater/", "state/loop/")
_CHUNK = 1 << 18  # elements


class Distance(NamedTuple):
    name: str
    what: str
    #: The largest difference of an element, and the difference's norm over the larger tensor's.
    largest: float | None = None
    relative: float | None = None


def distances(one: Contents, other: Contents) -> list[Distance]:
    """Of the tensors that differ, the largest difference first."""
    found = (_distance(name, one, other) for name in dict.fromkeys([*names(one), *names(other)]))
    differing = list(filter(None, found))
    models = [_tree.branch(each.tree, *_snapshot.MODEL) for each in (one, other)]
    a, b = (_tree.decode(model, lambda name: None) or {} for model in models)
    plain = (key for key in a | b if repr(a.get(key)) != repr(b.get(key)))  # a module's extra state
    differing += [Distance(f"{WEIGHTS}{key}", "another value") for key in plain]
    return sorted(differing, key=lambda each: -(math.inf if each.largest is None else each.largest))


def weights_in(one: Contents, other: Contents) -> tuple[tuple[str, ...], int]:
    """How the weights' names begin, and how many tensors they are.

    An updater or a loop that was written by hand may name no model. Then all its arrays count.
    """
    every = {*names(one), *names(other)}
    models = (_tree.branch(each.tree, *_snapshot.MODEL) for each in (one, other))
    named = any(_tree.decode(model, lambda name: None) for model in models)
    named = named or any(name.startswith(WEIGHTS) for name in every)
    prefixes = (WEIGHTS,) if named else _UPDATER
    count = sum(name.startswith(prefixes) for name in every)
    return prefixes if named or count else (), count


def short(name: str) -> str:
    return name.removeprefix(WEIGHTS).removeprefix("state/")


def names(contents: Contents) -> list[str]:
    manifest = contents.manifest
    return [name for name in (*manifest["tensors"], *manifest["frozen"]) if name != TREE]


def _distance(name: str, one: Contents, other: Contents) -> Distance | None:
    entries = [
        c.manifest["tensors"].get(name) or c.manifest["frozen"].get(name) for c in (one, other)
    ]
    if not all(entries):
        return Distance(name, f"only in {'A' if entries[0] else 'B'}")
    if any("sha256" in entry for entry in entries):
        pairs = zip(entries, (one, other), strict=True)
        digests = {e.get("sha256") or _digest(c.bits(name)) for e, c in pairs}
        return Distance(name, "frozen, with another checksum") if len(digests) > 1 else None
    kinds = [f"{entry['dtype']}{entry['shape']}" for entry in entries]
    if kinds[0] != kinds[1]:
        return Distance(name, " against ".join(kinds))
    try:
        a, b = one.bits(name), other.bits(name)
    except TypeError:  # a type that only its own library can name
        same = all(entries[0].get(key) == entries[1].get(key) for key in ("crc32", "shards"))
        return None if same else Distance(name, "another checksum")
    count, largest, norms = 0, 0.0, [0.0, 0.0, 0.0]
    for x, y in zip(_chunks(a), _chunks(b), strict=True):
        unequal = (_bytes(x) != _bytes(y)).any(axis=1)
        count += int(unequal.sum())
        p, q = _numbers(x, a.dtype), _numbers(y, b.dtype)
        if p is None or q is None:
            continue
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(p[unequal] - q[unequal]), nan=np.inf, posinf=np.inf)
            parts = (gaps, p[np.isfinite(p)], q[np.isfinite(q)])
            norms = [math.hypot(n, np.linalg.norm(v)) for n, v in zip(norms, parts, strict=True)]
        largest = max(largest, float(gaps.max(initial=0)))
    if not count:
        return None
    what = f"{count:,} of {a.array.size:,} differ"
    if p is None:
        return Distance(name, what)
    relative = norms[0] / max(norms[1:]) if max(norms[1:]) else largest and math.inf
    return Distance(name, what, largest, relative)


def _digest(bits: Bits) -> str:
    """As docs/formats.md gives it for a frozen parameter."""
    sha = hashlib.sha256(f"{bits.dtype}{list(bits.array.shape)}".encode())
    for chunk in _chunks(bits):
        sha.update(_bytes(chunk).data)
    return sha.hexdigest()


def _chunks(bits: Bits) -> Iterator[NDArray[Any]]:
    flat = bits.array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _bytes(chunk: NDArray[Any]) -> NDArray[Any]:
    return chunk.view(np.uint8).reshape(len(chunk), -1)


def _numbers(chunk: NDArray[Any], dtype: str) -> NDArray[Any] | None:
    """None where the bits stand for numbers that NumPy cannot read, or for no numbers."""
    if dtype == "bfloat16":  # the upper half of a float32
        chunk = (chunk.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif dtype != chunk.dtype.name or chunk.dtype.kind not in "biufc":
        return None
    with np.errstate(invalid="ignore"):
        return chunk.astype(np.result_type(chunk, np.float64))
