"""The reports of many steps, on their way to one row."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle import ConfigError, Report, World, arrays
from treadle_monitoring._aggregations import Aggregation, Array, How, Last, Own, aggregation
from treadle_monitoring._keys import Globs, Keys, matches, warn

Aggregate: TypeAlias = How | Mapping[str, How]

# Values are joined into a block on their device this many at a time, and blocks are brought to
# the host early only when they hold this many numbers.
_BLOCK, _MAX_HELD = 256, 2**18
_NESTS = (list, tuple, dict)
_IMMUTABLE = frozenset((float, int, bool, np.float32, np.float64, np.int32, np.int64))


def snapshot(value: Any) -> Any:
    """`value` as it is now, without its graph: its owner may write to it in the next step."""
    if not isinstance(value, _NESTS):
        return arrays.copy(value)
    if isinstance(value, dict):
        return {name: snapshot(item) for name, item in value.items()}
    return [snapshot(item) for item in value]


def on_host(value: Any) -> Array:
    """A number, an array or a list of them as a NumPy array."""
    if isinstance(value, list):
        return np.array([on_host(item) for item in value])
    return arrays.to_host(value)


class Selection:
    """Which keys are aggregated, and how."""

    def __init__(self, keys: Globs | None, aggregate: Aggregate) -> None:
        self._keys = Keys(keys)
        table = aggregate if isinstance(aggregate, Mapping) else {}
        self._table = {glob: aggregation(how) for glob, how in table.items()}
        self._default = aggregation("mean" if isinstance(aggregate, Mapping) else aggregate)
        self.globs = [*self._keys.wanted, *table]
        self.has_own = any(isinstance(how, Own) for how in (self._default, *self._table.values()))

    def of(self, key: str) -> Aggregation | None:
        if key not in self._keys:
            return None
        found = (how for glob, how in self._table.items() if matches(key, glob))
        return self._table.get(key) or next(found, self._default)


class _Track:
    """One key's values: the newest as they came, then blocks on their device, then a state."""

    __slots__ = ("blocks", "held", "how", "key", "room", "shape", "state", "values", "weights")

    def __init__(self, key: str, how: Aggregation, first: Any) -> None:
        self.key, self.how = key, how
        # An array is packed at once, which shows how many of its size may be held.
        self.room = 1 if isinstance(how, Last) or not _is_scalar(first) else _BLOCK
        self.clear()

    def clear(self) -> None:
        self.values: list[Any] = []
        self.weights: list[Any] = []
        self.blocks: list[tuple[Any, Any]] = []
        self.held = 0
        self.state: Any = None
        self.shape: tuple[int, ...] | None = None

    def pack(self, step: int) -> None:
        values, weights, self.values, self.weights = self.values, self.weights, [], []
        if isinstance(self.how, Last):
            self.blocks, self.state = [(values[-1], weights[-1])], [step]
            return
        plain = {*map(type, values), *map(type, weights)} <= _IMMUTABLE
        if plain and not (self.shape or self.blocks or self.how.keeps_values):
            # The usual case, in which there is nothing to check and nothing to wait for.
            self.shape, self.room, count = (), _BLOCK, len(values)
            self.blocks = [(np.fromiter(values, float, count), np.fromiter(weights, float, count))]
            self.fold()
            return
        runs = [slice(i, i + 1) for i in range(len(values))] if self.how.ragged else [slice(None)]
        for run in runs:
            block = self._stacked(values[run]), self._stacked(weights[run])
            self._check(tuple(block[0].shape[1:]), tuple(block[1].shape[1:]))
            size = math.prod(block[0].shape[1:]) or 1
            self.blocks.append(block)
            self.held += size * len(block[0])
        self.room = max(1, min(_BLOCK, _MAX_HELD // size))
        if self.held >= _MAX_HELD or all(isinstance(part, np.ndarray) for part in block):
            self.fold()

    def _stacked(self, values: list[Any]) -> Any:
        samples = dict(zip(map(type, values), values, strict=True))
        kinds = set(samples)
        if kinds <= _IMMUTABLE:
            return np.array(values)
        if not all(arrays.is_array(samples[kind]) for kind in kinds - _IMMUTABLE):
            kinds, values = {np.ndarray}, [self._numbers(value) for value in values]
        if len(shapes := {getattr(value, "shape", ()) for value in values}) > 1:
            raise self.shapes_differ(*sorted(map(tuple, shapes))[:2])
        if len(kinds) > 1:
            values = [arrays.to_host(value) for value in values]
        block = arrays.stack(values)
        return self._numbers(block) if isinstance(block, np.ndarray) else block

    def _numbers(self, value: Any) -> Array:
        try:
            array = on_host(value)
            if array.dtype.kind in "biuf":
                return array
            if array.dtype.hasobject:
                return np.reshape([float(item) for item in array.flat], array.shape)
        except (TypeError, ValueError):
            pass
        raise ConfigError(
            f"{self.key!r} is not a real number or an array of them, but {value!r:.60}. "
            f'Aggregate it with "last", or leave it out with keys = ["!{self.key}"].'
        )

    def _check(self, shape: tuple[int, ...], of_weight: tuple[int, ...]) -> None:
        fits = all(w in (1, v) for w, v in zip(of_weight[::-1], shape[::-1], strict=False))
        if not fits or len(of_weight) > len(shape):
            raise ConfigError(
                f"{self.key!r} has shape {shape} and its weight {of_weight}: a weight must be one "
                "number, or one for each element"
            )
        shape = shape[1:] if self.how.ragged else shape
        if self.shape is not None and shape != self.shape:
            raise self.shapes_differ(self.shape, shape)
        self.shape = shape

    def shapes_differ(self, one: tuple[int, ...], other: tuple[int, ...]) -> ConfigError:
        return ConfigError(
            f"{self.key!r} has shape {one} in one batch and {other} in another, so it cannot be "
            'aggregated element-wise. Report its mean, aggregate it with "concatenate" or "last", '
            f'or leave it out with keys = ["!{self.key}"].'
        )

    def fold(self) -> None:
        blocks, self.blocks, self.held = self.blocks, [], 0
        with np.errstate(all="ignore"):  # a NaN is a result here, not a mishap
            for values, weights in blocks:
                if isinstance(self.how, Last):
                    self.state = [self.state[0], _last(values), on_host(weights)]
                else:
                    self.state = self.how.fold(self.state, *map(arrays.to_host, (values, weights)))


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "shape", ())


def _last(value: Any) -> Any:
    if isinstance(value, list):
        return [_last(item) for item in value]
    if isinstance(value, dict):
        return {name: _last(item) for name, item in value.items()}
    return value if isinstance(value, str | None) else on_host(value)


class Summary(NamedTuple):
    """A window over all ranks: its values, and every key that was reported, chosen or not."""

    values: dict[str, Any]
    seen: set[str]
    steps: int


class Window:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._tracks: dict[str, _Track | None] = {}  # None for a key that is left out
        self._steps = 0

    def add(self, observation: Mapping[str, Report]) -> None:
        """This runs at every step. It reads nothing from a device."""
        self._steps += 1
        tracks = self._tracks
        for key, report in observation.items():
            try:
                track = tracks[key]
            except KeyError:
                track = self._open(key, report.value)
            if track is not None:
                values, value, weight = track.values, report.value, report.weight
                values.append(value if type(value) in _IMMUTABLE else snapshot(value))
                track.weights.append(weight if type(weight) in _IMMUTABLE else snapshot(weight))
                if len(values) >= track.room:
                    track.pack(self._steps)

    def name(self, observation: Mapping[str, Report]) -> None:
        """Note that these keys have been reported, and leave their values out."""
        for key, report in observation.items():
            if key not in self._tracks:
                self._open(key, report.value)

    def _open(self, key: str, first: Any = None) -> _Track | None:
        how = self._selection.of(key)
        track = self._tracks[key] = None if how is None else _Track(key, how, first)
        return track

    def _folded(self) -> dict[str, _Track]:
        tracks = {key: track for key, track in self._tracks.items() if track is not None}
        for track in tracks.values():
            if track.values:
                track.pack(self._steps)
            if track.blocks:
                track.fold()
        return {key: track for key, track in tracks.items() if track.state is not None}

    def read(self, world: World) -> Summary:
        """A collective. Keys merge by name, and every rank gets the same result."""
        mine = {
            key: (track.shape, track.how.kept(track.state)) for key, track in self._folded().items()
        }
        ranks = world.gather((mine, list(self._tracks), self._steps))
        if world.data_size < world.size:  # of ranks that read the same batches, the first speaks
            shares: dict[int, Any] = {}
            for share, (states, keys, steps) in zip(
                world.gather(world.data_rank), ranks, strict=True
            ):
                known, named, _ = shares.get(share, ({}, [], 0))
                shares[share] = (states | known, named + keys, steps)
            ranks = list(shares.values())
        values = {}
        for key in dict.fromkeys(key for states, _, _ in ranks for key in states):
            shapes, states = zip(*(each[key] for each, _, _ in ranks if key in each), strict=True)
            track = self._tracks.get(key) or self._open(key)
            assert track is not None
            if len(set(shapes)) > 1:
                raise track.shapes_differ(*sorted(set(shapes))[:2])
            with np.errstate(all="ignore"):
                value = track.how.read(states)
            values[key] = float(value) if type(value) is np.float64 else value
        seen = {key for _, keys, _ in ranks for key in keys}
        return Summary(values, seen, sum(steps for _, _, steps in ranks))

    def clear(self) -> None:
        self._steps = 0
        for track in self._tracks.values():
            if track is not None:
                track.clear()

    def state_dict(self) -> dict[str, Any]:
        tracks = {
            key: {"how": track.how.name, "shape": track.shape, "state": track.how.kept(track.state)}
            for key, track in self._folded().items()
        }
        return {"steps": self._steps, "seen": list(self._tracks), "tracks": tracks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tracks, self._steps = {}, state["steps"]
        for key in state["seen"]:
            track, saved = self._open(key), state["tracks"].get(key)
            if track is None or saved is None:
                continue
            if saved["how"] == track.how.name:
                track.state = copy.deepcopy(saved["state"])
                track.shape = None if saved["shape"] is None else tuple(saved["shape"])
            else:
                warn(
                    f"{key!r} was aggregated by {saved['how']} and now is by {track.how.name}, "
                    "so its next value covers only the steps from here"
                )
