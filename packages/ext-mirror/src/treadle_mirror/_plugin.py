"""The `mirror` plugin: which part of the work belongs to which hook."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError

from treadle import ConfigError, Duration, Trainer, TreadleError, TreadleWarning, hookimpl
from treadle_mirror import _out, _start, _store
from treadle_mirror._ledger import Ledger
from treadle_mirror._uploader import Uploader


class Mirror:
    """Copy checkpoints and the log to an object store or another disk, in the background.

    If `out` is empty or behind the mirror, the run resumes from the mirror's newest checkpoint.
    The plugin needs a `checkpoint` plugin. Credentials come from environment variables.

    Args:
        url: Where to copy this run. Give each run its own. It is "s3://BUCKET/PATH",
            "gs://BUCKET/PATH", "az://CONTAINER/PATH", or "file:///PATH" in an existing folder.
        wait: How long the end of the run waits for the last uploads, at most.

    Attributes:
        external: True, so `treadle verify` and `treadle replay` turn the plugin off.
        observer: True, because the plugin does not change training.

    Example:
        >>> from treadle_checkpoint import Checkpoint
        >>> url = Path("backup").absolute().as_uri()
        >>> tiny_trainer("1 epoch", plugins=[Checkpoint(), Mirror(url)]).run()
        >>> [path.name for path in Path("backup/checkpoints").iterdir()]
        ['checkpoint-00000004.safetensors']
    """

    external = True
    observer = True

    def __init__(self, url: str, *, wait: str = "5 minutes") -> None:
        _store.check_url(url)
        self._url, self._wait = url.rstrip("/"), Duration.parse(wait)
        if self._wait.unit != "second":
            raise ConfigError(f'wait must be a time, such as "5 minutes", not {wait!r}')
        self._ledger: Ledger | None = None
        self._uploader: Uploader | None = None

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        if not trainer.hook.checkpoint_saved.has_spec():
            raise ConfigError(
                "mirror copies checkpoints, but nothing saves any: add [plugins.checkpoint]"
            )
        folder = _store.folder_of(self._url)
        if folder and folder.resolve().is_relative_to(trainer.out.resolve()):
            raise ConfigError(f"the mirror must be outside out, and {folder} is not")

    @hookimpl
    def claim_out(self, trainer: Trainer, restart: bool) -> None:
        # Not in `restore`, where the checkpoint plugin may be listed first.
        def reconcile() -> None:
            self._ledger = Ledger(_store.Store(self._url))
            _start.reconcile(self._ledger, trainer, restart)

        self._on_rank_zero(trainer, reconcile)

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        def begin() -> None:
            assert self._ledger is not None
            lacking = _start.take_over(self._ledger, trainer)
            out = trainer.out.absolute()
            self._uploader = Uploader(self._ledger, out, _keep(trainer), lacking, trainer.iteration)

        self._on_rank_zero(trainer, begin)

    @hookimpl(optionalhook=True)
    def checkpoint_saved(self, trainer: Trainer, paths: Sequence[Path]) -> None:
        if self._uploader is not None:  # else `before_training` is still to come, and will find it
            self._uploader.add(trainer.iteration, [f"{_out.CHECKPOINTS}/{p.name}" for p in paths])

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        uploader, self._uploader, self._ledger = self._uploader, None, None
        if uploader and (why := uploader.finish(trainer.iteration, float(self._wait.amount))):
            warnings.warn(
                f"the mirror at {self._url} is not up to date: {why}. Keep {trainer.out}, which "
                "has the whole run.",
                TreadleWarning,
                stacklevel=1,
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ledger": None, "_uploader": None}

    def _on_rank_zero(self, trainer: Trainer, function: Callable[[], None]) -> None:
        """Its error is raised on every rank, and without its cause, which may quote a secret."""
        failure = None
        try:
            if trainer.world.rank == 0:
                function()
        except TreadleError as error:
            failure = error
        except (BaseError, OSError, ValueError) as error:
            failure = TreadleError(
                f"cannot use the mirror at {self._url}, so the run does not start: "
                f"{_store.explain(error)}"
            )
        if failure := trainer.world.broadcast(failure):
            raise failure


def _keep(trainer: Trainer) -> dict[str, int]:
    """How many checkpoints each series keeps. One that is not listed keeps all."""
    limits = {}
    for name, plugin in trainer.plugins.items():
        limits[f"last-of-{name}"] = 1
        if isinstance(keep := getattr(plugin, "keep", None), int):
            limits[name] = keep
    return limits
