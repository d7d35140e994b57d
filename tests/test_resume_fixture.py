"""Run folders of format version 1, which every release must resume."""

import hashlib
import json
import shutil
import zlib
from pathlib import Path

import pytest
from resume_experiments import rows
from safetensors import safe_open

import treadle

FIXTURE = Path(__file__).parent / "fixtures" / "run-v1"
each_engine = pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])


@each_engine
def test_a_version_one_run_goes_on_as_it_would_have(tmp_path, engine):
    out = shutil.copytree(FIXTURE / engine, tmp_path / "result")
    # With another seed, only the checkpoint can lead to the unbroken run's log.
    changes = [f"experiment.engine={engine}", "seed=1", 'plugins.checkpoint.allow_changes=["seed"]']
    treadle.load_config(FIXTURE / "train.toml", changes, out=out).run()
    # To rounding, since another processor or library version may have made the fixture.
    unbroken = rows(FIXTURE / f"{engine}-unbroken.jsonl")
    assert rows(out) == [pytest.approx(row, rel=1e-4) for row in unbroken]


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
    page = (FIXTURE.parents[2] / "docs" / "formats.md").read_text()
    fields = [*manifest, *manifest["tensors"]["tree"], *state]
    assert [field for field in fields if f"`{field}`" not in page] == []
