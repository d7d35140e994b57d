"""DAGs on both engines, against the same computation written out, and in a trainer."""

import copy
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle
import treadle_dag.numpy
import treadle_dag.torch
import treadle_numpy as tn
import treadle_torch
from treadle import ConfigError, Trainer
from treadle_checkpoint import Checkpoint
from treadle_numpy import functions as F

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


class OnNumpy:
    DAG, tanh, total = treadle_dag.numpy.DAG, staticmethod(F.tanh), staticmethod(F.sum)

    def linear(self):
        return tn.Linear(3, in_size=3)

    def leaf(self, array):
        return tn.Parameter(array.copy())

    def updater(self, model):
        return tn.StandardUpdater(model, tn.Adam(lr=0.1))


class OnTorch:
    DAG, tanh, total = treadle_dag.torch.DAG, staticmethod(torch.tanh), staticmethod(torch.sum)

    def linear(self):
        return nn.Linear(3, 3)

    def leaf(self, array):
        return torch.tensor(array, requires_grad=True)

    def updater(self, model):
        return treadle_torch.StandardUpdater(model, torch.optim.Adam(model.parameters(), 0.1))


@pytest.fixture(params=[OnNumpy, OnTorch])
def engine(request):
    treadle.seed(0)
    return request.param()


@pytest.mark.parametrize("seed", range(25))
def test_a_random_dag_equals_the_computation_written_out(engine, seed):
    rng = random.Random(seed)
    inputs, size = rng.randint(1, 3), rng.randint(4, 14)
    sources = [
        [] if i < inputs else rng.choices(range(i), k=rng.randint(1, 3)) for i in range(size)
    ]
    used = {source for each in sources for source in each}
    outputs = [i for i in range(size) if i not in used] + rng.choices(range(size), k=2)

    def node(count):
        if count > 1:  # each place has another weight, so that a wrong order shows
            return lambda xs: sum(x * (1 / place) for place, x in enumerate(xs, 1))
        return engine.linear() if rng.random() < 0.6 else lambda x: engine.tanh(x)

    nodes, dag = [node(len(each)) for each in sources], engine.DAG()
    for target in rng.sample(range(size), size):
        for source in sources[target]:
            dag.connect(nodes[source], nodes[target])
    dag.set_input(nodes[:inputs]).set_output([nodes[i] for i in outputs])

    def written_out(xs):
        values = [nodes[i](x) for i, x in enumerate(xs)]
        for function, each in zip(nodes[inputs:], sources[inputs:], strict=True):
            values.append(function([values[i] for i in each] if each[1:] else values[each[0]]))
        return [values[i] for i in outputs]

    def results(model):
        xs = [engine.leaf(X + i) for i in range(inputs)]
        leaves = xs + [p for n in nodes if hasattr(n, "weight") for p in (n.weight, n.bias)]
        for leaf in leaves:
            leaf.grad = None
        ys = model(xs)
        sum(engine.total(y * y) for y in ys).backward()
        return [treadle.arrays.to_host(x).copy() for x in ys + [leaf.grad for leaf in leaves]]

    for found, expected in zip(results(dag), results(written_out), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def branching(engine):
    dag = engine.DAG()
    stem, side = dag.add("stem", engine.linear()), engine.linear()
    dag.connect(stem, engine.tanh, side, sum, engine.total).connect(stem, sum)
    return dag.set_input(stem).set_output(engine.total)


def test_checkpoints_and_watchers_find_nodes_by_name(engine, tmp_path):
    def run(out, iterations):
        treadle.seed(1)
        updater = engine.updater(branching(engine))
        batch = (treadle.arrays.like(X, engine.leaf(X)),)
        trainer = Trainer(updater, [batch], (iterations, "iteration"), out=tmp_path / out)
        trainer.extend(Checkpoint())
        with updater.watch(lambda tag: tag.role == "output") as seen:
            trainer.run()
        weights = {k: treadle.arrays.to_host(x).tolist() for k, x in updater.parameters().items()}
        return weights, [tag.path for tag, _ in seen]

    expected, paths = run("whole", 4)
    assert set(expected) == {f"main/{n}/{p}" for n in ("stem", "2") for p in ("weight", "bias")}
    assert paths.count("main/stem") == paths.count("main/2") == 4
    run("parts", 2)
    resumed, paths = run("parts", 4)
    assert (resumed, paths.count("main/stem")) == (expected, 2)


def test_a_chain_of_ten_thousand_modules_on_torch():
    chain = [nn.LeakyReLU(1.0) for _ in range(10_000)]
    dag = treadle_dag.torch.DAG().connect(*chain).set_input(chain[0]).set_output(chain[-1])
    x = torch.ones(2, requires_grad=True)
    dag(x).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_torch_treats_it_as_any_module():
    dag = copy.deepcopy(branching(OnTorch())).double().eval()
    x = torch.tensor(X).double()
    assert not dag.stem.training
    assert torch.compile(dag, backend="eager")(x) == dag(x)
    zeros = {name: torch.zeros_like(p) for name, p in dag.named_parameters()}
    assert torch.func.functional_call(dag, zeros, x) == 0
    dag.stem = nn.Identity()
    assert dag(x) == (getattr(dag, "2")(x.tanh()) + x).sum()


def test_another_engines_module_is_refused():
    for dag, foreign in ((OnNumpy.DAG(), nn.Linear(1, 1)), (OnTorch.DAG(), tn.Linear(1))):
        with pytest.raises(ConfigError, match="another engine's module"):
            dag.connect(foreign, abs)


def test_the_example_learns_the_digits(tmp_path):
    source = Path(__file__).parents[1] / "examples/dag"
    folder = shutil.copytree(source, tmp_path / "dag", ignore=shutil.ignore_patterns("result*"))
    command = [sys.executable, "-m", "treadle", "run", folder / "train.toml"]
    subprocess.run(command, check=True, capture_output=True)
    *_, last = treadle.read_log(folder / "result/log.jsonl")
    assert last["validation/main/accuracy"] >= 0.95
    assert "columns" in (folder / "result/cg.svg").read_text(encoding="utf-8")
