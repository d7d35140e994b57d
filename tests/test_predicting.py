"""`treadle predict`, and metrics from other libraries, on every engine."""

import csv
import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import treadle
import treadle_numpy
import treadle_torch
from treadle import ConfigError, SerialIterator
from treadle._cli import main
from treadle_monitoring._predict import predict

# torcheval is written with TorchScript.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
X = np.random.default_rng(0).normal(size=(11, 3)).astype("float32")
Y = (X.sum(1) > 0).astype("int64")
TEXTS = ["=1+1", 'a,"b"\nc', "007", "-2", "学"]


def torch_updater():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return treadle_torch.StandardUpdater(model, optimizer, nn.CrossEntropyLoss())


def numpy_updater():
    model = treadle_numpy.Classifier(treadle_numpy.Linear(2))
    return treadle_numpy.StandardUpdater(model, treadle_numpy.SGD(0.1))


def jax_updater():
    import optax

    import treadle_jax

    def scores(params, batch):
        return batch[0] @ params["weight"].T + params["bias"]

    def loss(params, batch, key):
        logits, y = treadle.tag(scores(params, batch), "output"), treadle.tag(batch[1], "target")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    params = {"weight": X[:2], "bias": X[2, :2]}
    return treadle_jax.StandardUpdater(loss, params, optax.sgd(0.1), predict=scores)


def confusion():
    from torchmetrics.classification import MulticlassConfusionMatrix

    return MulticlassConfusionMatrix(2)


def accuracy():
    from torcheval.metrics import MulticlassAccuracy

    return MulticlassAccuracy()


def build(engine: str = "torch"):
    updater, world = globals()[f"{engine}_updater"](), treadle_torch.join()
    examples = TensorDataset(torch.tensor(X), torch.tensor(Y))
    streams = {
        "validation": SerialIterator((X, Y), 4),
        "test": SerialIterator((X, Y), 2, shuffle=True),
        "unlabelled": SerialIterator((X,), 3, drop_last=True),
        "whole": DataLoader(examples, 4, shuffle=True),
        "sampled": DataLoader(
            examples, 2, sampler=DistributedSampler(examples, world.size, world.rank)
        ),
    }
    return treadle.Trainer(updater, SerialIterator((X, Y), 2), "1 epoch", eval_data=streams)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    metrics = f'{{ confusion = "{__name__}:confusion", accuracy = "{__name__}:accuracy" }}'
    (tmp_path / "train.toml").write_text(
        f'seed = 1\n[experiment]\nfactory = "{__name__}:build"\n[plugins.checkpoint]\n'
        f'[plugins.evaluate]\nstreams = "validation"\nmetrics = {metrics}\n'
    )


def expected_from(folder):
    from safetensors.numpy import load_file

    assert main(["export", folder, "w.safetensors"]) == 0
    weights = {key[-4:]: value for key, value in load_file("w.safetensors").items()}
    weight = weights["ight"]
    scores = X @ (weight.T if len(weight) == 2 else weight) + weights["bias"]
    counts = np.bincount(2 * Y + scores.argmax(1), minlength=4).reshape(2, 2)
    return scores, counts.tolist()


@pytest.mark.parametrize("engine", ["torch", "numpy", "jax"])
def test_outputs_and_metrics_are_those_of_the_saved_weights(engine, capsys):
    chosen = ["train.toml", "--set", f"experiment.engine={engine}"]
    assert main(["run", *chosen]) == 0
    scores, counts = expected_from("result")
    for stream in ("test", "unlabelled"):
        predict([*chosen, "--stream", stream, "--output", "new/out.npz"])
        with np.load("new/out.npz") as file:
            assert list(file) == ["output"]
            np.testing.assert_allclose(file["output"], scores, atol=1e-6)
    assert os.listdir("new") == ["out.npz"]
    capsys.readouterr()
    assert main(["evaluate", *chosen, "--json", "--stream", "test"]) == 0
    test, (row,) = json.loads(capsys.readouterr().out), treadle.read_log("result")
    assert test["test/confusion"] == row["validation/confusion"] == counts
    assert test["test/accuracy"] == pytest.approx(np.trace(counts) / 11)


class Own(treadle.Updater):
    def __init__(self, kind):
        self.kind = kind

    def update(self, batch):
        pass

    def state_dict(self):
        return {}

    def predict(self, batch):
        if self.kind == "named":
            scores = np.stack([batch / 2, batch * np.nan], 1)
            return {"text": [TEXTS[i] for i in batch], "=score": scores}
        return {"ragged": np.zeros((len(batch), batch[0] + 1)), "loss": np.float32(1)}[self.kind]


class Wide(Own):
    def predict(self, batch):
        return np.ones((len(batch), 10_000))


def own(kind: str):
    updater, count = (Wide(kind), 500) if kind == "wide" else (Own(kind), 5)
    data = SerialIterator(np.arange(count), 2)
    return treadle.Trainer(updater, data, "1 iteration", eval_data={"only": data})


def written(kind, name, factory="own"):
    Path("own.toml").write_text(
        f'[experiment]\nfactory = "{__name__}:{factory}"\nkind = "{kind}"\n[plugins.checkpoint]\n'
    )
    treadle.load_config("own.toml").run(restart=True)
    predict(["own.toml", "--output", name])
    return Path(name)


def test_text_stays_text_in_every_format():
    with written("named", "out.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["output/text", "output/=score/0", "output/=score/1"]
    assert [row[0] for row in rows] == ["'=1+1", 'a,"b"\nc', "007", "'-2", "学"]
    assert [row[1] for row in rows] == [0, 0.5, 1, 1.5, 2]
    lines = written("named", "out.jsonl").read_text().splitlines()
    assert json.loads(lines[3]) == {"output/text": "-2", "output/=score": [1.5, "NaN"]}
    with np.load(written("named", "out.npz")) as file:
        assert file["output/text"].tolist() == TEXTS


def test_what_a_format_cannot_hold_is_refused_and_the_old_file_stays():
    assert len(written("ragged", "out.jsonl").read_text().splitlines()) == 5
    for kind, name, said in [
        ("ragged", "out.npz", r"Write \.jsonl"),
        ("ragged", "out.csv", r"Write \.jsonl"),
        ("loss", "out.jsonl", "a value for each example"),
        ("named", "out.txt", "an .npz, .csv or .jsonl file"),
        ("named", "result/log.jsonl", "the run's own"),
    ]:
        with pytest.raises(ConfigError, match=said):
            written(kind, name)
    assert len(Path("out.jsonl").read_text().splitlines()) == 5
    assert not list(Path().glob("*out.[nc]*"))


class Echo(Own):
    def predict(self, batch):
        return batch


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(5))

    def __len__(self):
        return 5


def loaded(kind: str):
    five = list(range(5))
    loader = {
        "batches in order": DataLoader(five, batch_sampler=[[0, 1, 2], [3, 4]]),
        "iterable": DataLoader(Counting(), 2),
        "half": DataLoader(five, 2, sampler=DistributedSampler(five, 2, 1)),
        "bucketed": DataLoader(five, batch_sampler=[[0, 3], [1, 2, 4]]),
        "cut short": DataLoader(five, batch_sampler=[[0, 1], [2, 3]]),
        "by length": DataLoader(five, 2, sampler=five[::-1]),
    }[kind]
    return treadle.Trainer(Echo(kind), [0], "1 iteration", eval_data={"only": loader})


def test_a_loader_gives_the_dataset_in_order_or_is_refused():
    for kind in ("batches in order", "iterable", "half"):
        assert np.load(written(kind, "out.npz", "loaded"))["output"].tolist() == [0, 1, 2, 3, 4]
    for kind in ("bucketed", "cut short", "by length"):
        with pytest.raises(ConfigError, match="rows would not match the dataset"):
            written(kind, "out.npz", "loaded")


def test_the_outputs_are_never_all_in_memory():
    written("named", "warm.npz")
    tracemalloc.start()
    size = written("wide", "out.npz").stat().st_size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 40e6 and peak < size / 5


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x) * (1 if mask is None else mask)


def test_a_last_field_is_a_target_only_where_training_has_one():
    x, mask, y = torch.tensor(X), torch.zeros(11, 1), torch.ones(11, 2)
    for training, batch, masked in [((x, mask, y), (x, mask), True), ((x, y), (x, 0 * y), False)]:
        model = Masked(3, 2)
        updater = treadle_torch.StandardUpdater(
            model, torch.optim.SGD(model.parameters()), nn.MSELoss()
        )
        with treadle.Trainer(updater, [training]).prepared():
            assert torch.equal(updater.predict(batch), model(x) * (not masked))
        assert torch.equal(updater.predict({"x": x, "y": y}), updater.predict({"x": x}))
