"""Whether a replay was the run that it replays."""

import math
from collections.abc import Collection, Iterator

import treadle
from treadle import Trainer
from treadle_checkpoint import _distances, _elsewhere, _format, _rows, _runs
from treadle_checkpoint._elsewhere import listed
from treadle_checkpoint._runs import Run

_ROUNDING = 1e-3  # what a few steps make of another order of the same sums, at most


def check(
    trainer: Trainer, past: Run, start: int, first: int, incomparable: Collection[str], added: bool
) -> tuple[bool, list[str]]:
    """False if something is known to differ, and the verdict in words.

    The replay went on from iteration `start`, and the range that was asked for begins at `first`.
    """
    end, prefixes = trainer.iteration, _runs.time_prefixes(past.settings)
    allowed = _ROUNDING if added and _elsewhere.is_jax(trainer) else None
    count, checked, gaps, following, lacking = 0, start, [], None, set[str]()
    logs = (_runs.rows_after(folder, start) for folder in (past.folder, trainer.out))
    for iteration, then, now in _rows.paired(*logs):
        keys = [
            key
            for key in then
            if not (key in _rows.POSITION or key in incomparable or key.startswith(prefixes))
            if not _rows.is_time(key)
        ]
        if iteration <= end:
            lacking.update(key for key in keys if key not in now)
            keys = [key for key in keys if key in now]
        # A count, such as that of skipped steps, matches whatever the model has become.
        if any(type(then[key]) is not int for key in keys):
            if iteration > end:
                following = iteration
                break
            count, checked = count + 1, iteration
        for _, key, (a, b) in _rows.partings(iteration, then, now, keys if now else ()):
            gaps.append(_gap(then[key], now[key]))
            if allowed is None or gaps[-1] > allowed:
                what = f"{key} was {a} in the original, and is {b} here"
                return False, _unfaithful(trainer, past, start, iteration, what)
    matched = [f"{count} row{'s' * (count > 1)} of the original's log"] if count else []
    if (weights := _weights(past, Run.at(trainer.out), end)) is not None:
        gaps += [math.inf if each.relative is None else each.relative for each in weights]
        if weights and (allowed is None or max(gaps) > allowed):
            names = listed(_distances.short(each.name) for each in weights)
            what = f"the weights differ from the original's checkpoint: {names}"
            return False, _unfaithful(trainer, past, start, end, what)
        matched.append(f"its weights at iteration {end}" if count else "the original's weights")
        checked = end
    matches = f"it matches {' and '.join(matched)}"
    if gaps:
        matches += (
            f" within {max(gaps):.1g}. On JAX, reading gradients or inner values changes the "
            "compiled step"
        )
    if checked < first:
        lines = ["Not checked: the original has nothing to compare with in these iterations."]
        lines += [f"Before them, up to iteration {checked}, {matches}."] * bool(matched)
    else:
        reach = f" up to iteration {checked}, and not checked after it" * (checked < end)
        lines = [f"Faithful{' to rounding' * bool(gaps)}{reach}: {matches}."]
    if checked < end:
        if following:
            lines.append(f"The original's next row is at iteration {following}: replay up to that.")
        lines += _differences(trainer, past, start, additions=False)
    if incomparable:
        why = "because their plugins have changed options or a time trigger"
        lines.append(f"Not compared, {why}: {listed(sorted(incomparable))}.")
    if lacking:
        lines.append(
            f"Not compared, because only the original logged them: {listed(sorted(lacking))}."
        )
    return True, lines


def _gap(a: object, b: object) -> float:
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return max((_gap(x, y) for x, y in zip(a, b, strict=True) if x != y), default=0.0)
    if isinstance(a, float) and isinstance(b, float) and math.isfinite(a - b):
        return abs(a - b) / max(abs(a), abs(b), 1e-6)
    return math.inf


def _weights(past: Run, replay: Run, iteration: int) -> list[_distances.Distance] | None:
    """Those that differ, if both runs saved that iteration."""
    saved = [
        [e.path for e in run.checkpoints() if e.iteration == iteration] for run in (past, replay)
    ]
    if not all(saved):
        return None
    try:
        both = [_format.read(paths[0]) for paths in saved]
        prefixes, _ = _distances.weights_in(*both)
        found = _distances.distances(*both)
    except treadle.ConfigError:  # it is damaged, or the live run has pruned it
        return None
    return [each for each in found if each.name.startswith(prefixes)] if prefixes else None


def _unfaithful(trainer: Trainer, past: Run, start: int, iteration: int, what: str) -> list[str]:
    return [
        f"NOT faithful: at iteration {iteration}, {what}.",
        *_differences(trainer, past, start, additions=True),
        "An added plugin may change training, the code or the data may have changed since, or the "
        "run may not be repeatable. Check that with `treadle verify`.",
    ]


def _differences(trainer: Trainer, past: Run, start: int, additions: bool) -> Iterator[str]:
    """What the configs say of why the replay may not be the original."""
    changes = _runs.config_changes(past.settings, trainer.settings) if past.settings else ()
    for key, then, now in [each for each in changes if additions or each[1] != "not set"][:10]:
        yield f"  {key} was {then}, and is {now} here."
    if not start and "seed" not in past.settings:
        yield "  The original's config has no seed, so its first random numbers may be different."
