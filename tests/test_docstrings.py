"""The manual covers every public name, and the docstrings' examples run.

built_site.py checks that the site then shows what is found here.
"""

import argparse
import doctest
import importlib
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from test_public_names import (
    LIST,
    PLUGIN_ATTRIBUTES,
    ROOT,
    is_public,
    members_of,
    ours,
    public_modules,
)

import treadle
from treadle import _cli, _discovery
from treadle._cli import docstrings
from treadle._plugins.checks import specs_of
from treadle._plugins.specs import CORE
from treadle.testing import tiny_trainer

MODULES = [m for source in sorted(ROOT.glob("packages/*/src")) for m in public_modules(source)]
REFERENCE = {page.stem: page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md")}
each_module = pytest.mark.parametrize(
    "module", [m for m in MODULES if m.__all__], ids=lambda module: module.__name__
)


def listed(kind):
    """The names of that kind in public_names.txt."""
    return sorted(set(re.findall(rf"(?m)^{re.escape(kind)} ([\w-]+)", LIST.read_text())))


def doc_of(value):
    """Its own docstring, never a base's."""
    return inspect.cleandoc(value.__doc__ or "")


def section(value, title):
    found = re.search(rf"(?m)^{title}:\n((?:(?: .*)?(?:\n|\Z))*)", doc_of(value))
    return found[1] if found else ""


def entries(value, title):
    return set(re.findall(r"(?m)^    \**(\w+):\s+\S", section(value, title)))


def classes_and_functions(module):
    for name in module.__all__:
        value = getattr(module, name)
        if (inspect.isclass(value) or inspect.isroutine(value)) and ours(value):
            yield f"{module.__name__}.{name}", value


def gaps(path, value):
    """What the docstrings of a public class or function lack."""
    yield from gaps_in_arguments(path, value)
    if ">>> " not in section(value, "Examples?"):
        yield f"{path} has no Example"
    if not inspect.isclass(value):
        return
    bases = [base for base in value.__mro__[1:] if ours(base) and is_public(base)]
    inherited = {name for base in bases for name, _ in members_of(base)}
    described = entries(value, "Attributes") | entries(value, "Args") | PLUGIN_ATTRIBUTES
    for name, member in members_of(value):
        if name in inherited or name in described or name.startswith("__"):
            continue
        if inspect.isfunction(member) or isinstance(member, property):
            yield from gaps_in_arguments(f"{path}.{name}", member)
        else:
            yield f"{path}.{name} is not under Attributes"


def gaps_in_arguments(path, value):
    if not doc_of(value):
        yield f"{path} has no docstring"
    elif callable(value) and (not inspect.isclass(value) or has_constructor(value)):
        names = [
            name for name in inspect.signature(value).parameters if name not in ("self", "cls")
        ]
        yield from (
            f"{path}: {n} is not under Args" for n in names if n not in entries(value, "Args")
        )


def has_constructor(cls):
    return issubclass(cls, tuple) or ours(cls.__init__)


def failures(path, value, names):
    """Run the docstring's examples, and return the report of those that fail."""
    names = names | {"treadle": treadle, "np": np, "Path": Path, "tiny_trainer": tiny_trainer}
    test = doctest.DocTestParser().get_doctest(doc_of(value), names, path, None, 0)
    report, flags = [], doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    return "".join(report)


def code_in(text):
    return "\n".join(re.findall(r"(?ms)^```.*?^```|`[^`]+`", text))


def not_in_code(page, names):
    code = code_in(REFERENCE[page])
    return [name for name in names if not re.search(rf"\b{name}\b", code)]


@each_module
def test_every_public_name_and_argument_is_described(module):
    assert module.__doc__
    found = [gap for each in classes_and_functions(module) for gap in gaps(*each)]
    assert not found, "\n".join(found)


@each_module
def test_the_examples_run(module, tmp_path, monkeypatch):
    names, found, report = {name: getattr(module, name) for name in module.__all__}, {}, ""
    for path, value in classes_and_functions(module):
        members = members_of(value) if inspect.isclass(value) else ()
        methods = [(n, m) for n, m in members if inspect.isfunction(m) or isinstance(m, property)]
        # By value, so that an inherited method's example runs once.
        found |= {value: path} | {m: f"{path}.{n}" for n, m in methods if ours_in(module, m)}
    for value, path in found.items():
        if ">>>" in doc_of(value):
            (tmp_path / path).mkdir()
            monkeypatch.chdir(tmp_path / path)
            monkeypatch.setattr(sys, "path", list(sys.path))
            treadle.seed(0)
            report += failures(path, value, names)
    assert not report, report


def ours_in(module, method):
    """Whether it is defined in that module's package, whose names its example uses."""
    defined = getattr(method, "fget", method).__module__
    return defined.partition(".")[0] == module.__name__.partition(".")[0]


CARELESS = '''
class Careless:
    """Mentions size, colour and grow, but not where a reader looks them up.

    Args:
        name: What to call it.

    Example:
        >>> 1 + 1
        3
    """

    def __init__(self, name, size):
        self.name, self.colour = name, "red"

    def grow(self): ...

    def shrink(self, amount):
        """Make it smaller by amount."""
'''


def test_what_is_undocumented_or_wrong_is_found_out(tmp_path, monkeypatch):
    (tmp_path / "treadle_careless.py").write_text(CARELESS)
    monkeypatch.syspath_prepend(tmp_path)
    careless = importlib.import_module("treadle_careless").Careless
    assert list(gaps("Careless", careless)) == [
        "Careless: size is not under Args",
        "Careless.colour is not under Attributes",
        "Careless.grow has no docstring",
        "Careless.shrink: amount is not under Args",
    ]
    assert list(gaps("f", lambda: None)) == ["f has no docstring", "f has no Example"]
    assert "Expected:\n    3" in failures("Careless", careless, {})
    monkeypatch.setitem(REFERENCE, "config", "The seed is not in `out`, nor in `budget`.")
    assert not_in_code("config", ["seed", "out", "budget"]) == ["seed"]


@pytest.mark.parametrize("plugin", listed("treadle.plugins"))
def test_a_plugins_options_are_described_and_on_one_page_with_its_hooks(plugin):
    (point,) = [p for p in _discovery.installed(_discovery.PLUGINS) if p.name == plugin]
    assert docstrings.summary(point.module, point.attr).endswith(".")
    assert [name for name, _, _, text in docstrings.options(point.load()) if not text] == []
    pages = [name for name, text in REFERENCE.items() if f"<!-- options: {plugin} -->\n" in text]
    assert len(pages) == 1
    assert not_in_code(pages[0], specs_of(point.load())) == []


@pytest.mark.parametrize("command", listed("treadle.commands"))
def test_a_command_has_a_help_line_help_for_each_argument_and_a_page(command, monkeypatch):
    (point,) = [p for p in _discovery.installed(_discovery.COMMANDS) if p.name == command]
    line = docstrings.summary(point.module, point.attr)
    assert line.endswith(".") and len(line) <= 70
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda self: parsers.append(self))
    with pytest.raises(SystemExit):
        _cli.main([command, "--help"])
    assert [action.dest for action in parsers[0]._actions if not action.help] == []
    assert re.search(rf"treadle {command}\b", code_in("".join(REFERENCE.values())))


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("hooks", list(CORE)),
        ("config", listed("config key")),
        ("plugins", sorted(PLUGIN_ATTRIBUTES - {"replicated", "treadle_ignore"})),
        ("distributed", ["replicated"]),
        ("state", ["treadle_ignore"]),
        ("engines", ["treadle.engines", "treadle.testing"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_name_without_a_docstring_is_on_its_page_as_code(page, names):
    assert names and not_in_code(page, names) == []
