import threading
import weakref

import numpy as np
import pytest

from treadle import TreadleError, TreadleWarning
from treadle_numpy import (
    FunctionNode,
    Sequential,
    ShapeError,
    Variable,
    check_gradients,
    extend,
    no_grad,
)
from treadle_numpy import functions as F


class Cube(FunctionNode):
    def __init__(self, slope=3):
        self.slope = slope

    def forward(self, inputs):
        return (inputs[0] ** 3,)

    def backward(self, inputs, grad_outputs):
        return (self.slope * inputs[0] ** 2 * grad_outputs[0],)


def test_gradients_add_up_over_backward_passes():
    x = Variable(np.array([1.0, 2.0]))
    for _ in range(2):
        Cube().apply((x,))[0].sum().backward()
    assert x.grad.tolist() == [6, 24]


def test_two_leaves_never_share_a_gradient_array():
    a, b = Variable(np.ones(2)), Variable(np.ones(2))
    (a + b).backward(np.ones(2))
    a.sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [1, 1])


def test_a_node_can_be_applied_twice():
    x, cube = Variable(2.0), Cube()
    cube.apply(cube.apply((x,)))[0].backward()
    assert x.grad == 9 * 2**8


def test_a_node_without_backward_stops_the_gradient_and_warns_once():
    class Opaque(FunctionNode):
        def forward(self, inputs):
            return inputs

    x = Variable(1.0)
    with pytest.warns(TreadleWarning, match="Opaque has no backward") as caught:
        for _ in range(3):
            (Opaque().apply((x,))[0] + x).backward()
    assert (len(caught), x.grad) == (1, 3)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda _, x: x[0], None, "must return a tuple"),
        (lambda _, x: x, lambda _, x, g: g[0], "each of its 1 inputs"),
        (lambda _, x: x, lambda _, x, g: (g[0][:1],), r"\(1,\) for input 0.*\(2,\)"),
    ],
)
def test_a_node_that_breaks_the_contract_is_named(forward, backward, message):
    node = type("Mine", (FunctionNode,), {"forward": forward, "backward": backward})()
    with pytest.raises(ShapeError, match=f"Mine.*{message}"):
        node.apply((Variable(np.ones(2)),))[0].sum().backward()


@pytest.mark.parametrize("fills", [True, False])
def test_an_unused_outputs_gradient_is_zeros_or_none(fills):
    seen = []

    class Twice(FunctionNode):
        fills_zeros = fills

        def forward(self, inputs):
            return inputs * 2

        def backward(self, inputs, grad_outputs):
            seen.extend(grad_outputs)
            return grad_outputs[1:]

    Twice().apply((Variable(1.0),))[1].backward()
    assert seen == [0 if fills else None, 1]


def test_a_function_can_be_called_later_from_inside_a_module():
    later = Sequential(extend.in_this_module)(ShapeError)
    assert [str(f("oh")) for f in (later, ShapeError)] == ["in Sequential: oh", "oh"]


def test_a_deep_chain_needs_no_recursion_whether_run_backward_or_dropped():
    for run in (True, False):
        x = y = Variable(1.0)
        for _ in range(20_000):
            y = -y
        if run:
            y.backward()
            assert x.grad == 1
        del y


def test_backward_frees_later_values_before_it_reaches_earlier_ones():
    alive = []

    class Spy(Cube):
        def backward(self, inputs, grad_outputs):
            alive.append(later() is not None)
            return super().backward(inputs, grad_outputs)

    hidden = F.tanh(F.tanh(Spy().apply((Variable(np.ones(3)),))[0]))
    later, loss = weakref.ref(hidden.data), hidden.sum()
    del hidden
    loss.backward()
    assert alive == [False]


def test_a_second_backward_needs_the_graph_retained():
    x = Variable(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad == 12
    with pytest.raises(TreadleError, match="retain_graph"):
        y.backward()


def test_backward_from_many_values_needs_a_gradient():
    with pytest.raises(ShapeError, match=r"scalar.*\(2,\)"):
        Variable(np.ones(2)).backward()


def test_no_grad_records_nothing_and_only_in_its_own_thread():
    x, elsewhere = Variable(1.0), []
    with no_grad():
        y = x * 2
        thread = threading.Thread(target=lambda: elsewhere.append(x * 2))
        thread.start()
        thread.join()
    assert (y.creator, y.requires_grad) == (None, False)
    assert elsewhere[0].requires_grad
    assert (x * 2).requires_grad


def test_the_checker_finds_a_wrong_gradient():
    check_gradients(lambda x: Cube().apply((x,)), [1.0, 2.0])
    with pytest.raises(AssertionError, match="input 0 is wrong in 2 of 2"):
        check_gradients(lambda x: Cube(slope=3.01).apply((x,)), [1.0, 2.0])


def test_a_trace_lists_every_operation_with_its_inputs_and_options():
    x = extend.as_variable(np.ones((2, 3)))
    with no_grad(), extend.Trace(x) as trace:
        y = F.softmax(x, 0).detach()
    (first, (middle,)), (second, (last,)) = trace.operations
    assert (first.label, extend.options(first), second.label) == (
        "Softmax",
        {"axis": 0},
        "StopGradient",
    )
    assert first.inputs[0] is x and second.inputs[0] is middle and last is y


def test_python_cannot_branch_on_a_traced_value():
    x = Variable(1.0)
    outside = x * 2
    with extend.Trace(x), extend.Trace():
        assert bool(outside)
        for value in (x, outside > x):
            with pytest.raises(TreadleError, match="control flow"):
                bool(value)
