"""Random step functions give the plain loop's values and gradients, whichever passes run."""

import random

import numpy as np
import pytest

from treadle_numpy import FunctionNode, Parameter, Variable, no_grad
from treadle_numpy import functions as F
from treadle_scan import Scan, _emit, _node, scan, scan_all, without
from treadle_scan._passes import accumulate, hoist_sequences
from treadle_scan._program import PASSES

B, H = 2, 4
SWITCHES = [(), ("all",), *(tuple(p for p in PASSES if p != alone) for alone in PASSES)]


class Swirl(FunctionNode):
    """A user's operation with two results, which holds on to its input."""

    def forward(self, inputs):
        self.saved = inputs[0]
        return np.sin(inputs[0]) * inputs[1], inputs[0] * 0.5

    def backward(self, inputs, grad_outputs):
        g, g_half = grad_outputs
        return g * np.cos(self.saved) * inputs[1] + 0.5 * g_half, g * np.sin(inputs[0])


def gates(a, b, p):
    left, right = F.split(a @ p["wide"] + b @ p["wide"] + F.concatenate([p["v"], p["v"]]), 2, -1)
    return F.sigmoid(left) * right


def twins(a, b, p):
    """Products of one depth that go through the same operations, for a while."""
    left, right = F.tanh(a @ p["w"] + p["v"]) * 2, F.tanh(a @ p["w"].T + p["m"])
    return left * F.sigmoid(b @ p["w"]) + right * F.sigmoid(b @ p["w"].T)


def without_gradient(a, b, p):
    with no_grad():
        frozen = a * 2
    return frozen + b


def inner_loop(a, b, p):
    return scan(lambda s, row: (F.tanh(s + row * p["v"]), s * b[0]), p["v"], a)[1]


# Each takes two (B, H) values and the parameters, and gives another.
PLAIN = [
    *[lambda a, b, p: a + b, lambda a, b, p: a * b, lambda a, b, p: a @ p["w"]] * 3,
    *[lambda a, b, p: a - b, lambda a, b, p: -a, lambda a, b, p: F.sigmoid(a)] * 2,
    lambda a, b, p: F.tanh(a),
    lambda a, b, p: a * b - a * p["v"] + a * 0.3,
    lambda a, b, p: F.tanh(a) * 2 + F.tanh(a) * 2,
    lambda a, b, p: 1 - a * p["s"],
    lambda a, b, p: a / (1 + F.square(b)),
    lambda a, b, p: F.log(1 + abs(a)) + F.sqrt(1 + b * b),
    lambda a, b, p: (1 + a * a) ** F.sin(b) - a**2 * F.cos(p["v"]),
    lambda a, b, p: F.maximum(a, b) - F.minimum(a, 0.25),
    lambda a, b, p: F.where(a > 0.1, b, a * F.exp(np.float64(-1))),
    lambda a, b, p: F.relu(a) + F.softplus(b) + F.leaky_relu(b, 0.2),
    lambda a, b, p: F.gelu(a) - F.silu(b),
    lambda a, b, p: F.linear(a, F.exp(p["w"]) / 4, p["v"]),
    lambda a, b, p: F.softmax(a) + F.log_softmax(b, 0),
    lambda a, b, p: a * b.mean() + b.sum(0) - a.max(1, keepdims=True) + b.min(),
    lambda a, b, p: (a @ b.T) @ a / H,
    lambda a, b, p: (a @ p["v"])[:, None] * (p["v"] @ p["w"]),
    lambda a, b, p: (a[:, :, None] @ b[:, None, :]).mean(1),
    lambda a, b, p: F.concatenate([a[:, ::-2], b[..., 1:3]], 1) + a[-1],
    lambda a, b, p: F.stack([a, b, p["m"]], 1).transpose(2, 0, 1).reshape(B, 3, H).mean(1),
    lambda a, b, p: F.broadcast_to(a[0, 0], (B, H)) * b,
    lambda a, b, p: a.detach() * b,
    gates,
    without_gradient,
]
OTHERS = [
    lambda a, b, p: F.embedding(F.argmax(a, 1), p["w"]) * b,
    lambda a, b, p: a[[1, 1]] + b[[0, 1], [3, 0]][:, None],
    lambda a, b, p: F.layer_norm(a, p["v"], p["v"], eps=0.1) + F.elu(b) + F.clip(a, -0.4, 0.4),
    lambda a, b, p: F.dropout(a, 0.3),
    lambda a, b, p: Swirl().apply((a, b))[0],
    lambda a, b, p: sum(Swirl().apply((a, b))),
    inner_loop,
]


class Case:
    """`form` seeds the step function, and `data` the arrays."""

    def __init__(self, form, data, steps=None):
        rng, self.draw = random.Random(form), np.random.default_rng(data).normal
        shapes = {"w": (H, H), "wide": (H, 2 * H), "v": (H,), "s": (), "m": (B, H)}
        self.p = {name: Parameter(self.draw(0, 0.5, shape)) for name, shape in shapes.items()}
        self.steps = steps or rng.choice([1, 2, 5, 7])
        states, inputs = rng.randint(1, 3), rng.randint(0, 2)
        first = self.some(rng, states, (B, H))
        self.carry = {"states": first, "sum": self.some(rng, 1, (H, H))[0]}
        self.xs = (
            self.some(rng, inputs, (self.steps, B, H)),
            np.arange(self.steps * B).reshape(-1, B) % H,
        )
        given, kinds = states + inputs + 2, PLAIN + OTHERS * (rng.random() < 0.4)
        self.lines = [
            (rng.choice(kinds), rng.randrange(given + i), rng.randrange(given + i))
            for i in range(rng.randint(1, 9))
        ]
        known = given + len(self.lines)
        late = lambda: max(rng.randrange(known), rng.randrange(known))  # noqa: E731
        self.nexts = [(late(), rng.random() < 0.7) for _ in range(states)]
        self.factors, self.ys = (late(), late()), [late() for _ in range(rng.randint(0, 3))]
        self.used = [rng.random() < 0.7 for _ in range(8)]
        self.options = {
            "reverse": rng.random() < 0.3,
            "truncate_gradient": rng.choice([None] * 5 + [0, 2, 4]),
            "until": (lambda c: abs(c["sum"]).sum() > 14) if rng.random() < 0.2 else None,
        }

    def some(self, rng, count, shape):
        values = []
        for _ in range(count):
            fresh = Variable(self.draw(0, 0.7, shape), requires_grad=rng.random() < 0.7)
            values.append(values[-1] if values and rng.random() < 0.25 else fresh)
        return values

    def step(self, carry, x):
        values = [self.p["m"], F.embedding(x[1], self.p["w"]), *x[0], *carry["states"]]
        for function, a, b in self.lines:
            values.append(function(values[a], values[b], self.p))
        states = [F.tanh(values[i]) if bounded else values[i] for i, bounded in self.nexts]
        total = carry["sum"] + values[self.factors[0]].T @ values[self.factors[1]]
        return {"sum": total, "states": states}, [values[i] for i in self.ys]

    def scan(self):
        return Scan(self.step, self.carry, self.xs, **self.options)

    def loop(self):
        reverse, truncate, until = self.options.values()
        drawn, order = np.random.get_state(), range(self.steps)[:: -1 if reverse else 1]

        def run(cut):
            carry, ys = self.carry, []
            for i, t in enumerate(order):
                carry, y = self.step(carry, ([x[t] for x in self.xs[0]], self.xs[1][t]))
                if i < cut:
                    carry = {
                        "sum": carry["sum"].detach(),
                        "states": [s.detach() for s in carry["states"]],
                    }
                    y = [each.detach() for each in y]
                ys.append(y)
                if until and until(carry):
                    break
            return carry, ys

        carry, ys = run(0)
        if truncate is not None:
            np.random.set_state(drawn)
            carry, ys = run(len(ys) - truncate)
        return carry, [F.stack(each) for each in zip(*ys[:: -1 if reverse else 1], strict=True)]

    def outcome(self, carry, ys):
        """The outputs, the loss, and the variables that may get a gradient."""
        outputs = [carry["sum"], *carry["states"], *ys]
        loss = sum(F.sin(y).sum() for y, used in zip(outputs, self.used, strict=False) if used)
        return (
            outputs,
            loss,
            [*self.p.values(), *self.xs[0], *self.carry["states"], self.carry["sum"]],
        )


def values_and_gradients(cases, run):
    np.random.seed(0)
    outcomes = [case.outcome(*result) for case, result in zip(cases, run(), strict=True)]
    leaves = [x for _, _, each in outcomes for x in each]
    for x in leaves:
        x.grad = None
    sum((loss for _, loss, _ in outcomes), Variable(0.0)).backward()
    grads = [np.zeros(x.shape) if x.grad is None else x.grad for x in leaves]
    return [y.data for outputs, _, _ in outcomes for y in outputs] + grads


def check(cases, switches):
    expected = values_and_gradients(cases, lambda: [case.loop() for case in cases])
    for off in switches:
        with without(*off):
            got = values_and_gradients(cases, lambda: scan_all(*(c.scan() for c in cases)))
        for ours, theirs in zip(got, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            tolerance = 1e-7 * max(1, np.abs(theirs).max())
            np.testing.assert_allclose(ours, theirs, 0, tolerance, err_msg=f"without {off}")


@pytest.fixture
def short_blocks(monkeypatch, seed):
    """Blocks of three steps; and for some seeds, arrays of this size count as large."""
    monkeypatch.setattr(_emit, "_MOST_STEPS", 3)
    if seed % 4 == 0:
        monkeypatch.setattr(accumulate, "_LARGE", H)
        monkeypatch.setattr(hoist_sequences, "_LARGE", H)
    yield
    _node._program.cache_clear()


@pytest.mark.parametrize("seed", range(60))
def test_a_random_step_matches_the_plain_loop_with_each_pass_alone_and_all(seed, short_blocks):
    check([Case(seed, seed)], SWITCHES)


@pytest.mark.parametrize("seed", range(100, 220))
def test_a_random_step_matches_the_plain_loop_with_any_passes(seed, short_blocks):
    check([Case(seed, seed)], [(), random.Random(seed).sample(PASSES, 2)])


@pytest.mark.parametrize("seed", range(300, 340))
def test_merged_loops_match_their_plain_loops(seed, short_blocks):
    cases = [Case(seed, 1, steps=5), Case(seed + seed % 2 * 1000, 2, steps=5)]
    cases[1].options["reverse"] = True
    # Each loop's first step draws as it is traced, so two that draw take turns differently.
    for case in cases:
        case.lines = [(PLAIN[0] if f is OTHERS[3] else f, a, b) for f, a, b in case.lines]
    check(cases, [(), tuple(p for p in PASSES if p != "merge-loops")])


@pytest.mark.parametrize("seed", range(400, 430))
def test_gates_that_share_their_calls_match_the_plain_loop(seed, short_blocks):
    case = Case(seed, seed)
    state = 2 + len(case.xs[0])
    first = state + len(case.carry["states"])
    # Each of the first two is one of a pair, and whatever follows may read it, or give it out.
    case.lines[:3] = [
        (lambda a, b, p: F.tanh(a @ p["w"] + b), state, 1),
        (lambda a, b, p: F.tanh(a @ p["w"].T + F.sin(b)), state, 1),
        (twins, first, first + 1),
    ]
    case.nexts[0] = (first + seed % 3, False)
    case.ys.append(first + seed // 3 % 3)
    check([case], [(), (PASSES[seed % 3],)])


ASSIGNMENTS = [
    lambda a, b, p: F.set_at(a, np.s_[:, 1:3], b[:, ::2] * p["s"]),
    lambda a, b, p: F.add_at(a, -1, p["v"] * b[0]),
    lambda a, b, p: F.set_at(np.zeros((B, H)), (np.arange(B), F.argmax(a, 1)), b[:, 0]) + a,
    lambda a, b, p: F.set_at(a, np.s_[:, F.argmax(b, 1)], b[:, :2]),
    lambda a, b, p: F.add_at(a, F.argmax(b, 0), p["w"]),
    lambda a, b, p: F.set_at(a, b > 0, p["s"]),
]


@pytest.mark.parametrize("seed", range(500, 518))
def test_assignments_to_slices_match_the_plain_loop(seed, short_blocks):
    case = Case(seed, seed, steps=5)
    state = 2 + len(case.xs[0])
    case.lines[0] = (ASSIGNMENTS[seed % 6], *((state, 1) if seed % 12 < 6 else (1, state)))
    case.nexts[0] = (state + len(case.carry["states"]), False)
    case.used[1] = True
    check([case], [(), ("all",)])


def test_a_loop_of_several_full_blocks_matches_the_plain_loop():
    case = Case(0, 0, steps=300)
    case.lines = [(gates, 1, 2)] * len(case.lines)
    case.nexts = [(-1, True)] * len(case.nexts)
    case.options = {"reverse": True, "truncate_gradient": 200, "until": None}
    check([case], [()])
