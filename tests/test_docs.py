"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import treadle

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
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


@pytest.fixture(scope="module")
def run_script():
    """Run a script in its folder and a new process, and return its exit status and its output."""
    command = [sys.executable, "-W", "error::UserWarning", ROOT / "tests/forked_pages.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def run(script, text):
            script.parent.mkdir(exist_ok=True)
            script.write_text(text, "utf-8")
            print(script, file=server.stdin, flush=True)
            return int(server.stdout.readline()), script.with_name("output.txt").read_text("utf-8")

        yield run


@pytest.mark.xdist_group("pages")
@pages_with("python")
def test_a_pages_python_runs_as_one_script(page, run_script, tmp_path):
    ending = RUN_THE_HOOKS if page.name == "hooks.md" else ""
    status, output = run_script(tmp_path / "page.py", "\n".join([*blocks(page, "python"), ending]))
    assert status == 0, output


@pytest.mark.xdist_group("pages")
def test_each_page_starts_clean_and_fails_on_a_warning(run_script, tmp_path):
    assert run_script(tmp_path / "a/page.py", "import numpy\nnumpy.mark = print(1)") == (0, "1\n")
    status, output = run_script(tmp_path / "b/page.py", "import numpy\nnumpy.mark")
    assert status == 1 and "no attribute 'mark'" in output
    status, output = run_script(tmp_path / "c/page.py", "import warnings\nwarnings.warn('old')")
    assert status == 1 and "UserWarning: old" in output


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


def test_the_contents_list_every_page_once():
    listed = re.findall(
        r"(?m)^- \[.+?\]\((?!\.\./)(.+?\.md)\)", (DOCS / "index.md").read_text("utf-8")
    )
    pages = [page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")]
    assert sorted([*listed, "index.md"]) == sorted(pages)


def test_the_install_guide_says_what_each_package_provides():
    table = re.findall(r"(?m)^\| `.*", (DOCS / "guides/install.md").read_text("utf-8"))
    listed = [[re.findall("`(.+?)`", cell) for cell in row.split("|")[1:-1]] for row in table]
    provided = []
    for path in sorted(ROOT.glob("packages/*/pyproject.toml")):
        points = tomllib.loads(path.read_text("utf-8"))["project"].get("entry-points", {})
        modules = [marker.parent.name for marker in path.parent.glob("src/*/py.typed")]
        names = [sorted(points.get(f"treadle.{kind}", ())) for kind in ("plugins", "commands")]
        provided.append([[path.parent.name], modules, *names])
    assert listed == provided


def test_the_readme_lists_every_package():
    readme = PAGES[0].read_text("utf-8")
    names = [path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")]
    assert [name for name in names if f"`{name}`" not in readme] == []
