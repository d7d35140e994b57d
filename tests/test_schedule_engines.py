"""`schedule` and `average-weights` on each engine, with real evaluation and checkpoints."""

import json
import subprocess
import sys

import numpy as np
import pytest

import treadle
from treadle import arrays
from treadle._cli import main
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator, Statistics
from treadle_schedule import AverageWeights, Schedule

X = np.random.default_rng(0).normal(size=(14, 3)).astype(np.float32)
Y = X.sum(1, keepdims=True)
SCORE = "validation/main/loss"
each_engine = pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])


def numpy_updater(dtype):
    import treadle_numpy as tn

    class Model(tn.Module):
        def __init__(self):
            super().__init__()
            self.w = tn.Parameter(np.full((3, 1), 0.5, dtype))

        def forward(self, x, y):
            return ((x @ self.w - y) ** 2).mean()

    return tn.StandardUpdater(Model(), tn.SGD(lr=0.125))


def torch_updater(dtype):
    import torch

    from treadle_torch import StandardUpdater

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.full((3, 1), 0.5, dtype=getattr(torch, dtype)))

        def forward(self, x, y):
            return ((x @ self.w.float() - y) ** 2).mean()

    model = Model()
    return StandardUpdater(model, torch.optim.SGD(model.parameters(), 0.125))


def jax_updater(dtype, optimizer=None):
    import jax.numpy as jnp
    import optax

    from treadle_jax import StandardUpdater

    def loss(params, batch, key):
        return jnp.mean((batch[0] @ params["w"] - batch[1]) ** 2)

    optimizer = optimizer or optax.inject_hyperparams(optax.sgd)(0.125)
    return StandardUpdater(loss, {"w": jnp.full((3, 1), 0.5, dtype)}, optimizer, key=0)


def build(engine: str, dtype: str = "float32", out="result", plugins=()):
    treadle.seed(0)
    return treadle.Trainer(
        globals()[f"{engine}_updater"](dtype),
        treadle.SerialIterator((X, Y), 4),
        "3 epochs",
        out=out,
        eval_data={"validation": [(X, Y)]},
        plugins=plugins,
    )


def weights(trainer):
    return arrays.to_host(trainer.updater.parameters()["main/w"]).copy()


def exported(folder):
    with np.load(folder / "average.npz") as file:
        return file["w"]


@each_engine
def test_training_follows_the_schedule_and_evaluation_the_average(engine, tmp_path):
    rates = [0, 0.0625, *(0.125 * (1 - step / 10) for step in range(10))]
    w, samples = np.full((3, 1), 0.5), []
    for step, rate in enumerate(rates):
        x, y = (each[step % 4 * 4 :][:4] for each in (X, Y))
        samples.append(w := w - rate * 2 * x.T @ (x @ w - y) / len(x))
    mean = np.mean(samples, 0)

    average = AverageWeights("equal", out_name="average.npz")
    plugins = [Schedule("linear", warmup="2 steps"), average, Evaluator(), Statistics("1 step")]
    (trainer := build(engine, out=tmp_path, plugins=plugins)).run()
    assert [row["lr"] for row in trainer.log] == pytest.approx(rates)
    np.testing.assert_allclose(weights(trainer), w, rtol=1e-5)
    np.testing.assert_allclose(exported(tmp_path), mean, rtol=1e-5)
    assert trainer.log.last[SCORE] == pytest.approx(np.mean((X @ mean - Y) ** 2), 1e-4)


@each_engine
def test_averaging_and_scoring_leave_training_bit_identical(engine, tmp_path):
    (bare := build(engine, out=tmp_path)).run()
    (other := build(engine, out=tmp_path, plugins=[AverageWeights(), Evaluator("1 step")])).run()
    assert weights(other).tobytes() == weights(bare).tobytes()


@pytest.mark.parametrize(
    ("engine", "dtype"), [("numpy", "float16"), ("torch", "bfloat16"), ("jax", "bfloat16")]
)
def test_half_precision_weights_are_averaged_in_more(engine, dtype, tmp_path):
    class Samples(list):
        @treadle.hookimpl
        def after_step(self, trainer):
            self.append(weights(trainer).astype(float))

    average, samples = AverageWeights(decay=0.9999), Samples()
    build(engine, dtype, tmp_path, [average, samples, Evaluator()]).run()
    expected = samples[0]
    for sample in samples:
        expected = 0.9999 * expected + 0.0001 * sample
    assert np.abs(expected - samples[0]).min() > 1e-5
    found = arrays.to_host(average.state_dict()["averages"]["main/w"])
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("engine", "dtype", "kind"),
    [(engine, "float32", kind) for engine in ("numpy", "torch") for kind in ("cosine", "plateau")]
    + [("jax", "float32", "plateau"), ("jax", "bfloat16", "cosine")]
    + [("torch", "bfloat16", "cosine")],
)
def test_a_run_stopped_and_resumed_at_every_step_is_the_unbroken_one(engine, dtype, kind, tmp_path):
    def run(out, *more):
        options = {"max": SCORE, "patience": 2, "cooldown": 1} if kind == "plateau" else {}
        plugins = [
            Checkpoint(background=False),
            Schedule(kind, warmup="2 steps", **options),
            AverageWeights(decay=0.7, out_name="average.npz"),
            Evaluator("1 step"),
            Statistics("1 step", parameters=False, batches=False),
        ]
        (trainer := build(engine, dtype, tmp_path / out, [*plugins, *more])).run()
        log = [row | {"elapsed": 0} for row in trainer.log]
        return log, weights(trainer).tobytes(), exported(trainer.out).tobytes()

    reference = run("whole")
    assert reference[0][-1]["lr"] < 0.01
    for step in range(1, 12):
        assert len(run("broken", treadle.FinishAfter({"at": (step, "step")}))[0]) == step
    assert run("broken") == reference


@pytest.mark.parametrize(
    ("engine", "dtype"), [("numpy", "float32"), ("torch", "bfloat16"), ("jax", "bfloat16")]
)
def test_another_run_starts_from_the_exported_average(engine, dtype, tmp_path):
    build(engine, dtype, tmp_path / "first", [AverageWeights(out_name="average.npz")]).run()
    plugins = [Checkpoint(init_from=tmp_path / "first/average.npz"), Schedule("constant", start=0)]
    (trainer := build(engine, dtype, tmp_path / "second", plugins)).run()
    assert weights(trainer).tobytes() == exported(tmp_path / "first").tobytes()
    assert dtype in str(trainer.updater.parameters()["main/w"].dtype)


def test_a_rate_that_optax_schedules_is_refused(tmp_path):
    import optax

    optimizer = optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 9))
    trainer = treadle.Trainer(jax_updater("float32", optimizer), [(X, Y)], "1 epoch", out=tmp_path)
    trainer.extend(Schedule("cosine"))
    with pytest.raises(treadle.ConfigError, match="follows an optax schedule"):
        trainer.run()


def config_in(folder, engine, more=""):
    (folder / "train.toml").write_text(
        f'[experiment]\nfactory = "test_schedule_engines:build"\nengine = "{engine}"\n'
        '[plugins.schedule]\nkind = "cosine"\n[plugins.average-weights]\ndecay = 0.8\n'
        f"[plugins.evaluate]\n[plugins.checkpoint]\n{more}"
    )
    return str(folder / "train.toml")


@each_engine
def test_a_finished_run_is_scored_and_exported_from_the_command_line(engine, tmp_path, capsys):
    config = config_in(tmp_path, engine)
    assert main(["run", config]) == 0
    scores = []
    for scored in ("true", "false"):
        capsys.readouterr()
        main(["evaluate", config, "--json", f"--set=plugins.average-weights.evaluate={scored}"])
        scores.append(json.loads(capsys.readouterr().out)[SCORE])
    assert scores[0] == list(treadle.read_log(tmp_path / "result/log.jsonl"))[-1][SCORE] > scores[1]

    assert main(["run", config, "--set", "plugins.average-weights.out_name=average.npz"]) == 0
    assert np.mean((X @ exported(tmp_path / "result") - Y) ** 2) == pytest.approx(scores[0], 1e-5)
    capsys.readouterr()
    main(["evaluate", config, "--json", "--from", str(tmp_path / "result/average.npz")])
    assert json.loads(capsys.readouterr().out)[SCORE] == scores[0]


def test_two_ranks_resume_exactly_from_one_copy_of_the_average(tmp_path, monkeypatch, request):
    config = config_in(tmp_path, "numpy", "[plugins.mpi]")
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent))

    def run(out, *more):
        command = [f"{sys.prefix}/bin/mpiexec", "-n", "2", sys.executable, "-m", "treadle", "run"]
        options = ["--out", tmp_path / out, "--set=plugins.average-weights.out_name=average.npz"]
        subprocess.run([*command, config, *options, *more], check=True, timeout=120)
        return exported(tmp_path / out).tobytes()

    stopped = run("broken", '--set=plugins.finish-after.trigger="3 steps"')
    assert stopped != run("whole") == run("broken")
