"""Every public name, signature, hook and flag is promised for good, and listed in public_names.txt.

After adding to them, run this file as a script to rewrite the list. A line that goes is a break,
unless it only gained an optional argument at its end.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import re
import textwrap
import tomllib
from pathlib import Path

from treadle import _cli
from treadle._config import loading
from treadle._plugins.checks import marks_of, specs_of
from treadle._plugins.manager import Hook
from treadle._plugins.specs import CORE
from treadle._step import reports

ROOT = Path(__file__).parents[1]
LIST = Path(__file__).with_name("public_names.txt")
PROTOCOL = re.compile("__(call|len|iter|getitem|contains|enter|array)__")
# These mean the same on every plugin, so the manual describes each once, and no class does.
PLUGIN_ATTRIBUTES = {"observer", "replicated", "external", "hookspecs", "treadle_ignore"}
# What users are handed without importing its class.
UNNAMED = {
    "treadle.config": reports._Config,
    "treadle.intercept()": reports.Sinks,
    "treadle.Trainer.hook.NAME": Hook,
}


def signature(function):
    """Without annotations, whose spelling differs between versions of Python and the frameworks."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<function (\S+) at 0x\w+>", r"\1", text)


def ours(value):
    return (getattr(value, "__module__", None) or "").startswith("treadle")


def attributes(cls):
    """What the class's methods assign to `self`, which is as easy to depend on as a method."""
    if issubclass(cls, tuple):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    stores = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    return [node.attr for node in stores if getattr(node.value, "id", None) == "self"]


def describe(path, value):
    if inspect.isfunction(value):
        yield path + signature(value)
    elif inspect.isclass(value) and ours(value):
        built = issubclass(value, tuple) or ours(value.__init__)
        yield f"class {path}{signature(value) if built else ''}"
        bases = [base for base in value.__mro__[1:] if ours(base) and is_public(base)]
        inherited = {line for base in bases for line in members(path, base)}
        yield from (f"{path} is a {base.__name__}" for base in bases[:1])
        yield from (line for line in members(path, value) if line not in inherited)
        yield from (f"hook {name}{signature(spec)}" for name, spec in specs_of(value).items())
    elif not inspect.ismodule(value):
        yield path


def members_of(cls):
    """Its public methods and properties by name, and its attributes' values or None."""
    found = {}
    for base in filter(ours, reversed(cls.__mro__)):
        names = [*attributes(base), *vars(base).get("__annotations__", ())]
        found = dict.fromkeys(names) | found | dict(vars(base))
    for name, member in sorted(found.items()):
        hidden = name.startswith(("_", "test_")) and not PROTOCOL.fullmatch(name)
        if not hidden and name not in marks_of(cls):
            yield name, getattr(member, "__func__", member)


def members(path, cls):
    for name, member in members_of(cls):
        yield from describe(f"{path}.{name}", member)


def public_modules(source):
    for file in sorted(source.rglob("*.py")):
        parts = [p for p in file.relative_to(source).with_suffix("").parts if p != "__init__"]
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


@functools.cache
def is_public(cls):
    modules = (m for source in ROOT.glob("packages/*/src") for m in public_modules(source))
    return any(getattr(m, name) is cls for m in modules for name in m.__all__)


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        _cli.main([command, "--help"])
    return sorted(set(re.findall(r"\[(--?[\w-]+)", shown.getvalue().partition("\n\n")[0])) - {"-h"})


def surface():
    yield from (f"config key {key}" for key in loading._KEYS)
    yield from (line for path, cls in UNNAMED.items() for line in members(path, cls))
    yield from (f"hook {name}{signature(spec)}" for name, spec in CORE.items())
    for project in sorted(ROOT.glob("packages/*/pyproject.toml")):
        groups = tomllib.loads(project.read_text())["project"].get("entry-points", {})
        yield from (f"{group} {name}" for group, points in groups.items() for name in points)
        for command in groups.get("treadle.commands", ()):
            yield from (f"treadle.commands {command} {flag}" for flag in flags(command))
        for module in public_modules(project.with_name("src")):
            for name in sorted(module.__all__):
                yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_and_signatures_are_those_listed():
    listed, found = set(LIST.read_text().splitlines()), set(surface())
    assert not listed - found, "these were promised"
    assert not found - listed, "these are new: make them private, or list them"


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()))
