"""Back to a saved place in the data: through its own state if that is exact, or by a replay."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from treadle._data import libraries
from treadle._data.source import Source
from treadle._data.trail import END, MAX_DRAWS, checksum
from treadle._engine.engines import engines
from treadle._errors import ConfigError, logger, warn
from treadle._state import kinds
from treadle._state.values import copied, digest
from treadle._step.reports import context

_DIFFERS = (
    "the resume is not exact: the data does not give the batches it gave before. Either it has "
    "changed since the pass began, or it has state that Treadle cannot see. In that case, give it "
    "state_dict and load_state_dict methods."
)
_LONG_REPLAY = 100  # batches
_NO_STATE = "it has no state_dict and load_state_dict"


def loads_at_once(source: Source, saved: Mapping[str, Any]) -> bool:
    """Otherwise the data's state waits until its pass has begun again, and may not be used."""
    return not saved["taken"] or not (source.may_replay or source.told)


class Reopening:
    """One return to the feed's state `saved`. Without `replay` it is quick, and may be inexact."""

    def __init__(self, source: Source, saved: Mapping[str, Any], replay: bool) -> None:
        self._source, self._saved, self._replay = source, saved, replay or source.plain
        self._random, self._found = source.memory.random, source.memory.data
        self._start: dict[str, Any] = saved["start"] or {}
        self._trail: Mapping[str, Any] = saved.get("trail", {})
        self._seeks = saved["data"] is not None
        self._final: dict[str, Any] = {}  # the generators, and the data's changes, as at the save
        self._changed: dict[str, Any] | None = None
        self._why: str | None = None
        self._said = False  # that the resume is not exact
        self._differs: set[str] = set()
        self.batches: list[Any] = []  # those that had been read, and not yet trained on

    def between_passes(self) -> None:
        with self._random.kept():
            self._prepare_parts()

    def begin(self) -> bool:
        """Put the data as it was when the pass opened. False if it takes a new pass instead."""
        source, saved = self._source, self._saved
        self._final = {} if source.plain else self._random.get()
        self._changed = copied(self._found.take()) if "changed" in self._start else None
        why = self._reason_to_replay() if self._seeks else _NO_STATE
        self._random.set(self._final)
        if why and not (self._replay and self._start) and (self._seeks or not self._replay):
            how = "its state is loaded without a replay" if self._seeks else "a new pass begins"
            self._warn(f"the resume is not exact: in the data, {how}, and {why}")
            if not self._seeks:
                self.between_passes()
                return False
            self._start = {"random": self._start.get("random", {})}  # no replay leads here
        elif why:
            self._seeks = False
        self._why = why
        if not self._seeks:
            source.load(self._start.get("own"))
            self._prepare_parts()
        if not source.plain:
            self._found.read(True)
        if "changed" in self._start:
            source.rewind(self._start["changed"])
        if self._seeks and not source.told and not source.is_("stateful"):
            self._random.set(self._start.get("random", {}) | source.held(self._final))
        else:
            self._random.set(self._start.get("random", {}))
        source.tell(saved["passes"])
        return True

    def abandon(self) -> None:
        """The pass that `begin` went back to is read from its start."""
        if self._seeks and loads_at_once(self._source, self._saved):
            iter(self._source.data)  # uses up the position that was loaded
        self._put_back()
        self._random.set(self._final)

    def finish(self) -> Iterator[Any]:
        """The open pass, at the saved place."""
        source, ahead = self._source, self._saved["ahead"]
        try:
            batches = self._seek() if self._seeks else self._read_again(ahead)
            if ahead and ahead["next"] is None:  # that read had failed, so this is a new one
                self._put_back()
                self._random.set(self._final)
            if ahead and (ahead["next"] is None or self._seeks or ahead["random"]):
                self._read_ahead(batches, ahead)
            moved = self._put_back()
            kept = source.rewound.keys() & self._final.keys() if self._seeks else ()
            self._final |= (
                {k: v for k, v in self._random.get().items() if k in kept} if kept else {}
            )
        finally:
            self._random.set(self._final)
        source.start = self._start if "first" in self._start or not source.may_replay else None
        # What a plugin has changed in the middle of a planned pass shows in its last batches alone.
        if self._differs - ({"last"} if moved and source.is_("planned") else set()):
            self._warn(_DIFFERS)
        elif self._trail.get("dropped") and not self._seeks:
            self._notice(
                "the resume may not be exact: the data shares a random generator with the model, "
                f"and only its last {MAX_DRAWS} draws were recorded. If earlier ones still matter, "
                "as in a shuffle buffer, give the data a generator of its own."
            )
        return batches

    def _reason_to_replay(self) -> str | None:
        source = self._source
        if not (source.declares and source.may_replay):
            return None
        # Opening a loader draws a seed, which no transform sees.
        opening = engines() if source.traits else ()
        draws = any(n or name not in opening for name, n in self._trail.get("drawn", {}).items())
        reasons = (
            engine._why_replay(part, part is not source.data or not self._start)
            for part in source.iterables
            for engine in engines().values()
        )
        return libraries.why_replay(source.parts, draws) or next(filter(None, reasons), None)

    def _prepare_parts(self) -> None:
        source, later = self._source, self._saved["passes"] > 0
        if why := next(filter(None, map(libraries.why_unrepeatable, source.parts)), None):
            self._warn(f"the resume is not exact: {why}")
        # To start a loader moves its samplers. The first release saved nothing to put them back by.
        moves = later and source.traits and "claimed" in self._saved
        changed = copied(self._found.take()) if moves else None
        for part in source.iterables:
            for engine in engines().values():
                engine.resuming(part)
                if later:
                    engine._restart_workers(part)
        if changed is not None:
            source.rewind(changed)
        if source.was_moved and not (self._seeks and self._saved["taken"]):
            for stream in filter(kinds.is_hugging_face_stream, source.parts):
                stream.load_state_dict({})  # or it would start there whenever that epoch is read

    def _seek(self) -> Iterator[Any]:
        source, state = self._source, self._saved["data"]
        if source.told and not source.is_("stateful"):
            self._random.set(source.held(self._final))
        if not loads_at_once(source, self._saved):
            source.load(state)
        if not self._start and kinds.is_hugging_face_stream(source.data):
            source.data.set_epoch(state.get("epoch", 0))  # the first release did not set it
        with self._random.kept():
            self._prepare_parts()
        self._random.set(source.rewound)
        source.opened(iterator := iter(source.data))
        if not source.declares:
            iterator.set_state(state)
        if not source.is_traced:
            return iterator  # type: ignore[no-any-return]
        source.trail.begin(iterator, planned=source.is_("planned"))
        source.trail.go_on(self._trail, self._saved["taken"])
        return source.trail

    def _read_again(self, ahead: Mapping[str, Any] | None) -> Iterator[Any]:
        source, saved = self._source, self._saved
        hint = (
            " If that takes too long, the checkpoint plugin's replay = false gives a quick but "
            "inexact resume."
        )
        self._notice(
            f"replaying {saved['taken']} batches to find the position in the data, as "
            f"{self._why}.{'' if source.plain or saved['taken'] < _LONG_REPLAY else hint}"
        )
        count = saved["taken"] + bool(ahead and ahead["next"] is not None and not ahead["random"])
        waiting, number = saved["taken"] - saved.get("again", 0), 0
        batches = source.iterate(saved["passes"], again=True)
        if source.plain:
            last = dict(self._trail.get("last", ()))
            numbered = enumerate(itertools.islice(batches, count))
            reads: Any = ((x, n not in last or checksum(x) == last[n]) for n, x in numbered)
        else:
            reads = source.trail.replay(self._trail, count)
        for number, (batch, same) in enumerate(reads, 1):
            self._differs |= set() if same else {"last"}
            if number == 1 and checksum(batch) != self._start["first"]:
                self._differs.add("first")
            if number > waiting:
                self.batches.append(batch)
        if waiting < saved["taken"] and source.is_("planned"):
            self._notice(
                "a batch that was waiting when the run stopped could not be saved, so it was read "
                "again. That is exact unless the data draws from this process's global generators."
            )
        if number < count:
            raise ConfigError(
                f"the data ended after {number} batches, and the run had reached {count}"
            )
        return batches if source.is_traced else source.iterator

    def _read_ahead(self, batches: Iterator[Any], ahead: Mapping[str, Any]) -> None:
        rewound = self._source.rewound if self._seeks else {}
        self._random.set({k: v for k, v in (ahead["random"] or {}).items() if k not in rewound})
        batch = next(batches, END)
        self.batches += [] if batch is END else [batch]
        if ahead["next"] is None:
            self._final, self._changed = self._random.get(), None
        elif batch is END or ahead["next"] != checksum(batch):
            self._differs.add("next")

    def _put_back(self) -> bool:
        """Make the changes that the data had at the save, and say whether it lacked any."""
        if self._changed is None:
            return False
        now = self._found.take()
        lacked = any(digest(now.get(key)) != digest(tree) for key, tree in self._changed.items())
        if lacked:
            self._found.put(self._changed)
        self._found.loaded.clear()
        return lacked

    def _warn(self, message: str) -> None:
        if not self._said:
            self._said = True
            warn(message)

    def _notice(self, message: str) -> None:
        if context.world.rank == 0:
            logger.warning("%s", message)
