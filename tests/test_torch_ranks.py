"""The PyTorch engine under torchrun, with real processes on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch_ranks

import treadle

ANY_NUMBER = ["uneven_tail", "empty_share", "accumulated", "per_token", "unused_parameter"]
ANY_NUMBER += ["without_searching", "thawed", "sampled", "compiled", "custom", "recomputed"]
OF_TWO = ["one_to_five", "own_wrapper", "noisy", "one_rank_only", "same_data", "unequal_lengths"]
OF_TWO += ["shared_sampler", "unbroken"]

pytestmark = pytest.mark.xdist_group("torchrun")  # so that the shared jobs are launched once


@contextmanager
def node(ranks, port, arguments, **variables):
    """One torchrun, which must succeed. It yields a function that waits for its output."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | variables
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

    def output():
        text, _ = job.communicate(timeout=400)
        assert job.returncode == 0, text
        return text

    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, *arguments], env=environment, text=True, **streams) as job:
        try:
            yield output
        finally:
            job.terminate()  # which, unlike a kill, reaches the ranks


def torchrun(ranks, *arguments):
    with node(ranks, 0, arguments) as output:
        return output()


def two_nodes(device, *arguments):
    """A torchrun for each rank, as on two machines. NCCL is told so, and lets them share a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments, variables = (
        ["--nnodes=2", *arguments],
        {"RANKS_DEVICE": device, "NCCL_NET": "Socket"},
    )
    with (
        node(1, port, arguments, NCCL_HOSTID="first", **variables) as first,
        node(1, port, arguments, NCCL_HOSTID="second", **variables) as second,
    ):
        return first() + second()


def results(ranks, folder, names):
    saved = [torch.load(folder / f"{rank}.pt", "cpu", weights_only=True) for rank in range(ranks)]
    return {name: [each[name] for each in saved] for name in names} | {"folder": folder}


def launch(ranks, folder, names):
    torchrun(ranks, torch_ranks.__file__, folder, *names)
    return results(ranks, folder, names)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch(2, tmp_path_factory.mktemp("two"), ANY_NUMBER + OF_TWO)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return launch(3, tmp_path_factory.mktemp("three"), ["one_to_five", "resumed"])


def assert_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one["weights"], other["weights"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ANY_NUMBER)
def test_two_ranks_equal_one_process_with_twice_the_batch(name, two, tmp_path):
    alone, (first, second) = torch_ranks.play(name, tmp_path), two[name]
    assert_weights(first, second)
    assert_weights(first, alone, 1e-6)
    assert len(alone["log"]) >= 2
    assert first["log"] == [pytest.approx(row, abs=1e-6) for row in alone["log"]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_nodes_equal_one_process_and_resume_exactly(device, tmp_path):
    names = ANY_NUMBER if device == "cuda" else ["uneven_tail"]
    two_nodes(device, torch_ranks.__file__, tmp_path, *names, "resumed")
    found = results(2, tmp_path, [*names, "resumed"])
    for name in names:
        alone, (first, second) = torch_ranks.play(name, tmp_path / "alone"), found[name]
        assert_weights(first, second)
        assert_weights(first, alone, 1e-5)
        assert first["log"] == [pytest.approx(row, abs=1e-5) for row in alone["log"]]
    whole, broken = found["resumed"][0]
    assert_weights(whole, broken)
    assert whole["log"] == broken["log"]


def test_evaluation_counts_no_padding(two, three, tmp_path):
    alone = torch_ranks.play("one_to_five", tmp_path)
    for result in (alone, two["one_to_five"][0], three["one_to_five"][0]):
        row = result["log"][-1]
        assert (row["serial/main/loss"], row["loader/main/loss"]) == (3.0, 3.0)


def test_gradients_are_exchanged_once_an_accumulation(two):
    result = two["own_wrapper"][0]
    assert result["exchanges"] == result["iteration"] == 4
    assert_weights(result, two["accumulated"][0], 1e-6)


def test_ranks_share_weights_and_buffers_but_not_dropout_masks(two):
    first, second = two["noisy"]
    assert_weights(first, second)
    assert not torch.equal(first["mask"], second["mask"])


def test_one_ranks_key_is_logged_and_its_stop_is_everyones(two):
    first, second = two["one_rank_only"]
    assert first["iteration"] == second["iteration"] == 6  # a step after rank 1 asked
    assert (first["log"][0]["rank0"], first["log"][0]["rank1"]) == (7.0, 7.0)
    saved = (two["folder"] / "one_rank_only/checkpoints").iterdir()
    assert [path.name for path in saved] == ["checkpoint-00000006.safetensors"]


def test_the_same_data_on_every_rank_draws_one_warning(two):
    first, second = two["same_data"]
    counts = {name: len(messages) for name, messages in first.items()}
    assert counts == {"shuffled": 1, "in order": 1, "list": 1, "by hand": 0, "sampler": 0}
    assert "DistributedSampler" in first["shuffled"][0]
    assert not any(second.values())


def test_a_sampler_that_must_go_on_padding_draws_one_warning(two):
    [message], others = two["shared_sampler"]
    assert "count twice" in message and not others


def test_unequal_numbers_of_batches_are_an_error_and_no_hang(two):
    assert all("the ranks have [2, 3] batches" in message for message in two["unequal_lengths"])


def test_three_ranks_resume_exactly_though_the_order_of_a_sum_matters(three):
    whole, broken = three["resumed"][0]
    assert_weights(whole, broken)
    assert whole["log"] == broken["log"]


EXITING = """
import sys, time
import numpy as np, torch, treadle_torch

torch.distributed.init_process_group("gloo")
world = treadle_torch.join()
sys.setswitchinterval(60)  # so that gloo's thread is still waiting for the GIL at the exit
world.barrier()
time.sleep(0.1 * world.rank)
world._start_sum(np.ones(2))
end = time.monotonic() + 0.3
while time.monotonic() < end:
    pass
print("done")
"""


def test_a_process_group_that_the_user_made_does_not_abort_the_exit(tmp_path):
    (tmp_path / "exiting.py").write_text(EXITING)
    assert torchrun(2, tmp_path / "exiting.py").count("done") == 2


def test_torchrun_restarts_after_a_kill_and_an_error_and_ends_as_if_unbroken(two, tmp_path):
    config = tmp_path / "train.toml"
    config.write_text(torch_ranks.CONFIG)
    whole, broken = two["folder"] / "unbroken", tmp_path / "broken"
    command = ["-m", "treadle", "run", config, "--out", broken, "--set", "plugins.sabotage.on=true"]

    output = torchrun(2, "--max-restarts=2", *command)
    assert output.count("finished at iteration 20") == 1
    assert "Warning" not in output
    assert "RuntimeError: sabotage" in output
    assert all(f"checkpoint-{step:08}" in output for step in (6, 12)), output

    logs = [[row | {"elapsed": 0} for row in treadle.read_log(out)] for out in (whole, broken)]
    assert logs[0] == logs[1]
    files = [max(out.rglob("*model*.safetensors")) for out in (whole, broken)]
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)
