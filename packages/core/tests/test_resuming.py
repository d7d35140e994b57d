import itertools
import pickle
import signal

import numpy as np
import pytest
from core_parts import Keeping, Noting, Recording, Stream, plugin, rows

import treadle
from treadle import FinishAfter, SerialIterator, Trainer, TreadleWarning


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(np.random.randint(99))

    def __len__(self):
        return 5

    def __iter__(self):
        return (index + self.rng.random() for index in self.rng.permutation(5))


class Sized(Stream):
    def __len__(self):
        return self.size


class Seekable:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield self.position + np.random.rand()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


DATA = {
    "serial": lambda: {"data": SerialIterator(np.arange(23), 4, shuffle=True)},
    "replayed": lambda: {"data": Sized(5)},
    "unsized": lambda: {"data": Stream(5)},
    "own generator": lambda: {"data": OwnGenerator()},
    "unsized and seekable": lambda: {"data": Seekable()},
    "endless": lambda: {"data": itertools.count(), "epoch_length": 4},
    "cycled": lambda: {"data": SerialIterator(np.arange(7), 2, shuffle=True), "epoch_length": 3},
}


def build(kind, accumulate=1, state=None, seed=0, budget="3 epochs"):
    treadle.seed(seed)
    epochs = plugin(before_epoch=lambda trainer: trainer.log.record({"draw": np.random.rand()}))
    plugins = [Recording(), Keeping(state), epochs]
    return Trainer(Noting(accumulate), budget=budget, plugins=plugins, **DATA[kind]())


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", DATA)
def test_a_resume_from_any_step_equals_the_unbroken_run(kind, accumulate):
    reference = build(kind, accumulate)
    reference.run()
    log = rows()
    for state in reference.plugins["keeping"].states:
        resumed = build(kind, accumulate, state, seed=7)
        resumed.run()
        assert resumed.updater.state_dict() == reference.updater.state_dict()
        assert len(resumed.plugins["keeping"].states) == reference.iteration - state["iteration"]
        assert rows() == log


@pytest.mark.parametrize("kind", ["serial", "replayed", "unsized", "unsized and seekable"])
def test_a_pickled_trainer_goes_on_exactly(kind):
    def run(steps):
        treadle.seed(0)
        trainer = Trainer(Noting(), budget=(steps, "iteration"), **DATA[kind]())
        trainer.run()
        return trainer

    reference = run(12)
    for steps in range(1, 12):
        trainer = pickle.loads(pickle.dumps(run(steps)))
        treadle.seed(9)
        trainer.budget = "12 iterations"
        trainer.run()
        assert trainer.updater.state_dict() == reference.updater.state_dict()


def test_seekable_data_reads_no_used_example_and_other_data_says_that_it_replays(caplog):
    reads = []

    class Counting:
        def __len__(self):
            return 20_000

        def __getitem__(self, index):
            reads.append(index)
            return index

    first = Trainer(Noting(), SerialIterator(Counting(), 1), "10_000 iterations")
    first.run()
    reads.clear()
    second = Trainer(Noting(), SerialIterator(Counting(), 1), "10_002 iterations")
    second.load_state_dict(first.state_dict())
    second.run()
    assert (reads, caplog.text) == ([10_000, 10_001], "")

    first = build("replayed", budget="3 iterations")
    first.run()
    build("replayed", state=first.state_dict()).run()
    assert "replaying 3 batches" in caplog.text


@pytest.mark.parametrize(
    ("changed", "message"), [([9, 2, 3], "does not give the batches"), ([1, 2], "begins again")]
)
def test_changed_data_is_said_to_be_inexact(changed, message):
    first = Trainer(Noting(), [1, 2, 3], "1 iteration")
    first.run()
    with pytest.warns(TreadleWarning, match=message):
        Trainer(Noting(), changed, "1 epoch", plugins=[Keeping(first.state_dict())]).run()


def test_early_stopping_counts_across_a_resume_and_a_finished_job_stays_finished():
    losses = [0.5, 0.3, 0.4, 0.4, 0.4, 0.4, 0.4]

    def run(budget, state=None, patience=3):
        score = plugin(after_step=lambda trainer, batch: trainer.log.record({"loss": batch}))
        stop = FinishAfter({"min": "loss", "patience": patience})
        trainer = Trainer(Noting(), losses, budget, plugins=[score, stop, Keeping(state)])
        trainer.run()
        return trainer

    stopped = run("1 epoch", run("4 iterations").state_dict())
    assert (stopped.iteration, stopped.log.best("loss", "min")) == (5, (0.3, 3))
    assert run("1 epoch", stopped.state_dict()).iteration == 5
    assert run("1 epoch", stopped.state_dict(), patience=4).iteration == 6


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("dies_at", range(1, 12))
def test_a_read_that_dies_of_the_stop_signal_leaves_a_state_that_resumes(
    dies_at, accumulate, sized
):
    class Loader:
        def __init__(self, reads_left):
            self.reads_left = reads_left

        def __iter__(self):
            for index in np.random.permutation(5):
                self.reads_left -= 1
                if self.reads_left == 0:
                    signal.raise_signal(signal.SIGTERM)
                    raise RuntimeError("the worker was killed")
                yield index

    if sized:
        Loader.__len__ = lambda self: 5

    def run(reads_left, state=None):
        treadle.seed(0)
        trainer = Trainer(Noting(accumulate), Loader(reads_left), "3 epochs")
        trainer.extend(Keeping(state))
        trainer.run()
        return trainer

    reference, stopped = run(-1), run(dies_at)
    assert stopped.stop_signal == signal.SIGTERM
    assert run(-1, stopped.state_dict()).updater.state_dict() == reference.updater.state_dict()
