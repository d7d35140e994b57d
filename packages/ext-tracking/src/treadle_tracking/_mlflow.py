"""The sender's side of MLflow. Only that process imports this."""

import functools
import json
import os
import re
import shlex
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from treadle_tracking._job import Job, without_passwords
from treadle_tracking._rows import Mark, Row, fitted

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # a blind retry could make a second run

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, RunTag

# MLflow's limits. The client cuts a batch into requests of 1,000 values, but does not mind the
# 1 MB that a request may have. With names this short, only long texts can reach that.
_KEY, _VALUE, _TEXTS = 250, 6000, 10
_ID, _MARK = "treadle.id", "treadle.sent"


@functools.cache
def _name(key: str) -> str:
    parts = re.sub(r"[^\w./ -]", "_", key).split("/")
    return fitted(key, "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts), _KEY)


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= _VALUE else f"{text[: _VALUE - 3]}..."


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _text(value)


def _create_database(uri: str) -> None:
    """Make a missing SQLite file elsewhere, and link it into place.

    MLflow makes one in many steps, which two runs at once, or a kill, would leave half done.
    """
    match = re.fullmatch(r"sqlite:///([^?]+)", uri)
    if match and not (path := Path(unquote(match[1])).absolute()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".mlflow.", path.parent, True) as scratch:
            staged = Path(scratch, "mlflow.db")
            MlflowClient(f"sqlite:///{quote(staged.as_posix(), '/:')}").search_experiments()
            with suppress(OSError):  # another run was first, or MLflow must make it after all
                os.link(staged, path)


class Service:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._waiting: deque[Row] = deque()  # for their files and histograms to be stored

    def open(self, ids: list[str]) -> tuple[Mark, str]:
        job = self._job
        _create_database(job.options["uri"] or get_tracking_uri())
        client = self._client = MlflowClient(job.options["uri"])
        name = job.options["experiment"] or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        run = self._find(experiment, ids[-1])
        if run is None:
            for old in filter(None, (self._find(experiment, each) for each in ids[-2:-1])):
                client.set_tag(old.info.run_id, "treadle.replaced_by", ids[-1])
                if old.info.status == "RUNNING":
                    client.set_terminated(old.info.run_id, "KILLED")
            title = _text(job.name)[:240] + f" ({len(ids)})" * (len(ids) > 1)
            run = client.create_run(experiment, int(job.origin * 1000), {_ID: ids[-1]}, title)
        self._id = run.info.run_id
        # A request may have arrived whose answer did not, so the mark can be behind these.
        self._steps = {each.key: each.step for each in run.data.to_proto().metrics}
        self._waiting.clear()
        self._params = run.data.params
        client.update_run(self._id, status="RUNNING")
        self._configure(run.data.tags)
        uri = without_passwords(client.tracking_uri).rstrip("/")
        page = f"{uri}/#/experiments/{experiment}/runs/{self._id}"
        mark = Mark(*json.loads(run.data.tags.get(_MARK, "[]")))
        return mark, page if uri.startswith("http") else f"run {self._id} in {uri}"

    def _find(self, experiment: str, wanted: str) -> Any:
        query, order = f"tags.`{_ID}` = '{wanted}'", [f"tags.`{_MARK}` DESC"]
        runs = self._client.search_runs([experiment], query, max_results=1, order_by=order)
        return runs[0] if runs else None

    def _configure(self, tags: Mapping[str, str]) -> None:
        """A parameter cannot change, so its new value, such as a raised budget, is a tag."""
        now, params = dict(_leaves(self._job.settings)), []
        changed = {}
        for key, value in now.items():
            if _name(key) not in self._params:
                params.append(Param(_name(key), value))
            elif self._params[_name(key)] != value or _name(f"now.{key}") in tags:
                changed[f"now.{key}"] = value
        for start in range(0, len(params), _TEXTS):
            self._client.log_batch(
                self._id, params=params[start : start + _TEXTS], synchronous=True
            )
        self._tag(self._job.options["tags"] | changed | {"treadle.run": self._job.run})

    def _tag(self, texts: Mapping[str, Any]) -> None:
        tags = [RunTag(_name(k), _text(v)) for k, v in texts.items()]
        for start in range(0, len(tags), _TEXTS):
            self._client.log_batch(self._id, tags=tags[start : start + _TEXTS], synchronous=True)

    def tag(self, name: str, text: str) -> None:
        self._tag({name: text})

    def describe(self, start: dict[str, Any]) -> None:
        git = start["git"] or {}
        tags = {
            "mlflow.source.name": shlex.join(start["command"]),
            "mlflow.source.git.commit": git.get("commit"),
            "mlflow.source.git.branch": git.get("branch"),
            "treadle.hosts": ", ".join(start["hosts"]),
        }
        self._tag({name: text for name, text in tags.items() if text})
        self._client.log_dict(self._id, start, f"provenance/start-{start['iteration']:08d}.json")
        if self._job.diff and git.get("diff"):
            self._upload(self._job.folder / git["diff"], git["diff"])

    def send(self, rows: list[Row]) -> None:
        metrics = [
            Metric(name, value, int(1000 * (self._job.origin + row.elapsed)), row.iteration)
            for row in rows
            for key, value in row.numbers.items()
            if row.iteration > self._steps.get(name := _name(key), -1)
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._waiting += (row for row in rows if row.files or row.histograms)

    def commit(self, mark: Mark) -> None:
        while self._waiting:
            row = self._waiting[0]
            for key, path in row.files.items():
                self._upload(path, f"media/{_name(key)}-{row.iteration:08d}{path.suffix}")
            if row.histograms:  # MLflow has no such type
                name = f"histograms/{row.iteration:08d}.json"
                self._client.log_dict(self._id, row.histograms, name)
            self._waiting.popleft()
        self.tag(_MARK, json.dumps(mark))

    def _upload(self, path: Path, name: str) -> None:
        if path.is_file():
            with tempfile.TemporaryDirectory(dir=self._job.scratch) as scratch:
                folder, _, name = name.rpartition("/")
                self._client.log_artifact(self._id, shutil.copy(path, Path(scratch, name)), folder)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, status)
