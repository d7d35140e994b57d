"""The plan of the runs, and the verdicts."""

import dataclasses
import itertools
import shutil
import signal
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from treadle import ConfigError, TreadleError, printable
from treadle_checkpoint import _elsewhere
from treadle_checkpoint._elsewhere import listed
from treadle_checkpoint._verify import findings
from treadle_checkpoint._verify.effects import Effect
from treadle_checkpoint._verify.jobs import Job, Trace
from treadle_checkpoint._verify.launching import Launcher

_FEWEST = 6


def verify(argv: Sequence[str]) -> int:
    """Check that an experiment is repeatable and resumes exactly.

    Also checks that its observing plugins do not change training. It makes a few short runs in a
    temporary folder, and does not touch the config's out. The exit code is 0 if every check
    passes, and 1 if not.
    """
    parser = _elsewhere.parser_for("verify", verify.__doc__)
    parser.add_argument(
        "--iterations",
        type=int,
        default=10,
        metavar="N",
        help="the length of each run (default: 10, minimum: 6)",
    )
    args = parser.parse_args(argv)
    if args.iterations < _FEWEST:
        raise ConfigError(
            f"--iterations must be {_FEWEST} or more, to span two epochs, not {args.iterations}"
        )
    if not (launcher := Launcher()).leads:
        return 0
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):  # so that no process or file is left
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-verify-"))
        checks = _Checks(launcher, Path(folder), Job(str(args.config), args.set))
        return 0 if checks.hold(args.iterations) else 1


class _Checks:
    def __init__(self, launcher: Launcher, folder: Path, job: Job) -> None:
        self._launcher, self._folder, self._job = launcher, folder, job
        self._numbers, self._failed = itertools.count(), False
        self._facts: dict[str, Any] = {}
        self._warnings: dict[str, None] = {}
        #: Log keys and paths of state that differ between any two runs.
        self._unsteady: set[str] = set()

    def hold(self, iterations: int) -> bool:
        self._plan(iterations)
        first = self._must_run("first", save="epoch")
        ends = first.said["epoch ends"]
        inside = [n for n in range(first.start + 1, first.last) if n not in ends]
        # Best is the middle of the second epoch: the data has been through an end by then.
        middle = (ends[0] + [*ends, first.last][1]) / 2 if ends else (first.start + first.last) / 2
        second = self._must_run(
            "second", save=min(inside, key=lambda n: abs(n - middle), default=None)
        )
        repeats = self._repeats(first, second)
        self._resumes("second", second, "inside an epoch", repeats)
        self._resumes("first", first, "at the end of an epoch", repeats)
        self._observes(first, repeats)
        for warning in self._warnings:
            _say("warning", warning)
        print("\nThe promises do not all hold." if self._failed else "\nThe promises hold.")
        return not self._failed

    def _run(self, name: str, **changes: Any) -> Trace:
        job = dataclasses.replace(self._job, out=str(self._folder / name), **changes)
        trace = self._launcher.run(job, self._folder / f"{next(self._numbers)}.json")
        if not job.bare:
            self._warnings |= dict.fromkeys(trace.warnings)
        return trace

    def _must_run(self, name: str, **changes: Any) -> Trace:
        if (trace := self._run(name, **changes)).error is None:
            return trace
        if trace.said["refused"]:
            raise ConfigError(trace.error)
        raise TreadleError(f"the experiment fails, so nothing could be checked:\n{trace.error}")

    def _plan(self, iterations: int) -> None:
        ranks, all_ranks = self._launcher.ranks, self._launcher.all_ranks
        on = f" on {ranks} ranks" * (ranks > 1)
        _note(f"Verifying {self._job.config}{on}, in runs of {iterations} iterations.")
        self._facts = facts = self._must_run("scout").said["done"][0]
        start, steps, epochs = facts["start"], facts["steps"], facts["epochs"]
        length = min((iterations - 2) // 2, steps or iterations)
        cut = length != steps and (facts["given"] or not facts["once"])
        # A run of one epoch can be given more later, if its data can be read again.
        longer = cut and epochs is not None and epochs < 3 and not start
        longer = longer and (not steps or steps * epochs >= iterations)
        self._job = dataclasses.replace(
            self._job,
            last=start + iterations,
            budget="3 epochs" if longer else None,
            cuts=list(range(start + length, start + iterations + 1, length)) if cut else [],
            read_rest=facts["quick"],
            fire=sorted(
                {start + n for n in (2, 2 * length - 1, *range(length, iterations + 1, length))}
            ),
        )
        if ranks < all_ranks:
            _note(f"Each machine is checked by itself, with {ranks} of the {all_ranks} ranks.")
        if cut:
            rest = "The rest of the data is read without training." * facts["quick"]
            if not (facts["quick"] or facts["given"]):
                rest = "The data takes too long to read, so its own last batches are not checked."
            _note(f"Each epoch is cut to {length} iterations. {rest}")
        if facts["external"]:
            external = listed(facts["external"], 20)
            _note(f"Turned off, because they write outside the run's folder: {external}.")
        if not facts["saves"]:
            _note("The config has no checkpoint plugin, so one is added for these runs.")
        print(flush=True)

    def _verdict(self, holds: bool, claim: str, *details: str) -> None:
        self._failed |= not holds
        _say("ok" if holds else "FAILED", claim, *details)

    def _repeats(self, first: Trace, second: Trace) -> bool:
        found, partings = findings.in_training(first, second), findings.in_logs(first, second)
        self._unsteady = findings.unsteady(first, second)
        # With the same weights, a key that is not the model's measures the machine.
        streams = tuple(f"/{stream}/" for stream in self._facts["streams"])
        scores = [each for each in partings if any(s in f"/{each.key}" for s in streams)]
        noisy = [] if found else list(dict.fromkeys(p.key for p in partings if p not in scores))
        self._unsteady.update(noisy)
        if found := found + findings.first_of(scores):
            cause = findings.why_unrepeatable(found, first, second, self._facts["seeded"])
            claim = "The run is not repeatable: two fresh runs differ."
            self._verdict(False, claim, *findings.told(found), f"Likely cause: {cause}")
        else:
            but = [f"These log keys differ between any two runs, and are ignored: {listed(noisy)}."]
            self._verdict(True, "Two fresh runs are the same.", *but[: len(noisy)])
        return not found

    def _resumes(self, name: str, whole: Trace, where: str, repeats: bool) -> None:
        """The killed run had gone on past its checkpoint, so it is what the resume must match."""
        if not (saved := whole.said["done"][0]):
            _say("skipped", f"A resume {where}: this run has no such point before it ends.")
            return
        resumed = self._run(name, killed=False)
        shutil.rmtree(self._folder / name)
        claim = f"Killed, and resumed {where} (after iteration {saved}), the run"
        if resumed.error is not None or resumed.start != saved:
            why = resumed.error or f"It resumed from iteration {resumed.start}."
            self._verdict(False, f"{claim} fails:", *why.split("\n"))
            return
        found = findings.in_training(whole, resumed, saved)
        if repeats:  # or else there is no telling which of these differ by nature
            partings = findings.in_logs(whole, resumed)
            found += findings.first_of([p for p in partings if p.key not in self._unsteady])
            found = found or findings.in_state(whole, resumed, saved, self._unsteady)
        if not found:
            self._verdict(True, f"{claim} is the same.")
        elif not repeats:
            why = "That says nothing about resuming until the run is repeatable."
            _say("unknown", f"{claim} differs. {why}")
        else:
            cause = findings.why_inexact(found, whole, resumed, self._unsteady)
            details = *findings.told(found), f"Likely cause: {cause}"
            self._verdict(False, f"The resume is not exact. {claim} differs.", *details)

    def _observes(self, whole: Trace, repeats: bool) -> None:
        """All that may be observers go. Only if that shows are they watched, to tell them apart."""
        if not repeats:
            _say("unknown", "Whether observing changes the run: it must be repeatable first.")
            return
        declared: dict[str, bool] = self._facts["observers"]
        off, notes, suspects = list(declared), [], list[Effect]()
        bare = self._bare(whole, off)
        if off and (bare.error is not None or findings.in_training(whole, bare)):
            effects = self._run("watched", watched=off).effects
            steering = _first_of_each(e for e in effects if e.deliberate and not declared[e.plugin])
            suspects = _first_of_each(
                e for e in effects if e.plugin not in {s.plugin for s in steering}
            )
            notes = [f"Left on: {e.plugin}, which {e.what}." for e in steering]
            seen = {each.plugin for each in effects}
            unseen = [name for name in off if not declared[name] and name not in seen]
            if unseen:
                notes.append(f"Left on: {listed(unseen, 20)}, with no effect that verify can see.")
            inside = [n for n in off if n in self._facts["inside"] and n not in {*seen, *unseen}]
            if inside := inside if self._facts["jax"] else []:
                notes.append(f"Left on: {listed(inside, 20)}, which can change JAX's rounding.")
            if kept := {*(each.plugin for each in steering), *unseen, *inside}:
                off = [name for name in off if name not in kept]
                bare = self._bare(whole, off)
        claim = f"Without {listed([*off, 'saving'], 20)}, the run"
        if bare.error is not None:
            self._verdict(False, f"{claim} fails:", *bare.error.split("\n"))
        elif found := findings.in_training(whole, bare):
            details = *findings.told(found), f"Likely cause: {_blame(suspects, declared)}"
            self._verdict(False, f"Observing changes the run. {claim} differs.", *details)
        else:
            self._verdict(True, f"{claim} is the same.", *notes)

    def _bare(self, whole: Trace, without: list[str]) -> Trace:
        early = dict(whole.said["early keys"])
        rows = {
            str(row["iteration"]): [{key: row[key] for key in early.get(row["iteration"], ())}, row]
            for row in whole.log
        }
        return self._run(f"bare-{len(without)}", without=without, rows=rows, bare=True)


def _first_of_each(effects: Iterable[Effect]) -> list[Effect]:
    first: dict[str, Effect] = {}
    for effect in effects:
        first.setdefault(effect.plugin, effect)
    return list(first.values())


def _blame(suspects: list[Effect], declared: dict[str, bool]) -> str:
    if not suspects:
        return (
            "an evaluation, or a state_dict method, changes something that Treadle cannot see "
            "and put back, such as another module's global or a live iterator."
        )
    deeds = "; ".join(f"the plugin {each.plugin} {each.what}" for each in suspects)
    meant = " If it is meant to change training, give its class `observer = False`."
    return (
        f"{deeds}. Run the model, read data and draw random numbers in `with trainer.isolated():`."
        + meant * (not all(declared[each.plugin] for each in suspects))
    )


def _note(text: str) -> None:
    print(printable(text.rstrip()), flush=True)


def _say(mark: str, *paragraphs: str) -> None:
    width = max(shutil.get_terminal_size((100, 24)).columns, 60) - 10
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    lines = [line for p in paragraphs for line in textwrap.wrap(printable(p), width, **options)]
    print(f"{mark:9}" + f"\n{'':9}".join(lines), flush=True)
