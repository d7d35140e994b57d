"""`treadle.report` and `treadle.tag` in traced code.

Each call leaves an operation without results in the jaxpr. Unlike a tracer kept in a list, that
finds its way out of the `vmap`, `grad` and `jit` calls inside a loss.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

import treadle
from treadle_jax._jaxprs import written_out

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float)

# Part of every jit's cache key, so that a function jitted by the user is not served a trace made
# outside a trainer, which has no marks, or one made with the other `config.train`.
_mode = jax.make_user_context(None)  # type: ignore[no-untyped-call]


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module, and what was known of the module when it was made."""

    scope: str  # the named scope around it, which no other call has
    module: Any = field(repr=False)
    path: str | None  # if it is itself a part of the parameters
    within: str | None  # its path in the module that called it
    weights: tuple[str, ...]  # the paths of its arrays in it


@dataclass(frozen=True)
class Mark:
    """A report, whose operands are its value and maybe its weight, or with no `path`, a tag.

    With a `call`, it is that call's beginning, and its operands are the module's arrays.
    """

    name: str
    path: str | None = None
    role: str = "tagged"
    call: Call | None = None


def _batched(operands: Sequence[Any], axes: Sequence[int | None], *, mark: Mark) -> Any:
    if mark.call:
        return mark_p.bind(*operands, mark=mark), []
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    value, *weight = (
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    )
    if mark.path is None:
        mark_p.bind(value, mark=mark)
    elif weight:  # as for any key reported many times in a step
        total = weight[0].sum()
        mean = jnp.tensordot(weight[0], value, 1) / jnp.where(total == 0, 1, total)
        mark_p.bind(mean, total, mark=mark)
    else:
        mark_p.bind(value.mean(0), mark=mark)
    return [], []


mark_p: Any = core.Primitive("treadle_mark")
mark_p.multiple_results = True
mark_p.def_impl(lambda *operands, mark: [])
mark_p.def_abstract_eval(lambda *operands, mark: [])
mlir.register_lowering(mark_p, lambda context, *operands, mark: [])
batching.primitive_batchers[mark_p] = _batched
ad.primitive_jvps[mark_p] = lambda primals, tangents, mark: (mark_p.bind(*primals, mark=mark), [])
ad.primitive_transposes[mark_p] = lambda _, *operands, mark: [None] * len(operands)


@contextmanager
def marking(path_of: Callable[[Any], str] | None) -> Iterator[None]:
    """A block in which tags become marks, and reports too unless there is no `path_of`."""

    def report(values: Mapping[str, Any], observer: Any, weight: Any) -> None:
        if path_of is None:
            return
        if not isinstance(values, Mapping):
            raise treadle.ConfigError(f"report takes a dict, not a {type(values).__name__}")
        path = observer if isinstance(observer, str) else path_of(observer)
        for name, value in values.items():
            if not isinstance(value, _NUMERIC):
                raise treadle.ConfigError(
                    f"a jitted loss can report only numbers and arrays, and {name!r} is a "
                    f"{type(value).__name__}"
                )
            operands = (value,) if weight is None else (value, weight)
            mark_p.bind(*map(jnp.asarray, operands), mark=Mark(name, path))

    def tag(value: Any, name: str) -> None:
        for leaf in jax.tree.leaves(value):
            if isinstance(leaf, _NUMERIC):
                mark_p.bind(jnp.asarray(leaf), mark=Mark(name))

    with treadle.intercept(report=report, tag=tag), _mode((treadle.config.train, not path_of)):
        yield


def marks_inside(eqn: core.JaxprEqn) -> Iterator[Mark]:
    """The marks in the body of an operation such as a scan."""
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            if inner.primitive is mark_p:
                yield inner.params["mark"]
            yield from marks_inside(inner)


def jaxpr_of(function: Callable[..., Any], arguments: Sequence[Any]) -> core.ClosedJaxpr:
    """The function's jaxpr, with no mark left inside a jitted call."""
    closed = jax.make_jaxpr(function)(*arguments)
    return written_out(closed, arguments, lambda eqn: any(marks_inside(eqn)))
