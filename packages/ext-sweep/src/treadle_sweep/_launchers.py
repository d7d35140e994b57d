"""Where jobs run: as processes here, or on SLURM."""

import hashlib
import logging
import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

from treadle import ConfigError
from treadle_sweep._job import Job
from treadle_sweep._plan import Plan


class Local:
    def __init__(self, plan: Plan) -> None:
        self._home = plan.home
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, job: Job) -> None:
        job.ending.unlink(missing_ok=True)
        with job.output.open("ab") as output:
            # In a session of its own, it hears of a Ctrl-C only once: through the pipe.
            self._processes[job.name] = subprocess.Popen(
                [*job.command(), "--tied"],
                cwd=self._home,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def ended(self) -> dict[str, str]:
        """The jobs that have ended since the last call, each with what is known of how."""
        found = {}
        for name, process in list(self._processes.items()):
            if (code := process.poll()) is not None:
                self._processes.pop(name).communicate()
                killed = code < 0 and f"killed by signal {-code} ({signal.strsignal(-code)})"
                found[name] = killed or f"exited with code {code}"
        return found

    def stop(self) -> None:
        """Let the runs save. An interrupt meanwhile kills them."""
        try:
            for process in self._processes.values():
                assert process.stdin is not None
                process.stdin.close()
            for process in self._processes.values():
                process.wait()
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()


class Slurm:
    """A job's name says what it does, so a new sweep finds those that a killed one left."""

    def __init__(self, plan: Plan) -> None:
        try:
            import submitit
        except ModuleNotFoundError:
            raise ConfigError(
                '[slurm] needs submitit: pip install "./packages/ext-sweep[slurm]"'
            ) from None
        self._executor, self._failure = submitit.SlurmExecutor, submitit.core.utils.FailedJobError
        self._options = dict(plan.slurm or {}) | {"chdir": str(plan.home)}
        self._prefix = self._options.pop("job_name", "treadle")
        self._names: dict[str, str] = {}
        self._began = self._asked = time.monotonic()
        try:
            self._queued = self._queue()
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", None) or error
            raise ConfigError(f"[slurm] needs SLURM, and squeue failed: {why}") from None

    def _queue(self) -> set[str]:
        command = ["squeue", "--me", "--all", "--noheader", "--format=%j"]
        variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        return set(done.stdout.splitlines())

    def start(self, job: Job) -> None:
        command = job.command()
        digest = hashlib.sha256(command[-1].encode()).hexdigest()[:12]
        name = f"{self._prefix}-{job.name.lstrip('.')}-{digest}"
        if name not in self._queued:
            job.ending.unlink(missing_ok=True)
            executor: Any = self._executor(job.output.with_name("slurm"))
            executor.update_parameters(
                job_name=name,
                time=None,  # the partition's own, and not submitit's five minutes
                wckey=None,
                stderr_to_stdout=True,
                additional_parameters=self._options,
            )
            try:
                # The worker replaces submitit's process, so that it gets SLURM's signals itself.
                executor.submit(os.execv, command[0], command)
            except self._failure as error:
                raise ConfigError(f"sbatch refused the job: {error}") from None
        self._names[job.name], self._began = name, time.monotonic()

    def ended(self) -> dict[str, str]:
        # Asked of squeue, since submitit asks sacct, which needs an accounting database.
        now = time.monotonic()
        if now - self._asked < min(max((now - self._began) / 10, 1), 30):
            return {}
        self._asked = now
        try:
            self._queued = self._queue()
        except subprocess.CalledProcessError as error:
            logging.getLogger("treadle").warning("squeue failed: %s", error.stderr.strip())
            return {}
        gone = [run for run, name in self._names.items() if name not in self._queued]
        return {run: f"its job {self._names.pop(run)} ended without a result" for run in gone}

    def stop(self) -> None:
        for name in self._names.values():
            with suppress(OSError):
                subprocess.run(["scancel", f"--user={os.getuid()}", f"--name={name}"], check=False)
