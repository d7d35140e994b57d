"""What the engine assumes of undocumented parts. If an upgrade fails here, mend `_internals.py`."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from treadle_torch import _internals


def test_each_way_to_compile_can_be_told():
    module = nn.Tanh()
    assert not (_internals.wraps_compiled(module) or _internals.compiled_in_place(module))
    assert not _internals.is_compiled(module.forward)
    wrapper = torch.compile(module, backend="eager")
    assert _internals.wraps_compiled(wrapper)
    assert wrapper.get_submodule(_internals.COMPILED_CHILD) is module
    assert _internals.is_compiled(torch.compile(module.forward, backend="eager"))
    module.compile(backend="eager")
    assert _internals.compiled_in_place(module)


def test_autograd_nodes_know_their_order_their_results_and_their_leaves():
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    before = _internals.next_node_number()
    node = x.split([1, 2])[1].grad_fn
    assert before <= _internals.node_number(node) < _internals.next_node_number()
    assert _internals.result_of(node, 1) == ((2,), torch.float64)
    assert _internals.leaf_of(node) is None
    assert _internals.leaf_of(node.next_functions[0][0]) is x


def test_a_sparse_tensors_entries_can_be_read_unsorted():
    value = torch.sparse_coo_tensor([[1, 0, 1]], [5, 6, 7], check_invariants=True)
    assert [part.tolist() for part in _internals.sparse_parts(value)] == [[[1, 0, 1]], [5, 6, 7]]


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_persistent_workers_can_be_dropped():
    loader = DataLoader([0], num_workers=1, persistent_workers=True)
    assert (first := iter(loader)) is iter(loader)
    _internals.drop_workers(loader)
    assert iter(loader) is not first


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_shows_whether_it_was_sought_to_the_end_of_a_pass():
    source, loader = StatefulDataLoader([0, 1]), StatefulDataLoader([0, 1])
    batches = iter(source)
    for spent in (False, False, True):
        next(batches, None)
        loader.load_state_dict(source.state_dict())
        assert _internals.sought_state(loader)
        assert _internals.close_spent_pass(loader) is spent
    assert len(list(loader)) == 2


def test_a_distributed_samplers_padding_can_be_turned_off():
    samplers = [DistributedSampler(range(5), 2, rank, shuffle=False) for rank in range(2)]
    for sampler in samplers:
        assert _internals.pads(sampler)
        _internals.stop_padding(sampler)
    assert [(list(each), len(each)) for each in samplers] == [([0, 2, 4], 3), ([1, 3], 2)]
