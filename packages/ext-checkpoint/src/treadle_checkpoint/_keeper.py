"""What a run's checkpoint plugins share: one writer and one copy of the state."""

from __future__ import annotations

import functools
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from treadle import ConfigError, Trainer, TreadleError, TreadleWarning
from treadle_checkpoint import _folder, _format, _shards, _snapshot
from treadle_checkpoint._buffers import Buffers
from treadle_checkpoint._placing import from_rank_zero
from treadle_checkpoint._snapshot import Snapshot

T = TypeVar("T")
logger = logging.getLogger("treadle")
#: Seconds to wait for a shard that has stopped growing: after an error, and when it is written.
#: A network file system can take a minute to show another machine's file.
_AFTER_AN_ERROR, _TO_SHOW = 3.0, 120.0


@dataclass(frozen=True)
class Series:
    """The files of one name, and how they are written."""

    name: str
    keep: int | None
    separately: frozenset[str]
    #: The digests of the weights that are left out for as long as they match.
    frozen: Mapping[str, str]


class Keeper:
    """It lives for one `run()`. All ranks call it, and rank 0 writes all but their shards."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._ranks = trainer, (trainer.world.rank, trainer.world.size)
        self.folder = trainer.out.absolute() / _folder.NAME
        self._log = trainer.log.path.absolute()
        self._kept: dict[str, list[_folder.Entry]] = {}  # each series' files, the oldest first
        self._writer = ThreadPoolExecutor(1, "treadle-checkpoint")
        self._writing: list[Future[list[Path]]] = []
        self._buffers = Buffers()
        self._sharded, self._warned, self._patience = False, False, math.inf
        self._copied: tuple[tuple[int, frozenset[str]], Snapshot] | None = None
        #: Each series' newest iteration, as far as this run knows.
        self.saved: dict[str, int] = {}

    def on_rank_zero(self, function: Callable[[], T]) -> T:
        return from_rank_zero(self._trainer.world, function)

    def take_stock(self, own: set[str], loaded: Path | None) -> None:
        """Find the sound files of this iteration, and clear the way for those to come."""
        self.saved = self.on_rank_zero(lambda: self._take_stock(own, loaded))

    def _take_stock(self, own: set[str], loaded: Path | None) -> dict[str, int]:
        trainer, saved = self._trainer, {}
        if self.folder.exists() and not self.folder.is_dir():
            raise ConfigError(f"{self.folder} must be a folder, and is a file: move it")
        _folder.sweep(self.folder)
        for iteration, series, path in _folder.entries(self.folder):
            if iteration < trainer.iteration:
                break
            manifest = _folder.manifest_of(path)
            if series not in own and manifest.get("iteration", iteration) != iteration:
                continue  # the user's copy, under a name that no instance will write
            run = manifest.get("run")
            here = (run, iteration) == (trainer.log.run_id, trainer.iteration)
            if here and (path == loaded or _is_sound(path)):
                saved[series] = iteration
            elif run or series in own:
                # Left as it is, it would be overwritten, or be taken for this run's newest.
                logger.warning("moved %s to %s", path, _folder.set_aside(path).name)
        return saved

    def save(self, series: Series, background: bool) -> None:
        trainer = self._trainer
        state = trainer.state_dict()
        self.saved[series.name] = trainer.iteration
        sharded = trainer.world.sharded or (trainer.world.size > 1 and _shards.any_in(state))
        self._sharded |= sharded
        if trainer.world.rank and not sharded:
            return
        model, wait = state["updater"].get("model", {}), self.finish if sharded else self.wait
        # A sharded model's plain weights are put together from its shards, so those hold them all.
        digests = {} if sharded and "model" in series.separately else series.frozen
        frozen = {
            k: x for k, x in digests.items() if k in model and _snapshot.digest(model[k]) == x
        }
        frozen = trainer.world.broadcast(frozen) if sharded and digests else frozen
        without = frozenset(() if "model" in series.separately else frozen)
        if not background:
            wait()
            snapshot = _snapshot.take(trainer, state, None, without, sharded)
            if not sharded:
                paths = self._write(series, snapshot, frozen)
                trainer.hook.checkpoint_saved(trainer=trainer, paths=paths)
                return
        # Two instances that save at one iteration write from one copy.
        elif self._copied is not None and self._copied[0] == (trainer.iteration, without):
            snapshot = self._copied[1]
        else:
            wait()
            self._copied = None
            snapshot = _snapshot.take(trainer, state, self._buffers, without, sharded)
            self._copied = (trainer.iteration, without), snapshot
        if (why := _shards.not_exact(snapshot.manifest)) and not (self._warned or self._ranks[0]):
            self._warned = True
            warnings.warn(f"a resume will not be exact: {why}", TreadleWarning, stacklevel=2)
        self._patience = math.inf
        self._writing.append(self._writer.submit(self._write, series, snapshot, frozen))
        if not background:
            self.finish()

    def prune(self, series: Series, new: _folder.Entry | None = None) -> None:
        """The folder is read once a run, so that a save costs the same however many are kept."""
        if self._trainer.world.rank or series.keep is None:
            return
        run = self._trainer.log.run_id
        if series.name not in self._kept:
            self._kept[series.name] = _folder.own(self.folder, series.name, run)
        elif new is not None and new not in self._kept[series.name][-1:]:
            self._kept[series.name].append(new)
        kept = self._kept[series.name]
        while len(kept) > series.keep:
            _folder.delete(kept.pop(0), run)

    def finish(self) -> None:
        """Let the save in flight end on all ranks, and raise its error on all."""
        world, failure = self._trainer.world, None
        if self._sharded:
            try:
                if world.rank:  # rank 0's writer is waiting for the others'
                    self.wait()
            except TreadleError as error:
                failure = error
            if first := next(filter(None, world.gather(failure)), None):
                raise first
        self.on_rank_zero(lambda: self.wait(_TO_SHOW))

    def wait(self, patience: float = _AFTER_AN_ERROR) -> None:
        """Let this rank's save in flight end, and raise its error."""
        self._patience = patience
        while self._writing:
            self._writing[0].exception()  # an interrupt here must leave it on the list
            self.collect()

    def collect(self) -> None:
        """Tell the plugins of the saves that have ended, or raise their error. It never waits."""
        while self._writing and self._writing[0].done():
            if paths := self._writing.pop(0).result():
                self._trainer.hook.checkpoint_saved(trainer=self._trainer, paths=paths)

    def close(self) -> None:
        self._patience = _AFTER_AN_ERROR
        self._writer.shutdown()
        self._buffers, self._copied = Buffers(), None  # a traceback may hold on to us
        self.wait()

    def _write(self, series: Series, snapshot: Snapshot, frozen: Mapping[str, str]) -> list[Path]:
        """It returns the checkpoint's files, with the manifest last; on other ranks, none."""
        path = _folder.path_of(self.folder, series.name, snapshot.manifest["iteration"])
        rank, size = self._ranks
        shards = [_format.shard_path(path, n) for n in range(size)] if snapshot.shards else []
        try:
            index = {}
            if snapshot.shards:
                snapshot.shards.write(shards[rank])
                if rank:
                    return []
                entries, digests = snapshot.shards.index(shards, lambda: self._patience)
                index = {"save": snapshot.shards.save, "shards": digests, "tensors": entries}
            return [*shards, *self._publish(path, series, snapshot, frozen, index)]
        except OSError as error:
            raise TreadleError(
                f"cannot save {path}: {error.strerror or error}. The run can be resumed from the "
                "checkpoint before it."
            ) from error

    def _publish(
        self,
        path: Path,
        series: Series,
        snapshot: Snapshot,
        frozen: Mapping[str, str],
        index: dict[str, Any],
    ) -> list[Path]:
        left_out = {snapshot.model[key]: {"key": key, "sha256": frozen[key]} for key in frozen}
        manifest = snapshot.manifest | {"plugin": series.name, "frozen": left_out} | index
        tensors = {name: bits for name, bits in snapshot.tensors.items() if name not in left_out}
        companions: dict[str, Any] = {
            "model": functools.partial(_write_weights, path, index),
            "log": self._copy_log,
        }
        files: dict[Path, Callable[[IO[bytes]], object]] = {
            path.with_suffix(_folder.COMPANIONS[part]): functools.partial(write, snapshot)
            for part, write in companions.items()
            if part in series.separately
        }
        files[path] = lambda file: _format.write(file, manifest, snapshot.tree, tensors)
        _folder.publish(files, self._log)
        self.prune(series, _folder.Entry(snapshot.manifest["iteration"], series.name, path))
        return list(files)

    def _copy_log(self, snapshot: Snapshot, file: IO[bytes]) -> None:
        left = snapshot.log_size  # the loop has gone on writing since
        with self._log.open("rb") as log:
            while block := log.read(min(left, 1 << 20)):
                left -= file.write(block)


def _write_weights(path: Path, index: dict[str, Any], snapshot: Snapshot, file: IO[bytes]) -> None:
    shards, whole = _format.Contents(path, index), snapshot.tensors
    weights = {
        str(key): whole[name] if name in whole else shards.later(name)
        for key, name in snapshot.model.items()
    }
    _format.write_weights(file, weights, snapshot.manifest)


def _is_sound(path: Path) -> bool:
    try:
        _format.verify(path)
    except _format.Unsound:
        return False
    return True
