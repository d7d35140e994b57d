"""A model with a scan in it, under the plugins."""

import numpy as np

import treadle
from treadle_checkpoint import Checkpoint
from treadle_graphdump import DumpGraph
from treadle_monitoring import Probe, TrainingDataMonitoring
from treadle_numpy import Adam, GRUCell, Module, StandardUpdater
from treadle_numpy import functions as F
from treadle_scan import scan


class Model(Module):
    def __init__(self):
        self.cell = GRUCell(4)

    def forward(self, xs):
        def step(h, x):
            h = treadle.tag(self.cell(F.dropout(x, 0.2), h), "state")
            treadle.report({"size": abs(h).mean()})
            return h, None

        last, _ = scan(step, np.zeros((len(xs), 4), np.float32), xs.swapaxes(0, 1))
        return F.square(last - 1).mean()


def trained(out, iterations, *plugins):
    treadle.seed(0)
    data = treadle.SerialIterator((np.random.rand(10, 6, 3).astype(np.float32),), 4, shuffle=True)
    updater = StandardUpdater(Model(), Adam(lr=0.1))
    trainer = treadle.Trainer(updater, data, (iterations, "iteration"), out=out, plugins=plugins)
    trainer.run()
    return trainer, {name: value.tobytes() for name, value in updater.parameters().items()}


def test_plugins_see_inside_a_scan_and_neither_they_nor_a_resume_change_the_weights(tmp_path):
    def plugins():
        probe = Probe(trigger="1 iteration", name="state", statistics="norm")
        return (
            probe,
            TrainingDataMonitoring(trigger="2 iterations"),
            DumpGraph("main/loss"),
            Checkpoint(),
        )

    trained(tmp_path, 2, *plugins())
    trainer, weights = trained(tmp_path, 6, *plugins())
    assert weights == trained(tmp_path / "plain", 6)[1]
    assert trainer.log[6]["probe/main/state/norm"] > 0
    assert np.shape(trainer.log[6]["main/size"]) == (6,)
    graph = (tmp_path / "cg.dot").read_text()
    assert "scan" in graph and "Sigmoid" not in graph
