import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import ConfigError, load_config
from treadle._cli import main
from treadle._config import toml

MODEL = """
from pathlib import Path
import treadle

class Model(treadle.Updater):
    def update(self, batch): pass

class Note:
    def __init__(self, file: Path = Path("note.txt"), times: int = 1):
        if times < 0:
            raise ValueError("times cannot be negative")
        self.file = file
    @treadle.hookimpl
    def after_step(self): pass

def build(
    hidden: int = 3, sizes: list[int] = (), files: dict[str, Path] | None = None,
    cache: Path = Path("cache"),
):
    options, model = dict(locals()), Model()
    model.options = options | {"home": Path(__file__).parent.name}
    return treadle.Trainer(model, range(4))
"""
BASE = """budget = "1 epoch"
[experiment]
factory = "shared:build"
hidden = 8
sizes = [1, 2]
files = { train = "train.txt", test = "test.txt" }
[plugins.finish-after]
trigger = { min = "loss", patience = 3 }
[plugins.note]
use = "shared:Note"
"""
CHILD = Path("runs/child.toml")


def write(**texts):
    for name, text in texts.items():
        folder = "runs" if name in ("child", "middle") else "common"
        Path(folder, f"{name}.toml").write_text(text, "utf-8")


def child(text=""):
    write(child=f'extends = "../common/base.toml"\n{text}')
    return CHILD


@pytest.fixture(autouse=True)
def folders():
    Path("common").mkdir()
    Path("runs").mkdir()
    Path("common/shared.py").write_text(MODEL)
    write(base=BASE)
    yield
    for name in ("shared", "own", "helper"):
        sys.modules.pop(name, None)


def test_tables_merge_key_by_key_and_other_values_are_replaced():
    write(middle='extends = "../common/base.toml"\nseed = 1\nplugins.note = false')
    write(
        child='extends = "middle.toml"\nexperiment.sizes = [5]\n'
        "plugins.finish-after.trigger.patience = 9"
    )
    trainer = load_config(CHILD, ["seed=2"])
    assert trainer.settings == {
        "budget": "1 epoch",
        "seed": 2,
        "experiment": tomllib.loads(BASE)["experiment"] | {"sizes": [5]},
        "plugins": {"finish-after": {"trigger": {"min": "loss", "patience": 9}}},
    }
    assert list(trainer.plugins) == ["finish-after"]


def test_a_plugin_that_was_dropped_comes_back_without_its_old_options():
    write(middle='extends = "../common/base.toml"\nplugins.note = false')
    write(child='extends = "middle.toml"\nplugins.note = { use = "finish-after", trigger = [] }')
    assert type(load_config(CHILD).plugins["note"]).__name__ == "FinishAfter"


def test_paths_are_relative_to_the_file_that_names_them():
    here = Path.cwd()
    trainer = load_config(child('experiment.files.test = "t.txt"'), ["experiment.files.more=m"])
    assert trainer.updater.options["files"] == {
        "train": here / "common/train.txt",
        "test": here / "runs/t.txt",
        "more": here / "m",
    }
    assert trainer.updater.options["cache"] == here / "common/cache"
    assert trainer.plugins["note"].file == here / "common/note.txt"
    assert trainer.out == here / "runs/result"
    write(base=f'out = "all"\n{BASE}')
    assert load_config(CHILD).out == here / "common/all"


def test_modules_are_those_beside_the_file_that_names_them():
    Path("runs/shared.py").write_text(MODEL)
    assert load_config(child()).updater.options["home"] == "common"
    own = child('experiment.factory = "shared:build"\nplugins.note = false')
    assert load_config(own).updater.options["home"] == "runs"
    with pytest.raises(ConfigError, match=r"common and .*runs both have a module 'shared'"):
        load_config(child('experiment.factory = "shared:build"'))


def test_a_module_may_import_the_bases_but_never_gets_the_wrong_twin():
    Path("common/helper.py").touch()
    Path("runs/own.py").write_text("import helper\nfrom shared import Note")
    assert "more" in load_config(child('plugins.more.use = "own:Note"')).plugins
    Path("runs/helper.py").touch()
    del sys.modules["own"]  # as in a new process
    with pytest.raises(ConfigError, match="both have a module 'helper'"):
        load_config(CHILD)


BAD_BASE = "runs/../common/base.toml: "


@pytest.mark.parametrize(
    ("old", "new", "text", "start"),
    [
        ("= 8", '= "8"', "", f"{BAD_BASE}experiment.hidden: expected a whole"),
        ("= 8", "= 8 8", "", f"{BAD_BASE}line 4 is not valid TOML"),
        ("budget", "budgit", "", f"{BAD_BASE}unknown key 'budgit'"),
        ("1 epoch", "1 eon", "", f"{BAD_BASE}budget: "),
        ("shared:build", "sharde:build", "", f"{BAD_BASE}experiment.factory: there is no module"),
        ("", "", "experiment.hiden = 1", "runs/child.toml: experiment.hiden: unknown option"),
        ("", "", "plugins.note.times = -1", f"{BAD_BASE[:-2]}, runs/child.toml: plugins.note: "),
        ("", "", "plugins.noet = false", "runs/child.toml: unknown plugin to turn off 'noet'"),
        ("budget", "extends = 1\nbudget", "", f"{BAD_BASE}extends: expected a path"),
        ("budget", 'extends = "no.toml"\nbudget', "", f"{BAD_BASE}extends: there is no file"),
        ("budget", 'extends = "base.toml"\nbudget', "", f"{BAD_BASE}extends: the files form a"),
        ("budget", 'extends = "../runs/child.toml"\nbudget', "", f"{BAD_BASE}extends: the files"),
    ],
)
def test_an_error_names_the_file_that_has_the_mistake(old, new, text, start):
    write(base=BASE.replace(old, new))
    with pytest.raises(ConfigError) as caught:
        load_config(child(text))
    assert str(caught.value).startswith(start)


def test_extends_cannot_be_set_from_the_command_line():
    with pytest.raises(ConfigError, match="--set cannot change extends"):
        load_config(child(), ["extends=other.toml"])


def test_check_prints_the_merged_config_with_each_values_origin(capsys):
    assert main(["check", str(child("experiment.hidden = 9")), "--merged", "--set=seed=4"]) == 0
    shown = capsys.readouterr().out
    assert tomllib.loads(shown) == load_config(CHILD, ["seed=4"]).settings
    assert {
        'budget = "1 epoch"  # runs/../common/base.toml',
        "experiment.hidden = 9  # runs/child.toml",
        "seed = 4  # --set",
    } <= set(shown.splitlines())


PLAIN = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.datetimes()


@given(st.recursive(PLAIN, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=5))
def test_a_printed_value_reads_back_as_it_was(value):
    assert toml.spelt(value).isprintable()
    assert tomllib.loads(f"x = {toml.spelt(value)}")["x"] == value
