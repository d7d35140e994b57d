"""`provenance`: a record of each start."""

import json
import logging
import platform
import socket
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from treadle import ConfigError, Trainer, TreadleError, files, hookimpl
from treadle_tracking import _code, _machine

FILE = "provenance.jsonl"
_logger = logging.getLogger("treadle")


class Provenance:
    """Record the command, machine, packages, git commit and uncommitted changes of each start.

    The records go to `<out>/provenance.jsonl`. If the code or the packages have changed when a run
    resumes, the plugin warns you. Environment variables are not recorded.

    Attributes:
        observer: True, because the plugin does not change training.

    Example:
        >>> import json
        >>> tiny_trainer("1 epoch", plugins=[Provenance()]).run()
        >>> start = json.loads(Path("result/provenance.jsonl").read_text())
        >>> start["iteration"], start["packages"]["numpy"] == np.__version__
        (0, True)
    """

    observer = True

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        hosts = list(dict.fromkeys(trainer.world.gather(socket.gethostname())))
        if trainer.world.rank:
            return
        start = _describe(trainer, hosts)
        # The start that trained the last iteration. Later ones were killed or rewound.
        earlier = reversed(starts(trainer.out, trainer.log.run_id))
        before = next((each for each in earlier if each["iteration"] < trainer.iteration), None)
        start["changes"] = _changes(before, start) if before else []
        if start["changes"]:
            _logger.warning(
                "the code has changed since this run last trained, so the resume may not be "
                "exact: %s",
                "; ".join(start["changes"]),
            )
        path = trainer.out / FILE
        try:
            lines = path.read_bytes().splitlines() if path.exists() else []
            with files.staged(path) as file:
                file.write(b"\n".join([*lines, json.dumps(start).encode(), b""]))
        except OSError as error:
            raise TreadleError(f"cannot write {path}: {error.strerror}") from error


def starts(out: Path, run: str) -> list[dict[str, Any]]:
    path = out / FILE
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [
            start for line in lines if line.strip() and (start := json.loads(line))["run"] == run
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged ({error!r}): fix or remove it") from None


def _describe(trainer: Trainer, hosts: list[str]) -> dict[str, Any]:
    sources, home = _code.sources(), _code.home_of(trainer)
    try:
        git = _code.git_facts(home, trainer.out, list(sources.values()))
    except OSError as error:
        git = None
        if any((folder / ".git").exists() for folder in (home, *home.parents)):
            _logger.warning("the commit of %s is not recorded, as git failed: %s", home, error)
    return {
        "run": trainer.log.run_id,
        "iteration": trainer.iteration,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": sys.orig_argv,
        "directory": str(Path.cwd()),
        "hosts": hosts,
        "ranks": trainer.world.size,
        "hardware": _machine.hardware(),
        "python": platform.python_version(),
        "packages": _machine.packages(),
        "git": git,
        "sources": {name: _code.digest_of(path) for name, path in sources.items()},
    }


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changes = []
    edited = [k for k, v in now["sources"].items() if then["sources"].get(k, v) != v]
    if (old := then["git"]) and (new := now["git"]):
        if old["commit"] != new["commit"]:
            changes.append(f"the commit was {old['commit']!s:.10} and is now {new['commit']!s:.10}")
        else:  # also files that are imported later, or are not Python
            paths = (k for k in old["edited"] | new["edited"] if _differs(k, old, new))
            ends = tuple(f"/{name}" for name in edited)
            edited += [path for path in paths if not f"/{path}".endswith(ends)]
    if edited:
        changes.append(f"edited: {_listed(edited)}")
    was, versions = ({"Python": each["python"], **each["packages"]} for each in (then, now))
    if moved := [f"{k} {was[k]} to {v}" for k, v in versions.items() if was.get(k, v) != v]:
        changes.append(f"other versions: {_listed(moved)}")
    return changes


def _differs(path: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return bool(old["edited"].get(path, "committed") != new["edited"].get(path, "committed"))


def _listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
