"""What only shows a run never ends it."""

import io
import os
import resource

import pytest
from monitoring_parts import Saver, echo, fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from treadle import TreadleWarning, hookimpl
from treadle_monitoring import Plot, Print, Progress, TensorBoard
from treadle_monitoring import TrainingDataMonitoring as Monitor
from treadle_monitoring._commands import report


def steps_in(out, tag):
    return [event.step for event in EventAccumulator(f"{out}/tensorboard").Reload().Scalars(tag)]


def test_a_picture_or_a_folder_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "curves.png").mkdir()
    (tmp_path / "tensorboard").touch()
    trainer = fit(tmp_path, Monitor(), Plot(), TensorBoard())
    with pytest.warns(TreadleWarning, match="cannot write .*(curves.png|tensorboard): ") as said:
        trainer.run()
    assert (trainer.iteration, len(said)) == (20, 2)


def test_events_that_a_full_disk_refused_are_added_by_a_resume(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Limit:
        def __init__(self, size):
            self.size = size

        @hookimpl
        def on_log(self, trainer):
            if trainer.iteration == 5:
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, limits[1]))

    trainer = fit(tmp_path, Monitor(trigger="1 iteration"), saver := Saver())
    for name, plugin in {
        "full": Limit(1),
        "tensorboard": TensorBoard(),
        "freed": Limit(limits[0]),
    }.items():
        trainer.extend(plugin, name)
    with pytest.warns(TreadleWarning, match="File too large") as said:
        trainer.run()
    assert len(said) == 1
    fit(tmp_path, Monitor(trigger="1 iteration"), TensorBoard(), Saver(saver.states[18])).run()
    assert steps_in(tmp_path, "main/loss") == list(range(1, 21))


def test_a_stand_in_for_the_streams_may_fail(tmp_path, monkeypatch):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    trainer = fit(tmp_path, Monitor(), Print(), Progress())
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", Broken())
        patch.setattr("sys.stderr", Broken())
        trainer.run()
    assert trainer.iteration == 20


def test_a_key_that_is_not_utf8_is_shown_with_an_escape_everywhere(tmp_path, capsys):
    batches = [{os.fsdecode(b"caf\xe9"): 1.0}]
    displays = Print(), Progress(), Plot(out_name="curves.svg"), TensorBoard()
    echo(tmp_path, batches, Monitor(), *displays).run()
    report([str(tmp_path), "--output", str(tmp_path / "page.html")])
    assert steps_in(tmp_path, shown := r"main/caf\udce9") == [1]
    for text in (*capsys.readouterr(), (tmp_path / "page.html").read_text()):
        assert shown.removeprefix("main/") in text
