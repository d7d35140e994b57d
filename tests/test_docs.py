"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import treadle

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted([*ROOT.glob("packages/*/README.md"), *ROOT.glob("examples/**/README.md")])
RUN_THE_HOOKS = """
import treadle.testing
trainer = treadle.testing.tiny_trainer(plugins=[Example()])
trainer.run()
assert "largest_loss" in trainer.log.last
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def pages_with(language):
    pages = [page for page in PAGES if not language or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pages_with("python")
def test_a_pages_python_runs_as_one_script(page, tmp_path):
    ending = RUN_THE_HOOKS if page.name == "hooks.md" else ""
    (tmp_path / "page.py").write_text("\n".join([*blocks(page, "python"), ending]), "utf-8")
    command = [sys.executable, "-W", "error::UserWarning", "page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pages_with("toml")
def test_a_pages_configs_load(page, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples/digits")])
    (tmp_path / "mine.py").write_text("".join(blocks(page, "python")[:1]), "utf-8")
    for block in blocks(page, "toml"):
        table = tomllib.loads(block)
        if "project" not in table:
            (tmp_path / "train.toml").write_text(block, "utf-8")
            factory = [] if "experiment" in table else ["experiment.factory=digits:build"]
            trainer = treadle.load_config(tmp_path / "train.toml", factory)
            assert list(trainer.plugins) == list(table.get("plugins", ()))


@pages_with(None)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)$", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page_and_package():
    readme = PAGES[0].read_text("utf-8")
    names = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    names += [path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")]
    assert [name for name in names if name not in readme] == []
