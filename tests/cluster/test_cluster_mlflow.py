"""The `mlflow` plugin against MLflow's own server, on loopback."""

import json
import math
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
import requests

from treadle import read_log

QUIET = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
EXPERIMENT = """
import math, os, time
import numpy as np
import treadle
from treadle.testing import tiny_trainer

ODD = {"top 1%": 1, "top 1?": 2, "/a//../b/": 3, "é" * 300: 4, "nan": math.nan, "inf": math.inf}

class Extra:
    @treadle.hookimpl
    def after_step(self, trainer):
        if trainer.iteration == 2 and "wide" in trainer.settings["experiment"]:
            trainer.log.record(ODD | {f"{'w' * 240}{n}": n for n in range(2500)})

    @treadle.hookimpl
    def after_iteration(self, trainer):
        while os.path.exists(f"hold-{trainer.iteration}"):
            time.sleep(0.05)

def build(**options):
    return tiny_trainer(plugins=[Extra()])

def pictures(trainer):
    return {"val/noise": np.random.rand(4, 4), "words": f"step {trainer.iteration}"}
"""
CONFIG = """seed = 0
budget = "30 iterations"
[experiment]
factory = "experiment:build"
[plugins]
monitor.trigger = "1 iteration"
timing.trigger = "1 iteration"
statistics = {{ trigger = "10 iterations", histograms = true }}
show = {{ function = "experiment:pictures", trigger = "10 iterations" }}
checkpoint = {{ trigger = "10 iterations", keep = "all", background = false }}
provenance = {{}}
mlflow = {{ uri = "{uri}", experiment = "{name}", wait = "10 minutes", tags = {{ team = "a" }} }}
"""


def until(condition):
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


class Server:
    """Its port refuses connections until `start`."""

    def __init__(self, folder):
        self.folder, self.process, self.reserved = folder, None, socket.socket()
        self.reserved.bind(("127.0.0.1", 0))
        self.port = self.reserved.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        if self.process is None:
            self.reserved.close()
            command = [sys.executable, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1"]
            command += [f"--port={self.port}", "--backend-store-uri=sqlite:///mlflow.db"]
            with (self.folder / "server.log").open("w") as log:
                options = {"cwd": self.folder, "env": os.environ | QUIET, "start_new_session": True}
                self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)
            until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.uri}/health").ok

    def get(self, path, **query):
        return requests.get(f"{self.uri}/api/2.0/mlflow/{path}", query).json()

    def runs(self, name):
        """The oldest first, each as a flat dict."""
        found = self.get("experiments/get-by-name", experiment_name=name).get("experiment")
        query = {"experiment_ids": [found["experiment_id"]] if found else ["-1"]}
        runs = requests.post(f"{self.uri}/api/2.0/mlflow/runs/search", json=query).json()
        flat = [
            run["info"]
            | {kind: {x["key"]: x["value"] for x in xs} for kind, xs in run["data"].items()}
            for run in runs.get("runs", [])
        ]
        return sorted(flat, key=lambda run: run["run_name"].endswith("(2)"))

    def curve(self, run, key):
        found = self.get("metrics/get-history", run_id=run["run_id"], metric_key=key)
        return sorted((each["step"], each["value"]) for each in found.get("metrics", []))

    def files(self, run):
        root = self.folder / "mlartifacts" / run["experiment_id"] / run["run_id"] / "artifacts"
        return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield (server := Server(tmp_path_factory.mktemp("server")))
    server.reserved.close()
    if server.process:
        os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


@pytest.fixture
def start(server, tmp_path, monkeypatch, request):
    """Starts `treadle run`, whose messages go to said.txt."""
    monkeypatch.chdir(tmp_path)
    Path("experiment.py").write_text(EXPERIMENT, "utf-8")
    Path("train.toml").write_text(CONFIG.format(uri=server.uri, name=request.node.name))
    started = []

    def start(*changes):
        command = [sys.executable, "-m", "treadle", "run", "train.toml"]
        with Path("said.txt").open("w") as said:
            sets = [f"--set={each}" for each in changes]
            started.append(subprocess.Popen(command + sets, env=os.environ | QUIET, stderr=said))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def said():
    return Path("said.txt").read_text()


def logged(key, out="result"):
    return [(row["iteration"], row[key]) for row in read_log(out) if key in row]


def test_a_server_that_comes_up_late_gets_everything_within_its_limits(server, start, request):
    Path("notes").write_text("committed\n")
    commit = "git init -q && git add notes && git -c user.name=A -c user.email=a@b.c commit -qm A"
    subprocess.run(commit, shell=True, check=True)
    Path("notes").write_text("an unpublished idea\n")
    Path("hold-25").touch()
    wide = "{" + ", ".join(f'"k:{n}" = "{"x" * 7000 * (n < 3)}"' for n in range(250)) + "}"
    process = start(f"experiment.wide={wide}")
    until(
        lambda: server.process or ("will keep trying" in said() and len(logged("main/loss")) == 25)
    )
    server.start()
    until(lambda: "will keep trying" not in said() or "has caught up" in said())
    Path("hold-25").unlink()
    assert process.wait() == 0 and "warning" not in said()

    (run,) = server.runs(request.node.name)
    assert server.curve(run, "main/loss") == logged("main/loss") and run["status"] == "FINISHED"
    numbers = {key: float(value) for key, value in run["metrics"].items()}
    assert [numbers[f"{'w' * 240}{n}"] for n in range(2500)] == [*range(2500)]
    assert sorted(v for k, v in numbers.items() if k.startswith(("top", "_/", "é"))) == [1, 2, 3, 4]
    assert math.isnan(numbers["nan"]) and numbers["inf"] > 1e308
    assert sum(key.startswith("experiment.wide.") for key in run["params"]) == 250
    assert (run["params"]["seed"], run["tags"]["team"]) == ("0", "a")
    assert len(run["tags"]["mlflow.source.git.commit"]) == 40
    files = server.files(run)
    assert files["media/words-00000030.txt"] == b"step 30"
    assert files["media/val/noise-00000010.png"].startswith(b"\x89PNG")
    for key, value in json.loads(files["histograms/00000020.json"]).items():
        assert (20, value) in logged(key)
    assert "provenance/start-00000000.json" in files
    assert b"unpublished" not in b"".join(files.values())
    assert start(f"experiment.wide={wide}", "plugins.mlflow.diff=true").wait() == 0
    assert b"unpublished" in b"".join(server.files(run).values())
    assert server.curve(run, "main/loss") == logged("main/loss")


def test_one_run_holds_each_row_once_over_kills_and_machines_until_a_rewind(server, start, request):
    def runs():
        return server.runs(request.node.name)

    server.start()
    mirror = f'plugins.mirror.url="{Path("mirror").absolute().as_uri()}"'
    assert start(mirror, "budget=10 iterations", "plugins.mlflow=false").wait() == 0
    (hold := Path("hold-17")).touch()
    process = start(mirror)
    until(lambda: runs() and len(server.curve(runs()[0], "main/loss")) == 17)
    process.kill()
    until(lambda: runs()[0]["status"] == "KILLED")
    hold.unlink()
    assert start(mirror, "budget=20 iterations").wait() == 0
    assert start(mirror, "out=elsewhere").wait() == 0 and "resuming at iteration 20" in said()
    (run,) = runs()
    assert server.curve(run, "main/loss") == (first := logged("main/loss", "elsewhere"))
    assert [step for step, _ in server.curve(run, "time/update")] == [*range(1, 31)]
    assert run["status"] == "FINISHED" and "treadle.differs" not in run["tags"]
    assert (run["params"]["budget"], run["tags"]["now.budget"]) == ("30 iterations",) * 2

    subprocess.run([sys.executable, "-m", "treadle", "rewind", "elsewhere", "20"], check=True)
    assert start("out=elsewhere", "plugins.schedule={kind = 'cosine'}").wait() == 0
    old, new = runs()
    assert server.curve(old, "main/loss") == first != logged("main/loss", "elsewhere")
    assert server.curve(new, "main/loss") == logged("main/loss", "elsewhere")
    assert old["tags"]["treadle.replaced_by"] == new["tags"]["treadle.id"]


def test_runs_that_start_together_can_share_a_new_local_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("experiment.py").write_text(EXPERIMENT, "utf-8")
    Path("train.toml").write_text(CONFIG.format(uri="sqlite:///a b/mlflow.db", name="both"))
    command = [sys.executable, "-m", "treadle", "run", "train.toml", "--out"]
    runs = [subprocess.Popen([*command, out], env=os.environ | QUIET) for out in "ab"]
    assert [run.wait() for run in runs] == [0, 0] and os.listdir("a b") == ["mlflow.db"]
    query = "select count(*) from metrics where key = 'main/loss' group by run_uuid"
    with closing(sqlite3.connect("a b/mlflow.db")) as database:
        assert database.execute(query).fetchall() == [(30,), (30,)]
