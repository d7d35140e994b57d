"""The jitted functions of one loss and one optimizer."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from treadle import ConfigError, Tag, TreadleWarning
from treadle_jax._engine import is_key, widened
from treadle_jax._freezing import kept, moments_of
from treadle_jax._inner import inner_values
from treadle_jax._jaxprs import Atom, ancestors
from treadle_jax._marks import Mark
from treadle_jax._packing import Leaves
from treadle_jax._trace import Loss, Trace, trace_loss
from treadle_jax._trees import Tree


class Optimizer:
    """An optax optimizer with its parameters and its state."""

    def __init__(self, transform: Any, params: Tree, clip_norm: float | None) -> None:
        self._transform, self.params, self._clip_norm = transform, params, clip_norm
        tree = params.changing(params.leaves)
        try:
            state = transform.init(tree)
            _, later = jax.eval_shape(self._update, tree, state, tree)
        except Exception as error:
            raise _unusable(error) from error
        # Some widen a part of their state at the first step, which would then compile twice.
        state = jax.tree.map(lambda x, y: x if is_key(x) else jnp.asarray(x, y.dtype), state, later)
        self.state = Tree(state, "state", mesh=params.mesh)
        self.frozen = frozenset[str]()  # names in `params`

    def _update(self, gradients: Any, state: Any, params: Any) -> Any:
        # Lookahead holds two copies of the parameters, and takes the gradients of one.
        paired = isinstance(gradients, optax.LookaheadParams)
        return self._transform.update(gradients.fast if paired else gradients, state, params)

    def apply(
        self, frozen: frozenset[str], own: Leaves, moments: Leaves, gradients: Leaves
    ) -> tuple[Leaves, Leaves]:
        """The new buffers of the parameters and of the optimizer's state."""
        if frozen:  # so that they count in no norm
            gradients = kept(frozen, self.params, [*map(jnp.zeros_like, gradients)], gradients)
        if (limit := self._clip_norm) is not None:
            norm = jnp.sqrt(sum(jnp.sum(jnp.abs(widened(g)) ** 2) for g in gradients))
            scale = limit / jnp.maximum(norm, limit)
            gradients = [(gradient * scale).astype(gradient.dtype) for gradient in gradients]
        params, state = self.params, self.state
        own, moments = params.layout.unpack(own), state.layout.unpack(moments)
        tree = params.changing(own)
        updates, new = self._update(params.changing(gradients), state.whole(moments), tree)
        own = kept(frozen, params, own, jax.tree.leaves(optax.apply_updates(tree, updates)))
        moments = kept(moments_of(frozen, params, state), state, moments, state.leaves_of(new))
        return params.layout.pack(own), state.layout.pack(moments)


def _unusable(error: Exception) -> ConfigError:
    if "required keyword-only" in str(error):
        return ConfigError(
            f"this optimizer needs more than gradients and parameters ({error}), and a step "
            "gives it only those: choose a first-order one, such as optax.adam"
        )
    return ConfigError(
        f"this optimizer cannot update these parameters ({type(error).__name__}: {error}). A step "
        "calls update(gradients, state, params); optax.lookahead needs optax.LookaheadParams. For "
        "any other call, write the step yourself, in a loop over trainer.steps()."
    )


class Programs:
    """Each takes `own`, the buffers being trained, apart from the `others`, to donate them.

    A step's key is folded here from the run's key and a count, and costs nothing if unused.
    """

    def __init__(
        self,
        name: str,
        loss: Loss,
        params: Mapping[str, Tree],
        state: Tree | None,
        optimizer: Optimizer | None,
    ) -> None:
        self.name, self._loss, self._params, self._state = name, loss, params, state
        self.others = [tree for group, tree in params.items() if group != name]
        self._traces: dict[Any, Trace] = {}
        #: The modules that the loss has called, by path.
        self.modules: dict[str, Any] = {}
        self._inner: dict[Trace, list[tuple[Tag, Atom]]] = {}
        self._tracer = jax.jit(lambda *given: self._trace(self._arguments(*given)))
        self._mesh, own = params[name].mesh, params[name].shardings
        reports = (None, self._mesh and self._mesh.replicated, state and state.shardings)

        def staying(*results: Any) -> dict[str, Any]:
            return {} if self._mesh is None else {"out_shardings": results}

        self.forward = jax.jit(self._forward, **staying(*reports[:2], None))
        self._picker = jax.jit(self._pick, static_argnums=(0, 1))
        self.gradients = jax.jit(self._gradients, **staying(*reports, own))
        if optimizer is not None:
            self._optimizer, moments = optimizer, optimizer.state.shardings
            results = staying(*reports, own, moments)
            self.step = _by_frozen(self._step, donate_argnums=(0, 1, 2), **results)
            self.apply = _by_frozen(optimizer.apply, donate_argnums=(0, 1), **staying(own, moments))

    def _arguments(self, own: Leaves, state: Leaves, others: list[Leaves], *rest: Any) -> Any:
        batch, key, count = rest
        batch = self._mesh.constrained(batch) if self._mesh else batch
        at = list(self._params).index(self.name)
        buffers = zip(self._params.values(), [*others[:at], own, *others[at:]], strict=True)
        groups = [tree.layout.unpack(each) for tree, each in buffers]
        state = self._state.layout.unpack(state) if self._state else []
        return groups, state, batch, jax.random.fold_in(key, count)

    def _trace(self, arguments: Any) -> Trace:
        leaves, structure = jax.tree.flatten(arguments)
        signature = (structure, *map(jax.typeof, leaves))
        if signature not in self._traces:
            self._traces[signature] = trace_loss(
                self.name, self._loss, self._params, self._state, arguments
            )
            self.modules |= self._traces[signature].scopes.modules
        return self._traces[signature]

    def _forward(self, *given: Any) -> tuple[Trace, Leaves, dict[str, Leaves]]:
        """The loss and the reports, and by name what is tagged for an evaluation's metrics."""
        arguments = self._arguments(*given)
        traced = self._trace(arguments)
        marks = [eqn for eqn in traced.jaxpr.eqns if _is_scored(eqn.params.get("mark"))]
        values = traced.compute([*traced.outputs, *(eqn.invars[0] for eqn in marks)], arguments)
        scored: dict[str, Leaves] = {}
        for eqn, value in zip(marks, values[len(traced.outputs) :], strict=True):
            scored.setdefault(eqn.params["mark"].name, []).append(value)
        return traced, values[: len(traced.outputs)], scored

    def _pick(self, traced: Trace, places: tuple[int, ...], *given: Any) -> Leaves:
        wanted = [self._inner[traced][place][1] for place in places]
        return traced.compute(wanted, self._arguments(*given))

    def inner(self, wants: Callable[[Tag], bool], *given: Any) -> list[tuple[Tag, jax.Array]]:
        """The inner values wanted, with their tags.

        They get a forward pass of their own, so that the step's program stays as it is.
        """
        traced = self._tracer(*given)
        if traced not in self._inner:
            self._inner[traced] = inner_values(traced)
        hidden = traced.scopes.hidden
        if wanted := [each for each in hidden if wants(each[0])]:
            hidden[:] = [each for each in hidden if each not in wanted]
            _warn_of_hidden(wanted)
        tags = {place: tag for place, (tag, _) in enumerate(self._inner[traced]) if wants(tag)}
        values = self._picker(traced, tuple(tags), *given) if tags else []
        return list(zip(tags.values(), values, strict=True))

    def _gradients(self, *given: Any) -> tuple[Trace, Leaves, Leaves, Leaves]:
        groups, *rest = arguments = self._arguments(*given)
        traced, at = self._trace(arguments), list(self._params).index(self.name)
        used = {
            traced.parameters.get(var) for var in ancestors(traced.jaxpr, traced.outputs[:1])[1]
        }
        if used.isdisjoint(self._params[self.name].keys(f"{self.name}/")):
            raise ConfigError(
                f"the loss doesn't depend on the parameters that the optimizer trains, "
                f"{self.name!r}: compute it from the loss function's first argument, and not "
                "from parameters that it closes over"
            )

        def loss(own: Leaves) -> tuple[jax.Array, Leaves]:
            arguments = [*groups[:at], own, *groups[at + 1 :]], *rest
            values = traced.compute([*traced.outputs, *traced.state], arguments)
            return values[0], values

        gradients, values = jax.grad(loss, has_aux=True)(groups[at])
        count = len(traced.outputs)
        state = self._state.layout.pack(values[count:]) if self._state else []
        # For a complex parameter, the way down is against the conjugate of JAX's gradient.
        return traced, values[:count], state, [g.conj() for g in gradients]

    def _step(self, frozen: frozenset[str], own: Leaves, moments: Leaves, *rest: Any) -> Any:
        traced, values, state, gradients = self._gradients(own, *rest)
        return traced, values, state, *self._optimizer.apply(frozen, own, moments, gradients)


def _is_scored(mark: Any) -> bool:
    return mark in (Mark("output"), Mark("target"))


def _by_frozen(function: Callable[..., Any], **options: Any) -> Callable[[frozenset[str]], Any]:
    """A program for each set of frozen parameters, which does none of the work for those."""
    return functools.cache(lambda frozen: jax.jit(functools.partial(function, frozen), **options))


def _warn_of_hidden(hidden: list[tuple[Tag, str]]) -> None:
    tagged = {f"the value tagged {t.name!r}": block for t, block in hidden if t.role == "tagged"}
    modules = [(f"the module {t.path}", block) for t, block in hidden if t.role != "tagged"]
    for what, block in [*tagged.items(), *modules[:1]]:
        warnings.warn(
            f"{what} is inside a JAX {block}, where it cannot be watched: return the value from "
            "there, and tag it outside",
            TreadleWarning,
            stacklevel=3,
        )


@functools.partial(jax.jit, donate_argnums=0)
def accumulated(total: Leaves | None, gradients: Leaves, share: float) -> Leaves:
    """`total` plus a share of `gradients`, in at least single precision."""
    shares = [widened(gradient) * share for gradient in gradients]
    return shares if total is None else [a + b for a, b in zip(total, shares, strict=True)]
