"""Running a step's forward and backward pass a second time, as it was and without a trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from treadle._errors import ConfigError, TreadleError, logger, warn
from treadle._state.changes import Change, Changes
from treadle._state.generators import Generators
from treadle._state.memory import ROOM, Roots
from treadle._state.search import Search

_STEPPERS = ("optimizers/", "schedulers/")  # roots that a pass does not change


class Repeat:
    """Its model is all that the search finds, except for the weights, which plugins are moving."""

    def __init__(self, roots: Callable[[], Roots], random: Generators) -> None:
        self._roots, self._random = roots, random
        #: Whether to copy the model before each pass, and not only before the first of all.
        self.expected = False
        self._first, self._allowed = True, False
        self.begin(None, None)

    def begin(self, compute: Callable[[], object] | None, weights: Iterable[object] | None) -> None:
        """The first pass is about to run. Without `weights`, it is a pure function."""
        self._compute, self._weights = compute, list(weights or ())
        self._draws = None if compute is None or weights is None else self._random.get()
        self._before: Changes | None = None
        self._moved: set[str] = set()
        if self._draws is not None and (self.expected or self._first):
            self._before, self._first = self._noted(), False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """A block for the plugins, after the first pass. What they change is not rewound."""
        if self._before is not None:
            self._before.undo(self._note_move)
        self._allowed = True
        try:
            yield
        finally:
            self._allowed = False
            self.begin(None, None)

    def again(self) -> None:
        if not self._allowed:
            raise TreadleError("recompute_gradients() can only be called in transform_gradients")
        if self._compute is None:
            raise ConfigError(
                "the gradients cannot be recomputed, as the updater has no way to run this step's "
                "batch again. It needs a StandardUpdater, or a step() that is given its whole "
                "loss as a function of the batch."
            )
        if self._draws is None:
            self._compute()
            return
        after, self.expected = self._noted(), True
        try:
            with self._random.kept():
                if self._before is not None and self._moved:
                    self._before.undo(lambda change: change.key in self._moved)
                self._random.set(self._draws)
                self._compute()
        finally:
            moved = after.undo(attrgetter("is_model"))
            for found, *_ in (x for x in moved if x.found.kind == "array" and x.found.copy is None):
                warn(
                    f"recompute_gradients() has changed {found.path} again: it is too large to copy"
                )
            if moved and self._before is None:
                logger.warning(
                    "this once, the gradients were recomputed with %s as the first pass had left "
                    'it. Call trainer.require("recompute_gradients") in setup.',
                    moved[0].key,
                )

    def _noted(self) -> Changes:
        roots = self._roots()
        search = Search([*roots.skip, roots.data, *self._weights], modules=True)
        search.add({path: x for path, x in roots.model().items() if not path.startswith(_STEPPERS)})
        changes = Changes(search, ROOM)
        changes.note_arrays()
        return changes

    def _note_move(self, change: Change) -> bool:
        if change.is_model:
            self._moved.add(change.key)
        return False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compute": None, "_before": None}
