import json
import math
import os
import pickle
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monitoring_parts import Saver, echo, fit, rows
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from treadle import ConfigError, TreadleWarning
from treadle_monitoring import Evaluator, Plot, TensorBoard
from treadle_monitoring import TrainingDataMonitoring as Monitor
from treadle_monitoring._commands import report
from treadle_monitoring._curves import Curve, panels

HOSTILE = '</title><script>alert("$x^$")</script><img src=x onerror=1>'


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 9000), st.integers(0, 99))
def test_a_thinned_curve_keeps_its_ends_extremes_and_breaks(count, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=count)
    values[hole := int(random.integers(count))] = np.nan
    curve = Curve()
    for x, y in enumerate(values.tolist()):
        curve.add(x, y)
    xs = [x for x, _ in curve.points()]
    assert len(xs) <= 1030 and xs == sorted(xs) and (xs[0], xs[-1]) == (0, count - 1)
    assert [x for x, _ in curve.extremes()] == [np.nanargmin(values), np.nanargmax(values)]
    assert curve.breaks() == [hole]


def test_streams_of_one_quantity_share_a_panel():
    keys = ["main/loss", "a/b/main/loss", "a/main/top", "b/main/top", "g/loss", "a/g/loss", "lr"]
    assert list(panels(keys).values()) == [keys[:2], keys[2:4], keys[4:6], ["lr"]]


def test_a_png_is_drawn(tmp_path):
    fit(tmp_path, Monitor(), Evaluator(), Plot(log_scale="*loss", x="epoch")).run()
    pixels = matplotlib.image.imread(tmp_path / "curves.png")[..., :3]
    for colour in ("C0", "C1"):
        assert np.isclose(pixels, matplotlib.colors.to_rgb(colour), atol=0.01).all(-1).sum() > 100


def drawn(path):
    svg = ElementTree.parse(path)
    texts = [node.text for node in svg.findall(".//{*}text")]
    curves = [p for p in svg.findall(".//{*}path[@clip-path]") if "#1f77b4" in p.get("style")]
    return texts, [curve.get("d") for curve in curves]


def test_an_svg_has_the_whole_run_after_a_resume(tmp_path):
    saver = Saver()
    pictures = []
    for plugin in (lambda: saver, lambda: Saver(saver.states[12])):
        plugins = Monitor(trigger="5 iterations"), Evaluator(), Plot(out_name="c.svg"), plugin()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            fit(tmp_path, *plugins).run()
        pictures.append(drawn(tmp_path / "c.svg"))
    texts, (curve,) = pictures[1]
    assert pictures[0] == pictures[1] and curve.count("L") == 3
    assert {"main/loss", "training", "validation"} <= set(texts)


def test_odd_names_and_values_are_drawn_as_they_are(tmp_path):
    data = [{HOSTILE: x, "名": np.array([x, 0])} for x in (math.nan, 0.0, math.inf, 1e308)]
    plot = Plot(out_name="c.svg", log_scale="*")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        echo(tmp_path, data, Monitor(trigger="1 iteration"), plot).run()
    assert f"main/{HOSTILE}" in drawn(tmp_path / "c.svg")[0]


@pytest.mark.parametrize(
    ("plugin", "module"),
    [(Plot, "matplotlib.figure"), (TensorBoard, "tensorboard.summary.writer.record_writer")],
)
def test_a_missing_extra_gives_its_command_before_any_step(tmp_path, monkeypatch, plugin, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=f"pip install {module.partition('.')[0]}"):
        fit(tmp_path / "out", plugin()).run()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["a.jpg", "../a.png", "/a.png"])
def test_a_picture_stays_in_the_run_folder(name):
    with pytest.raises(ConfigError, match="inside out"):
        Plot(out_name=name)


def events(reader):
    return [(event.step, event.value) for event in reader.Reload().Scalars("main/loss")]


def logged(trainer):
    return [(row["iteration"], np.float32(row["main/loss"])) for row in rows(trainer)]


def test_tensorboard_reads_no_doubled_curve_after_a_kill_and_a_resume(tmp_path):
    saver, folder = Saver(), tmp_path / "tensorboard"
    fit(tmp_path, Monitor(trigger="3 iterations"), TensorBoard(), saver).run()
    running = EventAccumulator(str(folder)).Reload()
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()  # the server's own
    with next(folder.iterdir()).open("ab") as file:
        file.write(b"\x40\0\0\0\0\0\0\0half a record")
    trainer = fit(tmp_path, Monitor(trigger="3 iterations"), TensorBoard(), Saver(saver.states[10]))
    trainer.run()
    assert len(logged(trainer)) == 7
    assert events(running) == logged(trainer)
    assert [e.step for e in served.Reload().Tensors("main/loss")] == [i for i, _ in logged(trainer)]
    assert events(EventAccumulator(str(folder), purge_orphaned_data=False)) == logged(trainer)


def test_tensorboard_added_later_gets_the_earlier_rows(tmp_path):
    trainer = fit(tmp_path, Monitor())
    trainer.run()
    trainer.extend(TensorBoard())
    for budget in ("3 epochs", "4 epochs"):
        trainer.budget = budget
        trainer.run()
        trainer = pickle.loads(pickle.dumps(trainer))
    assert events(EventAccumulator(str(tmp_path / "tensorboard"))) == logged(trainer)


def test_a_fresh_run_moves_earlier_events_aside(tmp_path):
    for budget in ("3 epochs", "1 epoch"):
        fit(tmp_path, Monitor(), TensorBoard(), budget=budget).run()
    folders = (tmp_path / "tensorboard.1", tmp_path / "tensorboard")
    assert [len(events(EventAccumulator(str(folder)))) for folder in folders] == [3, 1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def write_run(folder, values, settings=None, key="main/loss"):
    trainer = echo(folder, [{key[5:]: value} for value in values], Monitor(trigger="1 iteration"))
    trainer.settings = settings or {}
    trainer.run()
    return str(folder)


def test_a_report_overlays_runs_with_final_and_best_values_and_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = write_run(tmp_path / "a" / "out", [3, 0.25, 2], {"seed": 0, "experiment": {"lr": 0.1}})
    second = write_run(tmp_path / "b" / "out", [4, math.nan, 1], {"seed": 0})
    report([first, second])
    page = Page(tmp_path / "report.html")
    assert [tag for tag, _ in page.tags].count("figure") == 1
    text = " ".join(page.texts)
    assert "a/out 2.000 0.2500  at 2 0.2500 to 3.000 b/out 1.000 1.000 at 3" in text
    assert "b/out: training: not finite at iteration 2" in text
    assert page.tags.count(("tr", {"class": "differs"})) == 1


@pytest.mark.parametrize(
    ("ages", "shown"),
    [({"svg": 60, "png": 0}, ["png"]), ({"svg": 0, "png": 60}, ["svg+xml"]), ({"svg": 60}, [])],
)
def test_a_report_leaves_out_an_earlier_runs_picture(tmp_path, ages, shown):
    write_run(tmp_path, [1])
    for suffix, age in {"dot": 0, **ages}.items():
        (tmp_path / f"cg.{suffix}").write_text("digraph {}")
        os.utime(tmp_path / f"cg.{suffix}", (1e9 - age, 1e9 - age))
    report([str(tmp_path)])
    sources = [attrs["src"] for tag, attrs in Page(tmp_path / "report.html").tags if tag == "img"]
    assert [source.partition(";")[0] for source in sources] == [f"data:image/{s}" for s in shown]


def test_a_folder_of_runs_is_compared_in_the_terminal_too(tmp_path, capsys):
    write_run(tmp_path / "a", [3, 0.25, 2])
    write_run(tmp_path / "b", [4, 1])
    (tmp_path / "notes").mkdir()
    report([str(tmp_path)])
    assert capsys.readouterr().out.splitlines() == [
        "run  iterations  main/loss",
        "a    3           2.000 (best 0.2500)",
        "b    2           1.000 (best 1.000)",
        "",
        str(tmp_path / "report.html"),
    ]
    assert "2 runs" in Page(tmp_path / "report.html").texts


def test_a_trigger_in_the_config_says_which_way_is_best(tmp_path):
    settings = {"plugins": {"best": {"trigger": ["1 epoch", {"max": "main/x"}]}}}
    report([write_run(tmp_path, [1, 7, 2], settings, "main/x")])
    assert "2.000 7.000 at 2" in " ".join(Page(tmp_path / "report.html").texts)


def test_user_text_stays_text_and_the_page_loads_nothing(tmp_path):
    folder = tmp_path / "<b>run"
    write_run(folder, [1], {HOSTILE: HOSTILE}, f"main/{HOSTILE}")
    for name in ("a.dot", "b.dot", "b.svg"):
        (folder / name).write_text(HOSTILE)
    report([str(folder)])
    page = Page(folder / "report.html")
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    (image,) = [attributes for tag, attributes in page.tags if tag == "img"]
    assert image["src"].startswith("data:image/svg+xml;base64,")
    assert {"<b>run", HOSTILE, f"main/{HOSTILE}", json.dumps(HOSTILE)} <= set(page.texts)


@pytest.mark.parametrize(
    "values", [[0.0], [math.nan], [1e308, -1e308, 1], [5e-324, 1e299], [1, 1 + 1e-15], [1e-9, 1]]
)
def test_any_values_make_a_chart_that_stays_in_its_frame(tmp_path, values):
    report([write_run(tmp_path, values)])
    dots = [each for tag, each in Page(tmp_path / "report.html").tags if tag == "circle"]
    assert len(dots) == sum(abs(value) < 1e300 for value in values)
    assert all(0 < float(dot["cx"]) < 480 and 0 < float(dot["cy"]) < 270 for dot in dots)


def test_a_report_names_what_is_wrong(tmp_path):
    with pytest.raises(ConfigError, match="there is no log"):
        report([str(tmp_path)])
    folder = write_run(tmp_path, [1])
    with pytest.raises(ConfigError, match="Did you mean 'main/loss'"):
        report([folder, "--keys", "loss"])
    with pytest.raises(ConfigError, match=r"an \.html file"):
        report([folder, "--output", str(tmp_path / "log.jsonl")])
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(ConfigError, match=r"run\.json is damaged"):
        report([folder])


def test_a_log_scale_for_no_key_draws_a_warning(tmp_path):
    with pytest.warns(TreadleWarning, match="'loss'. Did you mean 'main/loss'"):
        fit(tmp_path, Monitor(), Plot(out_name="c.svg", log_scale="loss")).run()
