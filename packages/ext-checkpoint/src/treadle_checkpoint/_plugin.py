"""The `checkpoint` plugin: when to save, and what to start from."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from treadle import ConfigError, Trainer, TreadleWarning, Trigger, TriggerSpec, hookimpl, hookspec
from treadle_checkpoint import _changes, _folder, _format, _loading, _snapshot
from treadle_checkpoint._keeper import Keeper
from treadle_checkpoint._placing import Reader
from treadle_checkpoint._saver import Occasions, Saver, last_of

logger = logging.getLogger("treadle")


@hookspec
def checkpoint_saved(trainer: Trainer, paths: Sequence[Path]) -> None:
    """Called on rank 0 when a checkpoint is completely on disk. Its main file is listed last."""


class Checkpoint:
    """Save the run in `<out>/checkpoints`, and resume it from the newest valid checkpoint there.

    Args:
        trigger: When to save. The plugin also saves when the run ends or is stopped by a signal.
        keep: How many of this instance's checkpoints to keep, or "all".
        background: Copy the state, and write it to disk while training continues.
        save_separately: Extra files to write beside each checkpoint: "model" for the plain
            weights, and "log" for the log so far.
        resume_from: Another run's checkpoint or folder. The run continues from its whole state.
            Used only while `out` has no checkpoint.
        init_from: A checkpoint, a run's folder, or a `.safetensors` or `.npz` file. The run starts
            with its weights and nothing else. Used only while `out` has no checkpoint.
        frozen: If false, store only a checksum of each frozen parameter. This also applies to the
            other instances, unless they set it to true. By default, everything is stored.
        allow_changes: Keys of `[experiment]` that may differ on a resume. The name of a table
            allows all of its keys.
        replay: If false, a resume never reads data again to find its position. The resume is then
            quick, but is not exact for data that needs this.

    Attributes:
        hookspecs: The hook that this plugin declares, `checkpoint_saved`.

    Example:
        >>> tiny_trainer("2 epochs", plugins=[Checkpoint()]).run()
        >>> trainer = tiny_trainer("3 epochs", plugins=[Checkpoint(keep=2)])
        >>> trainer.run()  # resumes, and trains only the third epoch
        >>> sorted(path.name for path in trainer.out.glob("checkpoints/*"))
        ['checkpoint-00000008.safetensors', 'checkpoint-00000012.safetensors']
    """

    hookspecs = (checkpoint_saved,)

    def __init__(
        self,
        trigger: TriggerSpec = ("1 epoch", "30 minutes"),
        keep: int | Literal["all"] = 3,
        *,
        background: bool = True,
        save_separately: Sequence[Literal["model", "log"]] = (),
        resume_from: str | os.PathLike[str] | None = None,
        init_from: str | os.PathLike[str] | None = None,
        frozen: bool | None = None,
        allow_changes: Sequence[str] = (),
        replay: bool = True,
    ) -> None:
        if keep != "all" and (type(keep) is not int or keep < 1):
            raise ConfigError(f'keep is a number of files, 1 or more, or "all", not {keep!r}')
        for name, value in (("save_separately", save_separately), ("allow_changes", allow_changes)):
            if isinstance(value, str):
                raise ConfigError(f'{name} must be a list: write ["{value}"]')
        for part in save_separately:
            if part not in _folder.COMPANIONS:
                raise ConfigError.unknown("part in save_separately:", part, _folder.COMPANIONS)
        if resume_from is not None and init_from is not None and frozen is not False:
            raise ConfigError(
                "resume_from loads a run's whole state, and init_from only its weights: keep one"
            )
        sources = {"resume_from": resume_from, "init_from": init_from}
        self._saver = Saver(
            Occasions(trigger),
            keep=None if keep == "all" else keep,
            background=background,
            separately=frozenset(save_separately),
            sources={name: Path(path) for name, path in sources.items() if path is not None},
            frozen=frozen,
            allow_changes=tuple(allow_changes),
            replay=replay,
        )
        self._leads = self._checked = False
        self._loaded: Path | None = None

    @property
    def trigger(self) -> Trigger:
        """When this instance saves. Assign a new trigger to change it."""
        return self._saver.occasions.trigger

    @trigger.setter
    def trigger(self, trigger: TriggerSpec) -> None:
        self._saver.occasions = Occasions(trigger)

    @property
    def keep(self) -> int | Literal["all"]:
        """How many of this instance's checkpoints are kept, or "all"."""
        return self._saver.keep or "all"

    # The first instance listed does what is done once for all. Which one it is changes nothing.

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        savers = self._savers(trainer)
        self._leads = next(iter(savers.values())) is self._saver
        self._checked, self._loaded = False, None
        if self._leads and not _folder.entries(trainer.out / _folder.NAME):
            _check_sources(savers, trainer.out, restart=False)

    @hookimpl
    def claim_out(self, trainer: Trainer, restart: bool) -> None:
        if self._leads:
            savers = self._savers(trainer)
            if restart:
                _check_sources(savers, trainer.out, restart)
            keeper = Keeper(trainer)
            for saver in savers.values():
                saver.keeper = keeper

    @hookimpl
    def restore(self, trainer: Trainer) -> None:
        if not self._leads:
            return
        savers = self._savers(trainer)
        base = _source(savers, "init_from")
        contents, foreign = self._find(trainer)
        if contents is None and base is not None:
            _loading.load_weights(trainer, base)
            _say(trainer, "starting from the weights in %s", base)
        whole = all(saver.frozen is not False for saver in savers.values())
        pretrained = {} if whole else _frozen_digests(trainer)
        if contents is not None:
            _changes.check_changes(trainer, contents, _allowed(savers))
            with _changes.noting_lost_edits(trainer, contents):
                replay = all(saver.replay for saver in savers.values())
                _loading.load_state(trainer, contents, base, replay)
            if trainer.world.rank == 0:  # a script shows only warnings, and this must not surprise
                logger.warning("resuming at iteration %d from %s", trainer.iteration, contents.path)
            pretrained |= {e["key"]: e["sha256"] for e in contents.manifest["frozen"].values()}
            self._loaded = contents.path
            if foreign:
                home = contents.path.absolute().parent
                trainer.log.continue_from(home.parent if home.name == _folder.NAME else home)
        for saver in savers.values():
            saver.pretrained = {} if saver.frozen else pretrained

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if not self._leads:
            return
        keeper, savers = self._running(), self._savers(trainer)
        keeper.take_stock(_own_series(savers), self._loaded)
        if trainer.iteration:
            self._check(trainer)
        if self._loaded is not None:  # finish what a kill may have cut short
            for name, saver in savers.items():
                series = saver.series(name)
                if series.name in keeper.saved:
                    keeper.prune(series)
                elif saver.occasions.due(trainer):
                    keeper.save(series, saver.background)

    @hookimpl
    def before_epoch(self, trainer: Trainer) -> None:
        # On a fresh run, another plugin may have no state to give until its `before_training`.
        if self._leads and not self._checked:
            self._check(trainer)

    @hookimpl
    def after_iteration(self, trainer: Trainer) -> None:
        self._running().collect()
        fires = self._saver.occasions.due(trainer)
        ending = trainer.stop_reason is not None or trainer.is_last
        if fires:
            series = self._saver.series(trainer.name_of(self))
            self._running().save(series, self._saver.background and not ending)
        if ending:  # now, since an `after_training` may change the model, or want the file
            self._save_the_end(trainer)

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        if trainer.iteration:
            self._save_the_end(trainer)
        self._running().finish()

    @hookimpl
    def on_error(self) -> None:
        if self._saver.keeper is not None:  # so that others hear of the save before their finalize
            self._saver.keeper.wait()

    @hookimpl
    def finalize(self) -> None:
        keeper, self._saver.keeper = self._saver.keeper, None
        if keeper is not None and self._leads:
            keeper.close()

    @hookimpl(optionalhook=True)
    def evaluate_load(self, trainer: Trainer, path: Path | None) -> Path | None:
        if path is None and not _folder.entries(trainer.out / _folder.NAME):
            return None
        path = trainer.out if path is None else Path(path)
        if not path.exists() and len(path.parts) == 1 and not path.suffix:  # an instance's name
            path = trainer.out / path
        savers = self._savers(trainer)
        try:
            contents = _loading.checkpoint_at(path, Reader(trainer, trainer.world))
        except _format.NoManifest:
            _loading.load_weights(trainer, path, _source(savers, "init_from"))
            return path
        for change in _changes.changes(trainer, contents, _allowed(savers)).values():
            _say(trainer, "%s", change)
        with warnings.catch_warnings():  # they are about training on, and this will not
            warnings.simplefilter("ignore", TreadleWarning)
            _loading.load_state(trainer, contents, _source(savers, "init_from"))
        return contents.path

    @classmethod
    def _savers(cls, trainer: Trainer) -> dict[str, Saver]:
        """Every instance's, by name, in the order listed."""
        plugins = trainer.plugins.items()
        return {name: cls._saver_of(each) for name, each in plugins if isinstance(each, Checkpoint)}

    @staticmethod
    def _saver_of(instance: Checkpoint) -> Saver:
        return instance._saver

    def _running(self) -> Keeper:
        assert self._saver.keeper is not None
        return self._saver.keeper

    def _find(self, trainer: Trainer) -> tuple[_format.Contents | None, bool]:
        """The checkpoint that all ranks resume from, and whether it is another run's."""
        keeper, savers = self._running(), self._savers(trainer)
        other = _source(savers, "resume_from")
        reader = Reader(trainer, trainer.world)
        if (contents := _loading.newest(keeper.folder, _own_series(savers), reader)) is not None:
            if other is not None:
                _say(trainer, "%s has a checkpoint, so resume_from is ignored", trainer.out)
            return contents, False
        return (None, False) if other is None else (_loading.checkpoint_at(other, reader), True)

    def _check(self, trainer: Trainer) -> None:
        self._checked = True
        plain = any("model" in saver.separately for saver in self._savers(trainer).values())
        _snapshot.check(trainer.state_dict(), plain)

    def _save_the_end(self, trainer: Trainer) -> None:
        keeper, name = self._running(), trainer.name_of(self)
        series = self._saver.series(name)
        if keeper.saved.get(series.name) == trainer.iteration:
            return
        if self._saver.occasions.selective:
            if not all(saver.occasions.selective for saver in self._savers(trainer).values()):
                return
            series = self._saver.series(name, last=True)
        if keeper.saved.get(series.name) != trainer.iteration:
            keeper.save(series, background=False)


def _own_series(savers: Mapping[str, Saver]) -> set[str]:
    return {*savers, *map(last_of, savers)}


def _allowed(savers: Mapping[str, Saver]) -> list[str]:
    return sorted({key for saver in savers.values() for key in saver.allow_changes})


def _source(savers: Mapping[str, Saver], option: str) -> Path | None:
    paths = {saver.sources.get(option) for saver in savers.values()} - {None}
    if len(paths) > 1:
        listed = " and ".join(sorted(map(str, paths)))
        raise ConfigError(f"checkpoint plugins disagree on {option} ({listed}): keep one")
    return next(iter(paths), None)


def _check_sources(savers: Mapping[str, Saver], out: Path, restart: bool) -> None:
    for option in ("resume_from", "init_from"):
        if (path := _source(savers, option)) is None:
            continue
        _loading.check_exists(path, option)
        places = (path.resolve(), path.parent.resolve() / path.name)  # a link moves too
        if restart and any(place.is_relative_to(out.resolve()) for place in places):
            raise ConfigError(
                f"cannot restart: {option} is {path}, which would be moved aside with the rest of "
                f"{out}. Give the new run another out, or copy the source elsewhere."
            )


def _frozen_digests(trainer: Trainer) -> dict[str, str]:
    model = trainer.updater.state_dict().get("model", {})
    return {key: _snapshot.digest(model[key]) for key in trainer.updater.frozen()}


def _say(trainer: Trainer, message: str, *args: object) -> None:
    if trainer.world.rank == 0:
        logger.info(message, *args)
