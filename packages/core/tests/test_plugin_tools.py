import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import treadle
from treadle import hookimpl
from treadle._cli import main
from treadle.testing import HookRecorder, check_plugin, tiny_trainer


class Counting:
    def __init__(self):
        self.count = 0

    @hookimpl
    def on_report(self, trainer):
        self.count += 1
        trainer.log.record({"count": self.count})


class Sound(Counting):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def sound_but(**hooks):
    return type("Broken", (Sound,), {name: hookimpl(hook) for name, hook in hooks.items()})


def decay(self, trainer):
    trainer.updater.parameters()["main/weight"] *= 0.9


def reset(self):
    self.count = 0


def peek(self, trainer):
    trainer.log.record({"keys": len(trainer.observation)})


class Unsaveable(Sound):
    def state_dict(self):
        return {"count": self.count, "lock": object()}


class Leaking:
    """Undoes in after_training what it should undo in finalize."""

    @hookimpl
    def before_training(self, trainer):
        self.block = self.open(trainer)
        self.block.__enter__()

    @hookimpl
    def after_training(self):
        self.block.__exit__(None, None, None)


class Worker(threading.Thread):
    def __enter__(self):
        self.done, self.daemon = threading.Event(), True
        self.start()

    def run(self):
        self.done.wait()

    def __exit__(self, *_):
        self.done.set()
        self.join()


def test_sound_plugins_pass_and_the_callers_generators_are_left_alone():
    state = random.getstate()
    check_plugin(Sound)
    check_plugin(sound_but(after_step=decay), observer=False)
    check_plugin(lambda: treadle.FinishAfter({"min": "count", "patience": 5}), beside=[Sound])
    assert random.getstate() == state and not os.listdir()


def truncate(self, trainer):
    (trainer.out / "steps").write_text("")


def append(self, trainer):
    with (trainer.out / "steps").open("a") as file:
        print(trainer.iteration, file=file)


def set_rate(self, trainer):
    trainer.updater.set_hyperparameter("lr", 0.01)


def test_a_trigger_that_the_check_never_reaches_draws_a_warning():
    with pytest.warns(treadle.TreadleWarning, match="every 100 iterations.*unchecked"):
        check_plugin(lambda: treadle.FinishAfter("100 iterations"))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (sound_but(after_step=lambda self: random.random()), "random state.*isolated"),
        (sound_but(after_step=decay), r"weights\['model'\]\['main/weight'\].*observer=False"),
        (Counting, r"after step 1 and resumed, log\[2\]\['count'\] is 1 and not 2.*state_dict"),
        (sound_but(before_training=reset), "resumed.*before_training"),
        (sound_but(after_step=peek), "listed last.*same phase"),
        (sound_but(setup=lambda self, trainer: trainer.out.mkdir(exist_ok=True)), "treadle check"),
        (sound_but(before_training=truncate, after_step=append), r"files\['steps'\].*its files"),
        (sound_but(before_step=set_rate), "sets the learning rate.*observer=False"),
        (Unsaveable, r"\['lock'\] is a object, which a checkpoint cannot hold"),
        (
            sound_but(finalize=lambda self: self.file, setup=lambda self: setattr(self, "file", 1)),
            "before its setup.*AttributeError",
        ),
        (
            sound_but(
                after_epoch=lambda self, trainer: trainer.log.record({"x": os.urandom(8).hex()})
            ),
            "second run",
        ),
    ],
)
def test_a_broken_promise_is_caught_with_what_differed_and_what_to_do(broken, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_plugin(broken)


@pytest.mark.parametrize(
    ("opens", "left"),
    [
        (lambda trainer: treadle.using_config("keep_graph_on_report", True), "treadle.config"),
        (lambda trainer: (trainer.out / "notes").open("w"), "an open file"),
        (lambda trainer: Worker(), "a running thread"),
        (lambda trainer: trainer.updater.watch(lambda tag: False), "an open watch"),
    ],
)
def test_what_is_left_open_after_an_error_is_caught(opens, left):
    made = []

    def factory():
        made.append(Leaking())
        made[-1].open = opens
        return made[-1]

    with pytest.raises(AssertionError, match=f"error in step 1.*{left}.*finalize"):
        check_plugin(factory)
    made[-1].after_training()


def test_the_recorder_lists_hooks_with_their_iterations():
    recorder = HookRecorder()
    tiny_trainer("1 iteration", plugins=[recorder]).run()
    assert recorder.calls[0] == ("setup", 0) and recorder.calls[-1] == ("finalize", 1)
    assert {("before_update", 0), ("after_step", 1)} < set(recorder.calls)


@pytest.mark.parametrize("name", ["smooth-loss", "any"])
def test_a_new_plugin_passes_its_own_tests(name):
    assert main(["new-plugin", name]) == 0
    folder = Path(f"treadle-{name}")
    assert not [path for path in folder.rglob("*.*") if b"<<" in path.read_bytes()]
    environment = os.environ | {"PYTHONPATH": "src"}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, env=environment, check=True)


@pytest.mark.parametrize(
    "name",
    ["My Plugin", "../up", "9lives", "a--b", "", "none", "finish-after", "treadle-x", "taken"],
)
def test_a_bad_name_or_an_existing_folder_is_refused(name, capsys):
    Path("treadle-taken").mkdir()
    assert main(["new-plugin", name]) == 2
    assert capsys.readouterr().err.startswith("treadle: error:")
    assert [str(path) for path in Path().rglob("*")] == ["treadle-taken"]
