"""Each pass has a case where it fires, and one where it must not."""

import gc
import re
import tracemalloc

import numpy as np
import pytest

from treadle import ConfigError
from treadle_numpy import GRUCell, Parameter, Variable, no_grad
from treadle_numpy import functions as F
from treadle_scan import Scan, explain, explain_all, scan, without
from treadle_scan._program import PASSES

rng = np.random.default_rng(0)
W, H0, XS = Parameter(rng.normal(size=(3, 3))), np.ones((2, 3)), rng.normal(size=(5, 2, 3))


def explained(first, *arguments, **options):
    return (explain_all if isinstance(first, Scan) else explain)(first, *arguments, **options)


def did(name, *arguments, loop=0, **options):
    """What the pass did to the forward loop (0) or the backward loop (1)."""
    return re.findall(rf"^  {name}: +(.*)$", explained(*arguments, **options), re.M)[loop]


def steps(*arguments, loop=0, **options):
    """The lines that run at each step."""
    source = explained(*arguments, **options).split("\ndef ")[1 + loop]
    return "\n".join(re.findall(r"^ {12}(.*)$", source, re.M))


def carried(function):
    return lambda h, x: (function(h, x), None)


def test_constants_are_folded_but_parameters_are_not():
    assert "folded" in did("simplify", carried(lambda h, x: h * F.exp(np.ones(3))), H0, XS)
    assert "folded" not in did("simplify", carried(lambda h, x: h @ F.exp(W)), H0, XS)


def test_unused_inputs_and_operations_are_dropped():
    def step(h, x):
        F.sin(h)
        return F.tanh(h + x[0]), None

    assert "dropped unused inputs: 1" in did("simplify", step, H0, (XS, XS + 1))
    assert "sin(" not in explain(step, H0, (XS, XS + 1))
    with without("simplify"):
        assert "sin(" in explain(step, H0, (XS, XS + 1))


def test_an_unused_draw_is_not_dropped():
    assert "run.calls" in steps(lambda h, x: (h + x, [F.dropout(h), None][1]), H0, XS)


def test_an_output_with_no_gradient_costs_nothing_going_back():
    # The slope of sqrt at 0 is infinite: were it multiplied by zeros, it would give NaN.
    xs = Variable(np.zeros(3))
    total, _ = scan(lambda h, x: (h + x, F.sqrt(x)), 0.0, xs)
    total.backward()
    assert xs.grad.tolist() == [1, 1, 1]


def test_equal_inputs_expressions_and_outputs_are_merged():
    def step(h, x):
        return h, (F.tanh(x[0] * h), F.tanh(h * x[1]))

    merged = did("simplify", step, H0, (XS, XS))
    assert all(f"merged equal {what}" in merged for what in ("inputs", "expressions", "outputs"))
    assert "merged" not in did("simplify", step, H0, (XS, XS.copy()))


def test_carries_are_merged_only_if_they_start_and_stay_equal():
    def same(c, x):
        return (c[0] + x, c[1] + x), None

    assert "merged equal carries" in did("simplify", same, (H0, H0), XS)
    assert "carries" not in did("simplify", same, (H0, H0 * 2), XS)
    assert "carries" not in did("simplify", lambda c, x: ((c[0] + x, c[1] - x), None), (H0, H0), XS)


def test_two_draws_are_not_merged():
    _, (a, b) = scan(lambda _, x: (None, (F.dropout(x), F.dropout(x))), None, np.ones((4, 50)))
    assert (a.data != b.data).any()


def test_what_depends_on_no_step_is_hoisted_both_ways():
    step = carried(lambda h, x: F.tanh(h @ F.exp(W) + x))
    assert "exp: 1" in did("hoist-invariants", step, H0, XS)
    assert "exp: 1" in did("hoist-invariants", step, H0, XS, loop=1)
    assert "exp(" not in steps(step, H0, XS)
    assert "exp(" in steps(carried(lambda h, x: F.exp(h @ W)), H0, XS)
    assert "run.calls" in steps(carried(lambda h, x: h @ F.dropout(W)), H0, XS)


def test_gates_come_from_parts_of_the_weights_unless_the_whole_product_is_used():
    cell = GRUCell(3).astype(np.float64)
    assert "weights cut" in did("hoist-invariants", carried(lambda h, x: cell(x, h)), H0, XS)
    assert "weights cut" not in did(
        "hoist-invariants", lambda h, x: (h + (y := h @ W)[:, :1], y), H0, XS
    )


def test_what_depends_only_on_sequences_is_hoisted_products_included():
    step = carried(lambda h, x: F.tanh(h + F.sin(x @ W)))
    assert "matmul, before the loop: 1" in did("hoist-sequences", step, H0, XS)
    assert not re.search(r"dot\(|sin\(", steps(step, H0, XS))
    assert "cos, before the loop" in did("hoist-sequences", step, H0, XS, loop=1)
    assert did("hoist-sequences", carried(lambda h, x: F.tanh(x + h)), H0, XS) == "nothing to do"


def test_a_hoisted_sum_does_not_take_in_time():
    step = carried(lambda h, x: h + x.sum())
    assert "sum, before the loop" in did("hoist-sequences", step, H0, XS)
    np.testing.assert_allclose(scan(step, H0, XS)[0].data, H0 + XS.sum())


def test_a_step_that_until_never_reaches_is_not_computed():
    total, _ = scan(
        carried(lambda h, x: h + F.log(x)), 0.0, np.array([9.0, 9, -1]), until=lambda h: h > 3
    )
    assert total.item() == pytest.approx(2 * np.log(9))


def test_regrouping_does_not_lose_an_epsilon():
    _, ys = scan(lambda p, _: (p, F.log(1 - p * p + 1e-12)), np.float32(1), None, length=2)
    assert ys.data == pytest.approx(np.log(1e-12))


@pytest.mark.parametrize(
    "floored",
    [
        lambda h, x: x - h + np.full(3, 1e-8),
        lambda h, x: x - h + x * 1e-8,
        lambda h, x: x * 1e-8 + (-h + x),
    ],
)
def test_a_difference_is_taken_before_a_floor_is_added(floored):
    ones = np.ones((2, 3), np.float32)
    _, ys = scan(lambda h, x: (h, F.log(floored(h, x))), ones[0], ones)
    np.testing.assert_allclose(ys.data, np.log(1e-8), rtol=1e-6)


def test_gates_are_shortened_and_saturate_with_no_warning_or_nan():
    def step(h, x):
        z = F.sigmoid(h + x)
        return (1 - z) * h + z * F.tanh(x), z

    h0, xs = Variable(np.float32(0.5)), Variable(np.float32([-1e4, 1e4]))
    assert "gates shortened" in did("simplify", step, h0, xs)
    last, gates = scan(step, h0, xs)
    last.backward()
    assert (last.item(), gates.data.tolist(), xs.grad.tolist(), h0.grad) == (1, [0, 1], [0, 0], 0)


def test_an_accumulated_product_is_taken_after_the_loop():
    step = carried(lambda s, x: s + x.T @ F.tanh(x))
    assert "products taken after the loop: 1" in did("accumulate", step, W, XS)
    recurrent = carried(lambda h, x: F.tanh(h @ W + x))
    assert "products taken after the loop: 1" in did("accumulate", recurrent, H0, XS, loop=1)
    assert steps(recurrent, H0, XS, loop=1).count("dot(") == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda s, x: (0.9 * s + x.T @ x, None),
        lambda s, x: (s + x.T @ x, s),
        lambda s, x: (s + x.T @ (x @ s), None),
        lambda s, x: (s + (p := x.T @ x), p),
    ],
)
def test_a_product_stays_if_its_sum_decays_or_either_is_read(step):
    assert "products" not in did("accumulate", step, W, XS)


def test_independent_loops_of_equal_length_are_merged():
    step, other = carried(lambda h, x: F.tanh(h @ W + x)), carried(lambda h, x: h * x)
    forward, backward = Scan(step, H0, XS), Scan(step, H0, XS, reverse=True)
    assert "stacked: 2" in did("merge-loops", forward, backward)
    assert "stacked: 2" in did("merge-loops", forward, backward, loop=1)
    assert steps(forward, backward).count("tanh(") == 1
    assert "side by side: 2" in did("merge-loops", forward, Scan(other, H0, XS))


def test_loops_that_differ_in_length_stopping_or_truncation_or_both_draw_stay_apart():
    step, noisy = carried(lambda h, x: h + x), carried(lambda h, x: h + F.dropout(x))
    for first, second in [
        (Scan(step, H0, XS), Scan(step, H0, XS[1:])),
        (Scan(step, H0, XS), Scan(step, H0, XS, until=lambda h: h.sum() > 0)),
        (Scan(step, H0, XS), Scan(step, H0, XS, truncate_gradient=2)),
        (Scan(noisy, H0, XS), Scan(noisy, H0, XS)),
    ]:
        assert explain_all(first, second).count("Forward loop") == 2


def peak(steps, **options):
    xs, w = np.zeros((steps, 8, 16)), Parameter(np.eye(16))
    gc.collect()
    tracemalloc.start()
    try:
        with without("in-place"):  # buffers from the pool would go uncounted
            scan(carried(lambda h, x: F.tanh(h @ w + x @ w)), xs[0], xs, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_when_only_the_carry_is_used_and_no_gradient_is():
    with no_grad():
        assert peak(4000) < 1.5 * peak(400)
        with without("history"):
            assert peak(4000) > 5 * peak(400)


def test_a_gradient_keeps_its_history_but_only_as_far_back_as_it_goes():
    assert peak(4000) > 3 * peak(400)
    assert peak(4000, truncate_gradient=50) < 1.5 * peak(400, truncate_gradient=50)


def test_steps_write_into_buffers():
    step = carried(lambda h, x: F.tanh(F.sin(h @ W) + x))
    with no_grad():
        assert re.search(r"sin\(x\d+, u\d+\)", steps(step, H0, XS))
        with without("in-place"):
            assert re.search(r"sin\(x\d+\)", steps(step, H0, XS))


def test_gates_share_their_calls_unless_one_waits_for_the_other():
    def gated(second):
        def step(h, x):
            first = F.sigmoid(h @ W + x)
            return first * F.sigmoid(second(h, first) @ W.T + F.sin(x)), None

        return step

    assert steps(gated(lambda h, first: h), H0, XS).count("exp(") == 1
    assert steps(gated(lambda h, first: first), H0, XS).count("exp(") == 2


def test_many_parts_of_a_gradient_are_summed_in_one_call_but_no_sum_of_the_users_is():
    step = carried(lambda h, x: F.tanh(h @ W) + F.sin(h @ W.T) + F.cos(h * x))
    assert "sums taken in one call: 1" in did("in-place", step, H0, XS, loop=1)
    assert "sums" not in did("in-place", step, H0, XS)


def test_a_sum_that_no_step_changes_is_not_joined():
    def step(h, x):
        return h @ F.exp(F.square(W) + abs(W) + W * 3), None

    with without("hoist-invariants"):
        assert "sums" not in did("in-place", step, H0, XS, loop=1)


def test_no_buffer_is_an_array_that_the_caller_holds():
    def step(h, x):
        return F.tanh(h @ W + x), h

    h0, xs = Variable(H0.copy()), XS.copy()
    last, ys = scan(step, h0, xs)
    before = last.data.copy(), ys.data.copy()
    W.grad = None
    scan(step, h0, xs)[0].sum().backward()
    expected, W.grad = W.grad, None
    scan(step, H0 * 5, XS * 5)[0].sum().backward()
    W.grad = None
    last.sum().backward(retain_graph=True)
    last.sum().backward()
    np.testing.assert_array_equal(W.grad, 2 * expected)
    for held, was in zip((last.data, ys.data, h0.data, xs), (*before, H0, XS), strict=True):
        np.testing.assert_array_equal(held, was)


def test_explain_says_which_passes_are_off_and_a_wrong_name_gets_the_right_one():
    with without("all"):
        assert {did(name, carried(lambda h, x: h + x), H0, XS) for name in PASSES} == {"off"}
    with pytest.raises(ConfigError, match="Did you mean 'in-place'"), without("inplace"):
        pass
