"""`treadle run` with a mirror on a real S3 server. Each `out` stands for a machine."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from unittest import mock

import pytest
from s3_server import KEY_ID, SECRET, Relay, Server, environment, free_ports
from safetensors.numpy import load_file

import treadle
from treadle_mirror import _store

EXPERIMENT = """
import numpy as np
import treadle

class Walk(treadle.Updater):
    def __init__(self):
        self.w = np.random.rand(2_500_000)  # 20 MB, which is three parts of an upload

    def update(self, batch):
        self.w += np.random.rand() * batch[0]
        treadle.report({"loss": self.w[0]})

    def state_dict(self):
        return {"model": {"w": self.w}}

    def load_state_dict(self, state):
        self.w[:] = state["model"]["w"]

def build():
    return treadle.Trainer(Walk(), treadle.SerialIterator(np.arange(5.0), 1, shuffle=True))
"""
CONFIG = """
seed = 0
experiment.factory = "walk:build"
plugins.monitor.trigger = "1 iteration"
plugins.checkpoint = { trigger = "4 iterations", keep = 2 }
"""
HALF_A_CHECKPOINT = 10_000_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


class Job:
    def __init__(self, folder, port):
        self.folder, self.port, self.prefix = folder, port, folder.name
        (folder / "walk.py").write_text(EXPERIMENT)
        (folder / "train.toml").write_text(CONFIG)

    @contextmanager
    def started(self, out, steps, *more, port=None, secret=SECRET, bucket="runs"):
        command = [sys.executable, "-m", "treadle", "run", "train.toml", f"--out={out}", *more]
        command += [f"--set=budget={steps} iterations"]
        command += [f"--set=plugins.mirror.url=s3://{bucket}/{self.prefix}"] if bucket else []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        variables = environment(port or self.port, secret)
        with subprocess.Popen(command, cwd=self.folder, env=variables, **pipes) as self.process:
            try:
                yield self.process
            finally:
                self.process.kill()

    def run(self, *args, code=0, **kwargs):
        with self.started(*args, **kwargs) as process:
            shown = process.communicate(timeout=400)[0]
        assert process.returncode == code, shown
        return shown

    def outcome(self, out):
        newest = max((self.folder / out).glob("checkpoints/*.safetensors"))
        losses = [row["main/loss"] for row in treadle.read_log(self.folder / out)]
        return newest.name, hash(load_file(newest)["state/updater/model/w"].tobytes()), losses


@pytest.fixture
def job(tmp_path, server):
    return Job(tmp_path, server.port)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, server):
    job = Job(tmp_path_factory.mktemp("unbroken"), server.port)
    job.run("a", 16, bucket=None)
    return job.outcome("a")


def iterations(files, folder="checkpoints/"):
    return sorted(int(name[-20:-12]) for name in files if name.startswith(folder))


def test_a_trainer_killed_in_mid_upload_goes_on_elsewhere(job, server, unbroken):
    job.run("a", 6)
    relay = Relay(server.port, HALF_A_CHECKPOINT, lambda: job.process.kill())
    with closing(relay):
        job.run("a", 16, port=relay.port, code=-signal.SIGKILL)
    assert iterations(server.files(job.prefix)) == [4, 6]
    assert "resuming at iteration 6" in job.run("b", 16)
    assert job.outcome("b") == unbroken
    files = server.files(job.prefix)
    assert iterations(files) == [12, 16]
    local = [path.read_bytes() for path in job.folder.glob("[ab]/**/*") if path.is_file()]
    assert not any(key.encode() in x for key in (KEY_ID, SECRET) for x in [*local, *files.values()])


def test_training_outlives_a_server_killed_in_mid_upload_and_catches_up(job, server, unbroken):
    relay = Relay(server.port, HALF_A_CHECKPOINT, server.kill)
    with closing(relay), job.started("a", 16, port=relay.port) as process:
        awaited = {"is failing", "waiting up to"}
        while awaited:
            line = process.stdout.readline()
            assert line, awaited
            awaited = {words for words in awaited if words not in line}
        assert relay.acted.is_set() and job.outcome("a") == unbroken
        server.start()
        shown = process.stdout.read()
        assert process.wait() == 0 and "has caught up" in shown and "not up to date" not in shown
    assert iterations(server.files(job.prefix)) == [12, 16]
    assert "resuming at iteration 16" in job.run("b", 16)
    assert job.outcome("b") == unbroken


def test_a_server_that_hangs_holds_up_neither_training_nor_the_exit(job, server, unbroken):
    relay = Relay(
        server.port, HALF_A_CHECKPOINT, lambda: server.process.send_signal(signal.SIGSTOP)
    )
    try:
        shown = job.run("a", 16, "--set=plugins.mirror.wait=3 seconds", port=relay.port)
    finally:
        relay.close()
        server.process.send_signal(signal.SIGCONT)
    assert "is not up to date" in shown and job.outcome("a") == unbroken
    job.run("a", 16)
    assert iterations(server.files(job.prefix)) == [12, 16]


@pytest.mark.parametrize(
    "cause", ["error sending request", "SignatureDoesNotMatch", "NoSuchBucket"]
)
def test_a_store_that_cannot_be_used_is_an_error_and_no_fresh_start(job, cause):
    fault = {
        "error sending request": {"port": free_ports(1)[0]},
        "SignatureDoesNotMatch": {"secret": f"{SECRET}-mistyped"},
        "NoSuchBucket": {"bucket": "absent"},
    }
    shown = job.run("a", 4, code=1, **fault[cause])
    assert "so the run does not start" in shown and cause in shown
    assert not any(text in shown for text in (KEY_ID, SECRET, "Traceback"))
    assert not (job.folder / "a/log.jsonl").exists()


def test_another_run_is_refused_and_a_restart_sets_the_old_one_aside(job, server):
    job.run("a", 2)
    old = server.files(job.prefix)
    assert "another seed" in job.run("b", 3, "--set=seed=1", code=2)
    assert server.files(job.prefix) == old
    job.run("b", 1, "--set=seed=1", "--restart")
    files = server.files(job.prefix)
    assert iterations(files) == [1]
    assert all(files[f"set-aside-1/{name}"] == old[name] for name in old if "mirror/" not in name)


def test_only_one_creates_a_name_and_a_file_too_large_to_copy_still_moves(server, monkeypatch):
    monkeypatch.setattr(_store, "_MAX_COPY", 1)
    content = os.urandom(9_000_000)
    with mock.patch.dict(os.environ, environment(server.port), clear=True):
        store = _store.Store("s3://runs/names")
    store.create("a %2F é", content)
    with pytest.raises(_store.obstore.exceptions.AlreadyExistsError):
        store.create("a %2F é", b"second")
    for _ in range(2):
        store.move("a %2F é", "aside/a %2F é")
    assert server.files("names") == {"aside/a %2F é": content}
