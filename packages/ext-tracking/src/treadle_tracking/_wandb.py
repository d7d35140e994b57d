"""The sender's side of Weights & Biases. Only that process imports this."""

import functools
import html
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from treadle_tracking._job import Job
from treadle_tracking._rows import Mark, Row, fitted

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.pop("WANDB_SERVICE", None)  # that of the training process, if it uses wandb itself

import wandb

_KEY, _BINS = 160, 512  # a key becomes part of a file's name; W&B's limit
_MARK = "treadle.sent"
_IMAGES, _TEXTS = (".png", ".jpg", ".jpeg", ".gif"), (".txt", ".md", ".csv", ".json")
# All of this would describe the sender, and git's part would upload the diff unasked.
_QUIET = {"console": "off", "save_code": False, "x_save_requirements": False}
_QUIET |= dict.fromkeys(["disable_git", "disable_code", "disable_job_creation"], True)
_QUIET |= dict.fromkeys(["x_disable_meta", "x_disable_stats", "x_disable_machine_info"], True)


@functools.cache
def _name(key: str) -> str:
    """W&B keeps names that begin with "_" for itself."""
    plain = re.sub(r"[^A-Za-z0-9_/.-]|(?<=\.)\.", "_", key)
    return fitted(key, plain if plain[:1].isalpha() else f"x{plain}", _KEY)


class Service:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._run: Any = None

    def open(self, ids: list[str]) -> tuple[Mark, str]:
        job = self._job
        self.close("KILLED")
        options = {name: value for name, value in job.options.items() if value}
        mode = options.get("mode") or wandb.setup().settings.mode
        offline = mode in ("offline", "dryrun")
        # An offline run cannot be resumed, and a kill loses an unknown part of it. The log has all
        # that it had, so it is written anew.
        for old in job.folder.glob(f"wandb/offline-run-*-{ids[-1]}") if offline else ():
            shutil.rmtree(old)
        run: Any = wandb.init(
            id=ids[-1],
            name=job.name + f" ({len(ids)})" * (len(ids) > 1),
            dir=job.folder,
            resume=None if offline else "allow",
            settings=wandb.Settings(use_dot_wandb=False, **_QUIET),  # type: ignore[arg-type]
            **options,
        )
        self._run = run
        run.config.update(job.settings, allow_val_change=True)
        if not run.resumed:
            later = f"offline. To upload it: wandb sync {Path(run.dir).parent}"
            return Mark(), later if offline else str(run.url)
        mark = Mark(*json.loads(run.summary.get(_MARK, "[]")))
        # The summary and the history are uploaded apart, and the history counts.
        last = run.step - 1
        return mark if mark.iteration == last else Mark(last), str(run.url)

    def describe(self, start: dict[str, Any]) -> None:
        git = start["git"] or {}
        facts = {"command": start["command"], "hosts": start["hosts"], "commit": git.get("commit")}
        self._run.config.update({"provenance": facts}, allow_val_change=True)
        self._save(f"provenance/start-{start['iteration']:08d}.json", json.dumps(start).encode())
        if self._job.diff and git.get("diff") and (path := self._job.folder / git["diff"]).exists():
            self._save(git["diff"], path.read_bytes())

    def _save(self, name: str, content: bytes) -> None:
        path = Path(self._run.dir, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._run.save(path, self._run.dir, policy="now")

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            values: dict[str, Any] = dict(row.numbers)
            values |= {key: _histogram(value) for key, value in row.histograms.items()}
            values |= {key: self._media(path) for key, path in row.files.items() if path.is_file()}
            if named := {_name(key): value for key, value in values.items() if value is not None}:
                times = {"_runtime": row.elapsed, "_timestamp": self._job.origin + row.elapsed}
                self._run.log(named | times | {"epoch": row.epoch}, row.iteration, commit=True)

    def _media(self, path: Path) -> Any:
        """What W&B cannot show is stored among the run's files."""
        suffix = path.suffix.lower()
        if suffix in _TEXTS:
            text = html.escape(path.read_text("utf-8", "replace"))
            return wandb.Html(f"<pre>{text}</pre>", data_is_not_path=True)
        try:
            if suffix in _IMAGES:
                return wandb.Image(str(path))
        except OSError:  # it is no image after all
            pass
        self._save(f"attachments/{path.name}", path.read_bytes())
        return None

    def commit(self, mark: Mark) -> None:
        self.tag(_MARK, json.dumps(mark))

    def tag(self, name: str, text: str) -> None:
        self._run.summary[name] = text

    def close(self, status: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(exit_code=0 if status == "FINISHED" else 1)


def _histogram(value: dict[str, Any]) -> Any:
    counts, (low, high) = np.array(value["histogram"]), value["range"]
    starts = np.arange(0, len(counts), -(-len(counts) // _BINS))
    edges = np.linspace(low, high, len(counts) + 1)[[*starts, -1]]
    return wandb.Histogram(np_histogram=(np.add.reduceat(counts, starts), edges))
