"""Running a config in another folder, so that its own folder and outside services are untouched."""

import argparse
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import treadle
from treadle import Trainer, Trigger
from treadle_checkpoint._plugin import Checkpoint
from treadle_checkpoint._saver import Saver


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"treadle {command}", description=description)
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the experiment's TOML file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="a.b=VALUE",
        help="change a key of the config; can be repeated",
    )
    return parser


def move(trainer: Trainer, out: Path) -> list[str]:
    """Give the trainer another `out`, and remove the external plugins. Returns their names."""
    trainer.out = out
    trainer.settings["out"] = str(out)
    external = [name for name, each in trainer.plugins.items() if getattr(each, "external", False)]
    for name in external:
        trainer.remove(name)
    return external


def savers(trainer: Trainer) -> dict[str, Saver]:
    """What is behind each checkpoint plugin, by name."""
    return Checkpoint._savers(trainer)  # noqa: SLF001 (their options are no public names)


def unused_name(trainer: Trainer, name: str) -> str:
    return unused_name(trainer, f"{name}+") if name in trainer.plugins else name


def listed(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    names = [treadle.printable(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def using(trainer: Trainer, *hooks: str) -> set[str]:
    """The plugins that implement any of these hooks."""
    return {name for hook in hooks for name in getattr(trainer.hook, hook).plugins}


def wrap_hooks(
    trainer: Trainer,
    names: Collection[str],
    hooks: Iterable[str],
    around: Callable[[str, str, Callable[[], Any]], Any],
) -> None:
    """Have `around(plugin, hook, call)` make each call of those plugins' hooks."""

    def wrapped(plugin: str, hook: str, function: Callable[..., Any], *args: Any) -> Any:
        return around(plugin, hook, partial(function, *args))

    for hook in hooks:
        for each in getattr(trainer.hook, hook).get_hookimpls():
            if each.plugin_name in names:
                each.function = partial(wrapped, each.plugin_name, hook, each.function)


def fires_once(trigger: Trigger) -> bool:
    return all(part.startswith("at ") for part in str(trigger).split(" or "))


def is_jax(trainer: Trainer) -> bool:
    """There, a plugin that reads gradients or inner values can change the rounding."""
    weights = trainer.updater.parameters() if trainer.updater.implements("parameters") else {}
    return any(type(each).__module__.startswith("jax") for each in weights.values())
