import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from core_parts import rows

from treadle import load_config
from treadle._cli import main
from treadle._config.toml import override

MODEL = """
from collections.abc import Callable
from pathlib import Path
from typing import Literal
import time
import numpy as np
import treadle

class Model(treadle.Updater):
    def update(self, batch):
        time.sleep(self.options["nap"])
        self.trainer.log.record({"draw": np.random.rand() / self.options["hidden"]})

def build(
    hidden: int = 3, nap: float = 0, file: Path | None = None, seed=None,
    kind: Literal["a", "b"] = "a", sizes: tuple[int, ...] = (), act: Callable | None = None,
):
    options, model = dict(locals()), Model()
    model.options = options
    return treadle.Trainer(model, range(4), "9 epochs")

def nothing(): pass
"""
CONFIG = """seed = 1
budget = "1 Epoch"

[experiment]
factory = "model:build"

[plugins.finish-after]
trigger = "1_000 iterations"
"""
PLUGIN = '''
import treadle
class Hello:
    """Greets.

    Args:
        name: Whom to greet,
            as in: Ada.
        times (int): How often.

    Example:
        >>> Hello("Ada")
    """
    def __init__(self, name: str, times: int = 2, trigger: treadle.TriggerSpec = "1 epoch"):
        if times < 0:
            raise ValueError("times cannot be negative")
        self.name, self.trigger = name, treadle.Trigger(trigger)
        self.rank = [0, 1, 2].index(times)
    @treadle.hookimpl
    def after_step(self):
        print(self.name[0])
def main(argv):
    """Say hello."""
    print("hello", *argv)
    return 7
'''


@pytest.fixture
def config():
    Path("job").mkdir()
    Path("job/model.py").write_text(MODEL)
    Path("job/train.toml").write_text(CONFIG)
    return Path("job/train.toml")


def test_a_seeded_config_runs_the_same_however_it_was_saved(config):
    assert main(["run", str(config)]) == 0
    reference = rows("job/result")
    config.write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", " \r\n").encode().rstrip())
    assert main(["run", str(config), "--out", "elsewhere"]) == 0
    assert rows("elsewhere") == reference and len(reference) == 4


def test_options_are_converted_and_paths_are_relative_to_where_they_were_written(config):
    config.write_text(CONFIG.replace(':build"', ':build"\nfile = "a.txt"\nact = "math:tanh"'))
    options = load_config(config, ["experiment.sizes=[1, 2]", "experiment.nap=1"]).updater.options
    assert options["file"] == Path.cwd() / "job/a.txt"
    assert (options["sizes"], options["act"](0), options["seed"]) == ((1, 2), 0, 1)
    assert type(options["nap"]) is float
    trainer = load_config(config, ["experiment.file=b.txt", "out=here", "budget=2 epochs"])
    assert (trainer.updater.options["file"], trainer.out) == (
        Path.cwd() / "b.txt",
        Path.cwd() / "here",
    )
    assert trainer.settings["budget"] == str(trainer.budget) == "2 epochs"


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ('"1 Epoch"', "1 Epoch", ["line 2", "budget = 1 Epoch"]),
        ('"1 Epoch"', "\N{LEFT DOUBLE QUOTATION MARK}1", ["line 2", "retype its left double"]),
        ('"1 Epoch"', '"0 epochs"', ["budget", "more than zero"]),
        ("1_000", "-1", ["plugins.finish-after.trigger", "more than zero"]),
        ("[plugins.", "[plugin.", ["unknown table 'plugin'", "Did you mean 'plugins'"]),
        ("finish-after", "finish_after", ["Did you mean 'finish-after'"]),
        ("finish-after", '"\\u001b[2J"', ["\\x1b[2J"]),
        ("trigger", "triger", ["plugins.finish-after.triger", "Did you mean 'trigger'"]),
        ('trigger = "1_000 iterations"', "", ["plugins.finish-after.trigger is missing"]),
        ("seed = 1", 'seed = "one"', ["seed", "whole number"]),
        ("seed = 1", 'out = "model.py/x"', ["out must be a folder"]),
        (':build"', ':build"\nhidden = "64"', ["experiment.hidden", "whole number", "'64'"]),
        (':build"', ':build"\nhidden = true', ["experiment.hidden", "whole number"]),
        (':build"', ':build"\nkind = "c"', ["experiment.kind", "'a' or 'b'"]),
        (':build"', ':build"\nhiden = 1', ["Did you mean 'hidden'"]),
        ("model:build", "modle:build", ["experiment.factory", "no module 'modle'"]),
        ("model:build", "model.py:build", ["leave out the .py"]),
        ("model:build", "model:biuld", ["Did you mean 'build'"]),
        ("model:build", "model:nothing", ["must return a Trainer"]),
        ('factory = "model:build"', "", ["experiment.factory is missing"]),
        pytest.param("seed = 1", "a = " + "[" * 5000 + "]" * 5000, ["32 deep"], id="deep list"),
        pytest.param("seed = 1", "a." * 200_000 + "a = 1", ["32 deep"], id="deep key"),
        pytest.param("seed = 1", "#" * 2**20, ["1 MiB"], id="large"),
    ],
)
def test_a_wrong_config_gets_one_message_and_writes_nothing(config, capsys, old, new, parts):
    config.write_text(CONFIG.replace(old, new), encoding="utf-8")
    assert main(["run", str(config)]) == 2
    message = capsys.readouterr().err
    assert message.count("\n") == 1 and "\x1b" not in message
    assert all(part in message for part in [str(config), *parts]), message
    assert not Path("job/result").exists()


def test_a_file_that_cannot_be_read_says_why(config, capsys):
    config.write_text(CONFIG, encoding="utf-16")
    assert (main(["run", "absent.toml"]), main(["run", str(config)]), main(["rnu"])) == (2, 2, 2)
    missing, encoding, command = capsys.readouterr().err.splitlines()
    assert "absent.toml" in missing and "UTF-8" in encoding and "Did you mean 'run'" in command


def test_an_error_in_the_users_code_keeps_its_traceback(config, capsys):
    assert main(["run", str(config), "--set", "experiment.hidden=0"]) == 1
    assert 'model.py", line' in capsys.readouterr().err


def test_an_installed_plugin_is_listed_described_checked_and_run(config, install, capsys):
    install("greeter", PLUGIN, plugins="hello = greeter:Hello", commands="greet = greeter:main")
    assert main(["plugins"]) == 0
    assert "greeter 1.2" in capsys.readouterr().out and "greeter" not in sys.modules
    assert main(["plugins", "hello"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Greets. Options name required" in shown and "times = 2" in shown
    assert "(a string in quotes) Whom to greet, as in: Ada. times" in shown
    assert "(a whole number) How often. trigger" in shown and ">>>" not in shown
    assert "Hooks: after_step" in shown
    arguments = [str(config), "--set", "plugins.hello.name=Ada"]
    assert main(["check", *arguments]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "hello package greeter 1.2 every 1 epoch" in shown and "after_step hello" in shown
    assert not Path("job/result").exists()
    assert (main(["run", *arguments]), main(["greet", "you"])) == (0, 7)
    assert capsys.readouterr().out == "A\n" * 4 + "hello you\n"
    assert main(["plugins", "greeter:Hello"]) == 0 and "times" in capsys.readouterr().out
    assert main(["run", *arguments, "--set", "plugins.hello.times=-1"]) == 2
    assert "plugins.hello: times cannot be negative" in capsys.readouterr().err
    assert main(["run", *arguments, "--set", "plugins.hello.times=3"]) == 1  # its own fault
    assert "Traceback" in capsys.readouterr().err
    assert main(["run", *arguments, "--set", 'plugins.hello.name=""']) == 1
    assert "in plugin 'hello' (package greeter 1.2), hook after_step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "part"),
    [("raise OSError('boom')", "OSError: boom"), ("from treadle import Future", "newer Treadle")],
)
def test_a_broken_plugin_harms_only_those_who_name_it(config, install, capsys, source, part):
    install("broken-kit", source, plugins="broken = broken_kit:Plugin")
    assert main(["run", str(config)]) == 0
    assert main(["run", str(config), "--set", "plugins.broken={}"]) == 2
    message = capsys.readouterr().err
    assert "package broken-kit 1.2" in message and part in message


def test_commands_and_plugins_are_described_without_being_imported(install, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    install("parts", f"raise OSError('boom')\n{PLUGIN}")
    points = {"plugins": "hello = kit:Hello", "commands": "greet = kit:main"}
    install("kit", "from parts import Hello, main", **points)
    install("garbled", "def (", commands="garbled = garbled:main\ngone = absent.module:main")
    assert (main(["--help"]), main(["plugins"])) == (0, 0)
    lines = capsys.readouterr().out.splitlines()
    shown = " ".join(" ".join(lines).split())
    assert "garbled gone greet Say hello." in shown and "hello kit 1.2 Greets." in shown
    assert "run Train the experiment in a config, or resume it." in shown
    assert not [line for line in lines if "Train the experiment" in line and "resume it" in line]


def test_two_packages_that_claim_one_name_are_both_named(config, install, capsys):
    install("first", PLUGIN, plugins="hello = first:Hello")
    install("second", PLUGIN, plugins="hello = second:Hello")
    arguments = ["run", str(config), "--set", "plugins.hello.name=Ada"]
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert "first 1.2" in message and "second 1.2" in message
    assert main([*arguments, "--set", "plugins.hello.use=second:Hello"]) == 0


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_gives_its_exit_code(config, number, code):
    command = [sys.executable, "-m", "treadle", "run", config, "--set", "budget=1 minute"]
    log = Path("job/result/log.jsonl")
    with subprocess.Popen([*command, "--set", "experiment.nap=0.05"]) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.02)
        os.kill(process.pid, number)
    assert process.returncode == code


def test_the_seed_covers_what_a_module_draws_as_it_is_imported(config):
    Path("job/model.py").write_text(MODEL + "Model.drawn = np.random.rand()\n")
    assert load_config(config).updater.drawn == np.random.RandomState(1).rand()


def options_from(config, signature, table, *overrides):
    Path("job/model.py").write_text(
        "from __future__ import annotations\n"
        "from typing import TYPE_CHECKING, Literal\n"
        "import pathlib, treadle\n"
        "if TYPE_CHECKING:\n    from pathlib import Path\n"
        "class Model(treadle.Updater):\n    update = print\n"
        f"def build({signature}):\n"
        "    model = Model()\n    model.x = x\n    return treadle.Trainer(model, [1])\n"
    )
    config.write_text(f'[experiment]\nfactory = "model:build"\n{table}')
    return load_config(config, overrides).updater.x


@pytest.mark.parametrize(
    ("signature", "table", "expected"),
    [
        ("x: float | int", "x = 1", 1),
        ("x: pathlib.Path | Literal['auto']", "x = 'auto'", "auto"),
        ("x: dict[int, float]", "x = { 10 = 1 }", {10: 1.0}),
        ("x: Path", "x = 'a'", Path("job/a")),
        ("x: pathlib.Path = pathlib.Path('a')", "", Path("job/a")),
    ],
)
def test_an_option_arrives_as_its_annotation_says(config, signature, table, expected):
    expected = expected.absolute() if isinstance(expected, Path) else expected
    assert repr(options_from(config, signature, table)) == repr(expected)


def test_a_path_set_inside_a_table_is_relative_to_the_working_directory(config):
    paths = options_from(config, "x: dict[str, pathlib.Path]", "x.a = 'a'", "experiment.x.b=b")
    assert paths == {"a": Path.cwd() / "job/a", "b": Path.cwd() / "b"}


@pytest.mark.parametrize("out", ["dangling", "x" * 300])
def test_an_out_that_cannot_be_made_is_one_message(config, capsys, out):
    Path("dangling").symlink_to("nowhere")
    assert main(["run", str(config), "--out", out]) == 2
    assert "Traceback" not in capsys.readouterr().err


def test_the_command_line_turns_a_plugin_off_and_its_out_is_a_setting(config):
    trainer = load_config(config, ["plugins.finish-after=false"], out="elsewhere")
    assert not trainer.plugins and not trainer.settings["plugins"]
    assert trainer.settings["out"] == "elsewhere"


def test_turning_off_what_the_config_lacks_is_not_passed_over(config, capsys):
    assert main(["check", str(config), "--set", "plugins.finish-afer=false"]) == 2
    assert "Did you mean 'finish-after'?" in capsys.readouterr().err
    Path("own.toml").write_text('[experiment]\nfactory = "own_plugin:build"')
    Path("own_plugin.py").write_text(
        "import treadle.testing\n"
        "def build(): return treadle.testing.tiny_trainer(plugins=[treadle.FinishAfter([])])"
    )
    assert main(["check", "own.toml", "--set", "plugins.finish-after=false"]) == 2
    assert "the factory adds it" in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "value"), [(".03", 0.03), ("-5.", -5.0), (".1e-2", 0.001)])
def test_a_number_needs_no_digit_on_both_sides_of_its_point(typed, value):
    table = {}
    override(table, f"lr={typed}")
    assert table == {"lr": value}
