"""The rows: what users and plugins see of them, and how a run keeps them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from treadle import arrays, files
from treadle._engine.world import World
from treadle._errors import ConfigError, TreadleError, warn
from treadle._log import file as disk
from treadle._log import media
from treadle._log.own_files import OwnFiles
from treadle._log.writer import Writer
from treadle._position import Position

_POSITION = ("iteration", "epoch", "elapsed")
_MAX_DEPTH = 32


class Log:
    """The record of a run, with a row for each iteration that logged something: `trainer.log`.

    `log[i]` is the row of iteration `i`, or {} if it has none, and `for row in log` gives every
    row. The rows are kept in a file, so a long run needs no more memory than a short one.

    Args:
        trainer: The trainer whose log this is a view of. You can simply use `trainer.log`.

    Attributes:
        last: The newest value of each key.
        run_id: An id that the log shares with the run's checkpoints.

    Example:
        >>> class Square:
        ...     @hookimpl
        ...     def after_epoch(self, trainer):
        ...         trainer.log.record({"square": trainer.epoch**2})
        >>> trainer = tiny_trainer(plugins=[Square()])
        >>> trainer.run()
        >>> [row["square"] for row in trainer.log]
        [1, 4, 9]
    """

    _at: Position
    _out: Callable[[], Path]
    _writers: set[str | None]  # the plugins that have recorded
    _file: Writer | None
    _own: OwnFiles

    def __init__(self, trainer: Any) -> None:
        self.__dict__ = vars(trainer.log)  # a trainer has one log, and this is a view of it

    def _reset(self) -> None:
        self.run_id = os.urandom(16).hex()
        self.last: dict[str, Any] = {}
        self._best: dict[str, list[Any]] = {}  # min, rows since, max, rows since
        self._newest: dict[str, Any] = {}
        self._count: int | None = 0  # rows so far, which early checkpoints did not keep
        self._open: dict[str, Any] = {}
        self._closed: int | None = None  # the turn whose row takes no more
        self._writers.clear()
        self._own = OwnFiles()
        self._going_on = False  # in a before_training that is not the first

    @property
    def path(self) -> Path:
        """The log file. Rows are written without buffering, so an fsync makes them all durable."""
        return self._out() / disk.LOG

    @property
    def row(self) -> Mapping[str, Any]:
        """This iteration's row once it is complete, and {} until then. A resume restores it."""
        newest = self._newest
        return newest if newest and newest["iteration"] == self._at.iteration else {}

    def record(self, values: Mapping[str, Any]) -> None:
        """Add values to this iteration's row. It is an error for two plugins to write one key.

        Args:
            values: JSON values by key. Arrays are converted to lists and numbers.
        """
        if self._at.turn in (None, self._closed):
            raise TreadleError(
                f"{list(values)} was recorded when no row is open. Call log.record in the hooks "
                "from before_epoch to after_epoch, or in before_training at iteration 0."
            )
        if self._going_on:  # an error here would show only when it is too late, on a resume
            warn(f"{list(values)} is not recorded: before_training has a row only at iteration 0")
            return
        for key, value in values.items():
            if not isinstance(key, str) or key in _POSITION:
                raise ConfigError(f"a log key is a string other than {_POSITION}, not {key!r}")
            self._at.claim("log key", key)
            self._open[key] = value if type(value) is float else _plain(key, value, 0)
            self._writers.add(self._at.plugin)

    def attach(self, key: str, content: bytes | str, suffix: str) -> None:
        """Store a file with this iteration's row, which gets `{"media": its path inside out}`.

        The file stays with its row when a run is resumed, rewound or mirrored. Rank 0 writes it.

        Args:
            key: Its key in the row.
            content: Bytes, or text, which is written as UTF-8.
            suffix: The file's type, such as "png" or "txt".

        Example:
            >>> class Greeting:
            ...     @hookimpl
            ...     def after_epoch(self, trainer):
            ...         trainer.log.attach("greeting", "Hello", "txt")
            >>> trainer = tiny_trainer("1 epoch", plugins=[Greeting()])
            >>> trainer.run()
            >>> trainer.log.last["greeting"]
            {'media': 'media/greeting-00000004.txt'}
        """
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ConfigError(f"{key!r} must be bytes or text, not this {type(data).__name__}")
        name = f"{media.FOLDER}/{media.name_for(str(key), self._at.turn or 0, suffix)}"
        self.record({key: {"media": name}})
        if self._file is not None and key in self._open:
            try:
                with files.staged(self._out() / name) as file:
                    file.write(data)
            except OSError as error:
                del self._open[key]
                raise TreadleError(
                    f"cannot write {self._out() / name}: {error.strerror}"
                ) from error

    def file(self, name: str) -> TextIO:
        """Return a text file for a plugin to append to. A resume cuts it back to the checkpoint.

        Calls with the same name return the same file, and the run closes it. Only what rank 0
        writes is kept. To write bytes, use the file's `buffer`.

        Args:
            name: Its path in the run's folder. A file left by an earlier run is moved aside.

        Example:
            >>> class Notes:
            ...     @hookimpl
            ...     def after_epoch(self, trainer):
            ...         print("finished epoch", trainer.epoch, file=trainer.log.file("notes.txt"))
            >>> tiny_trainer("1 epoch", plugins=[Notes()]).run()
            >>> Path("result/notes.txt").read_text().strip()
            'finished epoch 1'
        """
        return self._own.get(name)

    def best(self, key: str, kind: str) -> tuple[float | None, int]:
        """Return a key's best value so far, and the number of rows with that key since then.

        The value is None until the key has had a number other than NaN.

        Args:
            key: The log key, such as "validation/main/loss".
            kind: "min" or "max".
        """
        if kind not in ("min", "max"):
            raise ConfigError.unknown("kind of best", kind, ("min", "max"))
        if key in self.last and not isinstance(self.last[key], int | float):
            raise ConfigError(f"{key!r} has no {kind}: it is not a number but {self.last[key]!r}")
        low, since_low, high, since_high = self._best.get(key, (None, 0, None, 0))
        return (low, since_low) if kind == "min" else (high, since_high)

    def continue_from(self, folder: str | os.PathLike[str]) -> None:
        """Start this log with the rows of another run. Call it in `restore`.

        Args:
            folder: The folder of the run whose state has just been loaded.
        """
        self._source: Path | None = Path(folder)

    def __getitem__(self, iteration: int) -> Mapping[str, Any]:
        if iteration < 0:
            raise IndexError(f"the log is read by iteration, from 1, not {iteration}")
        if iteration == self._at.turn and self._open:
            return dict(self._open)
        if iteration == self._newest.get("iteration"):
            return dict(self._newest)
        if iteration > self._newest.get("iteration", -1) or not self._checked().exists():
            return {}
        with self.path.open("rb") as file:
            row = disk.row_up_to(file, iteration)
        return row if row.get("iteration") == iteration else {}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return disk.rows_of(self._checked(), strict=False) if self._newest else iter(())

    def _checked(self) -> Path:
        if self._file is not None:
            self._file.check()
        return self.path


class Rows(Log):
    """The log, with what only the core does to it."""

    def __init__(self, position: Position, out: Callable[[], Path]) -> None:
        self.position, self._at, self._out = position, position, out
        self.missed: set[str] = set()  # keys that triggers are waiting for
        self._file, self._next_check, self._loaded = None, 0.0, False
        self._source, self._writers = None, set()
        self.writers = self._writers
        self._early: dict[str, Any] = {}  # recorded for an iteration that never took its step
        self._reset()

    def open(self, world: World, settings: Mapping[str, Any]) -> None:
        """Find this run's file, and cut it back to the position."""
        iteration, out = self._at.iteration, self._out()
        if iteration == 0:
            self._reset()
            self.run_id = world.broadcast(self.run_id)
        self._open = self._open if self._at.updated else {}
        self._closed, self._going_on = None, iteration > 0
        source, self._source = self._source, None
        self._own.begin(out, source, writes=world.rank == 0)
        if world.rank > 0:
            return
        found = disk.find(source or out, self.run_id)
        if not found or found.resolve() != self.path.resolve():
            earlier = found and disk.settings_of(found)
            disk.replace(out, found, iteration)
            disk.describe(out, self.run_id, earlier or settings)
        last, written = disk.cut(self.path, iteration, self._early), self._count
        if self._loaded:
            self._count, self._loaded = disk.count(self.path), False
        if last != self._newest.get("iteration") or (self._count or 0) < (written or 0):
            warn(f"{self.path} lacks rows of this run from before iteration {iteration}")
        self._file, self._next_check = Writer(out, self.run_id), 0.0

    def check(self) -> None:
        """Put the file back if it has been replaced or deleted."""
        self._checked()

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Training goes on, so these settings are now the run's. It keeps its first seed."""
        if self._at.iteration and self._file is not None:
            seed = {k: v for k, v in self._file.settings.items() if k == "seed"}
            self._file.settings = {**settings, **seed}
            disk.describe(self._out(), self.run_id, self._file.settings)

    @contextmanager
    def training(self) -> Iterator[None]:
        """A block for the loop. What it records for a step that never comes is kept."""
        self._open, self._early, self._going_on = self._early, {}, False
        try:
            yield
        finally:
            if not self._at.updated:
                self._open, self._early = {}, self._open

    def complete(self) -> Mapping[str, Any] | None:
        """Close this turn's row and, unless it is empty, write it and return it."""
        at, values = self._at, self._open
        self._closed = at.turn
        if not values:
            return None
        self._newest = dict(iteration=at.iteration, epoch=at.epoch, elapsed=at.elapsed, **values)
        self.last.update(values)
        self._open = {}
        for key, value in values.items():
            if isinstance(value, int | float):
                best = self._best.setdefault(key, [None, 0, None, 0])
                lower = value == value if best[0] is None else value < best[0]  # NaN is never best
                higher = value == value if best[2] is None else value > best[2]
                best[:2] = (value, 0) if lower else (best[0], best[1] + 1)
                best[2:] = (value, 0) if higher else (best[2], best[3] + 1)
        if self._count is not None:
            self._count += 1
        if self._file is not None:
            self._file.append(disk.encode(self._newest))
            if at.elapsed >= self._next_check:
                self._next_check = at.elapsed + 1
                self._file.check()
        return dict(self._newest)

    def close(self) -> None:
        self._own.close()
        if self._file is not None:
            self._file.close()
        self._file = None

    def state_dict(self) -> dict[str, Any]:
        self.check()  # a checkpoint must never outlast the rows that it follows
        best = {key: list(values) for key, values in self._best.items()}
        state: dict[str, Any] = {"run": self.run_id, "last": dict(self.last), "best": best}
        state |= {"row": self._newest, "rows": self._count, "files": self._own.state_dict()}
        return state | {"early": dict(self._early)} if self._early else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.run_id, self.last, self._newest = state["run"], dict(state["last"]), dict(state["row"])
        self._best = {key: list(values) for key, values in state["best"].items()}
        self._early = dict(state.get("early", {}))
        self._count, self._loaded = state.get("rows"), True
        self._own.marks = dict(state.get("files", {}))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}


def _plain(key: str, value: Any, depth: int) -> Any:
    if arrays.is_array(value):
        value = arrays.to_host(value).tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if depth == _MAX_DEPTH:
        raise ConfigError(f"cannot record {key!r}: it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [_plain(key, item, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(key, item, depth + 1) for name, item in value.items()}
    raise ConfigError(
        f"cannot record {key!r}: the log takes numbers, strings, arrays, and lists and "
        f"string-keyed dicts of those, not this {type(value).__name__}"
    )
