"""Which job runs when. All decisions follow from the scores, so a resume repeats them."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator

from treadle import ConfigError, TreadleError
from treadle_sweep._display import Progress
from treadle_sweep._job import END, Job, load
from treadle_sweep._launchers import Local, Slurm
from treadle_sweep._plan import Plan
from treadle_sweep._record import Record
from treadle_sweep._trials import Trial

_logger = logging.getLogger("treadle")
_TICK = 0.05
_SAME_FOR_ALL_SEEDS = (
    "every seed of this trial logged exactly the same values, so the seed seems to have no effect. "
    "If your code sets a fixed seed, remove that."
)


class Sweep:
    def __init__(self, plan: Plan, record: Record, launcher: Local | Slurm) -> None:
        self._plan, self._record, self._launcher = plan, record, launcher
        self._progress = Progress(plan)
        self._trials: list[Trial] = []
        self._goal_seen = record.checked

    def run(self) -> list[Trial]:
        plan = self._plan
        if not self._record.checked:
            self._check()
        grid = [] if plan.trials else [Trial(plan, self._record.number(v), v) for v in plan.grid()]
        self._record.save()
        coming = self._searched(plan.trials) if plan.trials else iter(grid)
        count = plan.trials or len(grid)
        for stage, until in enumerate([*plan.halving, END]):
            self._progress.begin(count, until)
            entered = self._stage(coming, stage, until)
            best = sorted((t for t in entered if t.ranked), key=lambda t: (t.cost, t.number))
            if not (promoted := best[: math.ceil(len(entered) / 3)]):
                break
            coming, count = iter(promoted), len(promoted)
        return self._trials

    def _check(self) -> None:
        """In a job like any other, since the config may need a GPU that this machine lacks."""
        plan = self._plan
        checks = [plan.sets(values, plan.seeds[0]) for values in plan.corners()]
        job = plan.job(".check", [], goal=plan.goal, checks=checks)
        self._progress.say("Checking the config and the goal")
        self._start(job)
        while not self._launcher.ended():
            time.sleep(_TICK)
        ending = load(job.ending)
        if "refused" in ending:
            raise ConfigError(f"{plan.path}: {ending['refused']}")
        if "logged" not in ending:
            _logger.warning("the test run failed, so the trials may fail too: see %s", job.output)
        elif plan.goal not in ending["logged"]:
            error = ConfigError.unknown("key", plan.goal, ending["logged"])
            _logger.warning("the goal was not logged in the test run, but may be later: %s", error)
        else:
            self._goal_seen = self._record.checked = True

    def _searched(self, count: int) -> Iterator[Trial | None]:
        """None, while the next trial has to wait for a score.

        Each is chosen from a fixed number of earlier trials, not from those that happen to be done.
        """
        from treadle_sweep import _search  # Optuna takes a while to import

        plan, record, trials = self._plan, self._record, self._trials
        search, told = _search.Search(plan), 0
        earlier = list(filter(search.holds, record.trials))
        at_once = math.ceil(plan.jobs / len(plan.seeds))
        for place in range(count):
            values = earlier[place] if place < len(earlier) else None
            while values is None and place >= _search.RANDOM and told <= place - at_once:
                while not trials[told].done:
                    yield None
                search.tell(trials[told].values, trials[told].cost)
                told += 1
            if (values := values or search.ask([each.values for each in trials])) is None:
                _logger.warning(
                    "the search ends after %d trials: no untried values were found", place
                )
                return
            trial = Trial(plan, record.number(values), values)
            if place >= len(earlier):
                record.save()
            yield trial

    def _stage(self, coming: Iterator[Trial | None], stage: int, until: str) -> list[Trial]:
        entered: list[Trial] = []
        waiting: deque[tuple[Trial, Job]] = deque()
        running: dict[str, tuple[Trial, Job]] = {}
        more = True
        while more or waiting or running:
            while len(running) < self._plan.jobs and (more or waiting):
                if waiting:
                    trial, job = waiting.popleft()
                    if job.has_work() or not self._collect(trial, job, new=False):
                        self._start(job)
                        running[job.name] = trial, job
                elif isinstance(new := next(coming, False), Trial):
                    entered.append(new)
                    self._trials += [new] * (stage == 0)
                    waiting += ((new, job) for job in new.send(stage, until))
                else:
                    more = new is None
                    break
            self._progress.show([job for _, job in running.values()])
            time.sleep(_TICK if running else 0)
            for name, how in self._launcher.ended().items():
                trial, job = running.pop(name)
                ending = load(job.ending)
                for text in ending.get("warnings", ()):
                    self._progress.warn(job, text)
                if self._collect(trial, job, new=True):
                    continue
                if ending.get("again"):
                    self._progress.say(f"{name} ran out of time, and resumes in a new job")
                    waiting.appendleft((trial, job))
                else:
                    trial.errors[name] = ending.get("error", how)
                    self._progress.report(trial, job, new=True)
        self._progress.show([])
        return entered

    def _start(self, job: Job) -> None:
        job.ending.parent.mkdir(parents=True, exist_ok=True)
        self._launcher.start(job)

    def _collect(self, trial: Trial, job: Job, new: bool) -> bool:
        """Take the run's score, if it has come that far."""
        if (row := job.row()) is None:
            return False
        if (goal := self._plan.goal) in row:
            trial.rows[job.name], self._goal_seen = row, True
            if trial.ignores_seed:
                self._progress.warn(job, _SAME_FOR_ALL_SEEDS)
        elif self._goal_seen and job.until != END:
            trial.errors[job.name] = (
                f"{goal} was not logged by {job.until} (iteration {row['iteration']}). Log it "
                "sooner or make the first point of halving later, and use another out."
            )
        else:
            error = f"no score by iteration {row['iteration']}: "
            error += str(ConfigError.unknown("key", goal, row))
            if not self._goal_seen:  # all the others would be trained for nothing
                raise TreadleError(f"{self._plan.path}: goal: {job.name} has {error}")
            trial.errors[job.name] = error
        self._progress.report(trial, job, new)
        return True
