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
    """Every tagged value, and what each named scope takes from outside and hands on."""
    eqns = trace.jaxpr.eqns
    last_use = {x: i for i, eqn in enumerate(eqns) if eqn.outvars for x in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(trace.outputs[:1]), len(eqns))
    # Only what comes from the batch flows through a model; the rest is weights, state and keys.
    flowing = set(trace.batch)
    found: list[tuple[Tag, Atom]] = []
    calls: list[_Call] = []

    def close(at: int) -> None:
        call = calls.pop()
        outputs = [var for var in call.made if last_use.get(var, -1) >= at]
        inputs = [var for var in call.taken if var not in call.made]
        for role, values in (("input", inputs), ("output", outputs)):
            values = [var for var in values if var in flowing] or values[: role == "output"]
            for number, var in enumerate(values):
                found.append((Tag(call.path, role, f"{role}_{number}" if number else role), var))

    for at, eqn in enumerate(eqns):
        scope = trace.scope(eqn)
        if eqn.primitive is mark_p:
            if (mark := eqn.params["mark"]).path is None:
                found.append((Tag(scope, "tagged", mark.name), eqn.invars[0]))
            continue
        while calls and not f"{scope}/".startswith(f"{calls[-1].path}/"):
            close(at)
        parts = scope.split("/")
        calls += [_Call("/".join(parts[: depth + 1])) for depth in range(len(calls), len(parts))]
        for call in calls:
            call.taken |= dict.fromkeys(variables(eqn.invars))
            call.made |= dict.fromkeys(eqn.outvars)
        if not flowing.isdisjoint(variables(eqn.invars)):
            flowing.update(eqn.outvars)
    while calls:
        close(len(eqns))
    return found
