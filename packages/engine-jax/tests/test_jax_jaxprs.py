"""What the engine assumes of jaxprs. If an upgrade of JAX fails here, mend `_jaxprs.py`."""

import jax
import jax.numpy as jnp

from treadle_jax import _jaxprs

X = jnp.arange(3.0)


def test_an_operation_knows_its_named_scopes_apart_from_transformations():
    inner = jax.vmap(jax.named_scope("inner")(jax.lax.sin))
    [eqn] = jax.make_jaxpr(jax.named_scope("outer")(inner))(X).eqns
    assert _jaxprs.scopes(eqn) == ["outer", "inner"]


def test_a_users_jit_can_be_told_from_jaxs_own_and_inlined():
    closed = jax.make_jaxpr(jax.jit(lambda x: jnp.cumsum(jax.nn.relu(jax.lax.sin(x)))))(X)
    eqns = _jaxprs.written_out(closed, [X], lambda eqn: False).eqns
    assert [_jaxprs.name_of(eqn) for eqn in eqns] == ["sin", "relu", "cumsum"]


def test_a_jaxpr_can_be_given_other_results():
    closed = jax.make_jaxpr(lambda x: (2 * x).sum())(X)
    results = [*closed.eqns[0].outvars, *closed.jaxpr.outvars]
    doubled, total = _jaxprs.function_of(closed, closed.eqns, results)(X)
    assert (doubled.tolist(), total) == ([0, 2, 4], 6)
