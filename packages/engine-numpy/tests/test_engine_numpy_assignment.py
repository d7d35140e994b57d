"""Assignment to a part of a value, and the rule that limits a parameter's norm."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from treadle import ConfigError
from treadle_numpy import Optimizer, Parameter, ShapeError, Variable, check_gradients
from treadle_numpy import functions as F
from treadle_numpy.rules import MaxNorm, Restrict, Scale


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(arrays.array_shapes(min_dims=0, max_dims=3, max_side=3), st.booleans(), st.data())
def test_any_index_is_assigned_as_numpy_does_and_has_both_gradients(shape, broadcast, data):
    keys = arrays.basic_indices(shape, allow_newaxis=True) | arrays.arrays(bool, shape)
    if shape:
        keys |= arrays.integer_array_indices(shape) | st.just((..., [0, -1, 0]))
    key, draw = data.draw(keys), np.random.default_rng(0).normal
    x = np.asarray(draw(size=shape))
    value = np.asarray(draw(size=x[key].shape[broadcast:]))
    replaced, added, before = x.copy(), x.copy(), x.copy()
    replaced[key] = value
    np.add.at(added, key, np.broadcast_to(value, x[key].shape))
    for function, expected in ((F.set_at, replaced), (F.add_at, added)):
        np.testing.assert_array_equal(function(x, key, value).data, expected)
        check_gradients(lambda x, value: function(x, key, value), x, value)  # noqa: B023
        single = Variable(value.astype("float32"))
        y = function(x, key, single)
        y.sum().backward()
        assert (y.dtype, single.grad.dtype) == ("float32", "float32")
    np.testing.assert_array_equal(x, before)


def test_assignment_in_place_and_a_value_that_does_not_fit_are_explained():
    x = Variable(np.zeros((2, 3)))
    with pytest.raises(TypeError, match="set_at"):
        x[0] = 1.0
    with pytest.raises(ShapeError, match=r"\(2, 3\) and float64 \(2,\)"):
        F.set_at(x, 0, np.ones(2))


@pytest.mark.parametrize(
    ("chain", "words"),
    [
        ((MaxNorm(1.0), Scale(0.1)), "must come last"),
        ((Scale(0.1), MaxNorm(1.0, axis=1)), r"does not fit bias, of shape \(2,\)"),
    ],
)
def test_a_norm_limit_that_cannot_hold_is_refused_before_any_weight_moves(chain, words):
    parameters = {"weight": Parameter(np.ones((2, 2))), "bias": Parameter(np.ones(2))}
    for p in parameters.values():
        p.grad = np.ones(p.shape)
    with pytest.raises(ConfigError, match=words):
        Optimizer(*chain).update(parameters)
    assert all((p.data == 1).all() for p in parameters.values())
    limited = Restrict(Scale(0.5), MaxNorm(0.1), to="weight")
    Optimizer(limited, Restrict(Scale(0.5), to="bias")).update(parameters)
    np.testing.assert_allclose(parameters["weight"].data, 0.05)
    np.testing.assert_allclose(parameters["bias"].data, 0.5)
