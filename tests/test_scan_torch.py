"""Scan over tensors: awkward steps, and the rest of PyTorch and of Treadle around it."""

import importlib
import itertools
import random
import re
import subprocess
import sys
import warnings
from collections import deque
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treadle
from treadle import ConfigError, TreadleError
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_monitoring import Probe
from treadle_scan import explain, scan, taps, with_past, without
from treadle_scan._torch import node, steps
from treadle_torch import StandardUpdater


def loop(step, h, xs):
    ys = []
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return h, torch.stack(ys)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, g: g)


def double(x):
    return x * 2


class Awkward(nn.Module):
    """Each method does to the state something that one trace would get wrong."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.rows = nn.Parameter(torch.zeros(6, 3))
        self.register_buffer("total", torch.zeros(2, 3))
        self.clock, self.python = itertools.count(), random.Random(0)
        self.generator, self.past, self.last = torch.Generator().manual_seed(0), [], torch.zeros(3)

    def step(self, name):
        return lambda h, x: (h := getattr(self, name)(self.linear(h).tanh() + x), h * 1)

    def branch(self, h):
        return h * 2 if h.sum() > 0 else h - 1

    def number(self, h):
        return h * h.detach().numpy().max()

    def outside_state(self, h):
        self.total.add_(h.detach())
        return h + self.total

    def batch_norm(self, h):
        return F.batch_norm(h, self.norm.running_mean, self.norm.running_var, training=True)

    def view_in_place(self, h):
        h[:, :2].mul_(2)
        return h

    def attribute(self, h):
        h, self.last = h + self.last, h
        return h

    def delay_line(self, h):
        self.past.append(h)
        return h + self.past[-4] if len(self.past) > 3 else h

    def counter(self, h):
        return h + self.rows[next(self.clock)]  # equal values, but not the same gradient

    def python_random(self, h):
        return h * self.python.random()

    def own_generator(self, h):
        return h * torch.rand(3, generator=self.generator)

    def reseeding(self, h):
        torch.manual_seed(1)
        return F.dropout(h)

    def selection(self, h):
        return h * len(h[h > 0])

    def function(self, h):
        return Rounded.apply(h)

    def function_with_no_operation(self, h):
        return Reversed.apply(h)

    def hook(self, h):
        h.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return h

    def script(self, h):
        with warnings.catch_warnings(action="ignore"):
            return torch.jit.script(double)(h)

    def sparse_gradient(self, h):
        return h + F.embedding(h.argmax(1), self.rows, sparse=True)

    def half_precision(self, h):
        return h.bfloat16().float()


def outcome(run, name, around=lambda f: f()):
    torch.manual_seed(0)
    model, xs = Awkward(), torch.randn(6, 2, 3, requires_grad=True)
    h, ys = around(lambda: run(model.step(name), torch.zeros(2, 3), xs))
    grads = torch.autograd.grad(ys.square().sum(), [xs, *model.parameters()], allow_unused=True)
    return h, ys, grads, model.state_dict(), torch.rand(1)


@pytest.mark.parametrize("name", [n for n in vars(Awkward) if n[0] != "_" and n != "step"])
def test_a_step_that_cannot_be_traced_runs_as_the_plain_loop_and_explain_says_so(name):
    assert_close(outcome(scan, name), outcome(loop, name), rtol=0, atol=0)
    text = explain(Awkward().step(name), torch.zeros(2, 3), torch.randn(6, 2, 3))
    assert text.startswith("This scan runs as a plain loop: ")


@pytest.mark.parametrize(
    "around",
    [
        torch.autocast("cpu")(lambda f: f()),
        lambda f: checkpoint(f, use_reentrant=False),
    ],
    ids=["autocast", "checkpoint"],
)
def test_scan_works_under(around, monkeypatch):
    monkeypatch.setattr(
        Awkward, "usual", lambda _, h: F.gelu(F.dropout(h)).cumprod(1), raising=False
    )
    assert_close(outcome(scan, "usual", around), outcome(loop, "usual", around))


@pytest.mark.parametrize("traced", [True, False])
def test_checkpointed_layers_recompute_what_they_saved(traced):
    def gradients(run):
        steps._repeating.clear()  # so the recomputation could trace fewer steps than the first run
        torch.manual_seed(0)
        cell, first = nn.GRUCell(3, 3), torch.randn(2, 3, requires_grad=True)

        def step(h, x):
            h = cell(x, h * first.exp())
            return h if traced or h.sum() > 0 else -h, h

        xs = torch.randn(5, 2, 3)
        for _ in range(2):
            xs = checkpoint(lambda xs: run(step, first, xs)[1].sin(), xs, use_reentrant=False)
        return torch.autograd.grad(xs.sum(), [first, *cell.parameters()])

    assert_close(gradients(scan), gradients(loop))


def test_truncation_keeps_the_gradient_of_a_first_carry_that_the_step_also_closes_over():
    first = torch.tensor(2.0, requires_grad=True)
    last, _ = scan(lambda h, x: (h + x * first, None), first, torch.ones(5), truncate_gradient=3)
    assert torch.autograd.grad(last, first)[0] == 3


def test_stock_modules_are_traced_in_two_calls_and_later_in_one_in_every_mode(capsys):
    modules = nn.LSTMCell(4, 4), nn.LayerNorm(4), nn.MultiheadAttention(4, 2, batch_first=True)
    memory, xs = torch.randn(2, 5, 4), torch.randn(9, 2, 4)

    def step(state, x):
        print("step")  # a counter would be state, and so make a plain loop
        h, c = modules[0](x, state)
        return (modules[1](h), c), modules[2](h[:, None], memory, memory, need_weights=False)[0]

    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            wanted = loop(step, (xs[0], xs[1]), xs)
            steps._repeating.clear()
            for calls in 2, 1:
                capsys.readouterr()
                got = scan(step, (xs[0], xs[1]), xs)
                assert_close(got, wanted)
                assert capsys.readouterr().out.count("step") == calls
                assert got[1].requires_grad == wanted[1].requires_grad


def test_a_second_derivative_is_an_error_that_names_a_way_out():
    w, xs = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), torch.ones(4).double()

    def last(w):
        return scan(lambda h, x: (torch.tanh(h * w + x), None), 0.0, xs)[0]

    with pytest.raises(TreadleError, match=r'second derivative.*without\("tracing"\)'):
        torch.autograd.grad(last(w), w, create_graph=True)
    with pytest.raises(TreadleError, match=r'batch of gradients.*without\("tracing"\)'):
        torch.autograd.functional.jacobian(last, w, vectorize=True)
    with without("tracing"):
        assert torch.autograd.gradgradcheck(last, w)
    assert torch.autograd.gradcheck(last, w)  # backward is called again
    assert_close(torch.func.grad(last)(w), torch.autograd.grad(last(w), w)[0])


def test_a_weight_that_changes_before_backward_is_an_error():
    w = torch.ones(3, requires_grad=True)
    h, _ = scan(lambda h, x: (h * w + x, None), torch.ones(3), torch.ones(4, 3))
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        h.sum().backward()


@pytest.mark.parametrize(
    "sized",
    [
        lambda h, n: torch.arange(n),
        lambda h, n: h.view(n, -1),
        lambda h, n: h.expand((n, 6)),
        lambda h, n: h.new_ones(n),
        lambda h, n: h.chunk(n)[0],
    ],
)
def test_a_shape_that_changes_at_a_late_step_is_an_error(sized):
    with pytest.raises(ConfigError, match="shapes must be the same at every step"):
        scan(lambda h, n: (h + sized(h, n).sum(), None), torch.ones(6), torch.tensor([2, 2, 3]))


@pytest.mark.parametrize(
    ("function", "xs"),
    [
        (F.dropout, [0.1, 0.2, 0.3, 0.4]),
        (F.dropout, [0.0, 0.0, 0.3, 0.4]),
        (lambda h, x: h + len(torch.where(h < x)[0]), [0.0, 0.0, 2.0, 2.0]),
    ],
    ids=["dropout rate", "dropout rate from zero", "where as nonzero"],
)
def test_a_rate_or_a_selection_may_follow_the_inputs(function, xs):
    def outcome(run):
        torch.manual_seed(0)
        first = torch.ones(16, requires_grad=True)
        _, ys = run(lambda h, x: (h := function(h, x), h), first, torch.tensor(xs))
        return ys, torch.autograd.grad(ys.sum(), first)

    assert_close(outcome(scan), outcome(loop))


def test_a_new_number_or_length_needs_no_new_code():
    def run(scale, length):
        return scan(lambda h, x: (h * scale + x, None), 0.0, torch.ones(length))[0]

    run(0.25, 3)
    misses = node._compiled.cache_info().misses
    assert run(0.5, 4) == 1.875 and node._compiled.cache_info().misses == misses


def test_taps_the_past_short_loops_and_inner_scans():
    _, slopes = scan(lambda _, x: (None, x[1] - x[0]), None, taps(torch.arange(5) ** 2, [-1, 1]))
    assert slopes.tolist() == [4, 8, 12]
    fibonacci = with_past(lambda past, _: (past[0] + past[1], past[1]), [-2, -1])
    for n in (0, 1, 2, 6):
        _, numbers = scan(fibonacci, (torch.tensor(0), 1), None, length=n)
        assert numbers.tolist() == [1, 1, 2, 3, 5, 8][:n]
    xs = torch.randn(4, 3, 2)
    _, ys = scan(lambda h, x: scan(lambda a, b: (a + b, a + b), h, x), torch.zeros(2), xs)
    assert_close(ys.flatten(0, 1), xs.flatten(0, 1).cumsum(0))


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda h, x: h, torch.ones(3), r"must return \(carry, y\)"),
        (lambda h, x: (h + x, None), torch.ones(3, 2), "must keep its shape"),
        (lambda h, x: (h, "a"), torch.ones(3), "y must be a tensor"),
        (lambda h, x: (h, x), (torch.ones(3), torch.ones(4)), "one length"),
    ],
)
def test_a_mistake_is_named(step, xs, message):
    with pytest.raises(ConfigError, match=message):
        scan(step, 0.0, xs)


def test_on_another_device_nothing_is_read_back():
    """A tensor on the meta device has no values, so NumPy or a wait would fail."""
    cell, norm = nn.GRUCell(3, 4, device="meta"), nn.LayerNorm(4, device="meta")
    xs = torch.ones(200, 2, 3, device="meta")
    given = lambda h, x: (norm(cell(x, h)) * 0.5, h), xs.new_zeros(2, 4), xs
    assert "def backward" in explain(*given)
    scan(*given)[1].sum().backward()
    assert cell.weight_hh.grad.shape == (12, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.first = nn.GRUCell(3, 4), nn.Parameter(torch.zeros(4))

    def forward(self, xs):
        def step(h, x):
            return treadle.tag(self.cell(F.dropout(x, 0.2), h), "state"), None

        last, _ = scan(step, self.first.expand(len(xs), 4), xs.transpose(0, 1))
        return (last - 1).square().mean()


def test_ddp_gets_every_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, xs, grads = Model(), torch.ones(2, 5, 3), []
        shared = nn.parallel.DistributedDataParallel(model)
        for off in (
            (),
            (),
            ("tracing",),
        ):  # DDP complains at the second step of what the first lacked
            torch.manual_seed(0)
            model.zero_grad()
            with without(*off):
                shared(xs).backward()
            grads.append([p.grad for p in model.parameters()])
        assert_close(grads[1], grads[2])
    finally:
        torch.distributed.destroy_process_group()


def ddp_rank(rank, store):
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), 2, rank)
    weights = []
    for off in (), ("tracing",):
        torch.manual_seed(0)
        model = Model()
        shared, sgd = (
            nn.parallel.DistributedDataParallel(model),
            torch.optim.SGD(model.parameters(), 1),
        )
        torch.manual_seed(rank)
        for length in (5, 1, 4, 2)[rank:][:3]:  # one step is a plain loop, on one rank only
            sgd.zero_grad()
            with without(*off):
                shared(torch.randn(2, length, 3)).backward()
            sgd.step()
        weights.append(model.state_dict())
    torch.distributed.destroy_process_group()
    assert_close(*weights)


@pytest.mark.slow
def test_two_ddp_ranks_train_as_with_the_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    rank = importlib.import_module(Path(__file__).stem).ddp_rank  # a name that the ranks can import
    torch.multiprocessing.spawn(rank, (f"file://{tmp_path}/store",), nprocs=2)


def trained(out, iterations, *plugins):
    treadle.seed(0)
    data, model = treadle.SerialIterator((torch.rand(10, 6, 3),), 4, shuffle=True), Model()
    updater = StandardUpdater(model, torch.optim.Adam(model.parameters(), 0.1))
    trainer = treadle.Trainer(updater, data, (iterations, "iteration"), out=out, plugins=plugins)
    trainer.run()
    return trainer, model.state_dict()


def test_neither_watching_nor_a_resume_changes_the_weights(tmp_path):
    def plugins():
        probe = Probe(trigger="2 iterations", name="state", statistics="norm")
        return probe, DumpGraph("main/loss"), Checkpoint()

    trained(tmp_path, 2, *plugins())
    trainer, weights = trained(tmp_path, 6, *plugins())
    assert_close(weights, trained(tmp_path / "plain", 6)[1], rtol=0, atol=0)
    with without("tracing"):
        plain = trained(tmp_path / "loop", 6, *plugins())[0].log[6]
    probed = {key: value for key, value in trainer.log[6].items() if key.startswith("probe/")}
    assert probed and probed == pytest.approx({key: plain[key] for key in probed}, rel=1e-3)


def test_the_example_learns_as_much_with_scan_as_with_the_loop():
    script = Path(__file__).parents[1] / "examples/digits/digits_scan.py"
    printed = subprocess.check_output([sys.executable, script, "--epochs", "2"], text=True)
    looped, scanned = map(float, re.findall(r"accuracy (\S+)", printed))
    assert scanned > 0.3 and scanned == pytest.approx(looped, abs=0.1)


@pytest.mark.parametrize("kind", ["closure", "attribute", "random"])
def test_python_state_that_first_matters_late_makes_a_plain_loop(kind):
    def outcome(run):
        random.seed(0)
        count, cell = 0, nn.Identity()
        cell.count = 0

        def step(h, x):
            nonlocal count
            count += kind == "closure"
            cell.count += kind == "attribute"
            late = random.random() < 0.3 if kind == "random" else count + cell.count > 3
            return (h * 2 if late else h + x), h

        return run(step, torch.ones(2), torch.ones(8, 2))

    assert_close(outcome(scan), outcome(loop))


class Clock(nn.Module):
    time = 0

    def forward(self):
        self.time += 1
        return self.time > 3


def buried(module):
    nested = nn.Sequential(nn.Sequential(nn.Sequential(nn.Sequential(module))))
    return lambda: nested[0][0][0][0]()


LATE = {
    "submodule": lambda: buried(Clock()),
    "generator": lambda: (t > 3 for t in range(9)).__next__,
    "cycle": lambda: partial(next, itertools.cycle([False] * 3 + [True])),
    "iterator": lambda: partial(next, iter([False] * 3 + [True] * 5)),
    "own random": lambda: partial(lambda draw: draw() < 0.3, random.Random(0).random),
    "own numpy": lambda: partial(lambda rng: rng.random() < 0.3, np.random.default_rng(4)),
    "list": lambda: partial(lambda seen: seen.append(None) or len(seen) > 3, []),
    "queue": lambda: partial(lambda q: q.rotate(-1) or bool(q[0]), deque(torch.eye(4)[0])),
}


@pytest.mark.parametrize("kind", LATE)
def test_python_state_is_noticed_wherever_the_step_keeps_it(kind):
    def outcome(run):
        late = LATE[kind]()
        return run(lambda h, x: (h * 2 if late() else h + x, h), torch.ones(2), torch.ones(8, 2))

    assert_close(outcome(scan), outcome(loop))


USER_MODULE = """
import torch
from treadle_scan import with_past

ticks = [0]

class Base(torch.nn.Module):
    @staticmethod
    def tick():
        ticks[0] += 1
        return ticks[0]

    def late(self):
        return self.tick() > 3

    def forward(self, h, x):
        return (h[0] * 2 if self.late() else h[0] + x,), h[0]

class Cell(Base):
    pass

cell = Cell()

def method(h, x):
    return (h[0] * 2 if cell.late() else h[0] + x,), h[0]

def inner(h, x):
    def late():
        ticks[0] += 1
        return ticks[0] > 3

    return (h[0] * 2 if late() else h[0] + x,), h[0]

past = with_past(lambda h, x: (inner(h, x)[0][0], h[0]), [-1])
"""


@pytest.mark.parametrize("name", ["cell", "method", "inner", "past"])
def test_a_global_is_noticed_behind_methods_inner_functions_and_with_past(name):
    def outcome(run):
        names = {"__name__": "torch_models"}  # the user's own module, despite its name
        exec(USER_MODULE, names)
        return run(names[name], (torch.ones(2),), torch.ones(8, 2))

    assert_close(outcome(scan), outcome(loop))


def test_a_step_that_was_steady_in_one_call_is_checked_again_in_the_next():
    class Cell:
        time = rate = 0

        def step(self, h, x):
            self.time += self.rate
            return h * 2 if self.time > 1 else h + x, h

    cells, given = (Cell(), Cell()), (torch.ones(2), torch.ones(5, 2))
    for cells[0].rate in 0, 0, 1:
        cells[1].rate = cells[0].rate
        assert_close(scan(cells[0].step, *given), loop(cells[1].step, *given))


@pytest.mark.parametrize(
    "function",
    [
        lambda h, x: (h + x - torch.inf).softmax(0),
        lambda h, x: (h + x - torch.inf).log_softmax(0),
        lambda h, x: (h + x) * 1e300,
        lambda h, x: torch.maximum(h * x, x) + (h - 2 * x).relu().sqrt(),  # a tie, and inf * 0
        lambda h, x: h + torch.randn_like(x),  # so xs gets no gradient, not a zero one
    ],
)
def test_special_values_and_missing_gradients_are_those_of_the_loop(function):
    def outcome(run):
        torch.manual_seed(0)
        h, xs = torch.ones(2, requires_grad=True), torch.ones(4, 2, requires_grad=True)
        last, _ = run(lambda h, x: (function(h, x), h), h, xs)
        return last, torch.autograd.grad(last.sum(), [h, xs], allow_unused=True)

    assert_close(outcome(scan), outcome(loop), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "called"),
    [
        (lambda h, x: torch.max(h, x) + h.min(x - 1) + torch.max(h, h), False),
        (lambda h, x: h.masked_fill(~(x > 0), 0.5) + x * (h > 0).logical_not(), False),
        (lambda h, x: h / 2 + (h * x).max(0).values + x.min() + torch.min(x, dim=0)[0], True),
        (lambda h, x: h / 2 + ~(x * 3).long(), True),
    ],
)
def test_max_of_two_and_a_negated_mask_are_generated_but_their_namesakes_are_called(
    function, called
):
    def step(h, x):
        return function(h, x), h

    given = [torch.randn(shape, requires_grad=True) for shape in [(3,), (6, 3)]]
    ours, theirs = (run(step, *given)[0] for run in (scan, loop))
    assert_close(ours, theirs)
    grads = (torch.autograd.grad(y.sum(), given, allow_unused=True) for y in (ours, theirs))
    assert_close(*grads)
    assert ("Called through PyTorch" in explain(step, *given)) == called


def test_a_layer_normalised_cell_gets_each_of_its_rewrites():
    linear, norm = nn.Linear(4, 16), nn.LayerNorm(16)

    def step(h, x):
        i, f, g, o = norm(linear(h + x)).chunk(4, 1)
        return o.sigmoid() * (f.sigmoid() * h + i.sigmoid() * g.tanh()), None

    text = explain(step, torch.ones(2, 4), torch.ones(5, 2, 4))
    for note in ("made contiguous: 4", "scales moved", "concatenations made", "operands copied"):
        assert note in text
    assert text.count("exp(") == 1
