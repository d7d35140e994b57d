"""Taking a plugin out, and ending an epoch early."""

import copy

import numpy as np
import pytest

import treadle
from treadle import ConfigError, SerialIterator, Trainer, hookimpl
from treadle.testing import HookRecorder, tiny_trainer


class Sees(treadle.Updater):
    def __init__(self):
        self.seen = []

    def update(self, batch):
        self.seen.append(int(np.ravel(batch)[0]))


class Counts:
    """It has no length, and counts the passes that came to their end."""

    ends = 0

    def __iter__(self):
        yield from range(10 * self.ends, 10 * self.ends + 7)
        self.ends += 1


class Sized(Counts):
    def __len__(self):
        return 7


class Cuts:
    def __init__(self, read, state=None):
        self.read, self.start, self.states = read, state, []

    @hookimpl
    def restore(self, trainer):
        if self.start:
            trainer.load_state_dict(self.start)

    @hookimpl
    def before_step(self, trainer):
        if trainer.iteration % 2:
            trainer.skip_rest_of_epoch(read=self.read)

    @hookimpl
    def after_iteration(self, trainer):
        self.states.append(copy.deepcopy(trainer.state_dict()))


@pytest.mark.parametrize(
    ("make", "read", "seen"),
    [
        (Counts, True, [0, 1, 10, 11, 20, 21]),
        (Sized, True, [0, 1, 10, 11, 20, 21]),
        (lambda: SerialIterator(np.arange(7), 1), True, [0, 1, 0, 1, 0, 1]),
        (Counts, False, [0, 1, 2, 3, 4, 5]),
        (Sized, False, [0, 1, 0, 1, 0, 1]),
        (lambda: SerialIterator(np.arange(7), 1), False, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_an_epoch_that_is_cut_short_resumes_at_every_step(make, read, seen, tmp_path):
    def run(cuts):
        trainer = Trainer(Sees(), make(), "3 epochs", out=tmp_path, plugins=[cuts])
        trainer.run()
        return trainer.updater.seen

    whole = Cuts(read)
    assert run(whole) == seen
    for state in whole.states[:-1]:
        assert run(Cuts(read, state)) == seen


def test_a_removed_plugin_is_not_called_and_frees_its_name(tmp_path):
    trainer = tiny_trainer("1 iteration", out=tmp_path)
    old = trainer.extend(HookRecorder(), "one")
    assert trainer.hook.setup.plugins == ["one"]
    trainer.remove("one")
    new = trainer.extend(HookRecorder(), "one")
    trainer.run()
    assert new.calls and not old.calls
    with pytest.raises(ConfigError, match="Did you mean 'one'"):
        trainer.remove("on")
    with trainer.prepared(), pytest.raises(ConfigError, match="during a run"):
        trainer.remove("one")
