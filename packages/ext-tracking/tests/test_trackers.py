"""The plugins with their real senders. MLflow's server is in tests/cluster."""

import importlib
import io
import json
import math
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from tracking_parts import train, wandb_history, wandb_records

from treadle import ConfigError, TreadleWarning, hookimpl
from treadle_tracking import MLflow, Provenance, WandB

LONG = "10 minutes"


class Attach:
    @hookimpl
    def after_step(self, trainer):
        if trainer.iteration == 2:
            Image.new("RGB", (3, 2), "red").save(picture := io.BytesIO(), "PNG")
            trainer.log.attach("val/samples", picture.getvalue(), "png")
            trainer.log.attach("text", "<b>é</b>", "txt")
            trainer.log.attach("sound", b"RIFF", "wav")
            trainer.log.record({"wide": {"histogram": [1] * 1000, "range": [0, 10]}})


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_wandb_offline_holds_each_row_once_with_the_config_and_media(tmp_path):
    def values(n):
        return {"main/loss": 1 / n, "_step": math.nan, "top 1%": n, "top 1?": -n}

    def run(steps, state=None, **options):
        tracker = WandB("digits", mode="offline", tags=["a"], wait=LONG, **options)
        settings = {"experiment": {"lr": 0.1, "db": "pg://me:dummy-password@db/x"}}
        plugins = tracker, Provenance(), Attach()
        return train("out", steps, *plugins, state=state, values=values, settings=settings)

    Path("notes").write_text("committed\n")
    commit = "git init -q && git add . && git -c user.name=A -c user.email=a@b.c commit -qm First"
    subprocess.run(commit, shell=True, check=True)
    Path("notes").write_text("an unpublished idea\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sys.modules["__main__"], "__file__", raising=False)
        states = run(8)
        (first,) = Path("out/wandb").glob("offline-run-*")
        assert b"unpublished" not in contents(first) and b"dummy-password" not in contents(first)
        run(12, states[5], diff=True)
    (folder,) = Path("out/wandb").glob("offline-run-*")
    assert folder.name[-16:] == first.name[-16:] and b"unpublished" in contents(folder)
    history = wandb_history(folder)
    assert [(r["_step"], r["main/loss"]) for r in history] == [(n, 1 / n) for n in range(1, 13)]
    assert sorted(v for k, v in history[2].items() if k.startswith("top_1_")) == [-3, 3]
    row = history[1]
    with Image.open(folder / "files" / row["val/samples/path"]) as picture:
        assert picture.size == (3, 2)
    assert "&lt;b&gt;é&lt;/b&gt;" in (folder / "files" / row["text/path"]).read_text("utf-8")
    assert (folder / "files/attachments/sound-00000002.wav").read_bytes() == b"RIFF"
    assert row["wide/values"] == [2] * 500 and row["wide/bins"][::250] == [0, 5, 10]
    records = list(wandb_records(folder))
    config = {item.key: item.value_json for record in records for item in record.config.update}
    assert json.loads(config["experiment"])["lr"] == 0.1 and "provenance" in config
    assert next(r.run.project for r in records if r.HasField("run")) == "digits"
    assert [r.exit.exit_code for r in records if r.HasField("exit")] == [0]


def test_a_server_that_never_answers_holds_up_only_the_end_and_only_for_wait():
    with socket.create_server(("127.0.0.1", 0)) as server:

        class Hang:
            @hookimpl
            def before_epoch(self):  # from now on, a request is waiting
                self.connection = getattr(self, "connection", None) or server.accept()[0]

        server.settimeout(300)
        tracker = MLflow(f"http://127.0.0.1:{server.getsockname()[1]}", wait="0.1 seconds")
        hang = Hang()
        with pytest.warns(TreadleWarning, match="not up to date: the tracker did not answer"):
            assert len(train("out", 30, tracker, hang)) == 30
        with hang.connection:
            while hang.connection.recv(1 << 16):  # it ends, as the sender is gone
                pass


def test_a_sender_that_cannot_start_is_named_and_stops_nothing(tmp_path, monkeypatch):
    Path("broken").mkdir()
    Path("broken/wandb.py").write_text("raise SystemError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    with pytest.warns(TreadleWarning) as caught:
        assert len(train("out", 3, WandB(mode="offline", keys="los", wait=LONG))) == 3
    assert "died (see " in str(caught[0].message) and "mean 'loss'" in str(caught[1].message)
    assert "a broken install" in Path("out/.sender-wandb/sender.log").read_text()


def test_a_missing_client_is_named_before_the_first_step(tmp_path, monkeypatch):
    Path("mlflow").mkdir()  # a folder of that name is no client
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ConfigError, match="pip install mlflow-skinny"):
        train("out", 1, MLflow())
    Path("mlflow/__init__.py").touch()
    importlib.invalidate_caches()
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(ConfigError, match=r"mlflow-skinny cannot open sqlite:///mlflow\.db"):
        train("out", 1, MLflow())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLflow("localhost:5000"), "needs its scheme"),
        (lambda: MLflow(experiment=""), "1 to 500"),
        (lambda: MLflow(wait="3 epochs"), "wait must be a time"),
        (lambda: MLflow(keys=[]), "one or more globs"),
        (lambda: WandB("team/digits"), "none of /"),
        (lambda: WandB(tags=["x" * 65]), "1 to 64"),
        (lambda: WandB(mode="ofline"), "mean 'offline'"),
    ],
)
def test_an_option_that_the_service_would_refuse_is_refused_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
