"""MkDocs hooks: the navigation, the generated parts of pages, and links that leave docs/."""

import contextlib
import html
import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from treadle import _cli, _discovery
from treadle._cli import docstrings

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
API = "reference/api.md"
# Code comes first in the pattern, so that what looks like a link inside it is left alone.
LINK = re.compile(r"(?ms)^ *```.*?^ *```|`[^`\n]*`|\]\((?!\w+:)([^)#\s]+)")
# The line under a marker is for those who read the file, and the site replaces it too.
MARKER = re.compile(r"(?m)^<!-- (options|commands|modules):? ?(\S*) -->\n.*")
LANGUAGES = {".py": "python", ".toml": "toml", ".sh": "sh", ".ini": "ini", ".txt": "", "": ""}


def on_files(files: Files, config: MkDocsConfig) -> None:
    handler = config.plugins["mkdocstrings"].get_handler("python")  # type: ignore[attr-defined]
    modules = [handler.collect(name, handler.get_options({})) for name in public_modules()]
    modules = [module for module in modules if module.exports]
    fillers: dict[str, Callable[[str], str]] = {"options": options, "commands": commands}
    fillers["modules"] = lambda _: contents(modules)
    waiting = [DOCS / page.src_uri for page in files.documentation_pages()]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        text, linked = relinked(as_markdown(path), path)
        text = MARKER.sub(lambda marker: fillers[marker[1]](marker[2]), text)
        if old := files.get_file_from_path(address(path)):
            files.remove(old)
        files.append(File.generated(config, address(path), content=text))
        waiting += linked - seen
        seen |= linked
    pages = {module.path: f"reference/api/{module.path}.md" for module in modules}
    for module in modules:
        files.append(File.generated(config, pages[module.path], content=api_page(module)))
    config.nav = navigation([{name: page} for name, page in pages.items()])


def navigation(modules: list[Any]) -> list[Any]:
    """The headings and lists of index.md. A link outside a list is not part of it."""
    nav: list[Any] = [{"Home": "index.md"}]
    levels = [nav]
    entry = r"(?m)^(?:#(#+) (.+)|- \[(.+?)\]\((?!\.\./)([^)#]+\.md)\))"
    for depth, heading, title, page in re.findall(entry, (DOCS / "index.md").read_text("utf-8")):
        if heading:
            levels[len(depth) :] = [[]]
            levels[-2].append({heading: levels[-1]})
        elif page == API:
            nav.append({"API": [{"Modules": page}, *modules]})
        else:
            levels[-1].append({title: page})
    return nav


def options(plugin: str) -> str:
    found = docstrings.options(_discovery.load(_discovery.PLUGINS, plugin))
    entries = []
    for name, default, kind, description in found:
        head = f"**`{name}`** `{default}`" if default[0] == "=" else f"**`{name}`** {default}"
        entries.append(f"{head} <small>({html.escape(kind)})</small>\n:   {description}\n\n")
    title = f"Options of `[plugins.{plugin}]`:" if found else "The plugin has no options."
    return f"\n{title}\n\n{''.join(entries)}"


def commands(_: str) -> str:
    """The names come from the packages' files, so one that is not installed fails the build."""
    projects = [tomllib.loads(p.read_text("utf-8")) for p in ROOT.glob("packages/*/pyproject.toml")]
    groups = [project["project"].get("entry-points", {}) for project in projects]
    sections = []
    os.environ["COLUMNS"] = "80"
    for name in sorted(name for group in groups for name in group.get(_discovery.COMMANDS, ())):
        _discovery.load(_discovery.COMMANDS, name)
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            _cli.main([name, "--help"])
        sections.append(f"\n## `treadle {name}`\n\n```text\n{shown.getvalue()}```\n")
    return "".join(sections)


def public_modules() -> Iterator[str]:
    for source in sorted(ROOT.glob("packages/*/src")):
        paths = [path.relative_to(source).with_suffix("") for path in source.rglob("*.py")]
        names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
        yield from sorted(name for name in names if "._" not in name)


def contents(modules: list[Any]) -> str:
    rows = [f"| [`{m.path}`](api/{m.path}.md) | {m.docstring.lines[0]} |\n" for m in modules]
    return f"\n| Module | Contents |\n|---|---|\n{''.join(rows)}"


def api_page(module: Any) -> str:
    """One entry for the module, and one for each name in `__all__`, in its order."""
    entries: dict[str, Any] = {module.path: {"members": False, "heading_level": 1}}
    for member in (module[name] for name in module.exports if not module[name].is_module):
        prepare(member.final_target if member.is_alias else member)
        # A private base has no entry of its own, so its members are shown with the class.
        inherited = [name for name, each in member.inherited_members.items() if is_hidden(each)]
        entries[member.path] = {"show_root_full_path": False, "inherited_members": inherited}
    return "".join(f"::: {path}\n    options: {json.dumps(s)}\n\n" for path, s in entries.items())


def prepare(value: Any) -> None:
    """Tell mkdocstrings what it cannot see in the source."""
    if value.is_attribute and not value.docstring:
        # The only instance of a private class, such as `config`, is described by that class.
        if cls := value.parent.members.get(str(value.value).removesuffix("()")):
            value.docstring = cls.docstring
    elif value.is_class and "NamedTuple" in map(str, value.bases):
        kind, parameters = griffe.ParameterKind.positional_or_keyword, griffe.Parameters()
        for name, a in value.attributes.items():
            if "property" not in a.labels:
                field = griffe.Parameter(name, annotation=a.annotation, kind=kind, default=a.value)
                parameters.add(field)
        value.set_member("__init__", griffe.Function("__init__", parameters=parameters))
    for each in [value, *(value.all_members.values() if value.is_class else ())]:
        if each.is_function and any("hookimpl" in str(d.value) for d in each.decorators):
            each.docstring = None  # users do not call a hook, and no docstring means no entry
        elif each.docstring:  # only the plural is shown as a doctest
            each.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", each.docstring.value)


def is_hidden(inherited: Any) -> bool:
    base = inherited.final_target.parent
    modules = [base.package, *(m for m in base.package.modules.values() if m.name[0] != "_")]
    return not any(base.name in (module.exports or ()) for module in modules)


def address(path: Path) -> str:
    """Where a file is in the site. A file outside docs/ gets a page that shows it."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix().replace('.', '-')}.md"


def relinked(text: str, path: Path) -> tuple[str, set[Path]]:
    """The text with its links as they are in the site, and the linked files outside docs/."""
    folder, outside = path if path.is_dir() else path.parent, set()

    def relink(match: re.Match[str]) -> str:
        if not match[1] or not (target := (folder / match[1]).resolve()).exists():
            return match[0]  # MkDocs reports a broken link
        if not target.is_relative_to(DOCS):
            outside.add(target)
        return "](" + Path(os.path.relpath(address(target), Path(address(path)).parent)).as_posix()

    return LINK.sub(relink, text), outside


def as_markdown(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.read_text("utf-8")
    hidden, title = "---\nsearch: {exclude: true}\n---\n", f"# `{path.relative_to(ROOT)}`\n"
    if path.suffix == ".md":
        return hidden + path.read_text("utf-8")
    if path.is_file():
        code = path.read_text("utf-8")
        return f"{hidden}{title}\n`````{LANGUAGES.get(path.suffix, '')}\n{code}\n`````\n"
    readme = path / "README.md"
    files = [p.name for p in sorted(path.iterdir()) if p.is_file() and p.suffix in LANGUAGES]
    listing = "".join(f"- [`{name}`]({name})\n" for name in files if name[0] != ".")
    start = readme.read_text("utf-8") if readme.exists() else title
    return hidden + start + (f"\n## Files\n\n{listing}" if listing else "")
