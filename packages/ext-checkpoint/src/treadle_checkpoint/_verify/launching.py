"""Running a job in fresh processes, one for each rank."""

import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import treadle
from treadle import ConfigError
from treadle_checkpoint._verify.jobs import Job, Trace, trace_of

_MPI = {"PMI_SIZE": "PMI_RANK", "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK"}
_OF_MPI = ("PMI_", "PMIX_", "OMPI_", "PRTE_", "HYDI_", "MPI_LOCAL")
_MAX_LINES = 30


class Launcher:
    """Under a launcher, one process starts all the ranks of each job, and the others leave.

    The ranks then share a temporary folder, and a kill does not end the launcher's own job.
    """

    def __init__(self) -> None:
        get = os.environ.get
        self._mpi = next((name for name in _MPI if get(name, "1") not in ("", "1")), None)
        if self._mpi:
            self.ranks = self.all_ranks = int(os.environ[self._mpi])
            self.leads = get(_MPI[self._mpi]) == "0"
        else:
            self.all_ranks = int(get("WORLD_SIZE") or 1)
            self.ranks = int(get("LOCAL_WORLD_SIZE") or self.all_ranks)
            self.leads = self.ranks == 1 or (get("LOCAL_RANK") or get("RANK", "0")) == "0"

    def run(self, job: Job, path: Path) -> Trace:
        """Write the job to `path`, beside which its processes leave their traces."""
        path.write_text(json.dumps([sys.path, dataclasses.asdict(job)]))
        command = [sys.executable, "-P", "-m", f"{__package__}.trial", str(path)]
        with ExitStack() as stack:
            output = stack.enter_context(path.with_suffix(".txt").open("a+", errors="replace"))
            processes = []
            for start, environment in self._commands():
                process = subprocess.Popen(
                    [*start, *command],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                stack.callback(_end, process)
                processes.append(process)
            # Once one has failed, the others may wait for it for ever.
            while None in (codes := [each.poll() for each in processes]) and not any(codes):
                time.sleep(0.02)
            output.seek(0)
            printed = output.read()
        trace = Trace()
        for rank in range(self.ranks):
            with suppress(FileNotFoundError):
                trace.add(rank, trace_of(path, rank).read_text().split("\n")[:-1])
        if not trace.said["done"] or (any(codes) and not job.killed):
            lines = printed.splitlines()[-_MAX_LINES:] or [
                f"It ended with {next(filter(None, codes), 0)}."
            ]
            trace.error = "\n".join(trace.said["refused"][:1] or lines)
        elif job.last is not None:
            trace.log = list(treadle.read_log(job.out))
        return trace

    def _commands(self) -> list[tuple[list[str], dict[str, str]]]:
        if self._mpi:
            path = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
            if not (mpiexec := shutil.which("mpiexec", path=path)):
                raise ConfigError("verify starts its runs with mpiexec, which is not on the PATH")
            clean = {k: v for k, v in os.environ.items() if not k.startswith(_OF_MPI)}
            clean |= {k: v for k, v in os.environ.items() if k.startswith("OMPI_ALLOW")}
            return [([mpiexec, "-n", str(self.ranks)], clean)]
        if "WORLD_SIZE" not in os.environ:
            return [([], dict(os.environ))]
        # A store of their own: torchrun's would still hold the addresses of the last job's ranks.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        meeting |= {"TORCHELASTIC_USE_AGENT_STORE": "False", "WORLD_SIZE": str(self.ranks)}
        own = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(self.ranks))
        return [([], os.environ | meeting | each) for each in own]


def rank() -> int:
    """Of a process that `run` has started. It is known before the ranks have joined."""
    several = (name for size, name in _MPI.items() if os.environ.get(size, "1") not in ("", "1"))
    return int(os.environ.get(next(several, "RANK"), 0)) if Launcher().ranks > 1 else 0


def _end(process: subprocess.Popen[bytes]) -> None:
    """Its whole group, as a killed process leaves its data loader's workers behind."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
