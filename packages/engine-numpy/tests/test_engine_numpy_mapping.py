import numpy as np
import pytest

import treadle
from treadle_numpy import SGD, Module, Parameter, StandardUpdater


class Square(Module):
    def __init__(self, key):
        super().__init__()
        self.w, self.key = Parameter(np.array(3.0)), key

    def forward(self, x):
        return {self.key: self.w * self.w, "double": 2 * self.w, "logits": x}


def test_a_mappings_loss_is_minimised_and_its_scalars_are_reported(tmp_path):
    class Record:
        @treadle.hookimpl
        def on_report(self, observation):
            seen.update({key: float(report.value) for key, report in observation.items()})

    seen, updater = {}, StandardUpdater(Square("loss"), SGD(0.5))
    treadle.Trainer(updater, [np.ones(2)], "1 epoch", out=tmp_path, plugins=[Record()]).run()
    assert seen == {"main/loss": 9, "main/double": 6} and updater.model.w.item() == 0


def test_a_mapping_without_a_loss_is_named():
    with pytest.raises(treadle.ConfigError, match=r"\['cost', 'double', 'logits'\] and no 'loss'"):
        StandardUpdater(Square("cost"), SGD(0.5)).update(np.ones(2))


def test_a_batch_of_no_weight_reports_none_of_a_mappings_scalars():
    updater = StandardUpdater(Square("loss"), SGD(0.5), weight=np.sum)
    trainer = treadle.Trainer(updater, [np.ones(2)])
    with trainer.prepared(), trainer.isolated():
        assert set(trainer.observe(np.ones(2), "v")) == {"v/main/loss", "v/main/double"}
        assert not trainer.observe(np.zeros(2), "v")
