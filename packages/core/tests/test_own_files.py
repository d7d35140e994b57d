"""A plugin's own file follows a resume, and a failure is written down."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest

import treadle
from treadle.testing import check_plugin, tiny_trainer
from treadle.testing._reference import on_ranks, plugin

ALL = "".join(f"{step}\n" for step in range(1, 13))


class Notes:
    def __init__(self, name="notes/steps.txt"):
        self.name = name

    @treadle.hookimpl
    def after_step(self, trainer):
        print(trainer.iteration, file=trainer.log.file(self.name))


def fail(trainer):
    if trainer.iteration == 7:
        raise OSError("the disk caught fire \udc80")


def crashed():
    """The state after step 4 of a run that has failed after step 7."""
    states = []
    save = plugin(
        after_iteration=lambda trainer: states.append(copy.deepcopy(trainer.state_dict()))
    )
    with pytest.raises(OSError, match="fire"):
        tiny_trainer(plugins=[Notes(), save, plugin(before_step=fail)]).run()
    return states[3]


def resume(state, out="result"):
    def restore(trainer):
        trainer.load_state_dict(state)
        trainer.log.continue_from("result")

    tiny_trainer(out=out, plugins=[Notes(), plugin(restore=restore)]).run()
    return Path(out, "notes/steps.txt").read_text()


def test_a_plugin_with_such_a_file_passes_the_check():
    check_plugin(Notes)


def test_a_resume_finds_its_file_in_another_folder_or_moved_aside_and_loses_no_other():
    state = crashed()
    assert resume(state, "elsewhere") == ALL
    assert Path("result/notes/steps.txt").read_text() == ALL[:14]

    other = plugin(
        after_training=lambda trainer: trainer.log.file("notes/steps.txt").write("x" * 20)
    )
    tiny_trainer(plugins=[other]).run()
    assert resume(state) == ALL
    assert sorted(path.read_text() for path in Path("result/notes").iterdir()) == [
        ALL[:14],
        ALL,
        "x" * 20,
    ]


def test_a_resume_says_that_the_file_is_gone():
    state = crashed()
    shutil.rmtree("result/notes")
    with pytest.warns(treadle.TreadleWarning, match="steps.txt starts empty"):
        assert resume(state) == ALL[8:]


def test_it_goes_on_in_a_second_run_and_a_copy_and_only_rank_0_writes():
    trainer = tiny_trainer("5 iterations", plugins=[Notes()])
    trainer.run()
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.budget = "12 iterations"
    trainer.run()
    assert Path("result/notes/steps.txt").read_text() == ALL

    def train(world):
        trainer = tiny_trainer("2 iterations", out="ranks", plugins=[Notes("steps")])
        trainer.world = world
        trainer.run()

    on_ranks(2, train)
    assert [path.read_text() for path in Path("ranks").glob("steps*")] == ["1\n2\n"]


@pytest.mark.parametrize("name", ["../notes", str(Path("notes").absolute()), "log.jsonl", ""])
def test_a_name_outside_the_folder_or_of_the_log_is_refused(name):
    with pytest.raises(treadle.ConfigError, match="a name of its own inside out"):
        tiny_trainer(plugins=[Notes(name)]).run()


def test_no_file_is_opened_before_training():
    with pytest.raises(treadle.TreadleError, match="from before_training on"):
        tiny_trainer(plugins=[plugin(setup=lambda trainer: trainer.log.file("notes"))]).run()


def test_a_failure_is_recorded_until_the_next_run_begins():
    state = crashed()
    text = Path("result/failure.txt").read_text()
    assert text.startswith("The run failed after iteration 7.\n\nTraceback")
    assert "OSError: the disk caught fire" in text and "hook before_step" in text
    resume(state)
    assert [path.name for path in Path("result").glob("failure*")] == ["failure.1.txt"]
