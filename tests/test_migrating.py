"""Each diff in the migration guide prints the same before and after, and once more on a resume."""

import re
import runpy
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/reference/migrating.md"
DIFFS = re.findall(r"(?ms)^```diff\n(.*?)^```", PAGE.read_text("utf-8"))
# Lightning has advice for every small run, and is slow to import.
pytestmark = [
    pytest.mark.xdist_group("hugging face"),
    pytest.mark.filterwarnings("ignore", "error::treadle.TreadleWarning"),
]


@pytest.mark.parametrize("diff", DIFFS, ids=["torch", "numpy", "jax", "lightning", "metrics"])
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
