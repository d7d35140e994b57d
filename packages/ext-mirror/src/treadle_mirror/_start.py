"""A run's start: bring `out` up to date with the mirror, and then take the mirror over."""

import json
import logging
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

from treadle import ConfigError, Trainer, TreadleWarning, files
from treadle_mirror import _out
from treadle_mirror._ledger import Ledger
from treadle_mirror._out import Saved

logger = logging.getLogger("treadle")


class _Damaged(Exception):
    pass


def reconcile(ledger: Ledger, trainer: Trainer, restart: bool) -> None:
    """Before `restore`. Only a restart writes to the store: the run may yet be refused."""
    out, url, record = trainer.out, ledger.store.url, ledger.record
    local = _out.checkpoints(out)
    if local and record.run not in (None, local[0].run):
        raise ConfigError(
            f"the mirror at {url} holds another run, not the one in {out}. Give this run another "
            "url, or use an empty out to resume the mirror's run."
        )
    if restart:
        ledger.clear()
        ledger.commit()  # before out is emptied, or a kill would bring the old run back
        return
    if not local and record.run and record.writer not in _out.starts(out):
        for key in (k for k, crc in _config(trainer).items() if record.config[k] != crc):
            other = f"the mirror at {url} holds a run with another {key}"
            if key == "seed" or not record.checkpoints:
                raise ConfigError(
                    f"{other}. Give this run another url, or use --restart to move that run aside."
                )
            # The checkpoint plugin says which changes are allowed, but knows nothing of mirrors.
            logger.warning(
                "%s. Fetching it. If this is a new run, give it another url and an empty out: "
                "--restart would set that run's mirror aside.",
                other,
            )
    _apply_rewinds(ledger, out, local)
    present = set(ledger.store.names(_out.CHECKPOINTS))
    for saved in record.newest_first():
        if missing := saved.files.keys() - present:
            _skip(ledger, saved, f"{min(missing)} is missing")
    local = _out.checkpoints(out)
    if remote := record.newest_first():
        # Whether this folder already continues from the mirror's newest checkpoint.
        follows = record.starts[-1] in _out.starts(out)
        follows |= remote[0].digest in {each.digest for each in local}
        lead = remote[0].iteration - (local[0].iteration if local else -1)
        if not follows and (lead < 0 or trainer.iteration):
            raise ConfigError(
                f"the run in {out} and its mirror at {url} have diverged. Give this run "
                "another url, or use an empty out to resume the mirror's run."
            )
        if not trainer.iteration:
            _fetch(ledger, out, local, ahead=lead > 0 or not follows)
        _out.add_starts(out, record.starts)
    if record.begun and not (trainer.iteration or _out.checkpoints(out)):
        raise ConfigError(
            f"the run at {url} has saved checkpoints, but no valid one is in the mirror or in "
            f"{out}: copy one into {out / _out.CHECKPOINTS}, or start over with --restart"
        )


def take_over(ledger: Ledger, trainer: Trainer) -> list[Saved]:
    """After `restore`: become the one writer. Returns the checkpoints that the mirror lacks."""
    out, run, now = trainer.out, trainer.log.run_id, trainer.iteration
    if ledger.record.run != run:
        if ledger.record.checkpoints and now:
            raise ConfigError(
                f"the mirror at {ledger.store.url} holds another run, not the loaded one: "
                "give this run another url"
            )
        ledger.clear()
    record = ledger.record
    ledger.drop((each for each in record.newest_first() if each.iteration > now), keep=True)
    local = [each for each in _out.checkpoints(out) if each.run == run and each.iteration <= now]
    record.run, record.config, record.rewinds = run, _config(trainer), _out.rewinds(out)
    record.begun = bool(local or record.checkpoints)
    _out.add_starts(out, [ledger.id])
    ledger.commit()
    mirrored = {each.digest for each in record.checkpoints.values()}
    return [each for each in local if each.digest not in mirrored]


def _config(trainer: Trainer) -> dict[str, int]:
    parts = {key: trainer.settings.get(key) for key in ("seed", "experiment")}
    texts = {key: json.dumps(part, sort_keys=True, default=str) for key, part in parts.items()}
    return {key: zlib.crc32(text.encode()) for key, text in texts.items()}


def _apply_rewinds(ledger: Ledger, out: Path, local: list[Saved]) -> None:
    """On each side, set aside what came after a rewind that only the other side knows of."""
    record, here = ledger.record, _out.rewinds(out)
    if news := [at for key, at in here.items() if key not in record.rewinds]:
        ledger.drop(
            (each for each in record.newest_first() if each.iteration > min(news)),
            (name for name in record.files if _out.iteration_of(name) > min(news)),
            keep=True,
        )
        record.begun &= min(news) > 0
    if unknown := {key: at for key, at in record.rewinds.items() if key not in here}:
        end, mirrored = min(unknown.values()), {each.digest for each in record.newest_first()}
        for each in local:
            if each.iteration > end and each.digest not in mirrored:
                logger.warning("the run was rewound elsewhere, so %s is set aside", out / each.name)
                _out.set_aside(out, list(each.files))
        for name in _out.others(out):
            if _out.iteration_of(name) > end:
                _out.set_aside(out, [name])
        _out.add_rewinds(out, unknown)


def _fetch(ledger: Ledger, out: Path, local: list[Saved], ahead: bool) -> None:
    """The log comes first: once a checkpoint is here, the mirror no longer counts as `ahead`."""
    record = ledger.record
    if ahead:
        if (out / _out.LOG).exists():
            pair = [out / _out.LOG, out / _out.RUN]
            files.move_aside(pair, lambda path, n: path.with_suffix(f".{n}{path.suffix}"))
        for each in local:
            if record.checkpoints.get(each.name, each).digest != each.digest:
                _out.set_aside(out, list(each.files))
        local = _out.checkpoints(out)
    for name, crc in list(record.files.items()):
        path = out / name
        if name != _out.REWINDS and (not path.exists() or (ahead and _out.crc_of(path) != crc)):
            _fetch_other(ledger, out, name, crc)
    done = set()
    for saved in record.newest_first():
        own = next((each for each in local if each.series == saved.series), None)
        if own and own.iteration >= saved.iteration and own.digest != saved.digest:
            done.add(saved.series)
        if saved.series not in done:
            try:
                _fetch_checkpoint(ledger, out, saved)
                done.add(saved.series)
            except _Damaged as error:
                _skip(ledger, saved, f"{error} is damaged")


def _fetch_other(ledger: Ledger, out: Path, name: str, crc: int | None) -> None:
    """A damaged log must not cost the run, so it is taken as it is, with a warning."""
    found = None
    with suppress(FileNotFoundError), files.staged(out / name) as file:
        found = ledger.store.download(name, file)
    if crc not in (None, found):
        _warn(f"{ledger.store.url}/{name} is missing or damaged, and so is its copy in {out}")
        ledger.record.files[name] = None


def _fetch_checkpoint(ledger: Ledger, out: Path, saved: Saved) -> None:
    """Fetch those of its files that are missing or damaged here, with the main one last."""
    needed = [name for name, crc in saved.files.items() if _out.crc_of(out / name) != crc]
    if needed:
        logger.warning("fetching %s from %s", saved.name, ledger.store.url)
    for name in needed:
        with files.staged(out / name) as file:
            if ledger.store.download(name, file) != saved.files[name]:
                raise _Damaged(name)
            _out.set_aside(out, [name])


def _skip(ledger: Ledger, saved: Saved, fault: str) -> None:
    _warn(f"{ledger.store.url}/{fault}, so that checkpoint is skipped")
    ledger.drop([saved], keep=True)


def _warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)
