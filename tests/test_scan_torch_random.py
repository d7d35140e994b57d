"""Random steps of PyTorch code give the values, gradients and draws of the plain loop."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from treadle_scan import Scan, _ops, explain_all, scan_all, without
from treadle_scan._passes import _join, accumulate, hoist_invariants, hoist_sequences
from treadle_scan._program import PASSES
from treadle_scan._torch import libraries

B, N = 3, 4
LIMITS = [(_ops, "_WIDE"), (_ops, "_LARGE"), (_ops, "_ONE_CALL"), (_join, "_SMALL")]
LIMITS += [(accumulate, "_LARGE"), (hoist_invariants, "_SMALL"), (hoist_sequences, "_LARGE")]


def filled(a, b, p):
    out = torch.zeros(B, N, dtype=a.dtype)
    out[:, :2] = a[:, 2:]
    out += b
    return out


def stopped(a, b, p):
    with torch.no_grad():
        gate = a.sigmoid()
    return gate * b


def normalised_gates(a, b, p):
    """Two norms of narrow products, with biases that get one gradient, cut into four gates."""
    i, f, g, o = (p.norms[0](p.gates[0](a)) + p.norms[1](p.gates[1](b))).chunk(4, 1)
    return o.sigmoid() * (f.sigmoid() * a + i.sigmoid() * g.tanh()), o


def some_gates(a, b, p):
    """Only some of the parts are read, out of order, and one is read twice."""
    parts = p.gates[0](a).tanh().view(B, 2, 2 * N).split(N // 2, -1)
    return (parts[3].exp() * parts[0].exp() + parts[2] * parts[0]).flatten(1) + b


OPERATIONS = [
    lambda a, b, p: a + b,
    lambda a, b, p: torch.sub(a, b, alpha=0.5),
    lambda a, b, p: a * b.tanh(),
    lambda a, b, p: a / (b**2 + 1.5),
    lambda a, b, p: 2 / (3 + a.abs()) - 0.3 * b,
    lambda a, b, p: (1 - a.sigmoid()) * b + a.sigmoid() * p.bias,
    lambda a, b, p: torch.lerp(a, b, torch.sigmoid(p.bias)),
    lambda a, b, p: a @ p.weight + b @ p.weight.T * p.bias.exp(),
    lambda a, b, p: torch.addmm(p.bias, a, p.weight).relu_(),
    lambda a, b, p: a @ b.mT @ a / 4,
    lambda a, b, p: (a @ p.bias)[:, None] * b.cos(),
    lambda a, b, p: torch.bmm(a[:, :, None], b.unsqueeze(1)).permute(0, 2, 1).mean(-1),
    lambda a, b, p: F.relu(a).sqrt() + F.leaky_relu(b, 0.2),
    lambda a, b, p: F.softplus(a) - F.silu(b),
    lambda a, b, p: F.gelu(a) + F.elu(b),
    lambda a, b, p: a.clamp(-0.5, 0.7) + b.clamp(min=0),
    lambda a, b, p: torch.where(a > 0.1, a, b.sin()) + (a <= b).float(),
    lambda a, b, p: a.masked_fill((b > 0.2) & (a < 0.3), 0.25),
    lambda a, b, p: a.softmax(-1) + F.log_softmax(b, dim=0),
    lambda a, b, p: a - a.mean(1, keepdim=True) + b.sum() / 9 + a.amax(0),
    lambda a, b, p: a * (b.square().sum(dim=(0, 1)) + 1).rsqrt(),
    lambda a, b, p: a.max(1, keepdim=True).values + b.cumsum(1) + torch.maximum(a, b),
    lambda a, b, p: torch.min(a, b).masked_fill(~(a > 0.1), 0.3),
    lambda a, b, p: torch.cat([a[:, 1:], b[..., :1]], dim=1),
    lambda a, b, p: torch.cat(a.split([1, 3], -1)[::-1], 1) + b[1] + b[-1, 2],
    lambda a, b, p: torch.stack([a, b], 1).flatten(1)[:, ::2],
    lambda a, b, p: torch.stack(a.unbind(1)[::-1], -1) + b[:1].expand(B, -1),
    lambda a, b, p: a.t().reshape(B, N) + torch.zeros_like(b),
    lambda a, b, p: a.detach() * b + b.data,
    lambda a, b, p: a[torch.tensor([2, 0, 0])] + b.roll(1, 1),
    lambda a, b, p: p.embed(a.argmax(1)) + b,
    lambda a, b, p: p.linear(a),
    lambda a, b, p: torch.mul(*p.wide(a).tanh().chunk(2, 1)),
    lambda a, b, p: torch.mul(*p.wide(a).chunk(2, dim=-1)).tanh(),
    lambda a, b, p: p.norm(a + p.bias),
    lambda a, b, p: p.norm(p.linear(a) + b @ p.weight),
    lambda a, b, p: F.layer_norm(a + p.bias, (B, N)),
    lambda a, b, p: p.gru(a, b),
    lambda a, b, p: torch.add(*p.lstm(a, (b, a))),
    lambda a, b, p: p.rnn(a[0], b[0]) + a,
    lambda a, b, p: F.dropout(a, 0.3),
    lambda a, b, p: F.dropout(a.t(), 0.3).t() @ F.dropout(p.weight, 0.2),
    lambda a, b, p: a + torch.randn(N, dtype=a.dtype) * torch.rand_like(b),
    lambda a, b, p: torch.einsum("bi,ij->bj", a, p.weight),
    lambda a, b, p: (a * 2).add_(b).sigmoid_(),
    lambda a, b, p: normalised_gates(a, b, p)[0],
    lambda a, b, p: torch.add(*normalised_gates(a.tanh(), b * a, p)),
    lambda a, b, p: F.layer_norm(a.view(B, 2, 2), (2,), b[0, :2], eps=0.1).view(B, N),
    lambda a, b, p: (p.gates[0](a) * b[:, :1]).tanh()[:, 3 : 3 + N] + a.mean(0),
    lambda a, b, p: p.join(torch.cat([a.tanh(), b, a * b], 1)),
    lambda a, b, p: F.rms_norm(a, (N,), p.bias) + F.rms_norm(b, (B, N), eps=0.1),
    lambda a, b, p: torch.addcmul(torch.minimum(a, b), a, F.glu(p.wide(b))),
    lambda a, b, p: (
        F.elu(a * 1, 0.5, inplace=True) + F.mish(b.detach()) * torch.zeros_like(a).erf()
    ),
    lambda a, b, p: (
        torch.einsum("bi,jb->ijb", a, b.T).mean(0).T.flatten().view(B, N)
        + torch.einsum("bi,bi->", a, b) / 9
    ),
    some_gates,
    filled,
    stopped,
]


def parts():
    p = nn.Module()
    p.weight, p.bias = nn.Parameter(torch.randn(N, N) / 2), nn.Parameter(torch.randn(N))
    p.linear, p.wide, p.norm = nn.Linear(N, N), nn.Linear(N, 2 * N), nn.LayerNorm(N)
    p.gru, p.lstm, p.rnn = nn.GRUCell(N, N), nn.LSTMCell(N, N, bias=False), nn.RNNCell(N, N)
    p.embed = nn.Embedding(N, N)
    p.gates = nn.ModuleList([nn.Linear(N, 4 * N), nn.Linear(N, 4 * N, bias=False)])
    p.norms, p.join = nn.ModuleList([nn.LayerNorm(4 * N) for _ in p.gates]), nn.Linear(3 * N, N)
    for norm in (p.norm, *p.norms):
        nn.init.normal_(norm.weight)
    return p.double()


def random_scan(seed, rng, p, length):
    # Each operation is sure to come up, and to be used.
    chosen = [*rng.choices(OPERATIONS, k=rng.randint(1, 4)), OPERATIONS[seed % len(OPERATIONS)]]
    program = [(op, rng.randrange(3 + i), rng.randrange(3 + i)) for i, op in enumerate(chosen)]
    other, y = (rng.randrange(3 + len(program)) for _ in range(2))

    def step(carry, x):
        values = [carry["h"], carry["c"], x]
        if length > 100:  # or chaos would magnify the rounding
            values[:2] = [value.tanh() / 20 for value in values[:2]]
        for op, a, b in program:
            values.append(op(values[a], values[b], p))
        new = {"h": values[-1].tanh(), "c": values[other], "t": carry["t"] + 1}
        return new, (values[y], values[-1].sum(0))

    h, c, xs = (
        torch.randn(*shape, B, N, dtype=torch.float64, requires_grad=rng.random() < 0.7)
        for shape in ((), (), (length,))
    )
    last = rng.randint(2, length + 1)
    options = {
        "reverse": rng.random() < 0.3,
        "until": (lambda carry: carry["t"] >= last) if rng.random() < 0.2 else None,
        "truncate_gradient": rng.randint(0, length) if rng.random() < 0.25 else None,
    }
    return (step, {"h": h, "c": c, "t": torch.tensor(0)}, xs), options, min(last, length)


def plain_loop(step, carry, xs, steps, reverse, until, truncate_gradient):
    steps, ys = steps if until else len(xs), []
    first = 0 if truncate_gradient is None else steps - truncate_gradient
    for t in range(steps):
        with torch.set_grad_enabled(t >= first):
            carry, y = step(carry, xs[-1 - t if reverse else t])
        if t < first:
            carry, y = {k: v.detach() for k, v in carry.items()}, [v.detach() for v in y]
        ys.append(y)
    return carry, [torch.stack(each[::-1] if reverse else each) for each in zip(*ys, strict=True)]


def outcome(run, seed, sources):
    torch.manual_seed(seed)
    values = [x for carry, ys in run() for x in (carry["h"], carry["c"], *ys)]
    used = [x for i, x in enumerate(values) if (seed + i) % 5]
    loss = sum((x * torch.randn(x.shape)).sum() for x in used) + sources[0].sum()
    return values, torch.autograd.grad(loss, sources, materialize_grads=True), torch.rand(1)


@pytest.fixture(autouse=True)
def large_arrays(seed, monkeypatch):
    """For some seeds, these small arrays get the code for large ones."""
    for module, name in LIMITS if seed % 3 == 0 else ():
        if random.Random(f"{seed} {name}").random() < 0.7:
            monkeypatch.setattr(module, name, N)


def check(seed, off):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    p, length = parts(), 131 if seed % 23 == 0 else rng.randint(3, 7)  # 131 is several blocks
    loops = [random_scan(seed, rng, p, length) for _ in range(1 + (seed % 6 == 0))]
    given = [x for (_, carry, xs), *_ in loops for x in (*carry.values(), xs)]
    sources = [*p.parameters(), *(x for x in given if x.requires_grad)]
    scans = [Scan(*arguments, **options) for arguments, options, _ in loops]
    wanted = outcome(lambda: [plain_loop(*a, n, **o) for a, o, n in loops], seed, sources)
    with without(*off, *(rng.sample(PASSES, 2) if seed % 4 == 0 else ())):
        got = outcome(lambda: scan_all(*scans), seed, sources)
        assert ("plain loop" in (text := explain_all(*scans))) == bool(off), text[:200]
    # A rare step overflows, in the plain loop too.
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("seed", range(23, 23 + len(OPERATIONS) + 20))
def test_a_random_step_on_the_cpu(seed):
    check(seed, ())


@pytest.mark.parametrize("seed", range(100, 100 + len(OPERATIONS)))
def test_a_random_step_with_the_operations_for_other_devices(seed, monkeypatch):
    monkeypatch.setattr(libraries, "library_for", libraries.OnDevice)
    check(seed, ())


@pytest.mark.parametrize("seed", range(200, 212))
def test_a_random_step_as_a_plain_loop(seed):
    check(seed, ("tracing",))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1500))
def test_many_random_steps(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(libraries, "library_for", libraries.OnDevice)
    check(seed, ())
