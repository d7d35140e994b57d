"""A trainer from a config file."""

import copy
import dis
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from treadle import _discovery
from treadle._config.options import Base, arguments_for, at, convert, options_of, resolve
from treadle._config.seeding import Seeding
from treadle._durations import Duration
from treadle._errors import ConfigError
from treadle._state import generators
from treadle._training.trainer import Trainer
from treadle.files._paths import out_folder

_KEYS = ("seed", "budget", "out", "experiment", "plugins", "extends")
_folders: list[str] = []  # of the configs loaded before


def load_config(
    path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
) -> Trainer:
    """Build the trainer that `treadle run` would run for a config file.

    Args:
        path: The TOML file.
        overrides: Changes to the config, written as for `--set`: "experiment.hidden=128".
        out: The run's folder, in place of the one in the config.

    Example:
        >>> _ = Path("train.toml").write_text('experiment.factory = "treadle.testing:tiny_trainer"')
        >>> print(load_config("train.toml", ["budget=5 epochs"]).budget)
        5 epochs
    """
    from treadle._config import extends  # compiles patterns that `import treadle` doesn't need

    merged = extends.Merged(path := Path(path), overrides)
    settings, written, base = merged.settings, merged.plugins, merged.folder

    def below(owner: str) -> Base:
        """An option's default, which has no key, is relative to the file that names its code."""
        return lambda key: base(key) if key else merged.home(owner)

    with merged.blamed():
        _check_layout(settings)
        off = [name for name, table in settings.get("plugins", {}).items() if table is False]
        for name in off:
            del settings["plugins"][name]
        with at("budget"):
            budget = Duration.parse(settings["budget"]) if "budget" in settings else None
        with at("out"):
            folder = out_folder(out).absolute() if out else None
            if not out and "out" in settings:
                out_folder(str(settings["out"]))  # a URL gets a message of its own
                folder = convert(settings["out"], Path, lambda _: base("out"))
        sources, others = merged.module_folders()
        for home in reversed([*sources, *others]):
            import_from(home)
        if "seed" in settings:  # a module may draw its data as it is imported
            with at("seed"):
                generators.seed(settings["seed"])
        # Plugins are checked first, as the factory may take minutes to load its data.
        tables = copy.deepcopy(settings)
        makers = {
            name: _maker(name, table, below(f"plugins.{name}.use"))
            for name, table in tables.get("plugins", {}).items()
        }
        trainer = _build(tables["experiment"], settings.get("seed"), below("experiment.factory"))
        extends.refuse_twins(sources)
        trainer.budget = budget or trainer.budget
        trainer.out = folder or base("out") / trainer.out
        trainer.settings = settings | ({"out": str(out)} if out else {})
        trainer._parts.config = path  # noqa: SLF001 (only the guard of a restart reads it)
        for name in sorted(set(off) - written):  # the file has no such table to turn off
            if name in trainer.plugins:
                raise ConfigError(f"plugins.{name}: the factory adds it, so turn it off there")
            if name not in (point.name for point in _discovery.installed(_discovery.PLUGINS)):
                raise ConfigError.unknown("plugin to turn off", name, written)
        for name, make in makers.items():
            with at(f"plugins.{name}"):
                trainer.extend(make(), name)
        _ = trainer.hook  # a misspelt hook shows now, with the file's name
    return trainer


def _check_layout(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if key not in _KEYS:
            kind, fix = "key", "The factory's options go under [experiment]."
            if isinstance(value, dict):
                kind, fix = "table", "A plugin's table is written [plugins.NAME]."
            raise ConfigError(f"{ConfigError.unknown(kind, key, _KEYS)} {fix}")
    experiment, plugins = settings.get("experiment"), settings.get("plugins", {})
    if not isinstance(experiment, dict) or "factory" not in experiment:
        raise ConfigError(
            'experiment.factory is missing: under [experiment], write factory = "module:function"'
        )
    if not isinstance(plugins, dict):
        raise ConfigError("plugins: give each plugin a table of its own, such as [plugins.print]")
    for name, table in plugins.items():
        if table is not False and not isinstance(table, dict):
            raise ConfigError(f"plugins.{name}: expected a table, [plugins.{name}], not {table!r}")


def import_from(folder: Path) -> None:
    """Make the config's neighbours importable, in place of an earlier config's of equal name."""
    for name, module in list(sys.modules.items()):
        home = os.path.dirname(getattr(module, "__dict__", {}).get("__file__") or "")
        if home in _folders and home != str(folder) and (folder / f"{name}.py").exists():
            del sys.modules[name]
    _folders.append(str(folder))
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _maker(name: str, table: dict[str, Any], base: Base) -> Callable[[], Any]:
    where = f"plugins.{name}"
    with at(f"{where}.use" if "use" in table else where):
        use = convert(table.pop("use", name), str, base)
        cls = resolve(use) if ":" in use else _discovery.load(_discovery.PLUGINS, use)
        if not callable(cls):
            raise ConfigError(f"{use} is not a class but a {type(cls).__name__}")
    arguments = arguments_for(cls, table, where, base)

    def make() -> Any:
        try:
            return cls(**arguments)
        except ValueError as error:
            if isinstance(error, ConfigError) or not _raised_in(cls.__module__, error):
                raise
            raise ConfigError(str(error)) from error

    return make


def _raised_in(module: str, error: BaseException) -> bool:
    """Whether a `raise` in that module made the error. Any other is a fault, with a traceback."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    raised = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return bool(raised and last.tb_frame.f_globals.get("__name__") == module)


def _build(table: dict[str, Any], seed: int | None, base: Base) -> Trainer:
    with at("experiment.factory"):
        if not callable(factory := resolve(reference := table.pop("factory"))):
            raise ConfigError(f"{reference} is not a function but a {type(factory).__name__}")
    if seed is not None:
        generators.seed(seed)
        if "seed" in table:
            raise ConfigError("experiment.seed: the seed is set at the top too; keep that one")
        if "seed" in options_of(factory):
            table["seed"] = seed
    with nullcontext() if seed is None else Seeding(seed):
        trainer = factory(**arguments_for(factory, table, "experiment", base))
    if not isinstance(trainer, Trainer):
        raise ConfigError(
            f"experiment.factory: {reference} must return a Trainer, not {type(trainer).__name__}"
        )
    return trainer
