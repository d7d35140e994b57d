"""What the terminal shows: progress, and the ranking."""

import math
import os
import re
import shlex
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from treadle import printable
from treadle_sweep._job import END, Job
from treadle_sweep._plan import Plan
from treadle_sweep._trials import Trial


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _headings(plan: Plan) -> list[str]:
    """Each varied key's last part, unless another has the same."""
    ends = [key.rpartition(".")[2] for key in plan.vary]
    return [end if ends.count(end) == 1 else key for key, end in zip(plan.vary, ends, strict=True)]


class Progress:
    """A line for each run that ends. On a terminal, a last line follows those under way."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._live = plan, sys.stdout.isatty()
        self._done = self._total = self._earlier = 0
        self._shown = 0.0
        self._warned: set[str] = set()

    def say(self, line: str) -> None:
        self._write(f"{printable(line)}\n")

    def _write(self, text: str) -> None:
        self._shown = 0.0
        with suppress(OSError):  # a lost terminal must not end the sweep
            print("\r\x1b[K" * self._live + text, end="", flush=True)

    def warn(self, job: Job, text: str) -> None:
        """Once for each kind of warning, since every run tends to give the same ones."""
        if (kind := re.sub(r"\d+", "", text)) not in self._warned:
            self._warned.add(kind)
            self.say(f"warning from {job.name}: {text}")

    def begin(self, trials: int, until: str) -> None:
        seeds = len(self._plan.seeds)
        self._done, self._total = 0, trials * seeds
        point = "the end" if until == END else until
        self.say(f"Training {_count(trials, 'trial')} with {_count(seeds, 'seed')} to {point}")

    def report(self, trial: Trial, job: Job, new: bool) -> None:
        self._done += 1
        self._earlier += not new
        if new:
            pairs = zip(_headings(self._plan), map(trial.values.get, self._plan.vary), strict=True)
            values = " ".join(f"{key}={value}" for key, value in pairs)
            error = trial.errors.get(job.name)
            result = f"failed: {error[:200]}" if error else f"{trial.scores[job.name]:#.4g}"
            self.say(f"[{self._done}/{self._total}] {job.name}  {values}  {result}")

    def show(self, running: Sequence[Job]) -> None:
        if self._earlier:
            self.say(f"[{self._done}/{self._total}] {_count(self._earlier, 'run')} done earlier")
            self._earlier = 0
        if self._live and running and time.monotonic() - self._shown > 0.5:
            places = ", ".join(f"{job.name} {_place(job)}" for job in running[:8])
            line = f"[{self._done}/{self._total}] {len(running)} running: {places}"
            self._write(line[: shutil.get_terminal_size().columns - 1] + "\r")
            self._shown = time.monotonic()


def _place(job: Job) -> str:
    with suppress(OSError, IndexError), open(Path(job.folder, "log.jsonl"), "rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - 2**16, 0))
        iterations = re.findall(rb'(?m)^\{"iteration": (\d+)', log.read())
        return f"at {int(iterations[-1]):,}"
    return "starting"


def summary(plan: Plan, trials: Sequence[Trial]) -> Iterator[str]:
    """Trials that went further rank higher: scores at different points do not compare."""
    trials = sorted(trials, key=lambda t: (not t.ranked, -t.stage, t.cost, t.number))
    rows = [["rank", "trial", *_headings(plan), plan.goal, "iterations", ""]]
    for rank, trial in enumerate(trials, 1):
        values = [printable(trial.values[key]) for key in plan.vary]
        rows.append([str(rank) * trial.ranked, f"{trial.number:03d}", *values, *_result(trial)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    for name, error in (each for trial in trials for each in sorted(trial.errors.items())):
        yield from ("", f"{name} failed: {error[:1000]}", f"  See {plan.out / name / 'output.txt'}")
    if (best := trials[0]).ranked and best.stage == len(plan.halving):
        name = best.name(plan.seeds[0])
        yield ""
        yield f"To reproduce the best trial's run {name}, which scored {best.scores[name]:#.4g}:"
        yield f"  {_command(plan, best)}"


def _result(trial: Trial) -> list[str]:
    plan, scores = trial.plan, list(trial.scores.values())
    if trial.errors:
        return ["", "", f"{len(trial.errors)} of {_count(len(plan.seeds), 'run')} failed"]
    lengths = [row["iteration"] for row in trial.rows.values()]
    iterations = " to ".join(dict.fromkeys(f"{end(lengths):,}" for end in (min, max)))
    if not trial.ranked:
        return ["not finite", iterations, ""]
    spread = f" ± {_deviation(scores):.3g}" if scores[1:] else ""
    note = f"stopped at {plan.halving[trial.stage]}" if plan.halving[trial.stage :] else ""
    return [f"{trial.mean:#.4g}{spread}", iterations, note]


def _deviation(scores: Sequence[float]) -> float:
    """To the digits that are shown of the scores."""
    size = max(map(abs, scores)) or 1
    return round(statistics.stdev(scores), 3 - math.floor(math.log10(size)))


def _command(plan: Plan, trial: Trial) -> str:
    sets = plan.sets(trial.values, plan.seeds[0])
    sets += [f"plugins.{name}=false" for name in plan.mirrors()]
    out = Path(f"{plan.out.resolve()}-again", trial.name(plan.seeds[0]))
    home = plan.home.resolve()
    config, folder = (
        str(each.relative_to(home) if each.is_relative_to(home) else each)
        for each in (plan.config.parent.resolve() / plan.config.name, out)
    )
    words = ["treadle", "run", config, *(w for s in sets for w in ("--set", s)), "--out", folder]
    return f"cd {shlex.quote(str(home))} && " * (home != Path.cwd()) + shlex.join(words)
