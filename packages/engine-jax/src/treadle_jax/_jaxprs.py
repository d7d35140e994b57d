"""What is read of a jaxpr beyond its documented form.

JAX promises nothing of these details from one minor release to the next, hence the upper bound.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

Atom = core.Var | core.Literal
_LIBRARY = os.path.dirname(jax.__file__) + os.sep
_INLINE = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True  # a flag in older versions


def variables(atoms: Sequence[Atom]) -> Iterator[core.Var]:
    return (atom for atom in atoms if isinstance(atom, core.Var))


def ancestors(jaxpr: Any, roots: Sequence[Atom]) -> tuple[list[core.JaxprEqn], set[core.Var]]:
    """The operations that `roots` come from, in order, and the values that those take."""
    needed, eqns = set(variables(roots)), []
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    return eqns[::-1], needed


def scopes(eqn: core.JaxprEqn) -> list[str]:
    """The `jax.named_scope` blocks around an operation, without transformations such as vmap."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Scope"]


def name_of(eqn: core.JaxprEqn) -> str:
    """A function of JAX's, such as relu, goes by its own name and not by that of the call."""
    if eqn.primitive is core.primitives.jit_p:
        return str(eqn.params["name"]).lstrip("_")
    if "call_jaxpr" in eqn.params:
        return str(next(core.jaxprs_in_params(eqn.params)).debug_info.func_name).lstrip("_")
    return str(eqn.primitive.name)


def function_of(
    closed: core.ClosedJaxpr, eqns: list[core.JaxprEqn], results: Sequence[Atom]
) -> Callable[..., list[jax.Array]]:
    """A function of the jaxpr's arguments, with other operations and other results."""
    debug_info = closed.jaxpr.debug_info._replace(result_paths=None)
    jaxpr = closed.jaxpr.replace(eqns=eqns, outvars=list(results), debug_info=debug_info)
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts))  # type: ignore[no-any-return]


def written_out(
    closed: core.ClosedJaxpr, arguments: Sequence[Any], also: Callable[[core.JaxprEqn], bool]
) -> core.ClosedJaxpr:
    """`closed` with the user's jitted functions inlined. JAX's own stay whole, unless `also`."""

    def opens(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive is not core.primitives.jit_p:
            return False
        source = eqn.params["jaxpr"].jaxpr.debug_info.func_filename or _LIBRARY
        return not source.startswith(_LIBRARY) or also(eqn)

    before: list[Any] = []
    # JAX keeps a call that has shardings of its own, so some may never go.
    while (calls := [eqn.params["jaxpr"] for eqn in closed.eqns if opens(eqn)]) not in ([], before):
        eqns = [
            eqn.replace(params=eqn.params | {"inline": _INLINE}) if opens(eqn) else eqn
            for eqn in closed.eqns
        ]
        before = calls
        closed = jax.make_jaxpr(function_of(closed, eqns, closed.jaxpr.outvars))(*arguments)
    return closed
