"""`treadle diff`."""

import shutil
import time
import tracemalloc

import numpy as np
import pytest
from checkpoint_experiments import command
from checkpoint_parts import At, make, path, run

from treadle.arrays import Bits
from treadle_checkpoint import Checkpoint, _format


def timed(trainer):
    trainer.log.record({"time/total": time.time(), "nan": float("nan")})


def test_runs_that_differ_only_in_times_are_the_same(tmp_path, capsys):
    for out in "ab":
        run(tmp_path / out, 6, Checkpoint(), At(2, timed))
    code, said = command(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert code == 0 and "the same, in 6 rows Ignored: time/total." in said
    assert said.endswith("The logs and weights are the same.")


def test_it_gives_the_config_the_parting_and_the_tensors_largest_first(tmp_path, capsys):
    def nudge(trainer):
        trainer.updater.model["table"][[5, 7]] += [2.0, -64.0]
        trainer.updater.model["w"] += 0.5

    for out, plugins in (("a", []), ("b", [At(3, nudge)])):
        trainer = make(tmp_path / out, 6, Checkpoint(), *plugins)
        trainer.settings = {"out": out, "experiment": {"note": f"{out}\x1b"}}
        trainer.run()
    code, said = command(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert code == 1 and 'Config A B experiment.note "a\\u001b" "b\\u001b" Versions' in said
    assert "They first differ at iteration 4. A B loss" in said and "2 of 2 tensors differ" in said
    assert said.index("table 64 ") < said.index("2 of 2,000 differ") < said.index(" w ")


def test_runs_of_different_lengths_are_compared_where_both_were_saved(tmp_path, capsys):
    for out, steps in (("a", 5), ("b", 9)):
        run(tmp_path / out, steps, Checkpoint("4 iterations"))
    code, said = command(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert code == 1 and "A ends at iteration 5, and B at 9" in said
    assert "Weights at iteration 4: the same" in said
    alone = shutil.copy(path(tmp_path / "b", 4), tmp_path / "alone.safetensors")
    assert command(capsys, "diff", path(tmp_path / "a", 4), path(tmp_path / "b", 4))[0] == 0
    code, said = command(capsys, "diff", path(tmp_path / "a", 4), alone)
    assert code == 0 and "Logs: not compared" in said and "The weights are the same." in said


@pytest.mark.parametrize(("seed", "code"), [(0, 0), (1, 1)])
def test_a_frozen_weight_is_compared_by_its_checksum(tmp_path, capsys, seed, code):
    run(tmp_path / "a", 2, Checkpoint(frozen=False))
    run(tmp_path / "b", 2, Checkpoint(), seed=seed)
    found, said = command(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert found == code and ("table frozen, with another checksum" in said) == bool(code)


def write(file, **tensors):
    """A checkpoint of a framework that is not installed."""
    manifest = dict.fromkeys(["run", "plugin", "written"], "") | {"elapsed": 0, "ranks": 1}
    manifest |= {"iteration": 1, "epoch": 0, "settings": {}, "versions": {}, "frozen": {}}
    named = {f"state/updater/model/{key}": bits for key, bits in tensors.items()}
    with file.open("wb") as opened:
        _format.write(opened, manifest, {"dict": {}}, named)
    return file


def test_it_needs_no_framework_for_any_type(tmp_path, capsys):
    def tensors(x):
        half = (np.float32([1, x]).view(np.uint32) >> 16).astype(np.uint16)
        return {
            "half": Bits(half, "bfloat16", "absent"),
            "tiny": Bits(np.uint8([x]), "float8_e4m3fn", "absent"),
            "nan": Bits(np.array(np.nan), "float64", ""),
            "empty": Bits(np.zeros((0, 3)), "float64", ""),
            "grown": Bits(np.zeros(x, np.int8), "int8", ""),
        }

    a, b = (write(tmp_path / f"{x}.safetensors", **tensors(x)) for x in (2, 5))
    code, said = command(capsys, "diff", a, b)
    assert code == 1 and "3 of 5 tensors differ" in said and "grown int8[2] against int8[5]" in said
    assert "half 3 0.588 1 of 2 differ" in said and "tiny 1 of 1 differ" in said


def test_it_holds_a_few_tensors_at_a_time(tmp_path, capsys):
    size, count = 1 << 20, 40
    arrays = [Bits(np.full(size // 4, x, np.float32), "float32", "") for x in (1, 2)]
    a, b = (
        write(tmp_path / f"{n}.safetensors", **{str(i): bits for i in range(count)})
        for n, bits in enumerate(arrays)
    )
    tracemalloc.start()
    try:
        code, said = command(capsys, "diff", a, b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert code == 1 and "and 20 more" in said and peak < size * count / 2
