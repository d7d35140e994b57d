"""The user's code: its files, and what git knows of them."""

import hashlib
import os
import sys
import sysconfig
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from treadle import Trainer, files
from treadle_tracking._machine import output_of

_MAX_DIFF = 8 * 2**20
_INSTALLED = {"site-packages", "dist-packages"}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def sources() -> dict[str, Path]:
    """Imported files that belong neither to Python nor to a package with a version.

    They are named as on the import path, so the names are the same on any machine.
    """
    pythons = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts"))
    found = {}
    for module in list(sys.modules.values()):
        facts = object.__getattribute__(module, "__dict__") if type(module) is type(sys) else {}
        file = facts.get("__file__")
        if isinstance(file, str) and not file.startswith(pythons):
            parts = file.split(os.sep)
            if _INSTALLED.isdisjoint(parts) and os.path.isfile(file):
                depth = len(package.split(".")) if (package := facts.get("__package__")) else 0
                found["/".join(parts[-1 - depth :])] = Path(file).resolve()
    return dict(sorted(found.items()))


def home_of(trainer: Trainer) -> Path:
    """The folder of the factory's module or of the script, or else the working directory."""
    factory = str(trainer.settings.get("experiment", {}).get("factory", "__main__"))
    file = getattr(sys.modules.get(factory.strip().partition(":")[0]), "__file__", None)
    path = Path(file).resolve() if file else None
    return path.parent if path and path in sources().values() else Path.cwd()


def git_facts(home: Path, out: Path, imported: list[Path]) -> dict[str, Any]:
    """The commit, and the uncommitted changes, which go to a file. Raises OSError without git."""

    def git(*arguments: str, fine: tuple[int, ...] = (0,)) -> bytes:
        options = ("--no-optional-locks", "-c", "core.quotepath=false")
        return output_of("git", *options, *arguments, folder=home, fine=fine)

    def text(*arguments: str) -> str:
        return os.fsdecode(git(*arguments, fine=(0, 1))).removesuffix("\n")

    home = Path(text("rev-parse", "--show-toplevel")).resolve()
    commit = text("rev-parse", "--quiet", "--verify", "HEAD")  # "" before the first one
    # These undo the settings that would keep `git apply` from reading the result.
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
    diff = partial(git, "diff", *plain, "--no-renames", "--unified=3", fine=(0, 1))
    inside = out.resolve().is_relative_to(home) and out.resolve() != home
    scope = [f":(exclude,literal){out.resolve().relative_to(home)}"] if inside else []
    edited = _names(diff("--name-only", "-z", commit, "--", ".", *scope)) if commit else []
    patches = [diff(commit, "--", ".", *scope)] if edited else []
    # A module that was never added is code too. Other untracked files may be data or secrets.
    ours = [f":(literal){each.relative_to(home)}" for each in imported if each.is_relative_to(home)]
    which = ("--others", "--exclude-standard", *(() if commit else ("--cached",)))
    new = _names(git("ls-files", "-z", *which, "--", *ours)) if ours else []
    patches += [diff("--no-index", "--", os.devnull, name) for name in new]
    return {
        "commit": commit or None,
        "branch": text("symbolic-ref", "--quiet", "--short", "HEAD") or None,
        "edited": {name: digest_of(home / name) for name in [*edited, *new]},
        "diff": _stored(b"".join(patches), out) if patches else None,
    }


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def digest_of(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:  # it may be deleted, or a submodule
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def _stored(diff: bytes, out: Path) -> str:
    name = f"provenance/{digest(diff)}.diff"
    if not (out / name).exists():
        with files.staged(out / name) as file:
            file.write(diff[:_MAX_DIFF])
            file.write(b"\nThe diff is cut off here, at 8 MiB.\n" * (len(diff) > _MAX_DIFF))
    return name
