import copy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle import ConfigError, TreadleError, hookimpl, read_log
from treadle._log import media
from treadle.testing import check_plugin, tiny_trainer


class Notes:
    def __init__(self, word="a", state=None, source=None):
        self.word, self.state, self.source, self.states = word, state, source, {}

    @hookimpl
    def restore(self, trainer):
        if self.state:
            trainer.load_state_dict(self.state)
            if self.source:
                trainer.log.continue_from(self.source)

    @hookimpl
    def after_step(self, trainer):
        if trainer.iteration % 2 == 0:
            trainer.log.attach("val/note", f"{self.word}{trainer.iteration} é", "txt")

    @hookimpl
    def after_iteration(self, trainer):
        self.states[trainer.iteration] = copy.deepcopy(trainer.state_dict())


def train(steps, *options, out="out"):
    trainer = tiny_trainer(out=out, plugins=[notes := Notes(*options)])
    trainer.budget = f"{steps} iterations"
    trainer.run()
    return notes.states


def notes(log="out/log.jsonl", folder="out/media"):
    """The rows' texts. The folder must hold just those."""
    names = [Path(row["val/note"]["media"]).name for row in read_log(log)]
    assert sorted(path.name for path in Path(folder).iterdir()) == names
    return " ".join(Path(folder, name).read_text("utf-8")[:-2] for name in names)


def test_the_row_holds_the_files_path():
    train(2)
    assert next(read_log("out"))["val/note"] == {"media": "media/val%2Fnote-00000002.txt"}
    assert Path("out/media/val%2Fnote-00000002.txt").read_bytes() == "a2 é".encode()


def test_a_resume_drops_the_files_of_the_rows_that_it_drops():
    states = train(8)
    train(6, "b", states[3])
    assert notes() == "a2 b4 b6"


def test_a_fresh_run_moves_them_aside_with_their_log_and_an_old_one_gets_them_back():
    states = train(6)
    train(2, "b")
    assert (notes(), notes("out/log.1.jsonl", "out/media.1")) == ("b2", "a2 a4 a6")
    train(6, "c", states[4])
    assert (notes(), notes("out/log.2.jsonl", "out/media.2")) == ("a2 a4 c6", "b2")


@pytest.mark.parametrize("out", ["branch", "out"])
def test_a_run_that_goes_on_from_a_folder_gets_copies(out):
    states = train(8)
    train(6, "b", states[4], Path("out").absolute(), out=out)
    assert notes(f"{out}/log.jsonl", f"{out}/media") == "a2 a4 b6"
    assert out == "out" or notes() == "a2 a4 a6 a8"


def test_other_files_in_a_folder_called_media_are_left_alone():
    Path("out/media").mkdir(parents=True)
    (own := Path("out/media/clip-20240101.mp4")).touch()
    train(4, "b", train(4)[2])
    train(2)
    assert own.exists()


def test_a_plugin_that_attaches_keeps_the_promises():
    class Weights:
        @hookimpl
        def before_epoch(self, trainer):
            weights = treadle.arrays.to_host(next(iter(trainer.updater.parameters().values())))
            trainer.log.attach("weights", weights.tobytes(), ".bin")

    check_plugin(Weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", 3, "txt"), "bytes or text, not this int"),
        (("a", "", "../x"), "a suffix is letters and digits"),
        (("a" * 300, "", "txt"), "too long"),
        (("epoch", "", "txt"), "a log key is a string other than"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(arguments, message):
    class Wrong:
        @hookimpl
        def after_step(self, trainer):
            trainer.log.attach(*arguments)

    with pytest.raises(ConfigError, match=message):
        tiny_trainer(out="out", plugins=[Wrong()]).run()
    assert not Path("out/media").exists()


def test_a_file_that_cannot_be_written_is_named():
    Path("out").mkdir()
    Path("out/media").touch()
    with pytest.raises(TreadleError, match=r"cannot write .*note-00000002\.txt"):
        train(2)


@given(st.text(max_size=12), st.text(max_size=12))
def test_each_key_has_a_plain_name_of_its_own(one, other):
    name = media.name_for(one, 7, "png")
    row = treadle._log.file.encode({one: {"media": f"media/{name}"}})
    assert media.named_in([row], Path("log.jsonl")) == {Path("media", name): 7}
    assert Path(name).name == name and not name.startswith(".")
    assert (name == media.name_for(other, 7, "png")) == (one == other)
