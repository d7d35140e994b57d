"""Where two runs part, and the likely cause, in words."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from treadle_checkpoint import _rows
from treadle_checkpoint._elsewhere import listed
from treadle_checkpoint._verify.jobs import DOUBT, Trace
from treadle_checkpoint._verify.prints import Print, differing

_WEIGHTS = "updater/model/"
#: What decides later steps. The data's own state is left out: a loader may spell a position anew.
_STATE = ("changed/updater/", "changed/data/", "random/", "plugins/", "updater/")
_PARTS = ("batch", "reports", "weights", "log", "state", "length")


@dataclass(frozen=True)
class Difference:
    iteration: int
    part: str
    names: list[str]
    values: tuple[str, str] = ("", "")
    #: Whether it is no larger than a change in the order of a sum.
    rounding: bool = False

    def __str__(self) -> str:
        names = listed(self.names)
        what = {
            "batch": f"the batch differs, in field {names or 0}",
            "reports": f"the step's reports differ: {names}",
            "weights": f"the weights differ: {names}",
            "log": f"the log differs: {names}",
            "state": f"the saved state differs: {names}",
            "length": "one run has ended and the other has not",
        }[self.part]
        a, b = self.values
        first = "the first is " * (len(self.names) > 1)
        when = f"In iteration {self.iteration}" if self.iteration else "Before the first step"
        return f"{when}, {what}{f' ({first}{a} against {b})' * bool(a and b)}."


def _difference(
    iteration: int, part: str, paths: list[str], a: dict[str, Print], b: dict[str, Print]
) -> Difference:
    x, y = (side.get(paths[0], Print(0, "absent")) for side in (a, b))
    sizes = [(a[p].size, b[p].size) if p in a and p in b else (None, None) for p in paths]
    close = all(p is not None and q is not None and abs(p - q) <= 1e-6 * abs(p) for p, q in sizes)
    names = [path.removeprefix(_WEIGHTS) for path in paths]
    return Difference(iteration, part, names, (x.shown, y.shown), close)


def _first(one: Trace, other: Trace, part: str, after: int) -> Iterator[Difference]:
    """The first difference in "batch", "reports" or "weights", if there is one."""
    ours, theirs = (each.prints["state" if part == "weights" else part] for each in (one, other))
    for iteration in sorted(n for n in ours.keys() & theirs.keys() if n > after):
        a, b = ours[iteration], theirs[iteration]
        paths = differing(a, b)
        if part == "weights":
            paths = [path for path in paths if path.startswith(_WEIGHTS)]
        elif part == "reports":  # an observer may report too
            paths = [path for path in paths if path in a and path in b]
        if paths:
            yield _difference(iteration, part, paths, a, b)
            return


def in_training(one: Trace, other: Trace, after: int = -1) -> list[Difference]:
    """The first difference in each of the batches, the reports and the weights."""
    found = [each for part in _PARTS[:3] for each in _first(one, other, part, after)]
    if one.last != other.last:
        found.append(Difference(min(one.last, other.last) + 1, "length", []))
    return found


def in_logs(one: Trace, other: Trace) -> list[_rows.Parting]:
    found: list[_rows.Parting] = []
    for iteration, a, b in _rows.paired(one.log, other.log):
        keys = [key for key in {**a, **b} if key not in _rows.POSITION and not _rows.is_time(key)]
        found += _rows.partings(iteration, a, b, keys)
    return found


def first_of(partings: list[_rows.Parting]) -> list[Difference]:
    keys = [each.key for each in partings if each.iteration == partings[0].iteration]
    return [Difference(each.iteration, "log", keys, each.values) for each in partings[:1]]


def unsteady(one: Trace, other: Trace) -> set[str]:
    """The paths of state and attributes that differ between two unbroken runs."""
    pairs = ((one.prints[part], other.prints[part]) for part in ("state", "attributes"))
    return {p for a, b in pairs for n in a.keys() & b.keys() for p in differing(a[n], b[n])}


def in_state(
    one: Trace, other: Trace, after: int, skip: Collection[str], part: str = "state"
) -> list[Difference]:
    """The first difference in what is saved beside the weights, or in the attributes."""
    ours, theirs = one.prints[part], other.prints[part]
    for iteration in sorted(n for n in ours.keys() & theirs.keys() if n > after):
        a, b = ours[iteration], theirs[iteration]
        paths = [p for p in differing(a, b) if p not in skip and not p.startswith(_WEIGHTS)]
        if part == "state":
            paths = [path for start in _STATE for path in paths if path.startswith(start)]
        if paths:
            return [_difference(iteration, "state", paths, a, b)]
    return []


def told(found: list[Difference]) -> list[str]:
    """The earliest difference and, if that is elsewhere, the first in the weights."""
    first = earliest(found)
    return [str(each) for each in found if each is first] + [
        str(each) for each in found if each.part == "weights" and each is not first
    ]


def earliest(found: list[Difference]) -> Difference:
    return min(found, key=lambda each: (each.iteration, _PARTS.index(each.part)))


def why_unrepeatable(found: list[Difference], one: Trace, other: Trace, seeded: bool) -> str:
    first = earliest(found)
    starts = (each.prints["state"].get(each.start, {}) for each in (one, other))
    generators = [p.removeprefix("random/") for p in differing(*starts) if p.startswith("random/")]
    own = [name for name in generators if "/" in name]
    if not seeded and (generators != own or not first.iteration):
        return "the config has no seed. Add `seed = 0` at its top."
    if own:
        return (
            f"the random generator {listed(own)} is made without a seed, and the config's seed "
            "reaches only the global ones. Give it a seed."
        )
    unseeded = "a generator without a seed, the clock, or the order of a set of strings"
    if first.part == "batch":
        return f"the data's order or augmentation depends on {unseeded}."
    if not first.iteration:
        return f"the model is built from {unseeded}."
    if first.part == "log":
        return f"the evaluation, or a plugin that writes this key, depends on {unseeded}."
    if first.rounding:
        return (
            "the difference is as small as rounding, so a kernel is not deterministic. In PyTorch, "
            "call torch.use_deterministic_algorithms(True)."
        )
    state = [each for each in in_state(one, other, -1, ()) if each.iteration <= first.iteration]
    where = f" The state first differs in {listed(state[0].names)}." if state else ""
    return f"the step, or a schedule, depends on {unseeded}.{where}"


def why_inexact(found: list[Difference], whole: Trace, resumed: Trace, skip: set[str]) -> str:
    first, start = earliest(found), resumed.start
    if said := list(filter(DOUBT.search, resumed.warnings)):
        return f"Treadle warned that {said[0]}"
    for each in in_state(whole, resumed, start, skip, "attributes"):
        if each.iteration <= first.iteration:
            (a, b), others = each.values, each.names[1:]
            more = f" These differ too: {listed(others)}." * bool(others)
            return (
                f"{each.names[0]} is not restored: after iteration {each.iteration} it is {a} in "
                f"the unbroken run and {b} in the resumed one. Save it in its owner's state_dict, "
                f"and set it in load_state_dict.{more}"
            )
    for each in in_state(whole, resumed, start - 1, skip):
        if each.iteration == start or first.part == "state":
            return (
                f"{listed(each.names)} is not restored to its saved value. Check that its owner's "
                "load_state_dict sets everything that state_dict returns, and that "
                "before_training does not reset it."
            )
    if first.part == "batch":
        return (
            "the data has state that is not saved, such as a live iterator, a worker's random "
            "generator, or something that its state_dict leaves out."
        )
    if first.part == "log":
        return "the plugin that writes this key remembers something that its state_dict lacks."
    return (
        "the step depends on something that is not saved, such as a plugin's list, another "
        "module's global, or what an object's own state_dict leaves out."
    )
