"""`check_plugin` kills runs, hands out arrays that are not NumPy's, and can be interrupted."""

import signal

import numpy as np
import pytest

import treadle
from treadle import arrays, hookimpl
from treadle.testing import check_plugin
from treadle.testing._reference import plugin


class Appending:
    """Right after any clean stop."""

    file = None

    @hookimpl
    def before_training(self, trainer):
        self.file = (trainer.out / "notes").open("a")

    @hookimpl
    def after_step(self, trainer):
        print(trainer.iteration, file=self.file)

    @hookimpl
    def finalize(self):
        if self.file:
            self.file.close()


class Cutting(Appending):
    """Right after an error too, which closes the file. A kill loses its buffer."""

    @hookimpl
    def before_training(self, trainer):
        super().before_training(trainer)
        lines = (trainer.out / "notes").read_text().splitlines(keepends=True)
        self.file.truncate(len("".join(lines[: trainer.iteration])))


class Complaining:
    @hookimpl
    def before_training(self, trainer):
        (trainer.out / "notes").touch()

    @hookimpl
    def on_error(self, trainer):
        if trainer.out.exists():
            (trainer.out / "notes").write_text("failed")


@pytest.mark.parametrize(
    ("broken", "when"),
    [
        (Appending, "Killed after step 5"),
        (Cutting, "Killed after step 5"),
        (Complaining, "error in step 7"),
    ],
)
def test_a_file_that_a_crash_puts_out_of_step_is_caught(broken, when):
    with pytest.raises(AssertionError, match=rf"{when}.*files\['notes'\].*log\.file"):
        check_plugin(broken)


def reading(function):
    def before_update(trainer):
        gradient = trainer.updater.gradients()["main/weight"]
        trainer.log.record({"value": function(gradient)})

    return lambda: plugin(before_update=before_update)


@pytest.mark.parametrize(
    "function",
    [lambda g: g.copy(), lambda g: np.mean(g), lambda g: isinstance(g, np.ndarray)],
    ids=["method", "function", "silently"],
)
def test_code_that_needs_numpys_arrays_is_caught(function):
    with pytest.raises(AssertionError, match=r"not NumPy's.*treadle\.arrays"):
        check_plugin(reading(function))


def test_code_for_every_engine_passes():
    check_plugin(
        reading(lambda g: (2 * abs(g) ** 2).mean() + arrays.reduce(arrays.copy(g), "norm"))
    )


def test_an_unknown_engine_is_named():
    with pytest.raises(treadle.ConfigError, match="unknown engine 'pytorch'"):
        check_plugin(Appending, engine="pytorch")


@pytest.mark.parametrize("at", [1, 14, 26])  # in a whole run, and in one that is about to fail
def test_ctrl_c_interrupts_the_check(at):
    steps = []

    def after_step():
        steps.append(None)
        if len(steps) == at:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        check_plugin(lambda: plugin(after_step=after_step))
    assert len(steps) == at
