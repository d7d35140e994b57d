"""torchrun on two network namespaces, which stand for two machines with one file system."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from jobs import VARIABLES, configure, outcome, saved, until
from namespaces import ip, on, two_machines

WATCHDOG = '[plugins.watchdog]\ntimeout = "30 seconds"\n'


@contextmanager
def nodes(machines, folder, *changes):
    """A torchrun of one rank on each machine, and a function that gives what they have said."""
    first = next(iter(machines.values()))
    variables = os.environ | VARIABLES | {"GLOO_SOCKET_IFNAME": "cable"}
    with ExitStack() as stack:
        said, launched = stack.enter_context((folder / "said").open("w")), []
        for rank, (name, address) in enumerate(machines.items()):
            command = ["torchrun", "--nnodes=2", f"--node-rank={rank}", f"--local-addr={address}"]
            command += [f"--master-addr={first}", "-m", "treadle", "run", "train.toml", *changes]
            options = {"cwd": folder, "env": variables, "stdout": said, "stderr": said}
            launched.append(stack.enter_context(subprocess.Popen(on(name, *command), **options)))
            stack.callback(launched[-1].kill)
        yield launched, (folder / "said").read_text


def finish(machines, folder, *changes):
    with nodes(machines, folder, *changes) as (launched, said):
        assert [node.wait(400) for node in launched] == [0, 0], said()
        return said()


def test_a_job_outlives_a_cut_link_and_a_sigterm_that_kills_its_workers(tmp_path):
    whole, broken = (
        configure(tmp_path / name, "on_torch", WATCHDOG, '"10 iterations"') for name in "ab"
    )
    changes, patient = ["--set=experiment.workers=1"], "--set=plugins.watchdog=false"
    with two_machines() as machines:
        (broken / "hold").touch()
        with nodes(machines, broken, *changes) as (launched, said):
            until((broken / "held").exists, said)
            ip("-n", next(iter(machines)), "link", "set", "cable", "down")
            assert [node.wait(400) for node in launched] == [1, 1], said()
        for rank in range(2):
            assert f"no iteration has completed in 30 seconds; rank {rank} is" in said()
        assert "the network" in said() and saved(broken) == [10]
        ip("-n", next(iter(machines)), "link", "set", "cable", "up")

        # Rank 1's data is the slower, so the signal finds it reading, and rank 0 with its batch.
        (broken / "hold").rename(broken / "slow")
        with nodes(machines, broken, *changes, patient) as (launched, said):
            log = broken / "result/log.jsonl"
            until(lambda: "resuming" in said() and '"iteration": 16' in log.read_text(), said)
            launched[1].terminate()
            launched[0].wait(400)
            assert launched[1].wait(400) and "stopped (SIGTERM)" in said(), said()
        assert saved(broken)[-1] >= 16

        (broken / "slow").unlink()
        assert f"resuming at iteration {saved(broken)[-1]}" in finish(
            machines, broken, *changes, patient
        )
        finish(machines, whole, *changes, patient)
    assert outcome(broken) == outcome(whole)
