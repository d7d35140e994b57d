"""Every public name and signature is promised for good, and listed in public_names.txt.

After adding to them, run this file as a script to rewrite the list. A line that goes is a break,
unless it only gained an optional argument at its end.
"""

import importlib
import inspect
import re
import tomllib
from pathlib import Path

from treadle._hooks import CORE, specs_of

ROOT = Path(__file__).parents[1]
LIST = Path(__file__).with_name("public_names.txt")


def signature(function):
    """Without annotations, whose spelling differs between versions of Python and the frameworks."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<function (\S+) at 0x\w+>", r"\1", text)


def ours(value):
    return (getattr(value, "__module__", None) or "").startswith("treadle")


def describe(path, value):
    if inspect.isfunction(value):
        yield path + signature(value)
    elif inspect.isclass(value) and ours(value):
        built = issubclass(value, tuple) or ours(value.__init__)
        yield f"class {path}{signature(value) if built else ''}"
        members = {}
        for base in reversed(value.__mro__):
            inherited = base is not value and not base.__name__.startswith("_")
            if ours(base) and not inherited:
                members |= dict.fromkeys(vars(base).get("__annotations__", ())) | dict(vars(base))
        for name, member in sorted(members.items()):
            if not name.startswith(("_", "test_")) and not hasattr(member, "treadle_impl"):
                yield from describe(f"{path}.{name}", getattr(member, "__func__", member))
        yield from (f"hook {name}{signature(spec)}" for name, spec in specs_of(value).items())
    elif not inspect.ismodule(value):
        yield path


def surface():
    yield from (f"hook {name}{signature(spec)}" for name, spec in CORE.items())
    for project in sorted(ROOT.glob("packages/*/pyproject.toml")):
        groups = tomllib.loads(project.read_text())["project"].get("entry-points", {})
        yield from (f"{group} {name}" for group, points in groups.items() for name in points)
        source = project.with_name("src")
        for file in sorted(source.rglob("*.py")):
            parts = [p for p in file.relative_to(source).with_suffix("").parts if p != "__init__"]
            if not any(part.startswith("_") for part in parts):
                module = importlib.import_module(".".join(parts))
                for name in sorted(module.__all__):
                    yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_and_signatures_are_those_listed():
    listed, found = set(LIST.read_text().splitlines()), set(surface())
    assert not listed - found, "these were promised"
    assert not found - listed, "these are new: make them private, or list them"


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()))
