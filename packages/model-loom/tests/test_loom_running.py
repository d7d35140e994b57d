import gc
import tracemalloc
import weakref

import numpy as np
import pytest

from treadle_loom import Loom, LoomError, LoomOp, Schedule, TypeShape
from treadle_numpy import Parameter, no_grad

X = TypeShape("float64", ())


def counting_loom(calls):
    def op(name, function):
        def counted(a, b):
            calls.append((name, len(a)))
            return function(a, b)

        return LoomOp(counted, [X, X], [X])

    return Loom({"add": op("add", lambda a, b: a + b), "mul": op("mul", lambda a, b: a * b)})


def test_all_calls_of_an_op_at_one_depth_are_one_call():
    weaver = counting_loom(calls := []).weaver()
    a, b, c = map(weaver.constant, (2.0, 3.0, 4.0))
    first = weaver.mul(weaver.add(a, b), c)
    second = weaver.add(weaver.mul(a, weaver.add(b, c)), weaver.add(c, c))
    assert weaver.run([second, a, first, second]).data.tolist() == [22, 2, 20, 22]
    assert calls == [("add", 3), ("mul", 2), ("add", 1)]


def test_calls_that_no_output_needs_are_not_run():
    weaver = counting_loom(calls := []).weaver()
    unused, a = weaver.constant(9.0), weaver.constant(2.0)
    dead = weaver.mul(weaver.add(unused, a), a)
    assert weaver.run([weaver.add(a, a)]).data.tolist() == [4]
    assert calls == [("add", 1)]
    assert weaver.run([dead]).data.tolist() == [22]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "op 'bad' declares 2 outputs, but returned 1: output 1 is missing"),
        (lambda x: (x, x, x), "op 'bad' declares 2 outputs, but returned 3"),
        (lambda x: (x, x[:1]), "output 1 of op 'bad' has 1 rows, but must have 2"),
        (lambda x: (x.sum(), x), r"output 0 of op 'bad' has shape \(\), but must have \(2,\)"),
        (lambda x: (x, x[:, None]), r"output 1 of op 'bad' has shape \(2, 1\)"),
        (lambda x: (x, x.astype("float32")), "output 1 of op 'bad' has dtype float32"),
        (lambda x: (None, x), "output 0 of op 'bad' must be a .*Variable.* NoneType"),
    ],
)
def test_a_wrong_result_names_the_op_and_the_output(function, message):
    weaver = Loom({"bad": LoomOp(function, [X], [X, X])}).weaver()
    with pytest.raises(LoomError, match=message):
        weaver.run([weaver.bad(weaver.constant(x))[0] for x in (1.0, 2.0)])


def test_an_ops_own_error_says_where_it_was_raised():
    weaver = Loom({"bad": LoomOp(lambda x: 1 / 0, [X], [X])}).weaver()
    with pytest.raises(ZeroDivisionError, match="op 'bad', given 1 rows at depth 1"):
        weaver.run([weaver.bad(weaver.constant(1.0))])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "reads batch input 'xs': pass batch_inputs="),
        ({"x": np.ones(3)}, "unknown batch input 'x'"),
        ({"xs": np.ones(2)}, "reads row 2 of batch input 'xs', which has 2 rows"),
        ({"xs": np.ones((3, 1))}, r"batch input 'xs' has shape \(3, 1\)"),
        ({"xs": np.float64(1)}, r"batch input 'xs' has shape \(\)"),
        ({"xs": np.ones(3, int)}, "batch input 'xs' has dtype int64"),
        ({"xs": [1.0] * 3}, "batch input 'xs' must be .* of type list"),
    ],
)
def test_a_wrong_batch_input_is_named(given, message):
    weaver = Loom({"abs": LoomOp(abs, [X], [X])}, batch_inputs={"xs": X}).weaver()
    with pytest.raises(LoomError, match=message):
        weaver.run([weaver.batch_input("xs", 2)], batch_inputs=given)


def chain(depth, size=1):
    row, start = TypeShape("float64", (size,)), Parameter(np.ones(size))
    loom = Loom({"add": LoomOp(lambda a, b: a + b, [row, row], [row])}, tensors={"start": start})
    weaver = loom.weaver()
    total = weaver.start
    for _ in range(depth):
        total = weaver.add(total, weaver.start)
    return start, weaver.run([total])


def test_a_chain_10000_deep_runs_forward_and_backward():
    start, total = chain(10_000)
    total.backward()
    assert total.item() == start.grad.item() == 10_001


def test_memory_grows_linearly_with_depth():
    def peak(depth):
        tracemalloc.start()
        chain(depth, size=512)[1].sum().backward()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(400) < 4.4 * peak(100)


def test_a_named_tensor_is_read_anew_at_each_run():
    start = Parameter(np.float64(1))
    loom = Loom({"neg": LoomOp(lambda x: -x, [X], [X])}, tensors={"start": start})
    weaver = loom.weaver()
    schedule = weaver.schedule([weaver.neg(weaver.start)])
    before = loom.run(schedule)
    start.data -= 5
    assert (before.item(), loom.run(schedule).item()) == (-1, 4)


def test_an_op_that_writes_into_its_argument_harms_no_other_value():
    def double(x):
        x.data *= 2
        return x

    loom = Loom({"double": LoomOp(double, [X], [X])})
    weaver = loom.weaver()
    one = weaver.constant(1.0)
    schedule = weaver.schedule([one, two := weaver.double(one), weaver.double(two)])
    assert [loom.run(schedule).data.tolist() for _ in range(2)] == [[1, 2, 4]] * 2


def test_nothing_is_recorded_without_gradients():
    with no_grad():
        assert not chain(3)[1].requires_grad


def test_a_run_is_freed_without_the_garbage_collector():
    seen = []

    def square(x):
        seen.append(weakref.ref(x))
        return x * x

    loom = Loom({"square": LoomOp(square, [X], [X])}, tensors={"x": Parameter(np.float64(2))})
    gc.disable()
    try:
        weaver = loom.weaver()
        result = loom.run(Schedule.merge([weaver.schedule([weaver.square(weaver.x)])]))
        assert seen[0]() is not None
        del result
        assert seen[0]() is None
    finally:
        gc.enable()
