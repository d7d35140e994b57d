"""The graph of a model with reentrant activation checkpointing."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle
import treadle_torch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.called, self.read = nn.Linear(2, 2), nn.LazyLinear(2), nn.Linear(2, 2)
        self.nested, self.detached = nn.Linear(2, 2), nn.Linear(2, 2)

    def block(self, x):
        x = self.called(x) @ self.read.weight + self.detached(x).detach()
        return checkpoint(self.nested, x, use_reentrant=True)

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=True).sum()


def parameters_read(graph):
    read = (graph.nodes[i] for node in graph.nodes for i in node.inputs)
    return {node.name for node in read if node.kind == "parameter"}


@pytest.mark.filterwarnings("ignore:None of the inputs")  # of the inner one, in the forward pass
def test_the_graph_has_exactly_the_parameters_that_get_a_gradient(tmp_path):
    class Draw:
        @treadle.hookimpl
        def on_report(self, trainer, observation):
            self.graph = trainer.updater.graph(observation["main/loss"].value)

    model, x, draw = Net(), torch.ones(3, 2), Draw()
    updater = treadle_torch.StandardUpdater(model, torch.optim.SGD(model.parameters(), 0.1))
    with treadle.using_config("keep_graph_on_report", True):
        treadle.Trainer(updater, [x], "1 epoch", out=tmp_path, plugins=[draw]).run()
    trained = {
        f"main/{name}".replace(".", "/")
        for name, p in model.named_parameters()
        if p.grad is not None
    }
    assert len(trained) == 7
    assert parameters_read(draw.graph) == parameters_read(treadle_torch.trace(model, x)) == trained
    assert "reentrant checkpoint" in draw.graph.notes[-1]
    assert type(model(x).grad_fn.next_functions[0][0]).__name__ == "CheckpointFunctionBackward"
