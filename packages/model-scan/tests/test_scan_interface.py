import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import treadle
from treadle import ConfigError, TreadleError
from treadle_numpy import (
    SGD,
    BatchNorm,
    Embedding,
    FunctionNode,
    Linear,
    LSTMCell,
    Module,
    Parameter,
    StandardUpdater,
    Variable,
)
from treadle_numpy import functions as F
from treadle_scan import _node, explain, scan, taps, with_past
from treadle_scan._tracing import _random_position


def running_sum(total, x):
    return total + x, total + x


def test_reverse_lines_the_outputs_up_with_the_inputs():
    total, sums = scan(running_sum, 0.0, np.arange(4.0), reverse=True)
    assert (total.item(), sums.data.tolist()) == (6, [6, 6, 5, 3])


def test_nesting_comes_back_as_it_went_in():
    class Pair(NamedTuple):
        low: object
        high: object

    def step(c, x):
        assert x["none"] is None
        return Pair(F.minimum(c.low, x["v"]), [F.maximum(c.high[0], x["v"])]), {"y": (x["v"], None)}

    carry, ys = scan(step, Pair(9.0, [0.0]), {"v": np.array([3.0, 1, 4]), "none": None})
    assert (carry.low.item(), carry.high[0].item(), ys["y"][1]) == (1, 4, None)
    assert ys["y"][0].data.tolist() == [3, 1, 4]


def test_until_keeps_the_step_that_ends_the_loop_and_the_limit_may_be_huge():
    last, ys = scan(lambda n, _: (n + 1, n), 0, None, length=10**15, until=lambda n: n >= 300)
    assert (last.item(), ys.data.tolist()) == (300, list(range(300)))


def test_taps_read_a_sequence_at_several_offsets():
    _, ys = scan(lambda _, x: (None, F.stack(x)), None, taps(np.arange(5), [1, -2]))
    assert ys.data.tolist() == [[3, 0], [4, 1]]
    assert taps(np.arange(5), [2])[0].tolist() == [2, 3, 4]
    assert [len(x) for x in taps(np.arange(2), [-3, 3])] == [0, 0]


def test_past_states_give_fibonacci_numbers_and_their_gradients():
    first = Variable(0.0), Variable(1.0)
    step = with_past(lambda past, _: (past[0] + past[1],) * 2, [-1, -2])
    _, ys = scan(step, first, None, length=6)
    ys[-1].backward()
    assert ys.data.tolist() == [1, 2, 3, 5, 8, 13]
    assert [x.grad for x in first] == [8, 13]
    with pytest.raises(ConfigError, match="tuple of 2 states"):
        scan(step, 0.0, None, length=6)
    with pytest.raises(ConfigError, match="negative"):
        with_past(running_sum, [0])


def test_zero_steps_give_empty_outputs_and_change_nothing():
    norm, h0 = BatchNorm(3), np.ones((2, 3), np.float32)
    last, ys = scan(lambda h, x: (norm(h + 1), F.log(x)[0]), h0, np.ones((0, 2, 3), np.float32))
    assert (last.data is h0, ys.shape, ys.dtype) == (True, (0, 3), np.float32)
    assert not norm.running_mean.data.any()


def test_code_is_cached_by_structure_and_not_by_values_or_length():
    def run(rate, length, function=F.tanh):
        return scan(
            lambda h, x: (function(F.clip(h, None, 4 * rate) * rate + x), None),
            0.0,
            np.full(length, rate),
        )[0].item()

    run(0.5, 3)
    misses = _node._program.cache_info().misses
    assert run(0.25, 2) == pytest.approx(np.tanh(np.tanh(0.25) * 0.25 + 0.25))
    assert _node._program.cache_info().misses == misses
    assert run(0.25, 1, F.sin) == pytest.approx(np.sin(0.25))


def test_lazy_modules_work_in_a_step_in_float32():
    cell, table, ids = LSTMCell(4), Embedding(6, 3), np.arange(12).reshape(6, 2) % 5
    state = first = (np.zeros((2, 4), np.float32),) * 2
    scan(lambda s, x: (cell(table(x), s), None), first, ids)[0][1].sum().backward()
    parameters = [*cell.parameters().values(), table.weight]
    grads = [p.grad for p in parameters]
    cell.clear_gradients(), table.clear_gradients()
    for x in ids:
        state = cell(table(x), state)
    state[1].sum().backward()
    for p, grad in zip(parameters, grads, strict=True):
        assert grad.dtype == np.float32
        np.testing.assert_allclose(grad, p.grad, atol=1e-5)


def test_dropout_draws_afresh_at_each_step_and_not_in_evaluation():
    def masks():
        return scan(lambda _, x: (None, F.dropout(np.ones(64))), None, None, length=5)[1].data

    assert len({row.tobytes() for row in [*masks(), *masks()]}) == 10
    with treadle.using_config("train", False):
        assert masks().min() == 1


def test_an_operation_with_effects_runs_once_a_step():
    seen = []

    class Spy(FunctionNode):
        def forward(self, inputs):
            seen.append(inputs[0])
            return (inputs[0] + 1,)

    scan(lambda h, _: (Spy().apply((h * 2,))[0], None), 0.0, None, length=4)
    assert seen == [0, 2, 6, 14]


def test_data_of_a_traced_value_is_that_steps_and_takes_no_gradient():
    xs = Variable(np.arange(1.0, 4))
    _, ys = scan(lambda _, x: (None, x * x.data), None, xs)
    ys.sum().backward()
    assert (ys.data.tolist(), xs.grad.tolist()) == ([1, 4, 9], [1, 2, 3])


def test_threads_do_not_share_buffers():
    def run(rate):
        step = lambda h, x: (F.tanh(h * rate + F.sin(x)), None)  # noqa: E731
        return scan(step, np.zeros(2000), np.full((200, 2000), rate))[0].data[0]

    rates = [0.1, 0.2, 0.3, 0.4] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, rates)) == [run(rate) for rate in rates]


def test_a_step_of_thousands_of_operations_needs_no_deep_recursion():
    def step(h, x):
        for _ in range(700):
            h = h * 0.999 + x
        return h, None

    xs = Variable(np.ones(2))
    scan(step, 0.0, xs)[0].backward()
    assert xs.grad[1] == pytest.approx(sum(0.999**i for i in range(700)))


ONES = np.ones((3, 2))


@pytest.mark.parametrize(
    ("step", "carry", "xs", "options", "message"),
    [
        (running_sum, 0.0, ONES, {}, r"carry starts as float64 \(\), .* \(2,\)"),
        (running_sum, 0, ONES[:, 0], {}, "starts as int64 .* returned float64"),
        (
            lambda h, x: ((h, h), x),
            0.0,
            ONES,
            {},
            r"given carry, but returned carry\[0\], carry\[1\]",
        ),
        (lambda h, x: h, 0.0, ONES, {}, r"must return \(carry, y\)"),
        (running_sum, 0.0, {"a": ONES, "b": ONES[1:]}, {}, r"xs\['a'\] has 3, xs\['b'\] has 2"),
        (running_sum, 0.0, ONES, {"length": 2}, "length has 2, xs has 3"),
        (running_sum, 0.0, None, {}, "give the number of steps"),
        (running_sum, 0.0, [1, 2], {}, "make a list of steps into an array"),
        (running_sum, "h", ONES, {}, "carry must be an array of numbers"),
        (running_sum, 0.0, None, {"length": -1}, "0 or more, not -1"),
        (running_sum, 0.0, ONES, {"truncate_gradient": 1.5}, "0 or more, not 1.5"),
        (running_sum, ONES[0], ONES, {"until": lambda h: h > 1}, "one boolean"),
        (running_sum, ONES[0], ONES, {"until": True}, "must be a function"),
        (lambda h, x: (h if x[0] > 0 else -h, x), 0.0, ONES, {}, "Python control flow.*where"),
        (lambda h, x: (h + float(h * 2), x), 0.0, ONES, {}, "Python control flow"),
        (lambda h, x: (h + np.random.rand(), x), 0.0, ONES, {}, "pass them in xs"),
        (lambda h, x: (h, x[x > 0]), 0.0, np.tri(3), {}, r"\(1,\) at the first step.*\(2,\)"),
        (lambda h, x: (h, F.embedding(x, ONES)), 0.0, np.array([0, -1]), {}, "index -1 is out"),
    ],
)
def test_a_mistake_names_its_cause(step, carry, xs, options, message):
    with pytest.raises(TreadleError, match=message):
        scan(step, carry, xs, **options)


class Recurrent(Module):
    def __init__(self):
        self.inner = Linear(3)

    def forward(self, xs):
        def step(h, x):
            before = treadle.tag(F.dropout(h, 0.2) * 0.3 + self.inner(x), "before")
            h = F.sigmoid(before + h)
            treadle.report({"level": h.mean()}, self)
            return h, None

        return scan(step, np.zeros((len(xs), 3), np.float32), xs.swapaxes(0, 1))[0].sum()


def trained(out, *plugins):
    treadle.seed(0)
    data = treadle.SerialIterator((np.random.rand(8, 5, 2).astype(np.float32),), 4)
    updater = StandardUpdater(Recurrent(), SGD(lr=0.1))
    return treadle.Trainer(updater, data, (4, "iteration"), out=out, plugins=plugins)


def test_tags_reports_and_module_values_come_out_stacked_and_watching_changes_nothing(tmp_path):
    class Listener:
        @treadle.hookimpl
        def on_report(self, observation):
            self.level = observation["main/level"].value

    listener = Listener()
    watched = trained(tmp_path / "a", listener)
    with watched.updater.watch(lambda tag: True) as found:
        watched.run()
    plain = trained(tmp_path / "b")
    plain.run()
    last = {(tag.path, tag.role, tag.name): np.asarray(value) for tag, value in found}
    before, output = last["main", "tagged", "before"], last["main/inner", "output", "output"]
    assert before.shape == output.shape == (5, 4, 3)
    assert last["main/inner", "input", "x"].shape == (5, 4, 2)
    h, levels = 0, []
    for each in before:
        h = 1 / (1 + np.exp(-each - h))
        levels.append(h.mean())
    np.testing.assert_allclose(listener.level, levels, rtol=1e-5)
    for name, value in plain.updater.parameters().items():
        assert value.tobytes() == watched.updater.parameters()[name].tobytes()


def test_a_tag_in_a_nested_scan_has_both_time_axes():
    def outer(_, row):
        return None, scan(lambda h, x: (treadle.tag(h + x, "sum"), None), 0.0, row)[0]

    seen = {}
    with treadle.intercept(tag=lambda value, name: seen.update({name: value.data})):
        scan(outer, None, np.arange(6.0).reshape(2, 3), reverse=True)
    assert seen["sum"].tolist() == [[0, 1, 3], [3, 7, 12]]


def test_a_graph_shows_a_scan_as_one_operation():
    w = Parameter(np.eye(2))
    last, _ = scan(lambda h, x: (F.tanh(h @ w + x), None), ONES[0], ONES)
    graph = treadle.arrays.graph([last])
    assert [node.name for node in graph.nodes if node.kind == "operation"] == ["scan"]


def test_explain_leaves_the_random_state_alone():
    np.random.seed(0)
    assert "def forward" in explain(lambda h, x: (h, F.dropout(x)), 0.0, ONES)
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_numpy_still_lays_out_its_generators_state_as_scan_reads_it():
    np.random.rand()
    _, key, position, *_ = np.random.get_state()
    assert _random_position() == key.tobytes() + np.intc(position).tobytes()


def test_the_compiler_imports_no_engine():
    code = """if True:
        import sys, types
        package = sys.modules["treadle_scan"] = types.ModuleType("treadle_scan")
        package.__path__ = sys.argv[1:]
        import treadle_scan._program
        assert "treadle_numpy" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, *sys.modules["treadle_scan"].__path__], check=True)
