"""When something happens: pure functions of the trainer's position and its log."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from treadle._durations import Duration, is_pair
from treadle._errors import ConfigError, warn
from treadle._plugins.specs import Trainer, hookimpl
from treadle._position import Position

_KINDS = ("at", "min", "max", "not_finite")


class Trigger:
    """Says when a plugin should act. Call it with the trainer, from `after_step` on.

    Keep it in an attribute named `trigger`, and `treadle check` shows it.

    Args:
        spec: An interval such as "100 iterations", a table such as `{"min": "main/loss"}`, a
            function of the trainer, or a list of triggers of which any may fire.
        reads_row: Pass False if your plugin asks before the log's row is complete. Triggers
            that read the row are then refused.

    Example:
        >>> trainer = tiny_trainer("6 iterations")
        >>> trainer.run()
        >>> Trigger("3 iterations")(trainer), Trigger("4 iterations")(trainer)
        (True, False)
    """

    def __init__(self, spec: TriggerSpec, *, reads_row: bool = True) -> None:
        self._rules = tuple(_rules(spec))
        self._period = math.gcd(*(rule.period for rule in self._rules))
        if not reads_row and (rule := next((r for r in self._rules if type(r) is _OnRow), None)):
            raise ConfigError(
                f"the trigger ({rule}) needs the finished row, which this plugin runs too early "
                'to see: use an interval, such as "1 epoch"'
            )

    def __call__(self, trainer: Trainer) -> bool:
        """Return whether the trigger fires in this iteration.

        Args:
            trainer: The trainer.
        """
        if self._period > 1 and trainer.iteration % self._period:  # the usual answer, at once
            return False
        fired = False
        for rule in self._rules:  # all of them, so that a misspelt key shows at once
            fired = bool(rule.fires(trainer)) or fired
        return fired

    def ahead(self, trainer: Trainer) -> bool:
        """Return whether the trigger will fire at the end of this step.

        Call it from `before_step` to `before_update`. Some triggers cannot be known in advance:
        times, functions, and epochs of data without a length. Those are answered one step late.

        Args:
            trainer: The trainer.
        """
        return any(rule.ahead(trainer) for rule in self._rules)

    def __str__(self) -> str:
        return " or ".join(map(str, self._rules)) or "never"

    def __repr__(self) -> str:
        return f"<Trigger: {self}>"


TriggerSpec: TypeAlias = Trigger | str | Mapping[str, Any] | Sequence[Any] | Callable[[Any], object]


def _rules_of(trigger: Trigger) -> tuple[_Rule, ...]:
    return trigger._rules  # noqa: SLF001 (its own module, and no public name)


def durations_of(plugin: object) -> list[Duration]:
    """The intervals and points in a plugin's `trigger`."""
    trigger = getattr(plugin, "trigger", None)
    rules = _rules_of(trigger) if isinstance(trigger, Trigger) else ()
    return [rule.duration for rule in rules if isinstance(rule, _Crossing)]


class _Rule:
    fires: Callable[[Trainer], object]
    period = 1  # it fires only at iterations that are multiples of this

    def ahead(self, trainer: Trainer) -> bool:
        return bool(trainer.iteration and self.fires(trainer))


class _Crossing(_Rule):
    """Crossing each multiple of a duration or, without `repeats`, the first."""

    def __init__(self, written: Any, repeats: bool) -> None:
        self.duration, self._repeats = Duration.parse(written), repeats
        self._size, self._scale = self.duration.amount.as_integer_ratio()
        self.period = self._size if self.duration.unit == "iteration" else 1

    def fires(self, trainer: Trainer) -> bool:
        if self.duration.unit == "iteration":
            now: int = trainer.iteration
            return now % self._size == 0 and (now > 0 if self._repeats else now == self._size)
        at: Position = trainer.log.position
        if self.duration.unit == "second":
            return self._crosses(at.elapsed_before, at.elapsed)
        if at.unsettled:
            warn(
                f"plugin {at.plugin!r}: its trigger ({self}) never fires, as the end of data "
                "without a length is not known in after_step. Count iterations, or give the "
                "Trainer an epoch_length."
            )
        if self._scale == 1:
            return not at.index and at.epoch > 0 and self._crosses(at.epoch - 1, at.epoch)
        length = at.length_for(self.duration)
        now = at.epoch * length + at.index
        return self._crosses(now - at.stride, now, length)

    def ahead(self, trainer: Trainer) -> bool:
        if self.duration.unit == "iteration":
            return self._crosses(trainer.iteration, trainer.iteration + 1)
        at: Position = trainer.log.position
        if self.duration.unit == "second" or at.length is None:
            return super().ahead(trainer)
        now = at.epoch * at.length + at.index
        return self._crosses(now, now + at.coming, at.length)

    def _crosses(self, before: float, now: float, per_unit: int = 1) -> bool:
        size = self._size * per_unit
        passed = before * self._scale // size
        return now * self._scale // size > passed and (self._repeats or passed == 0)

    def __str__(self) -> str:
        return f"{'every' if self._repeats else 'at'} {self.duration}"


class _OnRow(_Rule):
    def __init__(self, kind: str, key: str, patience: int | None) -> None:
        self._kind, self._key, self._patience = kind, key, patience

    def fires(self, trainer: Trainer) -> bool:
        log, key = trainer.log, self._key
        if key not in (row := log.row):
            if row and key not in log.last:
                _wait_for(key, trainer)
            return False
        if self._kind == "not_finite":
            return not _finite(row[key])
        best, rows_since = log.best(key, self._kind)
        return (
            rows_since >= self._patience if self._patience else best is not None and not rows_since
        )

    def __str__(self) -> str:
        if self._kind == "not_finite":
            return f"{self._key} is not finite"
        if self._patience is None:
            return f"a new {self._kind} of {self._key}"
        return f"no new {self._kind} of {self._key} in {self._patience} rows"


class _Asked(_Rule):
    def __init__(self, function: Callable[[Trainer], object]) -> None:
        self.fires = function

    def __str__(self) -> str:
        return f"{getattr(self.fires, '__name__', type(self.fires).__name__)}() is true"


def _finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _wait_for(key: str, trainer: Trainer) -> None:
    """No row has had this key. Fail once every plugin that measures has written without it."""
    log, hook = trainer.log, trainer.hook
    log.missed.add(key)
    measuring = {*hook.on_report.plugins, *hook.after_epoch.plugins}
    timed = {name for name in measuring if hasattr(trainer.plugins[name], "trigger")}
    if timed <= log.writers and (trainer.epoch or not hook.after_epoch):
        # A plugin without a trigger may write at any time, so then only a typing slip is refused.
        all_known = trainer.epoch and timed and log.writers == timed == measuring
        if all_known or any(key in _slips(other) or other in _slips(key) for other in log.last):
            raise ConfigError.unknown("log key in a trigger:", key, log.last)


def _slips(key: str) -> set[str]:
    """The key in lower case, with one letter left out, or with it swapped with the next."""
    cuts = [(key[:i], c, key[i + 1 :]) for i, c in enumerate(key) if c.isalpha()]
    return {key.lower(), *(x for a, c, b in cuts for x in (a + b, a + b[:1] + c + b[1:]))}


def _is_list(spec: Any) -> bool:
    return isinstance(spec, list | tuple) and not is_pair(spec)


def _rules(spec: Any) -> Iterator[_Rule]:
    if isinstance(spec, Trigger):
        yield from _rules_of(spec)
    elif callable(spec):
        yield _Asked(spec)
    elif isinstance(spec, Mapping):
        yield from _table_rules(spec)
    elif _is_list(spec):
        yield from (rule for item in spec for rule in _rules(item))
    else:
        yield _Crossing(spec, repeats=True)


def _table_rules(table: Mapping[str, Any]) -> Iterator[_Rule]:
    for name in table:
        if name not in (*_KINDS, "patience"):
            raise ConfigError.unknown("trigger key", name, (*_KINDS, "patience"))
    kinds = [kind for kind in _KINDS if kind in table]
    if len(kinds) != 1:
        raise ConfigError(
            f"a trigger table has one of {', '.join(_KINDS)}, not {dict(table)!r}: "
            "put several triggers in a list"
        )
    kind, value, patience = kinds[0], table[kinds[0]], table.get("patience")
    if patience is not None and kind not in ("min", "max"):
        raise ConfigError(f"patience goes with min or max, not with {kind}")
    if patience is not None and (type(patience) is not int or patience < 1):
        raise ConfigError(f"patience is a whole number of rows, 1 or more, not {patience!r}")
    if kind == "at":
        yield from (_Crossing(x, repeats=False) for x in (value if _is_list(value) else [value]))
    elif isinstance(value, str):
        yield _OnRow(kind, value, patience)
    else:
        raise ConfigError(f'{kind} names a key of the log, such as "main/loss", not {value!r}')


class FinishAfter:
    """Stop the run when a trigger fires. Use it for early stopping.

    Args:
        trigger: When to stop. For example, `{ min = "validation/main/loss", patience = 5 }`
            stops after five evaluations without a new lowest loss.

    Attributes:
        trigger: The `Trigger`.

    Example:
        >>> trainer = tiny_trainer("3 epochs", plugins=[FinishAfter("7 iterations")])
        >>> trainer.run()
        >>> trainer.iteration
        7
    """

    def __init__(self, trigger: TriggerSpec) -> None:
        self.trigger = Trigger(trigger)

    def add_condition(self, trigger: TriggerSpec) -> Self:
        """Stop on another trigger too, and return this plugin.

        Args:
            trigger: The other trigger.
        """
        self.trigger = Trigger([self.trigger, trigger])
        return self

    @hookimpl
    def should_stop(self, trainer: Trainer) -> str | None:
        fired = [str(rule) for rule in _rules_of(self.trigger) if rule.fires(trainer)]
        return " and ".join(fired) or None
