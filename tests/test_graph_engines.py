"""`dump-graph` on the three engines."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import treadle
import treadle_jax
import treadle_numpy as tn
import treadle_torch
from treadle import ConfigError, SerialIterator, Trainer, TreadleWarning
from treadle_graphdump import DumpGraph, dump_graph
from treadle_numpy import functions as F

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)


def text_of(svg):
    root = ElementTree.fromstring(svg)
    assert float(root.get("height").removesuffix("pt")) * 96 / 72 <= 1092
    return " ".join(text.text for text in root.findall(".//{*}text"))


@pytest.mark.parametrize("before", [False, True])
def test_the_first_iteration_is_dumped_and_no_other(tmp_path, before):
    class Doubling(tn.FunctionNode):
        def forward(self, inputs):
            return (2 * inputs[0],)

        def backward(self, inputs, grad_outputs):
            return (2 * grad_outputs[0],)

    class FirstFunction(Doubling): ...

    class SecondFunction(Doubling): ...

    class Model(tn.Module):
        def __init__(self):
            self.layer, self.flags = tn.Linear(1), []

        def forward(self, x):
            function = SecondFunction() if self.flags else FirstFunction()
            self.flags.append(treadle.config.keep_graph_on_report)
            return F.sum(function.apply((self.layer(x),))[0])

    model = Model()
    updater = tn.StandardUpdater(model, tn.SGD(lr=0.01))
    trainer = Trainer(updater, SerialIterator((X,), 1), (3, "epoch"), out=tmp_path)
    trainer.extend(DumpGraph("main/loss", out_name="test.dot"))
    with treadle.using_config("keep_graph_on_report", before):
        trainer.run()
    assert model.flags == [True] + [before] * 11
    dot = (tmp_path / "test.dot").read_text(encoding="utf-8")
    assert "FirstFunction" in dot
    assert "SecondFunction" not in dot


# One network on each engine: two layers, a spare one, a second reported value, and a number.


def on_numpy():
    class Net(tn.Module):
        def __init__(self):
            self.body, self.head = tn.Linear(5), tn.Linear(1)
            self.spare = tn.Linear(1, in_size=1)

        def forward(self, x):
            hidden = F.tanh(self.body(x))
            treadle.report({"size": F.mean(hidden), "number": 1.0})
            return F.mean(self.head(hidden))

    return tn.StandardUpdater(Net(), tn.SGD(lr=0.1)), (X,)


def on_torch():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.spare = nn.Linear(6, 5), nn.Linear(5, 1), nn.Linear(1, 1)

        def forward(self, x):
            hidden = self.body(x).tanh()
            treadle.report({"size": hidden.mean(), "number": 1.0})
            return self.head(hidden).mean()

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return treadle_torch.StandardUpdater(model, optimizer), (torch.tensor(X),)


def on_jax():
    def loss(params, batch, key):
        def layer(name, x):
            with jax.named_scope(name):
                return x @ params[name]["weight"] + params[name]["bias"]

        hidden = jnp.tanh(layer("body", batch[0]))
        treadle.report({"size": hidden.mean(), "number": 1.0})
        return layer("head", hidden).mean()

    sizes = {"body": (6, 5), "head": (5, 1), "spare": (1, 1)}
    params = {k: {"weight": jnp.ones(s), "bias": jnp.zeros(s[1])} for k, s in sizes.items()}
    return treadle_jax.StandardUpdater(loss, params, optax.sgd(0.1)), (X,)


def run(build, out, *plugins):
    treadle.seed(0)
    updater, batch = build()
    Trainer(updater, [batch], "3 iterations", out=out, plugins=plugins).run()
    return {name: treadle.arrays.to_host(x).tobytes() for name, x in updater.parameters().items()}


engines = pytest.mark.parametrize("build", [on_numpy, on_torch, on_jax])


@engines
def test_every_engine_gives_boxes_roots_and_unused_parameters(tmp_path, build):
    with pytest.warns(TreadleWarning, match="2 trainable parameters.*main/spare/weight"):
        run(build, tmp_path, DumpGraph(["main/loss", "main/size"], depth=1))
    text = text_of((tmp_path / "cg.svg").read_bytes())
    assert re.search(r"body (Linear · )?35 parameters → \(4, 5\) float32", text)
    for shown in ("main/loss scalar float32", "main/size scalar float32", "(4, 6) float32"):
        assert shown in text
    whole = subprocess.run(["dot", "-Tsvg", tmp_path / "cg.dot"], capture_output=True, check=True)
    assert b"main/body/weight" in whole.stdout


@engines
def test_dumping_changes_no_weight_and_gives_the_same_bytes_again(tmp_path, build):
    plain = run(build, tmp_path / "plain")
    for out in ("a", "b"):
        assert run(build, tmp_path / out, DumpGraph("main/loss", warn_unused=False)) == plain
    for name in ("cg.dot", "cg.svg"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@engines
def test_a_reported_number_has_no_graph(tmp_path, build):
    with pytest.raises(ConfigError, match=r"cannot draw 'main/number': \w+"):
        run(build, tmp_path, DumpGraph("main/number"))


def test_another_process_writes_the_same_bytes(tmp_path):
    script = (
        "import sys, numpy, treadle_numpy as tn, treadle_graphdump as gd\n"
        "model = tn.Sequential(*(f for _ in range(9) for f in (tn.Linear(4), tn.functions.relu)))\n"
        "gd.dump_graph(model(numpy.ones((2, 3), 'f')), sys.argv[1])"
    )
    for name in "ab":
        subprocess.run([sys.executable, "-c", script, tmp_path / f"{name}.dot"], check=True)
    for kind in ("dot", "svg"):
        assert (tmp_path / f"a.{kind}").read_bytes() == (tmp_path / f"b.{kind}").read_bytes()


def test_named_values_are_drawn_without_a_trainer():
    scores = tn.Sequential(tn.Linear(3), F.relu)(X)
    text = text_of(dump_graph({"scores": scores, "total": F.sum(scores)})._repr_svg_())
    for shown in ("scores (4, 3) float32", "total scalar float32", "Linear · 21 parameters"):
        assert shown in text


def test_a_bare_tensor_is_drawn_without_its_modules():
    text = text_of(dump_graph(nn.Linear(6, 2)(torch.tensor(X)).relu())._repr_svg_())
    assert "relu" in text
    assert "14 parameters" in text


@pytest.mark.parametrize("layers", [2, 6])
def test_the_first_transformer_layer_counts_with_the_rest(layers):
    model = nn.Transformer(16, 2, layers, layers, 32, batch_first=True)
    graph = treadle_torch.trace(model, torch.ones(2, 3, 16), torch.ones(2, 4, 16))
    text = text_of(dump_graph(graph)._repr_svg_())
    assert f"{layers} × TransformerEncoderLayer" in text
    assert f"{layers} × TransformerDecoderLayer" in text
    assert f"{sum(p.numel() for p in model.parameters()):,} parameters" in text


def test_a_jax_loop_without_scopes_is_drawn_as_one_step():
    def unrolled(params, x):
        for _ in range(200):
            x = jnp.tanh(x @ params["w"])
        return x.sum()

    graph = treadle_jax.trace(unrolled, {"w": np.eye(6, dtype="f"), "spare": X}, X)
    with pytest.warns(TreadleWarning, match="main/spare"):
        drawing = dump_graph(graph)
    assert "200 × step 36 shared parameters" in text_of(drawing._repr_svg_())


def test_a_numpy_layer_that_is_never_called_and_so_has_no_size_is_unused(tmp_path):
    model, labels = tn.Classifier(tn.Linear(2)), np.zeros(len(X), int)
    model.spare = tn.Linear(3)
    trainer = Trainer(tn.StandardUpdater(model, tn.SGD()), [(X, labels)], "1 epoch", out=tmp_path)
    trainer.extend(DumpGraph("main/loss", picture=False))
    with pytest.warns(TreadleWarning, match="main/spare/weight, main/spare/bias"):
        trainer.run()
    with pytest.warns(TreadleWarning, match="2 trainable .*: main/spare/weight, main/spare/bias"):
        dump_graph(model(X, labels))
