"""examples/slurm/job.sh on a real SLURM of one node, in a namespace that has only a loopback."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from jobs import VARIABLES, configure, outcome, saved, until
from namespaces import machine, on

SCRIPT = Path(__file__).parents[2] / "examples/slurm/job.sh"
CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=120
NodeName={host} NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
"""
RUN = ["treadle", "run", "train.toml"]
#: For each kind of job: its factory, more of its config, sbatch's options, and srun's arguments.
KINDS = {
    "mpi": ("on_numpy", "[plugins.mpi]\n", ["--ntasks=2"], ["--mpi=pmi2", *RUN]),
    "torchrun": (
        "on_torch",
        "",
        ["--cpus-per-task=2"],
        ["torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", "-m", *RUN],
    ),
    "alone": ("on_numpy", "", [], RUN),
    "unjoined": ("on_numpy", "", ["--ntasks=2"], RUN),
}


class Job:
    def __init__(self, slurm, folder, kind, hold=False):
        factory, more, options, command = KINDS[kind]
        self.slurm, self.folder = slurm, configure(folder, factory, more)
        if hold:
            (folder / "hold").touch()
        with_port = "--export=ALL,PET_RDZV_ENDPOINT=127.0.0.1:0"
        options = [*options, with_port, "--parsable", f"--chdir={folder}", "--output=said"]
        self.id = slurm("sbatch", *options, SCRIPT, *command).strip()

    def __getitem__(self, field):
        shown = self.slurm("scontrol", "--oneliner", "show", "job", self.id)
        return shown.partition(f" {field}=")[2].split()[0]

    def said(self):
        return "".join(path.read_text() for path in self.folder.glob("said"))

    def until(self, condition):
        until(lambda: condition() or self.ended(), lambda: (self["JobState"], self.said()))
        assert condition(), self.said()

    def ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def limit(self, minutes):
        self.slurm("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")


@pytest.fixture(scope="module")
def slurm():
    """A function that runs one of SLURM's commands, and returns its output."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path is short
        home.chmod(0o755)
        (home / "slurm.conf").write_text(
            CONF.format(home=home, host=socket.gethostname().split(".")[0])
        )
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used or looked for
        (home / "spool").mkdir()
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        variables = os.environ | VARIABLES | {"SLURM_CONF": f"{home}/slurm.conf"}
        variables["GLOO_SOCKET_IFNAME"] = "lo"
        log = stack.enter_context((home / "log").open("w"))
        daemons = stack.enter_context(ExitStack())  # waited for once the namespace has killed them
        node = stack.enter_context(machine())

        def start(*command):
            process = subprocess.Popen(on(node, *command), env=variables, stdout=log, stderr=log)
            daemons.enter_context(process)

        def call(*command):
            return subprocess.check_output(on(node, *command), env=variables, text=True)

        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists, (home / "log").read_text, 60)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: call("sinfo", "-ho", "%t") == "idle\n", (home / "log").read_text, 60)
        yield call


def test_a_job_saves_at_its_time_limit_is_requeued_and_ends_as_if_unbroken(slurm, tmp_path):
    jobs = {kind: Job(slurm, tmp_path / kind, kind, hold=True) for kind in ("mpi", "torchrun")}
    for job in jobs.values():
        job.until((job.folder / "held").exists)
    for job in jobs.values():
        job.limit(3)  # which is within the script's 180 seconds. SLURM looks every 30.
    unbroken = {kind: Job(slurm, tmp_path / f"whole-{kind}", kind) for kind in jobs}
    for job in jobs.values():
        job.until(lambda job=job: job["Restarts"] == "1")
        job.limit(240)
        (job.folder / "hold").unlink()
    for kind, job in jobs.items():
        job.until(job.ended)
        assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), job.said()
        stop, end = saved(job.folder)
        assert 12 <= stop < end == 60 and f"resuming at iteration {stop}" in job.said()
        unbroken[kind].until(unbroken[kind].ended)
        assert outcome(job.folder) == outcome(unbroken[kind].folder)


def test_scancel_saves_and_ends_a_job_for_good(slurm, tmp_path):
    jobs = [Job(slurm, tmp_path / kind, kind, hold=True) for kind in ("alone", "mpi")]
    for job in jobs:
        job.until((job.folder / "held").exists)
        slurm("scancel", job.id)
    for job in jobs:
        job.until(job.ended)
        assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")
        assert len(saved(job.folder)) == 1 and "stopped (SIGTERM)" in job.said(), job.said()
    assert slurm("squeue", "--noheader") == ""


def test_tasks_that_nothing_joins_fail_the_job_and_train_nothing(slurm, tmp_path):
    job = Job(slurm, tmp_path, "unjoined")
    job.until(job.ended)
    assert (job["JobState"], job["ExitCode"]) == ("FAILED", "2:0")
    assert job.said().count("nothing joins them") == 2 and not (tmp_path / "result").exists()
