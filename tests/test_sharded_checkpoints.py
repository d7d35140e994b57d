"""Checkpoints of sharded runs: format 2."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from test_sharded_training import assert_close, assert_same_run, launch

import treadle
from treadle._cli import main
from treadle_checkpoint import _format, _shards

pytestmark = pytest.mark.xdist_group("sharded checkpoints")  # so that the ranks are launched once

FIXTURE = Path(__file__).parent / "fixtures/run-v2"
SAVED = "checkpoints/checkpoint-00000004.safetensors"
JOBS = [
    [1, [["unbroken", "whole"], ["relay", "whole"], ["fixture", "whole"], ["commands", "whole"]]],
    [2, [[name, "fsdp"] for name in ("relay", "resumed", "damaged", "options", "fixture")]],
    [4, [["relay", "fsdp and tp"], ["relay", "hybrid"]]],
    [2, [["relay", "tp"], ["resumed", "tp"], ["commands", "fsdp"], ["full_disk", "fsdp"]]],
    [2, [["unusual_state", "tp"]]],
    [1, [["relay", "whole"]]],
    [1, [["verified", "fsdp"]]],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resuming")


@pytest.fixture(scope="module")
def results(folder):
    return launch("sharded_resuming", folder, JOBS)


def names(out):
    return sorted(
        path.name.removeprefix("checkpoint-0000000") for path in out.glob("checkpoints/*")
    )


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_a_resume_is_exact_with_dropout_a_teacher_and_plugins_that_hold_shards(layout, results):
    for whole, broken in results["resumed", 2, layout]:
        assert len(whole["log"]) == 4
        assert_same_run(whole, broken)


def test_one_run_goes_through_six_layouts_and_sees_the_same_examples(results, folder):
    [whole], (_, last) = results["unbroken", 1, "whole"], results["relay", 1, "whole"]
    assert [row["seen"] for row in last["log"]] == [row["seen"] for row in whole["log"]]
    assert_same_run(last, whole, 2e-5)
    [warning] = last["warnings"]
    assert "the run had 2 ranks (data_size 1) and now has 1" in warning
    files = sorted(folder.glob("relay/checkpoints/checkpoint-????????.safetensors"))
    assert [_format.read_manifest(path)["format"] for path in files] == [1, 2, 2, 2, 2, 1]


def test_interleaved_parts_and_an_optimizers_plain_tensors_are_saved_exactly(results, folder):
    for rank in results["unusual_state", 2, "tp"]:
        assert_same_run(rank["broken"], rank["whole"])
    contents = _format.read(folder / "unusual_state 2 tp/whole" / SAVED)
    saved = contents.bits("state/updater/model/fused").array
    np.testing.assert_array_equal(saved, rank["whole"]["weights"]["fused"])


def test_unsharded_state_that_differs_between_ranks_is_named_on_saving_and_resuming(
    results, folder
):
    first, second = results["unusual_state", 2, "tp"]
    [saving], (resuming, _) = first[1]["warnings"], first[2]["warnings"]
    assert "a resume will not be exact: the ranks have different values for state/" in saving
    assert "the resume is not exact" in resuming and not second[2]["warnings"]
    manifest = _format.read_manifest(
        folder / "unusual_state 2 tp/unequal" / SAVED.replace("4", "2")
    )
    assert [name.rpartition("/")[2] for name in manifest["unequal"]] == ["size", "norm"]


def test_verify_kills_and_resumes_a_sharded_run_and_sees_a_change_to_one_shard(results):
    [(code, said)] = results["verified", 1, "fsdp"]
    assert code == 1 and "on 2 ranks" in said and said.count(" ok ") == 3, said
    assert "the weights differ: head.bias (rank 1)" in said
    assert "the plugin meddler changes main/head/bias" in said


def test_each_part_is_stored_once_and_the_copies_share_the_work(results, folder):
    manifest = _format.read_manifest(folder / "relay/checkpoints/checkpoint-00000008.safetensors")
    sharded = {name: x["shards"] for name, x in manifest["tensors"].items() if "shards" in x}
    assert {len(parts) for parts in sharded.values()} == {2}
    assert {part["file"] for parts in sharded.values() for part in parts} == {0, 1, 2, 3}
    assert all(any(word in name for name in sharded) for word in ("targets", "exp_avg", "averages"))


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        ("flip", "its checksum"),
        ("stale", "another save"),
        ("cut", "cut short"),
        ("gone", "missing"),
    ],
)
def test_a_bad_shard_falls_back_to_the_checkpoint_before(harm, words, results, folder):
    first, second = results["damaged", 2, "fsdp"]
    assert_same_run(first[harm], first["whole"])
    [warning] = first[harm]["warnings"]
    assert words in warning and "shard-1" in warning and not second[harm]["warnings"]
    aside = [name for name in names(folder / "damaged 2 fsdp" / harm) if "set-aside" in name]
    assert len(aside) == (2 if harm == "gone" else 3)


def test_shards_without_a_manifest_are_swept_up_in_silence(results, folder):
    assert not results["damaged", 2, "fsdp"][0]["killed"]["warnings"]
    assert {name[0] for name in names(folder / "damaged 2 fsdp/killed")} == {"1"}


def test_plugins_hear_of_every_file_with_the_manifest_last_and_all_are_pruned(results, folder):
    first, second = results["options", 2, "fsdp"]
    files = [f"3.{part}safetensors" for part in ("shard-0.", "shard-1.", "model.", "")]
    assert first["heard"][-1] == [f"checkpoint-0000000{name}" for name in files]
    assert (len(first["heard"]), second["heard"]) == (3, [])
    assert names(folder / "options 2 fsdp/full") == sorted(files)


@pytest.mark.parametrize("way", ["light", "from run", "from plain", "evaluated"])
def test_the_weights_come_back_by_every_way_of_loading(way, results):
    for rank in results["options", 2, "fsdp"]:
        assert_close(rank[way]["weights"], rank["weights"], 0)


def test_frozen_parameters_are_left_out_of_the_shards(results, folder):
    path = folder / "options 2 fsdp/light/checkpoints/checkpoint-00000003.safetensors"
    manifest = _format.read_manifest(path)
    assert {each["key"] for each in manifest["frozen"].values()} == {"first.weight", "first.bias"}
    assert not [name for name in load_file(_format.shard_path(path, 1)) if "first" in name]


def test_one_ranks_full_disk_is_every_ranks_error_and_leaves_no_checkpoint(results, folder):
    assert all("No space left on device" in each for each in results["full_disk", 2, "fsdp"])
    assert "2.safetensors" not in names(folder / "full_disk 2 fsdp")


def test_export_and_inspect_need_no_framework(results, folder, tmp_path):
    code = "import sys; from treadle._cli import main; sys.modules['torch'] = None\n"
    code += "main(['export', *sys.argv[1:]]); sys.exit(main(['inspect', sys.argv[1]]))"
    command = [
        sys.executable,
        "-c",
        code,
        folder / "options 2 fsdp/full",
        tmp_path / "w.safetensors",
    ]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "version 2, with 2 shards" in shown and "in 2 parts" in shown
    assert_close(
        load_file(tmp_path / "w.safetensors"), results["options", 2, "fsdp"][0]["weights"], 0
    )


def test_a_mirrored_run_goes_on_elsewhere_and_predicts_and_replays(results, folder):
    [alone], (first, second) = results["commands", 1, "whole"], results["commands", 2, "fsdp"]
    assert first["codes"] == second["codes"] == [0, 0, 0, 0]
    np.testing.assert_allclose(first["outputs"], alone["outputs"], atol=1e-5)
    assert first["log"][:2] == list(treadle.read_log(folder / "commands 2 fsdp/lost"))
    assert "2.shard-1.safetensors" in names(folder / "commands 2 fsdp/new")


def test_diff_reads_shards_and_rewind_sets_them_aside(results, folder, tmp_path):
    runs = folder / "damaged 2 fsdp"
    assert main(["diff", str(runs / "whole"), str(runs / "flip")]) == 0
    assert main(["diff", *(str(runs / "whole" / SAVED.replace("4", n)) for n in "12")]) == 1
    out = shutil.copytree(runs / "whole", tmp_path / "run")
    assert not main(["rewind", str(out), "1"])
    assert {name[0] for name in names(out) if "set-aside" not in name} == {"1"}


def test_inspect_names_a_missing_shard(tmp_path, capsys):
    out = shutil.copytree(FIXTURE / "torch", tmp_path / "run")
    _format.shard_path(out / SAVED, 1).unlink()
    assert main(["inspect", str(out)]) == 1
    assert "shard-1.safetensors is missing" in capsys.readouterr().out


def cut_up(path, arrays, rng):
    """A checkpoint of these arrays as its model, each cut into a random grid over three files."""
    files = [_shards.Shards(save="one") for _ in range(3)]
    for name, array in arrays.items():
        entry = _format.entry(array.dtype, array.shape, array.dtype.name, "")
        files[0].entries[name] = entry
        cuts = [sorted({0, size, *rng.integers(size, size=2).tolist()}) for size in array.shape]
        for cell in np.ndindex(*(len(each) - 1 for each in cuts)):
            box = tuple(slice(each[i], each[i + 1]) for each, i in zip(cuts, cell, strict=True))
            key = name, tuple(each.start for each in box)
            files[rng.integers(3)].parts[key] = treadle.arrays.to_bits(array[(*box, ...)])
    paths = [_format.shard_path(path, number) for number in range(3)]
    for shards, each in zip(files, paths, strict=True):
        shards.write(each)
    entries, digests = files[0].index(paths, lambda: 0)
    manifest = _format.read_manifest(FIXTURE / "torch" / SAVED)
    tree = {"dict": {"updater": {"dict": {"model": {"dict": {k: {"array": k} for k in arrays}}}}}}
    with path.open("wb") as file:
        _format.write(file, manifest | {"tensors": entries, "shards": digests}, tree, {})


def test_any_block_is_read_from_any_grid_of_parts(tmp_path):
    rng = np.random.default_rng(0)
    shapes = [tuple(rng.integers(1, 7, rng.integers(4))) for _ in range(40)]
    kinds = ["float32", "int8", "complex64", "bool"]
    arrays = {
        str(n): np.array(rng.normal(size=s) * 9).astype(kinds[n % 4]) for n, s in enumerate(shapes)
    }
    cut_up(tmp_path / "a.safetensors", arrays, rng)
    contents = _format.read(tmp_path / "a.safetensors")
    for name, array in arrays.items():
        np.testing.assert_array_equal(contents.bits(name).array, array, strict=True)
        offset = [rng.integers(size) for size in array.shape]
        shape = [rng.integers(size - at + 1) for size, at in zip(array.shape, offset, strict=True)]
        block = array[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))]
        np.testing.assert_array_equal(contents.part(name, offset, shape).array, block)


def test_export_holds_one_tensor_at_a_time(tmp_path):
    arrays = {str(n): np.full((500, 500), n, "float32") for n in range(20)}
    cut_up(tmp_path / "a.safetensors", arrays, np.random.default_rng(0))
    tracemalloc.start()
    main(["export", str(tmp_path / "a.safetensors"), str(tmp_path / "b.safetensors")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * arrays["0"].nbytes
    assert_close(load_file(tmp_path / "b.safetensors"), arrays, 0)


def test_no_changed_byte_of_a_shard_goes_unseen(tmp_path):
    path = tmp_path / "a.safetensors"
    cut_up(path, {"w": np.arange(12, dtype="float32").reshape(3, 4)}, np.random.default_rng(1))
    shard = max((_format.shard_path(path, n) for n in range(3)), key=os.path.getsize)
    content = shard.read_bytes()
    for place in range(len(content)):
        shard.write_bytes(content[:place] + bytes([content[place] ^ 2]) + content[place + 1 :])
        with pytest.raises(_format.Unsound):
            _format.verify(path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_version_two_run_goes_on_as_it_would_have(ranks, results):
    found = results["fixture", ranks, "fsdp" if ranks > 1 else "whole"][0]
    assert len(found["warnings"]) == 2 - ranks
    for row, line in zip(
        found["log"], (FIXTURE / "torch-unbroken.jsonl").read_text().splitlines(), strict=True
    ):
        assert row | {"elapsed": 0} == pytest.approx(json.loads(line) | {"elapsed": 0}, rel=1e-4)


def test_the_documented_format_is_enough_to_read_a_sharded_tensor():
    with safe_open(FIXTURE / "torch" / SAVED, "numpy") as file:
        manifest = json.loads(file.metadata()["treadle.manifest"])
    entry = manifest["tensors"][name := "state/updater/model/0.weight"]
    blocks = []
    for part in entry["shards"]:
        file = (FIXTURE / "torch" / SAVED).with_suffix(f".shard-{part['file']}.safetensors")
        blocks.append(load_file(file)[f"{name}@{part['offset'][0]},{part['offset'][1]}"])
        assert zlib.crc32(blocks[-1].tobytes()) == part["crc32"]
    assert [block.shape for block in blocks] == [(3, 4), (2, 4)]
    page = (FIXTURE.parents[2] / "docs/formats.md").read_text()
    assert [key for key in (*manifest, *entry, *entry["shards"][0]) if f"`{key}`" not in page] == []


@pytest.mark.slow
def test_killed_runs_end_with_the_unbroken_runs_weights_and_log(tmp_path):
    kills = int(os.environ.get("TREADLE_SOAK_KILLS", 50))
    script, seed = Path(__file__).with_name("sharded_soak.py"), os.environ.get("TREADLE_SOAK_SEED")
    command = [sys.executable, script, str(kills), seed or "0"]
    job = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    print(counts := json.loads(job.stdout))
    assert counts["kills"] >= kills
    assert counts["mid_save"] >= kills // 5
