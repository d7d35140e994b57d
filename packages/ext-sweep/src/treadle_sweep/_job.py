"""One process's work, and the files through which it answers. See docs/formats.md."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from treadle import ConfigError, files

END = "end"


@dataclass(frozen=True)
class Job:
    """Train one run until a point of `halving`, or to its END. A job with `checks` only tries."""

    folder: str
    config: str
    digest: str  # of the config as the sweep read it
    sets: list[str]
    until: str = END
    goal: str = ""
    checks: list[list[str]] | None = None

    @property
    def name(self) -> str:
        return Path(self.folder).name

    @property
    def output(self) -> Path:
        return Path(self.folder, "output.txt")

    @property
    def scores(self) -> Path:
        return Path(self.folder, "scores.json")

    @property
    def ending(self) -> Path:
        """The last process's warnings, and why it left no score."""
        return Path(self.folder, ".sweep", "ending.json")

    @property
    def unsent(self) -> Path:
        """It exists while a tracker or a mirror lacks the end of the run."""
        return Path(self.folder, ".sweep", "unsent")

    def has_work(self) -> bool:
        if self.row() is None:
            return True
        if not self.unsent.exists():
            return False
        # Without its last checkpoint, a start would take the run's log back.
        last = max(row["iteration"] for row in load(self.scores).values())
        return any(Path(self.folder).glob(f"checkpoints/*-{last:08d}.safetensors"))

    def command(self) -> list[str]:
        return [sys.executable, "-uPm", "treadle_sweep._worker", json.dumps(asdict(self))]

    def row(self) -> dict[str, Any] | None:
        """Each key's newest number at that point, or at the end if it came first."""
        rows = load(self.scores)
        return rows.get(self.until, rows.get(END))


def load(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is damaged ({error}): fix or remove it") from None


def store(path: Path, content: dict[str, Any]) -> None:
    with files.staged(path) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())
