"""Run folders of format version 1, which every release must resume."""

import hashlib
import json
import re
import runpy
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from resume_experiments import rows
from safetensors import safe_open

import treadle

FIXTURE = Path(__file__).parent / "fixtures" / "run-v1"
PAGE = FIXTURE.parents[2] / "docs" / "formats.md"
each_engine = pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])
PRIVATE = runpy.run_path(str(FIXTURE / "version_one_private.py"))


@each_engine
def test_a_version_one_run_goes_on_as_it_would_have(tmp_path, engine):
    out = shutil.copytree(FIXTURE / engine, tmp_path / "result")
    # With another seed, only the checkpoint can lead to the unbroken run's log.
    changes = [f"experiment.engine={engine}", "seed=1", 'plugins.checkpoint.allow_changes=["seed"]']
    treadle.load_config(FIXTURE / "train.toml", changes, out=out).run()
    # To rounding, since another processor or library version may have made the fixture.
    unbroken = rows(FIXTURE / f"{engine}-unbroken.jsonl")
    assert rows(out) == [pytest.approx(row, rel=1e-4) for row in unbroken]


def test_version_ones_plugins_and_values_come_back(tmp_path):
    out = shutil.copytree(FIXTURE / "plugins", tmp_path / "result")
    changes = ["seed=1", 'plugins.checkpoint.allow_changes=["seed"]']
    (trainer := treadle.load_config(FIXTURE / "plugins.toml", changes, out=out)).run()
    for row, unbroken in zip(rows(out), rows(FIXTURE / "plugins-unbroken.jsonl"), strict=True):
        assert row.keys() == unbroken.keys()
        for key, value in row.items():
            np.testing.assert_allclose(value, unbroken[key], rtol=1e-12, err_msg=key)
    # A repr shows types and order, which equality would overlook.
    assert repr(trainer.plugins["values"].loaded) == repr(sys.modules["version_one_plugins"].VALUES)


def resume_on_this_rank(name, out):
    _, config, changes = PRIVATE["RUNS"][name]
    changes = [*changes, "seed=1", 'plugins.checkpoint.allow_changes=["seed"]']
    (trainer := treadle.load_config(FIXTURE / config, changes, out=out)).run()
    loaded = trainer.plugins["tuples"].loaded
    classes = [treadle.Report, treadle.Duration, treadle.Node, treadle.arrays.Bits]
    for value, cls in zip(loaded, classes, strict=True):
        assert type(value) is cls, f"{cls.__name__} came back as a stand-in"
    assert repr(loaded) == repr(PRIVATE["TUPLES"])


@pytest.mark.parametrize("name", PRIVATE["RUNS"])
def test_version_ones_ranks_generators_and_named_tuples_come_back(tmp_path, name):
    out = shutil.copytree(FIXTURE / name, tmp_path / "result")
    # A process of its own even for one rank: MPI, once started, would disturb other tests.
    PRIVATE["launch"](name, __file__, out)
    resumed, unbroken = (
        [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows(log)]
        for log in (out, FIXTURE / f"{name}-unbroken.jsonl")
    )
    for row, expected in zip(resumed, unbroken, strict=True):
        assert row == {k: pytest.approx(v, rel=1e-4, abs=1e-7) for k, v in expected.items()}


def test_version_ones_plain_weights_start_a_run(tmp_path):
    file = FIXTURE / "plugins/checkpoints/checkpoint-00000007.model.safetensors"
    changes = [f"plugins.checkpoint.init_from={file}", "budget=1 iteration"]  # which is skipped
    (trainer := treadle.load_config(FIXTURE / "plugins.toml", changes, out=tmp_path)).run()
    with safe_open(file, "np") as weights:
        assert trainer.updater.model["w"].tolist() == weights.get_tensor("w").tolist() != [0, 0]


def test_the_fixture_holds_each_kind_of_value_that_the_page_lists_and_no_other():
    with safe_open(FIXTURE / "plugins/checkpoints/checkpoint-00000007.safetensors", "np") as file:
        tree = json.loads(file.get_tensor("tree").tobytes())
    values = tree["dict"]["plugins"]["dict"]["values"]["dict"]["values"]
    table = PAGE.read_text("utf-8").split("| Tag |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert {tag for value in values if isinstance(value, dict) for tag in value} == set(listed)


@each_engine
def test_the_formats_page_is_enough_to_read_a_checkpoint(engine):
    with safe_open(FIXTURE / engine / "checkpoints/checkpoint-00000007.safetensors", "np") as file:
        text = file.metadata()["treadle.manifest"]
        assert hashlib.sha256(text.encode()).hexdigest() == file.metadata()["treadle.sha256"]
        manifest = json.loads(text)
        checksums = {
            name: zlib.crc32(file.get_tensor(name).tobytes()) for name in file.offset_keys()
        }
        state = json.loads(file.get_tensor("tree").tobytes())["dict"]
    assert checksums == {name: entry["crc32"] for name, entry in manifest["tensors"].items()}
    assert manifest["run"] == json.loads((FIXTURE / engine / "run.json").read_text())["run"]
    assert (manifest["format"], manifest["iteration"], state["iteration"]) == (1, 7, 7)
    assert all(v["array"] in checksums for v in state["updater"]["dict"]["model"]["dict"].values())
    page = PAGE.read_text("utf-8")
    fields = [*manifest, *manifest["tensors"]["tree"], *state]
    assert [field for field in fields if f"`{field}`" not in page] == []


if __name__ == "__main__":
    resume_on_this_rank(*sys.argv[1:])
