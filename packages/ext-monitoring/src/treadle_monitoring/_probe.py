"""`probe`: statistics of values inside the model."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from treadle import ConfigError, Tag, Trainer, Trigger, TriggerSpec, hookimpl
from treadle_monitoring._filter import PARAMETERS, Modules, VariableFilter, modules_of
from treadle_monitoring._keys import Globs, prefixed
from treadle_monitoring._moments import (
    STATISTICS,
    Moments,
    gather_lists,
    is_real,
    measure,
    pool,
    real_batches,
)
from treadle_monitoring._monitor import record_measured

_logger = logging.getLogger("treadle")
_MAX_LISTED = 40
_KNOWN = (*STATISTICS, "shape")


class Probe:
    """Log statistics of values inside the model, such as activations, without editing the model.

    Choose the values with `modules`, `roles`, `name` and `method`. A value must meet all that are
    given, and each may be a list of alternatives. Keys look like `probe/main/0/output/mean`.

    Args:
        filter: A `VariableFilter`, or any function that takes a `treadle.Tag` and returns whether
            to measure that value. Use it in place of `modules`, `roles`, `name` and `method`.
        trigger: Which steps to measure.
        modules: Globs of module paths (`"main/encoder/*"`), class names (`"Linear"`) or classes (in
            a config, `"torch.nn:Conv2d"`). `"!..."` leaves modules out.
        roles: `"input"`, `"output"`, `"tagged"`, `"weight"`, `"bias"` or `"parameter"`. The last
            includes weights and biases.
        name: Globs of the name of the argument, parameter or tag. `"!..."` leaves names out.
        method: Globs of the name of the module's method, such as `"forward"`. `"!..."` leaves
            methods out.
        statistics: Any of `"mean"`, `"std"`, `"min"`, `"max"`, `"norm"`, `"zeros"` (a fraction),
            `"nonfinite"` (a count) and `"shape"`.
        prefix: Put in front of each logged key.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> trainer = tiny_trainer(plugins=[Probe(roles="weight", statistics=["min", "max"])])
        >>> trainer.run()
        >>> sorted(trainer.log.last)
        ['probe/main/weight/max', 'probe/main/weight/min']
    """

    observer = True

    def __init__(
        self,
        filter: Callable[[Tag], bool] | None = None,
        trigger: TriggerSpec = "1 epoch",
        *,
        modules: Modules | None = None,
        roles: str | Sequence[str] | None = None,
        name: Globs | None = None,
        method: Globs | None = None,
        statistics: str | Sequence[str] = STATISTICS[:-1],
        prefix: str | None = "probe",
    ) -> None:
        if filter is not None and not callable(filter):
            raise ConfigError(f"filter must be a function of a tag, not {filter!r}: use modules=")
        if filter is not None and any(each is not None for each in (modules, roles, name, method)):
            raise ConfigError("give either filter, or modules, roles, name and method")
        self.trigger, self._prefix = Trigger(trigger, reads_row=False), prefix
        self._filter = filter or VariableFilter(modules, roles=roles, name=name, method=method)
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        if not self._statistics:
            raise ConfigError(f"statistics needs one or more of {', '.join(_KNOWN)}")
        for statistic in self._statistics:
            if statistic not in _KNOWN:
                raise ConfigError.unknown("statistic", statistic, _KNOWN)
        self._watch: ExitStack | None = None
        self._found: list[tuple[Tag, Any]] = []
        self._offered: dict[Tag, bool] = {}  # whether the filter takes each
        self._due = self._has_matched = False

    @hookimpl
    def before_step(self, trainer: Trainer, batch: Any) -> None:
        self._due = self.trigger.ahead(trainer)
        # The first step shows a filter that is wrong. It is only listened to: nothing is copied.
        if self._due or trainer.iteration == 0:
            self._offered, self._watch = {}, ExitStack()
            self._found = self._watch.enter_context(trainer.updater.watch(self._wants))

    def _wants(self, tag: Tag) -> bool:
        if tag not in self._offered:
            self._offered[tag] = bool(self._filter(tag))
        return self._due and self._offered[tag]

    @hookimpl
    def after_step(self, trainer: Trainer, batch: Any) -> None:
        if self._watch is None:
            return
        watch, self._watch = self._watch, None
        watch.close()
        found, self._found = self._found, []
        offered, self._offered = self._offered, {}
        if not self._has_matched:
            self._check(trainer, offered)
        if self._due:
            self._record(trainer, found, batch)

    def _record(self, trainer: Trainer, found: list[tuple[Tag, Any]], batch: Any) -> None:
        counts = bool(real_batches(trainer, batch))
        pooled = [name for name in self._statistics if name != "shape"]
        # The mean tells a tensor-parallel rank's slice of a value from a copy of it.
        sharded = trainer.world.sharded
        wanted = list(dict.fromkeys([*pooled, *["mean"] * sharded]))
        mine: dict[str, list[tuple[list[int], Moments]]] = {}
        for tag, value in found:
            # All ranks hold the same parameters, but it takes all to measure a sharded one.
            own = trainer.world.rank == 0 if tag.role in PARAMETERS else counts
            if (own or sharded) and is_real(value):
                measured = list(getattr(value, "shape", ())), measure(value, wanted)
                if own:
                    mine.setdefault(_label(tag), []).append(measured)
        row: dict[str, Any] = {}
        for label, parts in gather_lists(trainer.world, mine).items():
            values: dict[str, Any] = pool((moments for _, moments in parts), pooled)
            if "shape" in self._statistics:
                values["shape"] = parts[0][0]
            row |= {prefixed(self._prefix, f"{label}/{k}"): v for k, v in values.items()}
        record_measured(trainer, row)

    def _check(self, trainer: Trainer, offered: Mapping[Tag, bool]) -> None:
        self._has_matched = any(trainer.world.gather(any(offered.values())))
        choice = modules_of(self._filter)
        if self._has_matched:
            if trainer.world.rank == 0 and isinstance(self._filter, VariableFilter):
                known = {tag.path: tag.module for tag in offered} | {**trainer.updater.modules()}
                kinds = {type(module).__name__ for module in known.values() if module is not None}
                for entry in choice.idle(known):
                    error = ConfigError.unknown("module", entry, [*known, *kinds])
                    # Only a notice, as one list may be meant for several models.
                    _logger.warning("plugin %r: %s", trainer.name_of(self), error)
            return
        ran = {tag.path for tag in offered if tag.role not in PARAMETERS}
        if ran and choice.wanted:
            modules = trainer.updater.modules().items()
            named = {path for path, module in modules if choice.takes(path, module)}
            if named and not named & ran and not self._due:  # they may run in other steps
                return
        raise ConfigError(
            f"{self._filter!r} matches nothing in iteration {trainer.iteration}. "
            + _inventory(offered)
        )

    @hookimpl
    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        watch, self._watch, self._found, self._offered = self._watch, None, [], {}
        if watch is not None:
            watch.__exit__(type(error), error, error.__traceback__)

    # Whether a step without a match is an error must not depend on where the run was resumed.
    replicated = True

    def state_dict(self) -> dict[str, Any]:
        """Return whether the filter has matched a value yet, for a checkpoint."""
        return {"filter": self._identity(), "matched": self._has_matched}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the plugin on a resume.

        Args:
            state: What `state_dict` returned.
        """
        self._has_matched = state["matched"] and state["filter"] == self._identity()

    def _identity(self) -> str:
        return repr(self._filter) if isinstance(self._filter, VariableFilter) else ""


def _label(tag: Tag) -> str:
    method = [] if tag.method in (None, "forward", "__call__") else [str(tag.method)]
    sides = ("input", "output")
    role = [tag.role] if tag.role in sides and not tag.name.startswith(tag.role) else []
    return "/".join([tag.path, *method, *role, tag.name])


def _inventory(tags: Iterable[Tag]) -> str:
    modules: dict[str, list[str]] = {}
    for tag in tags:
        kind = "" if tag.module is None else f" ({type(tag.module).__name__})"
        where = f" of {tag.method}" if tag.method else ""
        modules.setdefault(tag.path + kind, []).append(f"{tag.role} {tag.name!r}{where}")
    if not modules:
        return "The updater shows no values: mark some with treadle.tag(value, name)."
    lines = [f"{module}: {', '.join(values)}" for module, values in modules.items()]
    more = [f"and {len(lines) - _MAX_LISTED} more modules"] * (len(lines) > _MAX_LISTED)
    return "\n".join(
        ["These values are available, by module, role and name:", *lines[:_MAX_LISTED], *more]
    )
