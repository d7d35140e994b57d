"""A loss function, run once for a batch shape and kept as a jaxpr.

The step, evaluation, inner values and the graph all come from it, so that looking at a model
never runs its Python again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from treadle import ConfigError, report
from treadle_jax._batches import unboxed
from treadle_jax._calls import marking_calls
from treadle_jax._jaxprs import Atom, function_of
from treadle_jax._marks import jaxpr_of, mark_p, marking, marks_inside
from treadle_jax._packing import Leaves
from treadle_jax._scopes import Scopes
from treadle_jax._trees import Tree, field_names, subtrees

Loss = Callable[..., Any]


class Reported(NamedTuple):
    """`value` and `weight` are places in `Trace.outputs`."""

    path: str
    name: str
    value: int
    weight: int | None


@jax.tree_util.register_static
class Trace:
    """Static, so that a jitted step can return the one that it was compiled from."""

    def __init__(
        self,
        name: str,
        closed: core.ClosedJaxpr,
        params: Mapping[str, Tree],
        fields: Sequence[str],
        first_field: int,
    ) -> None:
        """The jaxpr takes the parameters first, and the batch's `fields` from `first_field` on."""
        self.name, self._closed = name, closed
        self.jaxpr = closed.jaxpr
        names = [key for group, tree in params.items() for key in tree.keys(f"{group}/")]
        self.parameters = dict(zip(self.jaxpr.invars, names, strict=False))
        self.batch = dict(zip(self.jaxpr.invars[first_field:], fields, strict=False))
        #: The loss, and then the values and weights that were reported.
        self.outputs: list[Atom] = self.jaxpr.outvars[:1]
        self.state: list[Atom] = self.jaxpr.outvars[1:]
        self.reports: list[Reported] = []
        self.scopes = Scopes(name, set(params), self.jaxpr, self.parameters)
        for eqn in self.jaxpr.eqns:
            if eqn.primitive is mark_p and (mark := eqn.params["mark"]).path is not None:
                at = len(self.outputs)
                weight = at + 1 if eqn.invars[1:] else None
                self.reports.append(Reported(mark.path, mark.name, at, weight))
                self.outputs += eqn.invars
            for mark in marks_inside(eqn):
                if mark.path is not None:
                    raise ConfigError(
                        f"{mark.name!r} is reported inside a JAX {eqn.primitive.name}, from which "
                        "values cannot be taken: return it from there, and report it outside"
                    )

    def compute(self, wanted: Sequence[Atom], arguments: Any) -> list[jax.Array]:
        """These values of the trace, for other arguments of the same shapes."""
        eqns = [eqn for eqn in self.jaxpr.eqns if eqn.primitive is not mark_p]
        return function_of(self._closed, eqns, wanted)(*jax.tree.leaves(arguments))


def trace_loss(
    name: str, loss: Loss, params: Mapping[str, Tree], state: Tree | None, arguments: Any
) -> Trace:
    """`arguments` are each tree's leaves in `params`' order, the state's, a batch and a key."""
    flat, structure = jax.tree.flatten(arguments)

    def run(*flat: Any) -> Leaves:
        groups, state_leaves, batch, key = jax.tree.unflatten(structure, flat)
        batch = unboxed(batch)
        trees = {n: tree.whole(x) for (n, tree), x in zip(params.items(), groups, strict=True)}
        modules = {path: node for n, tree in trees.items() for path, node in subtrees(tree, n)}
        paths = {id(node): path for path, node in modules.items()}
        with marking(lambda observer: paths.get(id(observer), "main")), marking_calls(modules):
            if state is None:
                return [_checked_loss(name, loss(trees, batch, key))]
            result = loss(trees, state.whole(state_leaves), batch, key)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ConfigError(
                    "with state=, the loss function must return (loss, state), not "
                    f"{_described(result)}"
                )
            return [_checked_loss(name, result[0]), *_checked_state(result[1], state, state_leaves)]

    closed = jaxpr_of(run, flat)
    return Trace(
        name, closed, params, field_names(arguments[2]), len(jax.tree.leaves(arguments[:2]))
    )


def _described(value: Any) -> str:
    if isinstance(value, jax.Array):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"


def _checked_loss(name: str, loss: Any) -> jax.Array:
    """Of a mapping it is the "loss", and the other scalars are reported."""
    if isinstance(loss, Mapping):
        if "loss" not in loss:
            raise ConfigError(f"the loss function returned {list(loss)} and no 'loss'")
        for key, value in loss.items():
            scalar = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
            if scalar and key != "loss":
                report({key: value}, name)
        loss = loss["loss"]
    if loss is None:
        fix = "is its return statement missing?"
    elif isinstance(loss, tuple | list):
        fix = "give other values to treadle.report, and for model state, pass state= to the updater"
    elif not isinstance(loss, jax.Array) or not jnp.issubdtype(loss.dtype, jnp.floating):
        fix = "compute it from the parameters with jax.numpy"
    elif loss.shape:
        fix = "reduce it, as with .mean()"
    else:
        return loss
    raise ConfigError(
        f"the loss must be a floating-point scalar, but the loss function returned "
        f"{_described(loss)}: {fix}"
    )


def _checked_state(tree: Any, state: Tree, before: Leaves) -> Leaves:
    if state.structure != (structure := jax.tree.structure(tree)):
        raise ConfigError(
            f"the loss function must return a state like the one it was given, {state.structure}, "
            f"not {structure}"
        )
    leaves = []
    for name, old, leaf in zip(state.names, before, state.leaves_of(tree), strict=True):
        new = jnp.asarray(leaf)
        if getattr(new, "weak_type", False):
            new = new.astype(jnp.result_type(new, old))
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ConfigError(
                f"the state's {name!r} went into the loss function as {_described(old)} and came "
                f"out as {_described(new)}: give it that shape and dtype from the start"
            )
        leaves.append(new)
    return leaves
