"""`transform_batch` in the loop. The conformance suite has it on the engines."""

import numpy as np
import pytest

import treadle
from treadle.testing._reference import plugin


class Keeping(treadle.Updater):
    def __init__(self):
        self.batches = []

    def update(self, batch):
        self.batches.append(batch)
        treadle.report({"loss": 0.0})


def test_each_transform_gets_the_last_result_and_later_hooks_get_the_final_one():
    seen = []
    trainer = treadle.Trainer(Keeping(), [np.arange(4), np.arange(2)], "1 epoch")
    trainer.extend(plugin(transform_batch=lambda batch: batch[1:]), "shorten")
    trainer.extend(plugin(transform_batch=lambda: None), "leave")
    trainer.extend(plugin(transform_batch=lambda trainer, batch: batch * len(batch)), "scale")
    trainer.extend(
        plugin(
            before_step=lambda batch: seen.append(batch.tolist()),
            on_report=lambda observation: seen.append(observation["main/loss"].weight),
        )
    )
    trainer.run()
    assert [batch.tolist() for batch in trainer.updater.batches] == [[3, 6, 9], [1]]
    assert seen == [[3, 6, 9], 3, [1], 1]


def test_after_an_error_the_batches_are_transformed_anew_and_not_twice():
    failures = [OSError()]

    def double(batch):
        if batch == 2 and failures:
            raise failures.pop()
        return 2 * batch

    updater = Keeping()
    updater.batches_per_step = 2
    trainer = treadle.Trainer(
        updater, [1, 2, 3], "1 epoch", plugins=[plugin(transform_batch=double)]
    )
    with pytest.raises(OSError) as caught:
        trainer.run()
    assert "hook transform_batch" in caught.value.__notes__[0]
    trainer.run()
    assert updater.batches == [[2, 4], [6]]
