"""Each diff on the pages about migrating prints the same before, after, and on a resume."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def diffs(page):
    """A diff with a title continues the block that has the same title."""
    text = (DOCS / page).read_text("utf-8")
    starts = dict(re.findall(r"(?ms)^```python( title=\S+)\n(.*?)^```", text))
    found = re.findall(r"(?ms)^```diff( title=\S+)?\n(.*?)^```", text)
    return [textwrap.indent(starts.get(title, ""), " ") + diff for title, diff in found]


DIFFS = diffs("guides/own-loop.md") + diffs("guides/lightning.md") + diffs("reference/migrating.md")
# Lightning has advice for every small run, and is slow to import.
pytestmark = [
    pytest.mark.xdist_group("hugging face"),
    pytest.mark.filterwarnings("ignore", "error::treadle.TreadleWarning"),
]


@pytest.mark.parametrize("diff", DIFFS, ids=["torch", "lightning", "numpy", "jax", "metrics"])
def test_a_diff_changes_no_result(diff, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what seed_everything sets is taken back
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    printed = []
    for dropped in "+--":
        lines = (line[1:] for line in diff.splitlines() if not line.startswith(dropped))
        Path("program.py").write_text("\n".join(lines), "utf-8")
        runpy.run_path("program.py", run_name="__main__")
        printed.append(capsys.readouterr().out.splitlines()[-1])
    assert len(set(printed)) == 1 and Path("result/log.jsonl").exists()
