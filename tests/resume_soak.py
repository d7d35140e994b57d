"""Kill real runs with SIGKILL at random moments, and compare each ending with an unbroken run's.

    python tests/resume_soak.py ENGINE KILLS FOLDER [SEED]

Each attempt is forked from this process, which has imported the framework and computed nothing.
It prints its counts as JSON, and fails on the first run that ends differently.
"""

import importlib
import json
import os
import random
import select
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from resume_experiments import configure, rows
from safetensors.numpy import load_file

import treadle

IMPORTS = {
    "numpy": ["treadle_numpy"],
    "torch": ["treadle_torch", "torch._dynamo"],
    "cuda": ["treadle_torch", "torch._dynamo"],
    "jax": ["treadle_jax", "optax"],
}


class Heartbeat:
    """Tells the killer how far the run is, so that kills spread over it on any machine."""

    def __init__(self, pipe):
        self.pipe = pipe

    @treadle.hookimpl
    def setup(self):
        os.write(self.pipe, b".")

    @treadle.hookimpl
    def before_step(self):
        os.write(self.pipe, b".")


def start(config, out, changes):
    beats, pipe = os.pipe()
    if pid := os.fork():
        os.close(pipe)
        return pid, beats
    code = 1
    try:
        os.setpgid(0, 0)
        warnings.simplefilter("error", treadle.TreadleWarning)  # a kill must damage no file
        trainer = treadle.load_config(config, changes, out=out)
        trainer.extend(Heartbeat(pipe))
        trainer.run()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def ended(pid, flags=0):
    # The process is left unreaped, so that its group's number cannot go to another.
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | flags)


def saving(out):
    return any((out / "checkpoints").glob(".*partial"))


def kill_somewhere(pid, beats, out, chance):
    moment = chance.choice(["start", "step", "step", "save"])
    wanted, delay = 1 if moment == "start" else chance.randint(2, 9), chance.random()
    while wanted > 0 and not ended(pid, os.WNOHANG):
        if select.select([beats], [], [], 0.05)[0]:
            wanted -= len(os.read(beats, 64))
    while moment == "save" and not saving(out) and not ended(pid, os.WNOHANG):
        time.sleep(0.0002)
    time.sleep(delay * {"start": 0.03, "step": 0.005, "save": 0.0005}[moment])
    os.kill(pid, signal.SIGKILL)  # the run alone: its loader's workers live on, as after an OOM


def train(config, out, counts, chance=None):
    """Start the run again and again until it has finished."""
    attempts = []
    try:
        while True:
            background = chance is None or chance.random() < 0.7
            changes = [f"plugins.checkpoint.background={json.dumps(background)}"]
            pid, beats = start(config, out, changes)
            attempts.append(pid)
            if chance:
                kill_somewhere(pid, beats, out, chance)
            result = ended(pid)
            os.close(beats)
            if (result.si_code, result.si_status) == (os.CLD_EXITED, 0):
                return
            assert (result.si_code, result.si_status) == (os.CLD_KILLED, signal.SIGKILL), result
            counts.update(kills=1, mid_save=saving(out))
    finally:
        for pid in attempts:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def ending(out):
    """The log, and the weights and optimizer in every file that is left."""
    files = {
        path.name: {k: v.tobytes() for k, v in load_file(path).items() if k != "tree"}
        for path in (out / "checkpoints").iterdir()
    }
    return rows(out), files


def main(engine, kills, folder, seed=0):
    for module in [*IMPORTS[engine], "treadle_monitoring", "treadle_checkpoint"]:
        importlib.import_module(module)
    folder, chance, counts = Path(folder), random.Random(int(seed)), Counter()
    folder.mkdir(exist_ok=True)
    if engine == "jax":  # or compiling would take most of the time
        config = sys.modules["jax"].config
        config.update("jax_compilation_cache_dir", str(folder / "compiled"))
        config.update("jax_persistent_cache_min_compile_time_secs", 0)
    config = configure(folder, engine)
    train(config, folder / "reference", counts)
    expected = ending(folder / "reference")
    while counts["kills"] < int(kills):
        counts.update(runs=1)
        out = folder / f"run{counts['runs']}"
        train(config, out, counts, chance)
        assert ending(out) == expected, f"{out} differs from {folder / 'reference'}"
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
