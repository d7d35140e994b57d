"""`mlflow` and `wandb`: start a sender with the run, and tell it when the run ends.

The sender is a process of its own that follows the log's file. So the loop has no hook of ours to
call, and a client's threads, signal handlers and random draws cannot touch the training.
"""

import importlib.util
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Literal

from treadle import ConfigError, Duration, Trainer, TreadleError, TreadleWarning, hookimpl
from treadle_tracking._job import Job, without_passwords

_logger = logging.getLogger("treadle")
_AFTER_A_SIGNAL = 10.0  # seconds: a scheduler's kill is on its way


class _Tracker:
    #: It acts outside `out`, so commands that only repeat a run leave it off.
    external = True
    observer = True
    _service: str  # also the name of its client's module, and of our extra
    _needs: Mapping[str, str]  # modules, and what installs each

    def __init__(
        self, name: str | None, keys: str | Sequence[str], diff: bool, wait: str, **options: Any
    ) -> None:
        self._keys = [keys] if isinstance(keys, str) else list(keys)
        if not (self._keys and all(isinstance(glob, str) and glob for glob in self._keys)):
            raise ConfigError(f'keys must be one or more globs, such as ["main/*"], not {keys!r}')
        if (duration := Duration.parse(wait)).unit != "second":
            raise ConfigError(f'wait must be a time, such as "1 minute", not {wait!r}')
        self._name, self._diff, self._options = name, diff, options
        self._wait, self._failed = float(duration.amount), False
        self._sender: _Process | None = None

    @hookimpl
    def setup(self) -> None:
        self._failed = False
        for module, package in self._needs.items():
            # A run leaves a folder called wandb, which Python would take for an empty package.
            if (spec := importlib.util.find_spec(module)) is None or spec.origin is None:
                extra = f'"packages/ext-tracking[{self._service}]"'
                raise ConfigError(
                    f"{package} is needed and is not installed. Run: pip install {package} "
                    f"(or, in a checkout: pip install packages/core {extra})"
                )

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if trainer.world.rank:
            return
        out = trainer.out.resolve()
        job = Job(
            service=self._service,
            plugin=re.sub(r"[^\w-]", "_", trainer.name_of(self)),
            out=str(out),
            run=trainer.log.run_id,
            name=self._name or f"{out.parent.name}/{out.name}",
            settings=json.loads(without_passwords(json.dumps(trainer.settings, default=str))),
            origin=time.time() - trainer.elapsed,
            keys=self._keys,
            diff=self._diff,
            options=self._options,
            parent=os.getpid(),
        )
        try:
            job.begin()
            self._sender = _Process(job)
        except OSError as error:
            raise TreadleError(f"cannot start the sender for {job.plugin}: {error}") from error

    @hookimpl
    def on_error(self) -> None:
        self._failed = True

    @hookimpl
    def finalize(self, trainer: Trainer) -> None:
        sender, self._sender = self._sender, None
        if sender is None:
            return
        sender.job.end()
        status = "KILLED" if trainer.stop_signal else "FAILED" if self._failed else "FINISHED"
        wait = min(self._wait, _AFTER_A_SIGNAL) if trainer.stop_signal else self._wait
        if why := sender.finish(status, wait):
            warnings.warn(
                f"{trainer.name_of(self)} is not up to date: {why}. The log in {trainer.out} is "
                "complete. Run the same command again to send the rest.",
                TreadleWarning,
                stacklevel=1,
            )
        if trainer.is_last:
            for glob in sender.job.unmatched(trainer.log.last):
                error = ConfigError.unknown("key", glob, trainer.log.last)
                message = f"plugin {trainer.name_of(self)!r} never saw a key: {error}"
                warnings.warn(message, TreadleWarning, stacklevel=1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sender": None}


class _Process:
    """A sender, with a thread that shows what it says. Each line is [kind, text]."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._start()

    def _start(self) -> None:
        self._trouble: str | None = "the tracker did not answer in time"
        self._ending = False
        with (self.job.scratch / "sender.log").open("ab") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "treadle_tracking._sender"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the run, which then tells the sender
            )
        self._listener = threading.Thread(target=self._listen, name=self.job.plugin, daemon=True)
        self._told = threading.Event()
        self._listener.start()

    def _tell(self, value: Any) -> None:
        with suppress(OSError, ValueError):  # it has died, which `_listen` reports
            assert self._process.stdin is not None
            self._process.stdin.write(f"{json.dumps(value)}\n".encode())
            self._process.stdin.flush()

    def _listen(self) -> None:
        self._tell(asdict(self.job))  # here, as a long config fills the pipe
        self._told.set()
        assert self._process.stdout is not None
        for line in self._process.stdout:
            kind, text = json.loads(line)
            if kind == "trouble":
                self._trouble = text
            else:
                _logger.log(logging.WARNING if kind == "warning" else logging.INFO, "%s", text)
        if not self._ending:
            _logger.warning("%s, and will be started again when the run ends", self._died())

    def _died(self) -> str:
        return f"the sender for {self.job.plugin} died (see {self.job.scratch / 'sender.log'})"

    def finish(self, status: str, seconds: float) -> str | None:
        """Wait until all is sent. If it is not, return the reason."""
        if self._process.poll() is not None:
            self._stop()
            self._start()
        self._ending = True
        try:
            if self._told.wait(seconds):
                self._tell(status)
            self._listener.join(min(seconds, 5))
            if self._listener.is_alive() and seconds > 5:
                _logger.warning("waiting up to %.0f seconds for %s", seconds, self.job.plugin)
                self._listener.join(seconds - 5)
            crashed = not self._listener.is_alive() and self._process.wait() != 0
        finally:
            self._stop()
        return self._died() if crashed else self._trouble

    def _stop(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()
            self._listener.join()


class MLflow(_Tracker):
    """Send the config, the log and its attachments to MLflow.

    A run stays one MLflow run across resumes, and training never waits for the server.
    Credentials come from MLflow's environment variables.

    Args:
        uri: The tracking server or database. By default, MLflow chooses it, for example from
            `MLFLOW_TRACKING_URI`.
        experiment: The experiment's name. It is created if it does not exist. The default is
            `MLFLOW_EXPERIMENT_NAME`, or else "Default".
        name: The run's name. The default is the last two parts of `out`.
        tags: The run's tags, as a table of names and values.
        keys: Which log keys to send, as globs. A glob that starts with "!" excludes keys.
        diff: Also send the uncommitted changes that the `provenance` plugin records.
        wait: How long the end of the run waits for the last rows to be sent, at most. After a stop
            signal, the limit is 10 seconds.

    Attributes:
        external: True, so `treadle verify` and `treadle replay` turn the plugin off.
        observer: True, because the plugin does not change training.

    Example:
        >>> trainer = tiny_trainer(plugins=[MLflow("http://127.0.0.1:5000", "digits")])
        >>> trainer.run()  # doctest: +SKIP
    """

    _service, _needs = "mlflow", {"mlflow": "mlflow-skinny"}

    def __init__(
        self,
        uri: str | None = None,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        keys: str | Sequence[str] = "*",
        diff: bool = False,
        wait: str = "1 minute",
    ) -> None:
        if uri is not None and re.fullmatch(r"[\w.-]+:\d+(/.*)?", uri):  # MLflow sees a scheme
            raise ConfigError(f'uri needs its scheme, as in "http://{uri}"')
        if experiment is not None and not 0 < len(experiment) <= 500:
            raise ConfigError("an MLflow experiment's name must have 1 to 500 characters")
        super().__init__(
            name, keys, diff, wait, uri=uri, experiment=experiment, tags=dict(tags or {})
        )

    @hookimpl
    def setup(self) -> None:
        super().setup()
        default = "mlruns" if os.path.isdir("mlruns") else "sqlite:///mlflow.db"  # as in MLflow
        uri = self._options["uri"] or os.environ.get("MLFLOW_TRACKING_URI") or default
        if uri.startswith("sqlite:") and not importlib.util.find_spec("alembic"):
            raise ConfigError(
                f"mlflow-skinny cannot open {uri}. Set uri to a server, or run: pip install mlflow"
            )


class WandB(_Tracker):
    """Send the config, the log and its attachments to Weights & Biases (W&B).

    A run stays one W&B run across resumes, and training never waits for the service. The API key
    comes from `wandb login` or `WANDB_API_KEY`.

    Args:
        project: The project's name. By default, W&B chooses it, for example from `WANDB_PROJECT`.
        entity: The team or user that owns the project.
        name: The run's name. The default is the last two parts of `out`.
        group: A name that groups this run with others.
        tags: The run's tags, as a list.
        mode: "offline" writes to `<out>/wandb`, for you to upload later with `wandb sync`. The
            default is `WANDB_MODE`, or else "online".
        keys: Which log keys to send, as globs. A glob that starts with "!" excludes keys.
        diff: Also send the uncommitted changes that the `provenance` plugin records.
        wait: How long the end of the run waits for the last rows to be sent, at most. After a stop
            signal, the limit is 10 seconds.

    Attributes:
        external: True, so `treadle verify` and `treadle replay` turn the plugin off.
        observer: True, because the plugin does not change training.

    Example:
        >>> trainer = tiny_trainer(plugins=[WandB("digits", tags=["baseline"])])
        >>> trainer.run()  # doctest: +SKIP
    """

    _service, _needs = "wandb", {"wandb": "wandb", "PIL": "pillow"}

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
        keys: str | Sequence[str] = "*",
        diff: bool = False,
        wait: str = "1 minute",
    ) -> None:
        if project is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", project):
            raise ConfigError(
                f"project must have 1 to 128 characters, and none of /\\#?%:, not {project!r}"
            )
        if isinstance(tags, str) or not all(0 < len(tag) <= 64 for tag in tags):
            raise ConfigError(f"tags must be a list, each of 1 to 64 characters, not {tags!r}")
        if mode not in (None, "online", "offline"):
            raise ConfigError.unknown("mode", mode, ("online", "offline"))
        options = {"project": project, "entity": entity, "group": group, "mode": mode}
        super().__init__(name, keys, diff, wait, tags=list(tags), **options)
