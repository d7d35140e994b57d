"""`treadle new-plugin`: a whole plugin package from the files in `template`."""

import argparse
import json
import keyword
import re
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path

from treadle import _discovery
from treadle._errors import ConfigError


def new_plugin(argv: Sequence[str]) -> None:
    """Create a package with a working plugin and its tests."""
    parser = argparse.ArgumentParser(prog="treadle new-plugin", description=new_plugin.__doc__)
    parser.add_argument(
        "name", metavar="NAME", help="such as smooth-loss, for ./treadle-smooth-loss"
    )
    name = parser.parse_args(argv).name
    module, cls = "treadle_" + name.replace("-", "_"), "".join(map(str.capitalize, name.split("-")))
    words = {"name": name, "module": module, "class": cls, "core": _core_source()}
    folder, template = Path(f"treadle-{name}"), Path(__file__).with_name("template")
    _check(name, module, cls)
    try:
        folder.mkdir()
    except OSError as error:
        raise ConfigError(f"cannot create the folder {folder}: {error.strerror}") from None
    for source in template.rglob("*.txt"):
        path = folder / str(source.relative_to(template).with_suffix("")).replace("MODULE", module)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = re.sub(r"<<(\w+)>>", lambda match: words[match[1]], source.read_text("utf-8"))
        path.write_text(text, "utf-8")
    print(
        f"Wrote {folder}. The plugin is in {folder}/src/{module}/__init__.py. Next:\n\n"
        f'  pip install -e "./{folder}[test]"\n  pytest {folder}\n\n'
        f"and add [plugins.{name}] to a config."
    )


def _check(name: str, module: str, cls: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 40:
        raise ConfigError(
            f"{name!r} is not a valid plugin name. Use at most 40 lower-case letters, digits and "
            "single hyphens, and begin with a letter, as in smooth-loss."
        )
    if name.startswith("treadle-"):
        raise ConfigError(f"leave the prefix treadle- out of {name!r}: it is added for you")
    if keyword.iskeyword(cls):
        raise ConfigError(f"the class would be named {cls}, a keyword: choose another name")
    plugins = [point.name for point in _discovery.installed(_discovery.PLUGINS)]
    if name in plugins or util.find_spec(module):
        raise ConfigError(f"an installed package already uses the name {name!r}: choose another")


def _core_source() -> str:
    """Where this Treadle was installed from. The index doesn't have it, so tox must be told."""
    origin = json.loads(metadata.distribution("treadle").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return "SET_TREADLE_CORE"
    source = origin["url"]
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        source += f"\\#subdirectory={origin['subdirectory']}"  # a bare # begins a comment there
    return str(source)
