"""`python jax_meshes.py RANK SIZE PORT SCENARIO...`: one process of test_jax_meshes.py.

There are four CPU devices in all, however many processes share them.
"""

import functools
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treadle
from treadle import SerialIterator, Trainer, arrays
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_jax import StandardUpdater
from treadle_monitoring import Evaluator, NanGuard, Probe, Statistics, TrainingDataMonitoring
from treadle_schedule import AverageWeights

FIXTURE = Path(__file__).parent / "fixtures/run-v2"
#: The mesh's shape, and how the first layer and a batch are spread over it.
LAYOUTS = {
    "rows": ((4, 1), P("data"), P("data")),
    "shuffled": ((4, 1), P("data"), P("data")),  # the first process lacks the first rows
    "both": ((2, 2), P(None, "model"), P("data")),
    "columns": ((1, 4), P(None, "model"), P()),
}


def examples(count):
    x = np.random.default_rng(count).normal(size=(count, 4)).astype("float32")
    return x, x[:, :3] ** 2


def loss(params, state, batch, key, noise=0.0):
    hidden = treadle.tag(jnp.tanh(batch[0] @ params["w"]), "hidden")
    hidden += noise * jax.random.normal(key, hidden.shape) if noise else 0
    output = treadle.tag(hidden @ params["v"], "output")
    treadle.tag(batch[1], "target")
    treadle.report({"count": len(batch[0])})
    # A statistic of the whole batch, which padding or a mean of means would spoil.
    state = {"top": jnp.maximum(state["top"], hidden.std()), "key": state["key"]}
    return ((output - batch[1]) ** 2).mean(), state


class Total:
    """A metric object."""

    def reset(self):
        self.total = 0.0

    def update(self, output, target):
        self.total += float(np.abs(np.asarray(output) - np.asarray(target)).sum())

    def compute(self):
        return self.total


def build(out, layout, steps, *plugins, noise=0.0, kind=AxisType.Auto, **options):
    treadle.seed(0)
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(4, 8)) / 2, "v": rng.normal(size=(8, 3)) / 3}
    params = jax.tree.map(np.float32, params)
    shares = jax.process_count()
    if layout in LAYOUTS:
        shape, first, rows = LAYOUTS[layout]
        mesh = jax.make_mesh(shape, ("data", "model"), (kind, kind))
        if layout == "shuffled":
            mesh = Mesh(mesh.devices[[2, 0, 3, 1]], mesh.axis_names)
        params["w"] = jax.device_put(params["w"], NamedSharding(mesh, first))
        options["batch_sharding"], shares = NamedSharding(mesh, rows), min(shares, shape[0])
    state = {"top": np.float32(0), "key": jax.random.key(3)}
    updater = StandardUpdater(
        lambda *given: loss(*given, noise),
        params,
        optax.adam(0.01, eps=1e-3),
        state=state,
        **options,
    )
    streams = {"validation": SerialIterator(examples(9), 8 // shares)}
    data, monitor = (
        SerialIterator(examples(17), 8 // shares, shuffle=True),
        TrainingDataMonitoring(trigger="2 iterations", aggregate={"main/count": "sum"}),
    )
    budget, plugins = (steps, "iteration"), [monitor, *plugins]
    return Trainer(updater, data, budget, out=out, eval_data=streams, plugins=plugins)


def outcome(trainer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.run()
    trainer.world.barrier()
    log = [{k: v for k, v in x.items() if k != "elapsed"} for x in treadle.read_log(trainer.out)]
    state = trainer.updater.state_dict()
    held = [*state["model"].values(), *state["optimizers"].values()]
    return {
        "weights": {name: arrays.to_host(value) for name, value in state["model"].items()},
        "log": log,
        "warnings": [str(each.message) for each in caught],
        "world": (trainer.world.size, trainer.world.data_size),
        "cut": sum(not each.is_fully_replicated for each in held),
    }


def every_plugin(out, layout):
    plugins = [
        Evaluator(aggregate={"main/count": "sum"}, metrics={"total": Total()}),
        Statistics("1 epoch"),
        Probe(name=["hidden", "w"], statistics=["mean", "norm"], trigger="2 iterations"),
        NanGuard(),
        AverageWeights(decay=0.5, out_name="average.npz"),
        DumpGraph("main/loss", picture=False),
    ]
    trainer = build(out, layout, 4, *plugins, clip_norm=0.5)
    found = outcome(trainer)
    x, y = (each[trainer.world.data_rank :: trainer.world.data_size] for each in examples(9))
    found["predicted"] = trainer.world.gather_data(np.asarray(trainer.updater.predict((x, y))))
    return found


def accumulated(out, layout):
    return outcome(build(out, layout, 3, accumulate=2))


def explicit(out, layout):
    return outcome(build(out, layout, 3, accumulate=2, kind=AxisType.Explicit))


def resumed(out, layout):
    def run(name, steps):
        plugins = AverageWeights(decay=0.5), Checkpoint()
        return outcome(build(out / name, layout, steps, *plugins, noise=0.1))

    run("broken", 2)
    return run("whole", 4), run("broken", 4)


def relay(out, layout):
    """Take the one run that all layouts share a step further."""
    out = out.with_name("relay")
    steps = 1 + len(list(out.glob("checkpoints/checkpoint-????????.safetensors")))
    return outcome(build(out, layout, steps, Checkpoint(keep="all"), accumulate=2))


def fixture(out, layout):
    changes = ["seed=1", "experiment.factory=version_two:on_jax"]
    trainer = treadle.load_config(FIXTURE / "train.toml", changes, out=out)
    if jax.process_index() == 0:
        shutil.copytree(FIXTURE / "jax", out)
    return outcome(trainer)


if __name__ == "__main__":
    rank, size, port = map(int, sys.argv[1:4])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // size)
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is all of the cost
    if size > 1:
        from jax._src.lib import _jax  # gloo would listen on the host's own address

        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives, here = gloo, f"127.0.0.1:{port}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": here}
        jax.distributed.initialize(here, size, rank, **options)
    results = {}
    for name, layout in (each.split(":") for each in sys.argv[4:]):
        out = Path(f"{name} {size} {layout}").absolute()
        results[name, size, layout] = globals()[name](out, layout)
    Path(f"{port}-{rank}.pickle").write_bytes(pickle.dumps(results))
