"""JAX on a mesh of CPU devices, in one process and in two: each must give what one device gives."""

import json
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from test_sharded_training import assert_same_run

from treadle_checkpoint import _format

pytestmark = pytest.mark.xdist_group("jax meshes")  # so that the processes are launched once

SCRIPT = Path(__file__).with_name("jax_meshes.py")
slow = pytest.mark.slow  # each scenario costs seconds of compiling, in each process


def launch(folder, size, scenarios):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with ExitStack() as stack:
        jobs = []
        for rank in range(size):
            command = [sys.executable, SCRIPT, *map(str, (rank, size, port)), *scenarios]
            jobs.append(stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment)))
            stack.callback(jobs[-1].kill)
        assert all(job.wait(600) == 0 for job in jobs)
    ranks = [pickle.loads((folder / f"{port}-{rank}.pickle").read_bytes()) for rank in range(size)]
    return {key: [rank[key] for rank in ranks] for key in ranks[0]}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    two = launch(folder, 2, ["every_plugin:both", "resumed:rows", "resumed:shuffled"])
    return two | launch(
        folder, 1, ["every_plugin:none", "accumulated:rows", "accumulated:none", "fixture:rows"]
    )


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    folder = tmp_path_factory.mktemp("more")
    two = ["accumulated:columns", "accumulated:none", "explicit:both", "fixture:rows"]
    two = launch(folder, 2, [*two, "relay:rows", "relay:columns"])
    one = launch(folder, 1, ["accumulated:none", "relay:both"])
    return two | one | {("explicit", 1, "none"): one["accumulated", 1, "none"], "folder": folder}


@pytest.mark.parametrize(
    ("job", "case"),
    [
        ("results", ("every_plugin", 2, "both")),
        ("results", ("accumulated", 1, "rows")),
        pytest.param("more", ("accumulated", 2, "columns"), marks=slow),
        pytest.param("more", ("accumulated", 2, "none"), marks=slow),
        pytest.param("more", ("explicit", 2, "both"), marks=slow),
    ],
    ids=str,
)
def test_a_mesh_equals_one_device_with_an_uneven_last_batch(job, case, request):
    results = request.getfixturevalue(job)
    [alone], (first, *others) = results[case[0], 1, "none"], results[case]
    if case[2] == "none":  # without a mesh, each process takes the statistic of its own share
        alone = alone | {"weights": alone["weights"] | {"state:top": first["weights"]["state:top"]}}
    assert_same_run(first, alone, 2e-5)
    assert first["warnings"] == []
    assert first["world"] == (case[1], 1 if case[2] == "columns" else case[1])
    assert first["cut"] == (0 if case[2] == "none" else 3)  # a weight and its two moments
    for other in others:
        assert_same_run(first, other)


def test_each_example_counts_once_and_is_predicted_by_its_own_process(results):
    [alone], two = results["every_plugin", 1, "none"], results["every_plugin", 2, "both"]
    assert [row["main/count"] for row in two[0]["log"] if "main/count" in row] == [16, 9]
    assert [row["validation/main/count"] for row in two[0]["log"] if row["iteration"] == 3] == [9]
    for rank, outputs in enumerate(two[0]["predicted"]):
        np.testing.assert_allclose(outputs, alone["predicted"][0][rank::2], atol=1e-5)


@pytest.mark.parametrize("layout", ["rows", "shuffled"])
def test_two_processes_resume_exactly_from_their_shards(layout, results):
    for whole, broken in results["resumed", 2, layout]:
        assert_same_run(whole, broken)
        assert broken["warnings"] == []


@slow
def test_one_run_goes_through_three_meshes(more):
    [alone], [last] = more["accumulated", 1, "none"], more["relay", 1, "both"]
    assert_same_run(last | {"log": []}, alone | {"log": []}, 2e-5)
    files = sorted(more["folder"].glob("relay/checkpoints/checkpoint-????????.safetensors"))
    assert [_format.read_manifest(path)["format"] for path in files] == [2, 2, 1]


@pytest.mark.parametrize(("job", "size"), [("results", 1), pytest.param("more", 2, marks=slow)])
def test_a_version_two_run_goes_on_as_it_would_have(job, size, request):
    results = request.getfixturevalue(job)
    lines = SCRIPT.with_name("fixtures").joinpath("run-v2/jax-unbroken.jsonl").read_text()
    for row, line in zip(
        results["fixture", size, "rows"][0]["log"], lines.splitlines(), strict=True
    ):
        assert row | {"elapsed": 0} == pytest.approx(json.loads(line) | {"elapsed": 0}, rel=1e-4)
