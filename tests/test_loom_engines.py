"""Loom against one-at-a-time evaluation, on both engines, and what is particular to PyTorch."""

import copy
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import treadle_numpy
from treadle_loom import Loom, LoomError, LoomOp, Schedule, TypeShape
from treadle_numpy import functions as F
from treadle_scan import scan

VECTOR, MEMORY = TypeShape("float64", (3,)), TypeShape("float64", (3,), "memory")
MATRIX, SCALAR = TypeShape("float64", (2, 3)), TypeShape("float32", ())
WORD, FLAG = TypeShape("int64", ()), TypeShape("bool", ())
TYPES = [VECTOR, MEMORY, MATRIX, SCALAR, WORD, FLAG]

ENGINES = {
    "numpy": SimpleNamespace(
        leaf=treadle_numpy.Variable,
        constant=lambda x: treadle_numpy.Variable(x, requires_grad=False),
        host=lambda x: x.data,
        cast=F.cast,
        lib=F,
    ),
    "torch": SimpleNamespace(
        leaf=lambda x: torch.tensor(x, requires_grad=True),
        constant=torch.tensor,
        host=lambda x: x.detach().numpy(),
        cast=lambda x, dtype: x.to(getattr(torch, dtype)),
        lib=torch,
    ),
}
on_both = pytest.mark.parametrize("name", ENGINES)


class Model:
    """Ops of several arities and types, with every kind of value at depth 0."""

    def __init__(self, name, rng):
        self.engine = engine = ENGINES[name]
        shapes = {"table": (4, 3), "w": (3, 3), "start": (3,), "blank": (3,), "rows": (5, 2, 3)}
        self.leaves = p = {key: engine.leaf(rng.normal(size=s)) for key, s in shapes.items()}
        lib, cast = engine.lib, engine.cast
        self.ops = {
            "embed": LoomOp(lambda i: p["table"][i], [WORD], [VECTOR]),
            "join": LoomOp(lambda a, b: lib.tanh(a @ p["w"] - b), [VECTOR, VECTOR], [VECTOR]),
            "cell": LoomOp(
                lambda h, c, s: (lib.tanh(c) * h, lib.sin(c + h * cast(s, "float64")[:, None])),
                [VECTOR, MEMORY, SCALAR],
                [VECTOR, MEMORY],
            ),
            "pair": LoomOp(lambda a, b: lib.stack([a, b], 1), [MEMORY, VECTOR], [MATRIX]),
            "unpair": LoomOp(lambda m: (m[:, 0], m[:, 1]), [MATRIX], [VECTOR, VECTOR]),
            "judge": LoomOp(
                lambda v: (lib.argmax(v, 1), cast(lib.tanh(v.sum(1)), "float32"), v[:, 0] > 0),
                [VECTOR],
                [WORD, SCALAR, FLAG],
            ),
            "choose": LoomOp(
                lambda f, a, b: lib.where(f[:, None], a, b), [FLAG, VECTOR, MEMORY], [MEMORY]
            ),
            "same": LoomOp(lambda v: v, [VECTOR], [VECTOR]),
        }
        tensors = {"start": p["start"], "blank": (p["blank"], "memory")}
        self.loom = Loom(self.ops, tensors=tensors, batch_inputs={"rows": MATRIX}, engine=name)

    def random_dag(self, rng):
        """A schedule, and for each list of its outputs their values, computed one at a time."""
        weaver, p = self.loom.weaver(), self.leaves
        made = {t: [] for t in TYPES}
        made[VECTOR].append((weaver.start, p["start"][None]))
        made[MEMORY].append((weaver.blank, p["blank"][None]))

        def source(t):
            if t == MATRIX and rng.random() < 0.7:
                row = int(rng.integers(5))
                made[t].append((weaver.batch_input("rows", row), p["rows"][row][None]))
            else:
                value = np.asarray(rng.uniform(0, 4, t.shape)).astype(t.dtype)
                made[t].append(
                    (weaver.constant(value[()], t.tag), self.engine.constant(value[None]))
                )

        def pick(t):
            if not made[t] or rng.random() < 0.15:
                source(t)
                return made[t][-1]
            return made[t][-1 if rng.random() < 0.4 else rng.integers(len(made[t]))]

        for name in rng.choice(list(self.ops), rng.integers(40)).tolist():
            op = self.ops[name]
            handles, values = zip(*map(pick, op.inputs), strict=True)
            handles, values = weaver.op(name, *handles), op.function(*values)
            if len(op.outputs) == 1:
                handles, values = [handles], [values]
            for t, handle, value in zip(op.outputs, handles, values, strict=True):
                made[t].append((handle, value))
        lists = [[pick(t) for _ in range(rng.integers(1, 4))] for t in TYPES]
        schedule = weaver.schedule(*([handle for handle, _ in each] for each in lists))
        return schedule, [[value for _, value in each] for each in lists]

    def gradients(self, results, weights):
        cast = self.engine.cast
        terms = [(cast(r, "float64") * w).sum() for r, w in zip(results, weights, strict=True)]
        for leaf in self.leaves.values():
            leaf.grad = None
        if (loss := sum(terms)).requires_grad:
            loss.backward(retain_graph=True)
        return {
            key: np.zeros(leaf.shape) if leaf.grad is None else np.asarray(leaf.grad)
            for key, leaf in self.leaves.items()
        }


@on_both
@pytest.mark.parametrize("merged", [1, 4])
@pytest.mark.parametrize("seed", range(25))
def test_random_dags_give_the_values_and_gradients_of_one_at_a_time(name, merged, seed):
    rng = np.random.default_rng([seed, merged])
    model = Model(name, rng)
    engine = model.engine
    schedules, values = zip(*(model.random_dag(rng) for _ in range(merged)), strict=True)
    stored = (Schedule(each.to_arrays()) for each in schedules)
    schedule = Schedule.merge(stored) if merged > 1 else schedules[0]
    got = model.loom.run(schedule, batch_inputs={"rows": model.leaves["rows"]})
    wanted = [
        engine.lib.concatenate([row for each in lists for row in each])
        for lists in zip(*values, strict=True)
    ]
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(engine.host(a), engine.host(b), atol=1e-6, strict=True)
    # Twice over one graph, and the first time from only some of the outputs.
    for count in (2, 4):
        weights = [engine.constant(rng.normal(size=tuple(each.shape))) for each in got[:count]]
        ours, theirs = (model.gradients(each[:count], weights) for each in (got, wanted))
        for key in theirs:
            np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5, err_msg=key)


def power_loom(name, x, seen):
    def times(a, b):
        seen.append(a * b)
        return seen[-1]

    number = TypeShape("float64", ())
    loom = Loom({"times": LoomOp(times, [number] * 2, [number])}, tensors={"x": x}, engine=name)
    weaver = loom.weaver()
    return weaver.run(
        [weaver.times(weaver.times(weaver.times(weaver.x, weaver.x), weaver.x), weaver.x)]
    )


@on_both
def test_a_value_kept_inside_an_op_has_its_own_gradient(name):
    x = ENGINES[name].leaf(np.array(2.0))
    fourth = power_loom(name, x, seen := [])
    for loss, slope in [(fourth, 32), (seen[1], 12), (fourth + seen[0], 36)]:
        x.grad = None
        loss.sum().backward(retain_graph=True)
        assert x.grad.item() == slope


def test_torch_gives_higher_derivatives():
    x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    value, derivatives = power_loom("torch", x, []).sum(), []
    for _ in range(3):
        (value,) = torch.autograd.grad(value, x, create_graph=True)
        derivatives.append(value.item())
    assert derivatives == [32, 48, 48]


def test_a_torch_run_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        result = power_loom("torch", ENGINES["torch"].leaf(np.array(2.0)), seen := [])
        marker = seen[0].grad_fn.metadata["marker"] = torch.zeros(())
        alive = weakref.ref(marker)
        del marker, seen[:]
        assert alive() is not None
        del result
        assert alive() is None
    finally:
        gc.enable()


def test_a_torch_chain_10000_deep_runs_forward_and_backward():
    number, x = TypeShape(torch.float32, ()), torch.ones((), requires_grad=True)
    ops = {"add": LoomOp(torch.add, [number, number], [number])}
    weaver = Loom(ops, tensors={"x": x}, engine="torch").weaver()
    total = weaver.x
    for _ in range(10_000):
        total = weaver.add(total, weaver.x)
    result = weaver.run([total])
    result.backward()
    assert result.item() == x.grad.item() == 10_001


class Tower(torch.nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.embed = torch.nn.Embedding(4, 3, dtype=dtype)
        self.up = torch.nn.Sequential(
            torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 3, dtype=dtype)
        )
        row = TypeShape(dtype, (3,))
        ops = {"embed": LoomOp(self.embed, [WORD], [row]), "up": LoomOp(self.up, [row], [row])}
        self.loom = Loom(ops, engine="torch")

    def __len__(self):
        return 4

    def __getitem__(self, height):
        weaver = self.loom.weaver()
        value = weaver.embed(weaver.constant(height))
        for _ in range(height):
            value = weaver.up(value)
        return weaver.schedule([value])

    def forward(self):
        return self.loom.run(Schedule.merge(self[i] for i in range(4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_modules_are_ops_even_when_they_work_in_place(dtype):
    torch.manual_seed(0)
    model = Tower(dtype)
    twin = copy.deepcopy(model)
    model().sum().backward()
    for height in range(4):
        value = twin.embed(torch.tensor(height))
        for _ in range(height):
            value = twin.up(value)
        value.sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=torch.finfo(dtype).eps * 8, rtol=0)


def test_constants_follow_the_modules_to_their_device():
    result = Tower().to("meta")()
    result.sum().backward()
    assert (result.device.type, result.shape) == ("meta", (4, 3))


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_gradients():
    model = Tower()
    twin = copy.deepcopy(model).cuda()
    for each in (model, twin):
        each().sum().backward()
    torch.testing.assert_close(twin.embed.weight.grad.cpu(), model.embed.weight.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torch_records_nothing_without_gradients(mode):
    model = Tower()
    with mode():
        quiet = model()
    assert not quiet.requires_grad
    assert torch.equal(quiet, model())


# Other tests in this process may have started threads, which the worker never touches.
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_schedules_are_made_and_merged_in_a_loaders_worker():
    model = Tower()
    loader = torch.utils.data.DataLoader(model, 4, num_workers=1, collate_fn=Schedule.merge)
    (schedule,) = loader
    assert torch.equal(model.loom.run(schedule), model())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.float(), "output 0 of op 'bad' has dtype float32, but is declared as float64"),
        (lambda x: x.repeat(2, 1), "output 0 of op 'bad' has 2 rows, but must have 1"),
        (lambda x: x[:, :2], r"output 0 of op 'bad' has shape \(1, 2\)"),
        (lambda x: (x, x), "op 'bad' declares 1 output, but returned 2"),
        (lambda x: x.numpy(), r"output 0 of op 'bad' must be a torch\.Tensor .* numpy\.ndarray"),
    ],
)
def test_a_wrong_torch_result_names_the_op_and_the_output(function, message):
    weaver = Loom({"bad": LoomOp(function, [VECTOR], [VECTOR])}, engine="torch").weaver()
    with pytest.raises(LoomError, match=message):
        weaver.run([weaver.bad(weaver.constant(np.ones(3)))])


@pytest.mark.parametrize("seed", range(5))
def test_a_loom_runs_in_a_scans_step(seed):
    rng = np.random.default_rng(seed)
    model = Model("numpy", rng)
    weaver = model.loom.weaver()
    nodes = [weaver.unpair(weaver.batch_input("rows", i))[i % 2] for i in range(5)]
    for _ in range(12):
        nodes.append(weaver.join(*(nodes[i] for i in rng.integers(len(nodes), size=2))))
    schedule = weaver.schedule([weaver.pair(weaver.blank, node) for node in nodes[-5:]])

    def step(rows, _):
        for _ in range(2):
            rows = model.loom.run(schedule, batch_inputs={"rows": rows}) + rows / 2
        return rows, rows

    rows, steps = model.leaves["rows"], []
    for _ in range(4):
        rows, y = step(rows, None)
        steps.append(y)
    wanted, (_, got) = F.stack(steps), scan(step, model.leaves["rows"], None, length=4)
    np.testing.assert_allclose(got.data, wanted.data)
    weights = [rng.normal(size=got.shape)]
    ours, theirs = (model.gradients([each], weights) for each in (got, wanted))
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], err_msg=key)


@on_both
def test_a_constant_that_wants_a_gradient_is_refused(name):
    engine = ENGINES[name]
    weaver = Model(name, np.random.default_rng(0)).loom.weaver()
    with pytest.raises(LoomError, match=r"requires a gradient.*tensors=.*detach"):
        weaver.constant(engine.leaf(np.ones(3)))
    result = weaver.run([weaver.constant(engine.leaf(np.ones(3)).detach())])
    assert engine.host(result).tolist() == [[1, 1, 1]]


def test_a_torch_module_on_the_default_engine_is_told_of_the_engine():
    weaver = Loom({"up": LoomOp(torch.nn.Tanh(), [VECTOR], [VECTOR])}).weaver()
    with pytest.raises(TypeError, match='given 1 rows at depth 1, with engine="numpy"'):
        weaver.run([weaver.up(weaver.constant(np.ones(3)))])
