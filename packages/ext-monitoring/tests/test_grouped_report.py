"""`treadle report` on runs that differ by seed and by settings."""

import json
import math
import re
import statistics
from html import unescape
from pathlib import Path

import numpy as np
import pytest

from treadle._cli import main
from treadle_monitoring._groups import groups_of
from treadle_monitoring._keys import Keys
from treadle_monitoring._runs import read_runs

KEY = "validation/main/loss"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, values, seed=None, ended=None, plugins=None, **experiment):
    (folder := Path("runs", name)).mkdir(parents=True)
    rows = [{"iteration": n, "epoch": n, "elapsed": 0, KEY: v} for n, v in enumerate(values, 1)]
    (folder / "log.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = {"out": name, "experiment": experiment, "plugins": plugins or {}}
    settings |= {} if seed is None else {"seed": seed}
    (folder / "run.json").write_text(json.dumps({"run": name, "settings": settings}))
    if ended is not None:
        (folder / "output.txt").touch()
        (folder / "scores.json").write_text(json.dumps({"end" if ended else "1 epoch": {}}))


def groups():
    return groups_of(read_runs([Path("runs")], Keys(None)))


def report():
    assert main(["report", "runs"]) == 0
    return Path("runs/report.html").read_text("utf-8")


def ranking(page):
    rows = re.findall("<tr>(<td>.*?)</tr>", page.partition("<h2>")[0])
    cells = (re.findall("<td>(.*?)</td>", row)[1:-1] for row in rows)
    return [[unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]


def test_only_runs_that_differ_by_seed_alone_are_grouped():
    for name, seed, lr in [("a", 0, 1), ("b", 1, 1), ("c", 0, 2), ("d", 1, 1), ("e", None, 1)]:
        write(name, [1], seed, plugins={"mirror": {"url": f"file:///copy/{name}"}}, lr=lr)
    assert sorted("".join(r.name for r in g.runs) for g in groups()) == ["ab", "c", "d", "e"]


def test_a_band_is_the_mean_and_deviation_as_far_as_every_seed_has_come():
    curves = [[3, 2, 1, 0], [5, 2, 4], [7, 2, 10, 0]]
    for seed, values in enumerate(curves):
        write(f"r{seed}", values, seed)
    mean, edges = groups()[0].band(KEY, "")
    assert mean.points() == [(1, 5), (2, 2), (3, 5)]
    assert edges[:2] == [(1, 3, 7), (2, 2, 2)]
    assert edges[2][2] == pytest.approx(5 + statistics.stdev([1, 4, 10]))


def test_a_long_curves_band_is_of_the_seeds_and_not_of_the_noise():
    for seed in range(3):
        write(f"r{seed}", [seed + 50 * (-1) ** (n + seed) for n in range(2000)], seed)
    _, edges = groups()[0].band(KEY, "")
    assert len(edges) <= 512
    np.testing.assert_allclose([edge[1:] for edge in edges], [(0, 2)] * len(edges))


def test_the_ranking_follows_the_sweeps_goal_with_unfinished_and_diverged_trials_last():
    cases = {0.1: [1, 3], 0.2: [5, 5], 0.3: [9, math.nan], 0.4: [8, 8]}
    for lr, finals in cases.items():
        for seed, final in enumerate(finals):
            write(f"{lr}-{seed}", [0, final], seed, ended=lr != 0.4, lr=lr)
    assert [row[0] for row in ranking(report())] == ["0.1", "0.2", "0.4", "0.3"]  # by its name
    Path("runs/sweep.json").write_text(json.dumps({"goal": {"max": KEY}}))
    assert ranking(report()) == [
        ["0.2", "5.000 ± 0", "2"],
        ["0.1", "2.000 ± 1.41", "2"],
        ["0.4", "8.000 ± 0", "2 unfinished"],
        ["0.3", "not finite", "2"],
    ]


def test_a_diverged_trial_does_not_flatten_the_others():
    for lr, final in enumerate([1, 2, 3, 1e30]):
        for seed in (0, 1):
            write(f"{lr}-{seed}", [final], seed, lr=lr)
    against_lr = report().partition(" by lr")[2].partition("</svg>")[0]
    heights = [float(y) for y in re.findall('cy="(.*?)"', against_lr)]
    assert len(heights) == 3 and max(heights) - min(heights) > 150 and "▲" in against_lr


def test_a_hundred_runs_make_a_small_page_that_loads_nothing_and_keeps_text_as_text():
    for n in range(100):
        trial, kind = n // 2, ["<script>a</script>", "b", [1, 2]][n // 2 % 3]
        values = [100 + trial + n % 2 + 1 / step for step in range(1, 21)]
        write(f"r{n:03}", values, n % 2, lr=10 ** (-trial / 10), kind=kind, same=7)
    page = report()
    assert len(ranking(page)) == 50 and ranking(page)[0][1] == "<script>a</script>"
    assert "<script" not in page and not re.search(r"\b(src|href)=", page) and len(page) < 200_000
    assert page.count('class="band"') == page.count("<li>") == 8
    assert re.findall('aria-label="(.*?)"', page) == [f"{KEY} by lr", f"{KEY} by kind", KEY]
    against_lr = page.partition(f'aria-label="{KEY} by lr"')[2].partition("</svg>")[0]
    points = sorted(
        (float(x), float(y)) for x, y in re.findall(r'cx="(.*?)" cy="(.*?)"', against_lr)
    )
    # The loss falls by equal steps with the logarithm of the rate.
    assert len(points) == 50 and np.corrcoef(*zip(*points, strict=True))[0, 1] > 0.9999
