"""Checks of the built site. `tox -e docs` runs them after it builds, with no engine installed."""

import functools
import os
import re
from pathlib import Path

import pytest
from test_public_names import LIST, PLUGIN_ATTRIBUTES, ROOT

from treadle import _discovery
from treadle._cli import docstrings

SITE = Path(os.environ.get("TREADLE_SITE", ROOT / "site"))
LINES = LIST.read_text().splitlines()
BASES = dict(line.split(" is a ") for line in LINES if " is a " in line)
TAGS = re.compile(
    "a|article|b|blockquote|br|code|d[dlt]|details|div|em|h[1-6r]|img|li|[ou]l|p|pre|small|span"
    "|strong|summary|table|tbody|t[dhr]|thead"
)


def article(page):
    return re.search(r"(?s)<article.*</article>", (SITE / page).read_text("utf-8"))[0]


def sections(page):
    """The HTML under each heading, by its anchor."""
    parts = re.split(r'(?s)<h\d id="([^"]+)".*?</h\d>', article(page))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@functools.cache
def entries():
    pages = SITE.glob("reference/api/*.html")
    return {name: text for page in pages for name, text in sections(page).items()}


def is_shown(name):
    """Whether it has an entry with some text, or is an item in a list of its class's entry."""
    owner, _, member = name.rpartition(".")
    item = rf"<b><code>(<[^>]+>)?{member}(</\w+>)?</code></b>"
    if "<p>" in entries().get(name, "") or re.search(item, entries().get(owner, "")):
        return True
    bases = [each for each in entries() if each.endswith(f".{BASES.get(owner)}")]
    return any(is_shown(f"{base}.{member}") for base in bases)


def absent(lines):
    names = [re.match(r"(?:class )?(treadle[\w.]+)(?:\(.*\))?$", line) for line in lines]
    names = [match[1] for match in names if match and not re.search(r"\(\)\.|NAME", match[0])]
    own = [n for n in names if n.rpartition(".")[2] not in PLUGIN_ATTRIBUTES and "__" not in n]
    return [name for name in own if not is_shown(name)]


def test_every_public_name_is_in_the_api_reference():
    assert not absent(LINES), "\n".join(absent(LINES))


def test_a_name_that_is_not_there_is_found_out():
    # Each of these words is on that page, but not as that name.
    lines = ["treadle.Trainer.run(restart)", "treadle.Trainer.report(x)", "class treadle.Module"]
    assert absent(lines) == ["treadle.Trainer.report", "treadle.Module"]


def test_every_command_is_shown_with_its_flags():
    shown = sections("reference/commands.html")
    for _, command, *flags in (line.split() for line in LINES if "treadle.commands " in line):
        for flag in ["--help", *flags]:
            assert re.search(rf"(?m)^  (-\w[^,]*, )?{flag}\b", shown[f"treadle-{command}"])


@pytest.mark.parametrize("plugin", [x.split()[1] for x in LINES if "treadle.plugins " in x])
def test_a_plugins_options_are_shown(plugin):
    text = "".join(map(article, SITE.glob("reference/*.html")))
    assert f"treadle plugins {plugin}</code> to list" not in text
    names = [name for name, *_ in docstrings.options(_discovery.load(_discovery.PLUGINS, plugin))]
    shown = re.search(rf"(?s)Options of <code>\[plugins\.{plugin}\]</code>.*?</dl>", text)
    assert re.findall(r"<dt><strong><code>(\w+)", shown[0] if shown else "") == names


def test_no_text_is_mistaken_for_html():
    """A browser shows nothing for the <out> in <out>/log.jsonl, unless it is in backticks."""
    found = {
        (str(page.relative_to(SITE)), tag)
        for page in SITE.rglob("*.html")
        for tag in re.findall(r"<([A-Za-z][\w-]*)", article(page))
    }
    assert sorted(each for each in found if not TAGS.fullmatch(each[1])) == []


def test_nothing_is_loaded_from_another_host():
    loaded = r"""(?:\bsrc=|<link [^>]*href=|url\(|@import )["']?([^"')\s]+)"""
    files = [*SITE.rglob("*.html"), *SITE.rglob("*.css")]
    urls = {u for file in files for u in re.findall(loaded, file.read_text("utf-8"))}
    assert urls and not [url for url in urls if re.match(r"(https?:)?//", url)]
