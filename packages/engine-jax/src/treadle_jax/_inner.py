"""The inner values of a trace, for whoever watches."""

from dataclasses import dataclass, field

from jax.extend import core

from treadle import Tag
from treadle_jax._jaxprs import Atom, variables
from treadle_jax._marks import mark_p
from treadle_jax._trace import Trace


@dataclass
class _Call:
    """One stretch of operations under a named scope."""

    path: str
    taken: dict[core.Var, None] = field(default_factory=dict)
    made: dict[core.Var, None] = field(default_factory=dict)


def inner_values(trace: Trace) -> list[tuple[Tag, Atom]]:
    """Every marked value, and what each named scope takes from outside and hands on."""
    eqns = trace.jaxpr.eqns
    last_use = {x: i for i, eqn in enumerate(eqns) if eqn.outvars for x in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(trace.outputs[:1]), len(eqns))
    # Only what comes from the batch flows through a model; the rest is weights, state and keys.
    flowing = set(trace.batch)
    found: list[tuple[Tag, Atom]] = []
    calls: list[_Call] = []
    around = [trace.scopes.names((eqn,)) for eqn in eqns]
    # A module and a scope of one path would be pooled. A scope is what the user asked for.
    named = {path for names in around for path in _levels(trace, names)[1:]}

    def close(at: int) -> None:
        call = calls.pop()
        if call.path in trace.scopes.modules and call.path not in named:
            return
        outputs = [var for var in call.made if last_use.get(var, -1) >= at]
        inputs = [var for var in call.taken if var not in call.made]
        for role, values in (("input", inputs), ("output", outputs)):
            values = [var for var in values if var in flowing] or values[: role == "output"]
            for number, var in enumerate(values):
                found.append((Tag(call.path, role, f"{role}_{number}" if number else role), var))

    for at, (eqn, names) in enumerate(zip(eqns, around, strict=True)):
        if eqn.primitive is mark_p:
            tag = trace.scopes.tag(eqn, names)
            if tag and (tag.role == "tagged" or tag.path not in named):
                found.append((tag, eqn.invars[0]))
            continue
        levels = _levels(trace, names)
        while [call.path for call in calls] != levels[: len(calls)]:
            close(at)
        calls += map(_Call, levels[len(calls) :])
        for call in calls:
            call.taken |= dict.fromkeys(variables(eqn.invars))
            call.made |= dict.fromkeys(eqn.outvars)
        if not flowing.isdisjoint(variables(eqn.invars)):
            flowing.update(eqn.outvars)
    while calls:
        close(len(eqns))
    return found


def _levels(trace: Trace, names: list[str]) -> list[str]:
    """The paths of the whole loss and of the named scopes around an operation, outermost first."""
    levels = [trace.scopes.path(names[:1]).partition("/")[0]]
    for at, name in enumerate(names):
        parts = [] if name.startswith("/") else name.split("/")
        levels += [trace.scopes.path([*names[:at], *parts[: n + 1]]) for n in range(len(parts))]
    return list(dict.fromkeys(levels))
