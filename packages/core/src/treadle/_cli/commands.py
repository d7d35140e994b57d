"""The core's own commands. Like anyone's, each takes its arguments and may return an exit code."""

import argparse
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from treadle import _discovery
from treadle._cli import docstrings
from treadle._config.extends import Merged
from treadle._config.loading import import_from, load_config
from treadle._config.options import at, resolve
from treadle._discovery import package_of
from treadle._errors import ConfigError, logger, printable
from treadle._plugins.checks import marks_of, specs_of
from treadle._plugins.specs import CORE
from treadle._training.trainer import Trainer
from treadle.files._streams import dropping_failed_output


def _parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"treadle {name}", description=description)
    parser.add_argument("config", metavar="CONFIG", help="the experiment's TOML file")
    overrides = "override a config key, as in --set seed=1; can be repeated"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=overrides)
    parser.add_argument("--out", metavar="DIR", help="the run's folder; overrides the config's out")
    return parser


def _print_wrapped(start: str, text: str) -> None:
    """Print `start`, then `text` in a column that ends at the terminal's edge."""
    width = max(shutil.get_terminal_size((10**6, 1)).columns - len(start) - 1, 30)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    print((start + f"\n{' ' * len(start)}".join(lines)).rstrip())


def print_table(rows: Iterable[Sequence[object]], indent: str = "  ") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    for *first, last in cells:
        _print_wrapped(indent + "".join(map(str.ljust, first, widths)), last)


@dropping_failed_output()
def run(argv: Sequence[str]) -> int:
    """Train the experiment in a config, or resume it."""
    parser = _parser("run", run.__doc__)
    parser.add_argument("--restart", action="store_true", help="start over, keeping the old run")
    args = parser.parse_args(argv)
    trainer = load_config(args.config, args.set, out=args.out)
    try:
        with at(args.config):
            trainer.run(restart=args.restart)
    except KeyboardInterrupt:
        logger.warning("interrupted in iteration %d", trainer.iteration + 1)
        return 128 + (trainer.stop_signal or 2)
    if trainer.world.rank == 0:
        how = f"stopped ({trainer.stop_reason})" if trainer.stop_reason else "finished"
        logger.info("%s at iteration %d; see %s", how, trainer.iteration, trainer.out)
    return 128 + trainer.stop_signal if trainer.stop_signal else 0


def check(argv: Sequence[str]) -> None:
    """Validate a config without training, and show when each plugin runs."""
    parser = _parser("check", check.__doc__)
    parser.add_argument("--merged", action="store_true", help="only print the merged config")
    if (args := parser.parse_args(argv)).merged:
        print("\n".join(map(printable, Merged(Path(args.config), args.set).lines())))
        return
    trainer = load_config(args.config, args.set, out=args.out)
    with at(args.config), trainer.prepared():
        if trainer.world.rank == 0:
            print(f"{printable(args.config)} is valid.\n")
            _describe(trainer)


def _describe(trainer: Trainer) -> None:
    updater, length = type(trainer.updater), trainer.epoch_length
    rows: dict[str, object] = {
        "updater": f"{updater.__name__} ({updater.__module__.partition('.')[0]})",
        "data": f"{length} batches per epoch" if length else "of unknown length",
        "evaluation": ", ".join(trainer.eval_data) or "no data",
    }
    print_table([*rows.items(), ("budget", trainer.budget or "none"), ("out", trainer.out)])
    if plugins := trainer.plugins:
        print("\nPlugins")
        print_table(
            (name, _discovery.origin_of(plugin), getattr(plugin, "trigger", None) or "")
            for name, plugin in plugins.items()
        )
        print("\nHooks")
        hooks = [*CORE, *dict.fromkeys(h for plugin in plugins.values() for h in specs_of(plugin))]
        users = {hook: getattr(trainer.hook, hook).plugins for hook in hooks}
        print_table((hook, ", ".join(names)) for hook, names in users.items() if names)


def plugins(argv: Sequence[str]) -> None:
    """List the installed plugins, or show a plugin's options and hooks."""
    parser = argparse.ArgumentParser(prog="treadle plugins", description=plugins.__doc__)
    parser.add_argument("name", nargs="?", metavar="NAME", help="a plugin's name, or module:Class")
    name, points = parser.parse_args(argv).name, _discovery.installed(_discovery.PLUGINS)
    if name is None:
        rows = [(p.name, package_of(p), docstrings.summary(p.module, p.attr)) for p in points]
        print_table(rows, indent="")
        return
    if ":" in name:
        import_from(Path.cwd())
        if not isinstance(cls := resolve(name), type):
            raise ConfigError(f"{name} is not a class but a {type(cls).__name__}")
    else:
        cls = _discovery.load(_discovery.PLUGINS, name)
        point = next(point for point in points if point.name == name)
        name = f"{name}: {point.value}, from {package_of(point)}"
    print("\n".join(map(printable, [name, "", *docstrings.prose(cls).splitlines()])))
    print("\nOptions" if (options := docstrings.options(cls)) else "\nIt has no options.")
    for option, default, kind, description in options:
        _print_wrapped(f"  {option} ", f"{default}  ({kind})")
        _print_wrapped("      ", description)
    hooks = [mark["specname"] or method for method, mark in marks_of(cls).items()]
    ordered = [hook for hook in CORE if hook in hooks] + [h for h in hooks if h not in CORE]
    print("\nHooks:", ", ".join(ordered) or "none")
    if declared := specs_of(cls):
        print("Adds the hooks:", ", ".join(declared))
