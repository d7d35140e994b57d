"""What the command asks of a process, and what comes back. Both travel as JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from treadle_checkpoint._verify.effects import Effect
from treadle_checkpoint._verify.prints import Print, Prints

#: Finds the notices and warnings which say that a resume may not be exact.
DOUBT = re.compile(r"(not|not be|no longer) exact|exact (only|unless)")


@dataclass(frozen=True)
class Job:
    """One short run. Iterations are counted as the trainer counts them."""

    config: str
    changes: list[str]
    out: str = ""
    #: The last iteration. With None, it trains nothing, and only looks at the data and plugins.
    last: int | None = None
    budget: str | None = None
    #: The iterations that end an epoch early, and whether the rest of the data is then read.
    cuts: list[int] = field(default_factory=list)
    read_rest: bool = False
    #: When the plugins that have a trigger act.
    fire: list[int] = field(default_factory=list)
    #: When to save: an iteration, the first end of an epoch, or never.
    save: int | Literal["epoch"] | None = None
    #: Whether it is killed after the last iteration, or ends in good order.
    killed: bool = True
    #: Whether it is the run that nobody observes, and the plugins that it leaves out.
    bare: bool = False
    without: list[str] = field(default_factory=list)
    #: What those plugins would have recorded by `on_report`, and by `after_epoch`.
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    watched: list[str] = field(default_factory=list)


@dataclass
class Trace:
    """What all ranks of a run wrote down."""

    #: Fingerprints of "batch", "reports", "state" and "attributes", by part and then by iteration.
    prints: dict[str, dict[int, Prints]] = field(default_factory=lambda: defaultdict(dict))
    #: Rank 0's other entries, by kind.
    said: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    effects: list[Effect] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)
    #: What it printed, if it failed.
    error: str | None = None

    @property
    def start(self) -> int:
        return int(self.said["start"][0])

    @property
    def last(self) -> int:
        return max(self.prints["batch"], default=self.start)

    def add(self, rank: int, lines: Iterable[str]) -> None:
        where = f" (rank {rank})" if rank else ""
        for kind, *rest in map(json.loads, lines):
            if kind == "prints":
                part, iteration, found = rest
                mine = {path + where: Print(*each) for path, each in found.items()}
                self.prints[part].setdefault(iteration, {}).update(mine)
            elif kind == "effect":
                self.effects.append(Effect(*rest[0]))
            elif kind == "warning":
                self.warnings += rest
            elif not rank or kind == "refused":
                self.said[kind] += rest


def trace_of(job: Path, rank: int) -> Path:
    return job.with_suffix(f".{rank}.jsonl")
