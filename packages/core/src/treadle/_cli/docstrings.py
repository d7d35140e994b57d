"""What the docstrings of commands and plugins say, for the command line and the manual."""

import ast
import inspect
import json
import re
import textwrap
from contextlib import suppress
from importlib import util
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from treadle._config.options import in_words, options_of

_SECTION = re.compile(r"(?m)^(Args|Attributes|Examples?):\n((?:(?: .*)?(?:\n|\Z))*)")


def summary(module: str, name: str) -> str:
    """The first line of a docstring. It is read from the source: an import may be slow, or fail."""
    with suppress(Exception):
        top, *parts = module.split(".")
        spec: Any = util.find_spec(top)
        for part in parts:
            spec = PathFinder.find_spec(f"{spec.name}.{part}", spec.submodule_search_locations)
        for node in ast.parse(Path(spec.origin).read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                return (ast.get_docstring(node) or "").partition("\n")[0]
            if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
                source = "." * node.level + (node.module or "")
                return summary(util.resolve_name(source, spec.parent), name)
    return ""


def prose(cls: type) -> str:
    """The docstring without its sections, which are written for Python's users."""
    return _SECTION.sub("", inspect.getdoc(cls) or "").strip()


def options(cls: type) -> list[tuple[str, str, str, str]]:
    """Each option's name, default, type in words, and description from the docstring's Args."""
    section = textwrap.dedent(dict(_SECTION.findall(inspect.getdoc(cls) or "")).get("Args", ""))
    entries = re.findall(r"(?ms)^\**(\w+)[^:\n]*:(.*?)(?=^\S|\Z)", section)
    described = {name: " ".join(text.split()) for name, text in entries}
    return [
        (name, _default(option), in_words(option.annotation), described.get(name, ""))
        for name, option in options_of(cls).items()
    ]


def _default(option: inspect.Parameter) -> str:
    if option.default is None or option.kind is option.VAR_KEYWORD:
        return "optional"
    required = option.default is option.empty
    return "required" if required else f"= {json.dumps(option.default, default=str)}"
