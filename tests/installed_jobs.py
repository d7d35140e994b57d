"""A small real job for each package: `python installed_jobs.py JOB`, in an empty folder.

Only that package and what it declares are installed, so each job does its own imports.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from treadle import SerialIterator, Trainer, read_log, seed

X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
Y = X @ np.float32([[1], [2], [3]])
BIN = Path(sys.executable).parent
TINY = 'seed = 0\n[experiment]\nfactory = "treadle.testing:tiny_trainer"\n'


def treadle(*arguments, launcher=()):
    command = [*launcher, BIN / "treadle", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def train(plugins, *arguments, launcher=()):
    Path("train.toml").write_text(TINY + plugins)
    return treadle("run", "train.toml", *arguments, launcher=launcher)


def fit(updater, weight):
    Trainer(updater, SerialIterator((X, Y), 8), "10 epochs").run()
    np.testing.assert_allclose(np.ravel(updater.parameters()[weight]), [1, 2, 3], atol=0.05)


def core():
    assert "at iteration 5" in train('[plugins.finish-after]\ntrigger = "5 iterations"')


def engine_numpy():
    from treadle_numpy import SGD, Module, Parameter, StandardUpdater

    class Model(Module):
        def __init__(self):
            super().__init__()
            self.w = Parameter(np.zeros((3, 1), np.float32))

        def forward(self, x, y):
            return ((x @ self.w - y) ** 2).mean()

    fit(StandardUpdater(Model(), SGD(lr=0.2)), "main/w")


def engine_torch():
    import torch

    from treadle_torch import StandardUpdater

    seed(0)  # again, now that PyTorch is imported
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    fit(StandardUpdater(model, optimizer, torch.nn.functional.mse_loss), "main/weight")


def engine_jax():
    import jax.numpy as jnp
    import optax

    from treadle_jax import StandardUpdater

    def loss(params, batch, key):
        return jnp.mean((batch[0] @ params["w"] - batch[1]) ** 2)

    fit(StandardUpdater(loss, {"w": jnp.zeros((3, 1))}, optax.sgd(0.2)), "main/w")


def ext_graphdump():
    train('[plugins.dump-graph]\nroot = "main/loss"')
    assert "SquaredError" in Path("result/cg.svg").read_text()


def ext_monitoring():
    names = ["monitor", "evaluate", "statistics", "timing", "nan-guard", "print", "progress"]
    shown = train("".join(f"[plugins.{name}]\n" for name in names))
    assert "loss" in shown
    first, *_, last = (row["validation/main/loss"] for row in read_log("result/log.jsonl"))
    assert last < first
    treadle("report", "result")
    assert "<svg" in Path("result/report.html").read_text()


def ext_monitoring_plot_tensorboard():
    train("[plugins.monitor]\n[plugins.plot]\n[plugins.tensorboard]")
    assert Path("result/curves.png").read_bytes().startswith(b"\x89PNG")
    assert b"main/loss" in next(Path("result").rglob("events.out.*")).read_bytes()


def ext_checkpoint():
    train("[plugins.checkpoint]", "--set=budget=1 epoch")
    assert "resuming at iteration 4" in train("[plugins.checkpoint]")
    assert "main/weight" in treadle("inspect", max(Path("result").glob("*/*.safetensors")))


def ext_mirror():
    plugins = f'[plugins.checkpoint]\n[plugins.mirror]\nurl = "{Path("copy").absolute().as_uri()}"'
    train(plugins, "--set=budget=1 epoch")
    assert "resuming at iteration 4" in train(plugins, "--out=elsewhere")


def ext_sweep():
    Path("train.toml").write_text(TINY + '[plugins.last]\nuse = "last:Last"')
    Path("last.py").write_text(
        "import treadle\nclass Last:\n    @treadle.hookimpl\n"
        "    def on_report(self, trainer, observation):\n"
        "        trainer.log.record({'loss': observation['main/loss'].value})\n"
    )
    Path("sweep.toml").write_text(
        'config = "train.toml"\ngoal = { min = "loss" }\ntrials = 1\n'
        '[vary]\nbudget = ["1 epoch", "2 epochs"]'
    )
    assert "To reproduce the best" in treadle("sweep", "sweep.toml")


def ext_tracking():
    train("[plugins.provenance]")
    assert '"treadle-tracking": "0.1' in Path("result/provenance.jsonl").read_text()


def ext_schedule():
    from treadle.testing import TinyUpdater

    still = '[plugins.schedule]\nkind = "constant"\nstart = 0\n'
    train(still + '[plugins.average-weights]\nout_name = "average.npz"')
    untrained = TinyUpdater().parameters()["main/weight"]
    assert (np.load("result/average.npz")["main/weight"] == untrained).all()


def ext_mpi():
    # Each of two ranks has half of an epoch's four batches.
    assert "finished at iteration 6" in train(
        "[plugins.mpi]", launcher=[BIN / "mpiexec", "-n", "2"]
    )


def model_dag_numpy():
    from treadle_dag.numpy import DAG
    from treadle_numpy import Linear, functions

    layer, dag = Linear(2), DAG()
    dag.connect(layer, functions.tanh).set_input(layer).set_output(functions.tanh)
    np.testing.assert_allclose(dag(X).data, np.tanh(layer(X).data), atol=1e-6)


def model_loom_numpy():
    from treadle_loom import Loom, LoomOp, TypeShape

    row = TypeShape("float32", (3,))
    weaver = Loom({"add": LoomOp(lambda a, b: a + b, [row, row], [row])}, engine="numpy").weaver()
    a, b, c = map(weaver.constant, X[:3])
    sums = weaver.run([weaver.add(a, b), weaver.add(weaver.add(a, b), c)])
    np.testing.assert_allclose(sums.data, X.cumsum(0)[1:3], atol=1e-6)


def model_scan():
    from treadle_numpy import Parameter
    from treadle_scan import scan

    scale = Parameter(np.ones(3, np.float32))
    last, _ = scan(lambda h, x: (h + scale * x, h), np.zeros(3, np.float32), X)
    last.sum().backward()
    np.testing.assert_allclose(scale.grad, X.sum(0), atol=1e-5)


def model_seq2seq():
    from treadle_numpy import Adam, GRUCell
    from treadle_seq2seq import SequenceGenerator, pad

    generator, optimizer = SequenceGenerator(5, GRUCell(16), embedding_size=8), Adam(lr=0.05)
    for _ in range(40):
        generator.clear_gradients()
        generator(*pad([[3, 1, 4, 0]])).backward()
        optimizer.update(generator)
    assert list(generator.search(end=0, max_length=9, width=2)[0].symbols)[:3] == [3, 1, 4]


if __name__ == "__main__":
    seed(0)
    globals()[sys.argv[1]]()
