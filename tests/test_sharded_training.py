"""Sharded PyTorch models, on real ranks: each layout must give what one process gives."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.distributed.fsdp import FSDPModule

pytestmark = pytest.mark.xdist_group("sharded")  # so that the ranks are launched once

EQUAL = [
    *(("every_plugin", 2, layout) for layout in ("fsdp", "tp")),
    ("every_plugin", 4, "fsdp and tp"),
    *((name, 2, "fsdp") for name in ("per_token", "recomputed", "own_step", "skipped_nan")),
    *(("from_meta", 4, layout) for layout in ("hybrid", "copies of tp", "copies of fsdp")),
    *(("own_loop", 2, layout) for layout in ("fsdp", "blocks only")),
    ("own_method", 2, "fsdp"),
    *[("routed", 2, "fsdp")] * hasattr(FSDPModule, "set_reduce_scatter_unused_params"),
    ("sharpness_aware", 2, "fsdp"),
    ("penalized", 2, "fsdp"),
    ("penalized", 4, "hybrid"),
    ("from_meta", 1, "fsdp"),
]
OTHERS = [
    *((name, 2, "fsdp") for name in ("half", "half_parameters", "explained_nan", "dtensors")),
    ("held_back", 2, "fsdp"),
    *(("unseeded", 4, layout) for layout in ("fsdp and tp", "hybrid")),
    *((name, 2, "whole") for name in ("searching", "stopped", "refusals")),
    *((name, 1, "whole") for name in ("searching", "blocks_of_placements")),
]


def launch(module, folder, jobs):
    """Each scenario's results by `(name, ranks, layout)`, as a list with one for each rank."""
    script = Path(__file__).with_name("sharded_jobs.py")
    command = [sys.executable, script, module, json.dumps(jobs)]
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    print(job.stdout)
    assert job.returncode == 0, job.stderr
    found = {}
    for path in sorted(folder.glob("*.pickle")):
        for key, result in pickle.loads(path.read_bytes()).items():
            found.setdefault(key, []).append(result)
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    alone = [(name, 1, "whole") for name in sorted({name for name, _, _ in EQUAL})]
    cases = [*alone, *EQUAL, *OTHERS]
    jobs = [[size, [[n, layout] for n, s, layout in cases if s == size]] for size in (1, 2, 4)]
    return launch("sharded_training", tmp_path_factory.mktemp("sharded"), jobs)


def assert_close(one, other, tolerance):
    assert one.keys() == other.keys()
    for key in one:
        if isinstance(one[key], dict):
            assert_close(one[key], other[key], tolerance)
        else:
            np.testing.assert_allclose(one[key], other[key], tolerance, tolerance, err_msg=key)


def assert_same_run(one, other, tolerance=0):
    assert_close(one["weights"], other["weights"], tolerance)
    for ours, theirs in zip(one["log"], other["log"], strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("case", EQUAL, ids=str)
def test_a_sharded_run_equals_one_process(case, results):
    [alone], (first, *others) = results[case[0], 1, "whole"], results[case]
    assert alone["log"]
    assert_same_run(first, alone, 2e-5)
    assert_close(first.get("average", {}), alone.get("average", {}), 2e-5)
    for other in others:
        assert_same_run(first, other)


@pytest.mark.parametrize("case", [case for case in EQUAL if case[0] == "every_plugin"], ids=str)
def test_each_example_counts_once_and_the_graph_names_its_parameters(case, results):
    result = results[case][0]
    row = result["log"][-1]
    assert [row[f"{stream}/n"] for stream in ("serial", "loader", "single")] == [9, 5, 1]
    assert (row["seen"], row["serial/main/count"], row["main/count"]) == (9, 9, 9)
    assert all(name in result["graph"] for name in ("head/weight", "blocks/1/up/bias"))


@pytest.mark.parametrize("name", ["half", "half_parameters"])
def test_bfloat16_is_used_and_stays_near_single_precision(name, results):
    [alone], half = results["from_meta", 1, "whole"], results[name, 2, "fsdp"][0]
    assert_same_run(half, alone, 0.03)
    assert half["log"][0]["main/loss"] != pytest.approx(alone["log"][0]["main/loss"], abs=1e-6)


def test_all_ranks_rerun_a_batch_that_only_one_has_a_share_of(results):
    first, second = results["explained_nan", 2, "fsdp"]
    assert "iteration 2" in first
    assert all(
        "the first output that is not finite is of main/" in each for each in (first, second)
    )


def test_ranks_that_read_the_same_batches_draw_the_same_masks(results):
    ranks = results["unseeded", 4, "fsdp and tp"]
    assert [each["share"] for each in ranks] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    masks = [np.array(each["mask"]).tolist() for each in ranks]
    assert masks[0] == masks[1] != masks[2] == masks[3]


@pytest.mark.parametrize("layout", ["fsdp and tp", "hybrid"])
def test_copies_agree_though_each_rank_built_its_own_weights(layout, results):
    first, *others = results["unseeded", 4, layout]
    for other in others:
        assert_same_run(first, other)


def test_a_small_models_one_exchange_treats_unused_parameters_as_ddp_does(results):
    [[alone, _]], ranks = results["searching", 1, "whole"], results["searching", 2, "whole"]
    assert alone["weights"]["idle"].tolist() == [1, 1] != alone["weights"]["rare"].tolist()[:2]
    for result in (each for rank in ranks for each in rank):
        assert_same_run(result, alone, 2e-5)


def test_only_a_stop_that_not_all_ranks_ask_for_comes_a_step_late(results):
    assert results["stopped", 2, "whole"] == [[(2, True), (3, True), (2, True)]] * 2


def test_a_state_without_the_gradients_that_fsdp_held_back_says_so_on_loading(results):
    unsynced, synced = results["held_back", 2, "fsdp"][0]
    assert "not exact: the gradients that set_requires_gradient_sync(False)" in unsynced
    assert not synced


def test_a_reduction_is_of_the_whole_array_on_every_rank(results):
    for rank in results["dtensors", 2, "fsdp"]:
        for whole, sharded in rank:
            assert_close(whole, sharded, 1e-6)
            assert [x.dtype for x in whole.values()] == [x.dtype for x in sharded.values()]


def test_a_ranks_blocks_are_the_elements_that_pytorch_gives_it(results):
    [cases] = results["blocks_of_placements", 1, "whole"]
    assert max(count for _, _, count in cases) > 4
    for ours, theirs, _ in cases:
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("older", "the older FullyShardedDataParallel class is not supported"),
        ("pipeline", "pipeline parallelism (torch.distributed.pipelining) is not supported"),
        ("stages", "ranks 0 and 1 hold different models: they differ in main/weight"),
        ("wrapped", "DistributedDataParallel around a sharded model"),
        ("meta", "main/first/weight is still on the meta device"),
        ("early_optimizer", "after any layer is replaced or sharded"),
        ("fp16", 'precision="fp16" is not supported on a sharded model'),
        ("by_rank", "got different training batches"),
        ("evaluated_by_rank", "got different evaluation batches"),
        ("both_on_one_axis", "Give each its own axis"),
        ("outside_the_plan", "copies of main/1/weight, but get different gradients"),
        ("other_parameters", "the ranks used different parts of the model"),
        ("other_units", "the ranks used different parts of the model"),
        ("other_units_evaluated", "the ranks used different parts of the model"),
        ("sliced_buffer", "different values in the buffer main/1/running_mean"),
        ("empty_buffer", "the buffer main/angles looks uninitialized"),
        ("context_parallel", "context parallelism (context_parallel) is not supported"),
        ("context_parallel_by_hand", "ranks have the same training data"),  # a warning, no more
        ("context_parallel_style", "context parallelism is not supported"),
        ("equal_shards", "different shards of main/weight hold the same random numbers"),
    ],
)
def test_what_would_train_wrongly_is_named(name, words, results):
    first, second = results["refusals", 2, "whole"]
    assert words in first[name]
    assert name in second
