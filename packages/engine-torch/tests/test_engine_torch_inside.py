import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_parts import Look, Seen, assert_same, batches, examples, network, standard, train

import treadle
from treadle import arrays
from treadle_torch import trace

# The compiler warns itself, and hides it only from those who don't make warnings errors.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")


def operations(graph):
    return [(node.name, node.scope) for node in graph.nodes if node.kind == "operation"]


def inner(look):
    roles = ("input", "output", "tagged")
    return [(tag.path, tag.role, tag.name) for tag, _ in look.values if tag.role in roles]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        hidden = treadle.tag(self.layer(x), "hidden")
        treadle.report({"size": hidden.abs().mean()}, self)
        return hidden.sin()


def blocks(wrap=lambda block: block):
    torch.manual_seed(0)
    return nn.Sequential(Block(), wrap(Block()))


def test_the_graph_has_scopes_shapes_and_names_in_the_order_of_running():
    look = Look()
    train(standard(blocks()), None, "2 iterations", look)
    block = [("t", "/layer"), ("mm", "/layer"), ("sin", "")]
    expected = [(name, f"main/{i}{scope}") for i in (0, 1) for name, scope in block]
    assert operations(look.graph) == [*expected, ("log_softmax", ""), ("nll_loss", "")]
    leaves = [(n.kind, n.name, n.shape) for n in look.graph.nodes if not n.inputs]
    assert leaves == [
        ("parameter", "main/0/layer/weight", (4, 4)),
        ("input", "0", (4, 4)),
        ("parameter", "main/1/layer/weight", (4, 4)),
    ]
    root = look.graph.nodes[look.graph.roots[0]]
    assert (root.shape, root.dtype, look.graph.modules["main/1"]) == ((), "float32", "Block")


def test_looking_changes_nothing_and_leaves_no_hook():
    looked, plain = (
        train(standard(network(noisy=True)), None, "1 epoch", *plugins).updater
        for plugins in ([Look()], [])
    )
    assert_same(looked, plain)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in looked.model.modules())


def test_a_value_is_seen_before_it_is_changed_in_place():
    look = Look()
    train(standard(nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True))), None, "1 epoch", look)
    outputs = {tag.path: value for tag, value in look.values if tag.role == "output"}
    assert outputs["main/0"].min() < 0 == outputs["main/1"].min()


def test_a_recomputed_block_is_seen_once():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    look = Look()
    train(standard(blocks(Checkpointed)), None, "1 epoch", look)
    assert inner(look).count(("main/1/0", "tagged", "hidden")) == 1
    assert inner(look).count(("main/1/0/layer", "input", "input")) == 1


def in_place(module):
    module.compile(backend="aot_eager")
    return module


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="aot_eager"), in_place])
def test_a_compiled_region_is_opaque_and_leaves_no_prefix(wrap, caplog):
    torch.compiler.reset()
    look, seen, plain_seen = Look(), Seen(), Seen()
    updater = train(standard(blocks(wrap)), batches(count=20), "1 epoch", look, seen).updater
    plain = train(standard(blocks()), batches(count=20), "1 epoch", plain_seen).updater
    assert_same(updater, plain)
    assert seen.reports[1:] == plain_seen.reports[1:]
    assert list(updater.parameters()) == list(plain.parameters())
    assert "compiled" in dict(operations(look.graph))
    assert "(main/1) is opaque" in look.graph.notes[-1]
    assert "probes cannot see the values inside main/1" in caplog.text
    assert ("main/0", "tagged", "hidden") in inner(look)
    assert [path for path, role, _ in inner(look) if role == "tagged" or "1/" in path] == ["main/0"]
    fresh = standard(blocks(wrap))
    fresh.load_state_dict(plain.state_dict())
    assert_same(fresh, plain)


def test_a_model_that_reports_compiles_as_one_graph_and_only_once():
    torch.compiler.reset()
    graphs, seen = [], Seen()
    model = torch.compile(
        blocks(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    train(standard(model), batches(count=20), "2 epochs", seen)
    assert len(graphs) == 1
    assert set(seen.reports[-1]) == {"main/0/size", "main/1/size", "main/loss"}


def test_equal_blocks_that_report_share_their_compiled_code():
    torch.compiler.reset()
    graphs, seen = [], Seen()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    parts = [torch.compile(Block(), fullgraph=True, backend=backend) for _ in range(10)]
    updater = standard(nn.Sequential(*parts), accumulate=2)
    trainer = train(updater, batches(count=20), "1 epoch", seen)
    assert len(graphs) <= 3  # the first block's input needs no gradient, and its report is first
    assert [report.weight for report in seen.reports[0].values()] == [8] * 11
    with trainer.prepared(), trainer.isolated():
        assert len(trainer.observe(batches()[0], "validation")) == 11


def test_compiled_code_follows_config_train():
    function = torch.compile(lambda x: x + treadle.config.train, fullgraph=True, backend="eager")
    for train_mode in (False, True, False):
        with treadle.using_config("train", train_mode):
            assert function(torch.zeros(())) == train_mode


def test_trace_leaves_no_trace_and_shows_unused_parameters():
    model = network(noisy=True)
    model.idle = nn.Parameter(torch.ones(2))
    random = torch.get_rng_state()
    graph = trace(model, examples()[0])
    assert torch.equal(torch.get_rng_state(), random)
    assert model[1].num_batches_tracked == 0
    assert graph.nodes[graph.roots[0]].shape == (23, 3)
    assert {"input", "main/idle", "main/4/bias"} <= {node.name for node in graph.nodes}


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(8, 2)), "input"),
        (nn.TransformerEncoderLayer(4, 2, 8), "src"),
    ],
)
def test_the_input_is_named_however_it_reaches_the_first_layer(model, name):
    graph = trace(model, torch.ones(3, 2, 4))
    assert [node.name for node in graph.nodes if node.kind == "input"] == [name]


def test_a_long_chain_needs_no_recursion():
    value = torch.ones(2, requires_grad=True)
    for _ in range(5000):
        value = value.tanh()
    assert len(operations(arrays.graph([value]))) == 5000


def test_a_detached_value_has_no_graph():
    with pytest.raises(treadle.ConfigError, match="carries no graph"):
        arrays.graph([torch.ones(2)])


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "bool", "complex64"]
)
def test_bits_round_trip(dtype, shape):
    tensor = (torch.randn(shape) * 3).to(getattr(torch, dtype)).t()
    bits = arrays.to_bits(tensor)
    back = arrays.from_bits(bits._replace(array=bits.array.copy()))
    assert (bits.dtype, back.dtype, back.shape) == (dtype, tensor.dtype, tensor.shape)
    np.testing.assert_array_equal(arrays.to_host(back), arrays.to_host(tensor))


@pytest.mark.parametrize("how", ["sum", "mean", "std", "min", "max", "norm", "zeros", "nonfinite"])
def test_reductions_agree_with_numpys(how):
    whole = torch.tensor([[0, 30000], [60000, -3]])
    odd = torch.tensor([1, float("inf"), float("nan")])
    for tensor in (
        whole,
        whole.half(),
        whole.bfloat16(),
        whole.float().to_sparse(),
        whole > 0,
        odd,
    ):
        expected = float(arrays.reduce(arrays.to_host(tensor), how))
        assert float(arrays.reduce(tensor, how)) == pytest.approx(expected, 1e-6, nan_ok=True)
