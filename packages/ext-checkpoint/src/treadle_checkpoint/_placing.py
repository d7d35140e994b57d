"""Reading a checkpoint for a trainer: each rank reads once, and only the parts that it holds."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from treadle import ConfigError, Trainer, TreadleError, TreadleWarning, World, arrays, printable
from treadle_checkpoint import _format, _shards, _snapshot, _tree
from treadle_checkpoint._format import Contents

T = TypeVar("T")


def from_rank_zero(world: World, function: Callable[[], T]) -> T:
    """Its result on every rank, or its error: no rank is left waiting."""
    if world.size == 1:
        return function()
    result: Any = None
    failure = None
    if world.rank == 0:
        try:
            result = function()
        except TreadleError as error:
            failure = error
    result, failure = world.broadcast((result, failure))
    if failure is not None:
        raise failure
    return result  # type: ignore[no-any-return]


class Reader:
    """With a `world`, all its ranks read together, and agree on whether a checkpoint is valid."""

    def __init__(self, trainer: Trainer, world: World, *, model_only: bool = False) -> None:
        self._trainer, self.world, self._model_only = trainer, world, model_only

    def read(self, path: Path) -> Contents:
        """The checkpoint, with its arrays `ready`. Nothing in the trainer has changed yet."""
        failure = None
        try:
            if self.world.rank and not path.exists():
                raise ConfigError(
                    f"rank {self.world.rank} cannot see {path}: put out on a file system that all "
                    "ranks share"
                )
            self._fill(contents := Contents(path))
        except ConfigError as error:
            failure = error
        if first := next(filter(None, self.world.gather(failure)), None):
            raise first
        if (why := _shards.not_exact(contents.manifest)) and not (
            self._model_only or self.world.rank
        ):
            warnings.warn(f"the resume is not exact: {why}", TreadleWarning, stacklevel=2)
        return contents

    def _fill(self, contents: Contents) -> None:
        entries = {k: v for k, v in contents.manifest["tensors"].items() if k != _format.TREE}
        templates = _Templates(self._trainer, contents.manifest)
        try:
            wanted = set(entries)
            if self._model_only:
                wanted.clear()
                _tree.decode(_tree.branch(contents.tree, *_snapshot.MODEL), wanted.add)
            for number, (name, entry) in enumerate(entries.items()):
                if name in wanted:
                    contents.ready[name] = _array(contents, name, *templates.of(name, entry))
                elif number % self.world.size == self.world.rank:
                    contents.check(name)
        except ConfigError:
            raise
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ConfigError(f"cannot read the state in {contents.path}: {error}") from error


def _array(contents: Contents, name: str, template: Any, layout: Any) -> Any:
    entry, read = contents.manifest["tensors"][name], functools.partial(contents.part, name)
    try:
        return arrays.from_shards(read, entry["shape"], entry["engine"], template, layout)
    except _format.Unsound:
        raise
    except ConfigError:  # its framework came with a plugin that has been dropped since
        if (bits := contents.bits(name)).dtype != bits.array.dtype.name:
            raise
        return bits.array


class _Templates:
    """How each saved array is to be laid out, going by the arrays that the updater has now."""

    def __init__(self, trainer: Trainer, manifest: Mapping[str, Any]) -> None:
        updater, self._all_whole = trainer.updater, "shards" not in manifest
        state = updater.state_dict() if trainer.world.sharded or not self._all_whole else {}
        self._own = {printable(f"state/updater/{k}"): v for k, v in arrays.fields(state)}
        parameters = updater.parameters() if state and updater.implements("parameters") else {}
        self._named = dict(arrays.fields(state.get("model", {}))) | parameters
        sharded = [(value, arrays.layout(value)) for value in self._own.values()]
        self._sharded = [(value, layout) for value, layout in sharded if layout]

    def of(self, name: str, entry: Mapping[str, Any]) -> tuple[Any, Any]:
        """A template and a layout, as `arrays.from_shards` takes them."""
        if not self._sharded:
            return None, None
        shape, saved = tuple(entry["shape"]), entry.get("layout")
        if name in self._own:
            own = self._own[name]
            fits = tuple(own.shape) == shape or entry["dtype"].startswith("key")
            return own if fits and arrays.layout(own) else None, None
        if saved or self._all_whole:  # such as an optimizer's moment, under its parameter's name
            parts = name.split("/")
            for start, end in itertools.combinations(range(len(parts) + 1), 2):
                own = self._named.get("/".join(parts[start:end]))
                if own is not None and tuple(own.shape) == shape:
                    return own if arrays.layout(own) else None, None
        if not saved:
            return None, None
        on_mesh = [(own, now) for own, now in self._sharded if now["mesh"] == saved["mesh"]]
        alike = [own for own, _ in self._sharded if tuple(own.shape) == shape]
        if on_mesh or not alike:
            same = (own for own, now in on_mesh if now == saved)
            return next(same, (on_mesh or self._sharded)[0][0]), saved
        return alike[0], None
