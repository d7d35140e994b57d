"""Running a config in another folder, so that its own folder and outside services are untouched."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import treadle
from treadle import Trainer


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"treadle {command}", description=description)
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    parser.add_argument("--set", action="append", default=[], metavar="a.b=VALUE", help="set a key")
    return parser


def move(trainer: Trainer, out: Path) -> list[str]:
    """Give the trainer another `out`, and remove the external plugins. Returns their names."""
    trainer.out = out
    trainer.settings["out"] = str(out)
    external = [name for name, each in trainer.plugins.items() if getattr(each, "external", False)]
    for name in external:
        trainer.remove(name)
    return external


def unused_name(trainer: Trainer, name: str) -> str:
    return unused_name(trainer, f"{name}+") if name in trainer.plugins else name


def listed(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    names = [treadle.printable(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
