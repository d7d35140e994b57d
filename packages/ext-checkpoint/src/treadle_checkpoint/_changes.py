"""What has changed since a checkpoint was written."""

import inspect
import logging
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from treadle import ConfigError, Trainer
from treadle_checkpoint import _snapshot
from treadle_checkpoint._format import Contents
from treadle_checkpoint._loading import warn, way_out

logger = logging.getLogger("treadle")


def changes(trainer: Trainer, contents: Contents, allowed: Collection[str]) -> dict[str, str]:
    """The changed keys of `[experiment]` that are not allowed to, each with both its values."""
    then = contents.manifest["settings"].get("experiment")
    now = _snapshot.as_json(trainer.settings).get("experiment")
    if then is None or now is None:  # a trainer built in Python has no config to compare
        return {}
    if then.get("factory") == now.get("factory"):  # to spell a default out changes nothing
        given = then | now
        same = {k: v for k, v in _defaults(now.get("factory")).items() if given.get(k) == v}
        then, now = same | then, same | now
    then, now = dict(flat(then)), dict(flat(now))
    accepted = tuple(f"{key.removeprefix('experiment.')}." for key in allowed)
    return {
        key: f"experiment.{key} was {_shown(then, key)} and is now {_shown(now, key)}"
        for key in then | now
        if then.get(key) != now.get(key) and not f"{key}.".startswith(accepted)
    }


def _defaults(factory: Any) -> dict[str, Any]:
    """Of the factory that built this trainer, and so has been imported, as a config has them."""
    module, _, name = str(factory).strip().partition(":")
    try:
        options = inspect.signature(attrgetter(name)(sys.modules[module])).parameters.values()
        return _snapshot.as_json({o.name: o.default for o in options if o.default is not o.empty})
    except (LookupError, AttributeError, TypeError, ValueError):
        return {}


def check_changes(trainer: Trainer, contents: Contents, allowed: Collection[str]) -> None:
    if changed := changes(trainer, contents, allowed):
        keys = ", ".join(f'"{key}"' for key in [*allowed, *changed])
        raise ConfigError(
            f"the experiment has changed since {contents.path}: {'; '.join(changed.values())}. "
            f"Change it back, {way_out(trainer, contents)}, or accept the change with "
            f"allow_changes = [{keys}] in the checkpoint plugin's table."
        )
    if trainer.world.rank:
        return
    saved, settings = contents.manifest["versions"], contents.manifest["settings"]
    seeds = settings.get("seed"), trainer.settings.get("seed")
    if settings and trainer.settings and seeds[0] != seeds[1] and "seed" not in allowed:
        warn(
            f"the seed was {seeds[0]} and is now {seeds[1]}, but the run resumes with its saved "
            "random state. To start a new run, use --restart or another out."
        )
    for name, version in _snapshot.versions(set(saved) - {"python"}).items():
        if name not in ("python", "treadle") and saved.get(name, version) != version:
            logger.warning(
                "%s was %s and is now %s: the resume is exact only if both give the same results",
                *(name, saved[name], version),
            )


@contextmanager
def noting_lost_edits(trainer: Trainer, contents: Contents) -> Iterator[None]:
    """Around a load: warn of an edited key whose value the optimizer had, and then has not."""
    edited = changes(trainer, contents, ())
    settings = dict(flat(_snapshot.as_json(trainer.settings).get("experiment", {})))
    built = _hyperparameters(trainer) if edited and not trainer.world.rank else {}
    # Asking sets the value, perhaps in other groups too, so it comes before the load.
    watched = [
        (key, name)
        for name, value in built.items()
        for key in edited
        if settings.get(key) == value and _is_free(trainer, name, value)
    ]
    yield
    loaded = _hyperparameters(trainer) if watched else {}
    for key, name in watched:
        if loaded.get(name, built[name]) != built[name]:
            warn(
                f"{edited[key]}, but the optimizer's {name} is restored to its saved value, "
                f"{loaded[name]}. To change it, give a schedule plugin start = {settings[key]}"
            )


def _is_free(trainer: Trainer, name: str, value: float) -> bool:
    """Whether nothing else answers for the value.

    An updater refuses to set what a scheduler of its own drives, and that follows the edit. So
    does the core what a plugin has set in `setup`, as `schedule` has, which warns by itself.
    """
    try:
        if trainer.updater.implements("set_hyperparameter"):
            trainer.updater.set_hyperparameter(name, value)
    except ConfigError:
        return False
    return True


def _hyperparameters(trainer: Trainer) -> dict[str, float]:
    try:
        values = trainer.updater.hyperparameters()
    except ConfigError:  # it shows none
        return {}
    return {name: value for name, value in values.items() if isinstance(value, float)}


def flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _shown(table: Mapping[str, Any], key: str) -> str:
    return repr(table[key]) if key in table else "not set"
