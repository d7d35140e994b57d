"""Pictures, text and histograms: from `show` and `statistics` to TensorBoard and the report."""

import base64
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib import pyplot
from monitoring_parts import Saver, fit, run, together
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from treadle import ConfigError, config, hookimpl
from treadle_monitoring import Print, Show, Statistics, TensorBoard, _gallery
from treadle_monitoring import TrainingDataMonitoring as Monitor
from treadle_monitoring._commands import report
from treadle_monitoring._images import to_png
from treadle_monitoring._media import histogram
from treadle_monitoring._runs import Moments

HOSTILE = "</pre><script>alert(1)</script> *é*"


def pixels(value):
    return np.asarray(Image.open(io.BytesIO(to_png("x", value)))).tolist()


def shades(trainer):
    return {"grey": np.full((2, 3), trainer.iteration, np.uint8), "words": HOSTILE}


class Histograms:
    def __init__(self, every):
        self.every = every

    @hookimpl
    def after_step(self, trainer):
        if trainer.iteration % self.every == 0:
            trainer.log.record({"histogram": histogram(trainer.updater.w)})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([[0.2, 0.4]]), [[51, 102]]),
        (np.array([[-1.0, 0.5, 1.0]]), [[0, 191, 255]]),
        (np.array([[-1e308, 1e308]]), [[0, 255]]),
        (np.array([[3, 200]]), [[3, 200]]),
        (np.array([[1000, 3000]]), [[0, 255]]),
        (np.array([[True, False]]), [[255, 0]]),
        (np.array([[np.nan, 1.0]]), [[[255, 0, 255], [255, 255, 255]]]),
        (np.arange(6).reshape(1, 2, 3), [[[0, 1, 2], [3, 4, 5]]]),
        (np.arange(6).reshape(3, 1, 2), [[[0, 2, 4], [1, 3, 5]]]),
        (np.arange(3).reshape(3, 1, 1, 1), [[0, 128, 1], [128, 128, 128], [2, 128, 128]]),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), [[[255, 0, 0]]]),
        (Image.fromarray(np.float32([[0.2]])), [[51]]),
    ],
)
def test_an_image_gets_the_right_pixels(value, expected):
    assert pixels(value) == expected


def test_a_figure_is_drawn_and_pyplot_lets_go_of_it():
    pyplot.switch_backend("agg")
    _, axes = pyplot.subplots(figsize=(1, 0.5), dpi=40)
    assert np.shape(pixels(axes))[:2] == (20, 40) and not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros((2, 2)), "must return a dict with names"),
        ({"a": 0.5}, "cannot show 'a'"),
        ({"a": np.zeros((5, 6, 7))}, r"'a' of shape \(5, 6, 7\)"),
        ({"a": np.zeros((0, 4))}, r"'a' of shape \(0, 4\)"),
        ({"a": np.array(["word"])}, "cannot show 'a'"),
    ],
)
def test_what_cannot_be_shown_is_named_at_the_start(result, message, tmp_path):
    trainer = fit(tmp_path, Show(lambda trainer: result, at_start=True))
    with pytest.raises(ConfigError, match=message):
        trainer.run()
    assert trainer.iteration == 0


def test_show_runs_in_isolation_on_every_rank_and_rank_zero_writes(tmp_path):
    def show(trainer):
        assert not config.train
        return {"rank": str(trainer.world.gather(trainer.world.rank)) + str(trainer.world.rank)}

    trainers, errors = together(2, lambda rank: fit(tmp_path, Show(show, prefix="shown")))
    assert errors == [None, None] and trainers[0].log.last == trainers[1].log.last
    assert (tmp_path / trainers[0].log.last["shown/rank"]["media"]).read_text() == "[0, 1]0"


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(arrays(st.sampled_from([np.float16, np.float32, np.float64, np.int8]), st.integers(0, 30)))
def test_a_histogram_counts_every_element(array):
    found, finite = histogram(array), array[np.isfinite(array)]
    assert (sum(found["histogram"]), found.get("nonfinite", 0)) == (
        finite.size,
        array.size - finite.size,
    )
    assert found["range"] == ([finite.min(), finite.max()] if finite.size else [0, 0])


def test_a_histogram_is_numpys():
    array = np.random.default_rng(0).normal(size=(50, 40))
    assert histogram(array)["histogram"] == np.histogram(array, 64)[0].tolist()


def test_statistics_adds_histograms_of_the_weights_before_the_step_and_their_gradients(tmp_path):
    average = Monitor("total_*", prefix="mean")
    statistics = Statistics("1 iteration", parameters=False, histograms="*/w")
    trainer = fit(tmp_path, statistics, average, budget="1 iteration")
    (row,) = run(trainer)
    assert {key: value for key, value in row.items() if "histogram" in key} == {
        "parameters/main/w/histogram": {"histogram": [1, *[0] * 62, 1], "range": [-2, 1]},
        "parameters/main/w/gradient_histogram": histogram(trainer.updater.grads["main/w"]),
    }
    with pytest.raises(ConfigError, match="mean 'main/w'"):
        fit(tmp_path, Statistics(histograms="main/v")).run()


def test_tensorboard_shows_them_once_each_after_a_resume(tmp_path, capsys):
    def train(saver):
        plugins = Show(shades, "4 iterations"), Histograms(4)
        return run(fit(tmp_path, *plugins, TensorBoard(), Print(), saver, budget="12 iterations"))

    train(saver := Saver())
    logged = train(Saver(saver.states[6]))
    reader = EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
    images = [
        (e.step, Image.open(io.BytesIO(e.encoded_image_string))) for e in reader.Images("grey")
    ]
    assert [(n, each.getpixel((0, 0))) for n, each in images] == [(4, 4), (8, 8), (12, 12)]
    assert reader.Tensors("words")[0].tensor_proto.string_val == [f"    {HOSTILE}".encode()]
    key = "histogram"
    shown = [e.histogram_value for e in reader.Histograms(key)]
    assert [([h.min, h.bucket_limit[-1]], h.bucket) for h in shown] == [
        (row[key]["range"], row[key]["histogram"]) for row in logged
    ]
    assert not re.search("grey|histogram", capsys.readouterr().out)


def test_moments_are_thinned_evenly_and_keep_both_ends():
    moments = Moments()
    for n in range(1000):
        moments.add(n, None)
        kept = [at for at, _ in moments.all()]
        assert (kept[0], kept[-1]) == (0, n) and len(set(np.diff(kept[:-1]))) <= 1
        assert min(n + 1, 16) <= len(kept) <= 33


def page(*paths):
    report([*map(str, paths), f"--output={paths[0].parent / 'page.html'}"])
    return (paths[0].parent / "page.html").read_text("utf-8")


def shades_in(html):
    found = re.findall(r'src="data:image/png;base64,(.*?)"', html)
    return [Image.open(io.BytesIO(base64.b64decode(each))).getpixel((0, 0)) for each in found]


def test_the_report_shows_pictures_text_and_histograms(tmp_path, monkeypatch):
    out = tmp_path / "out"
    fit(out, Show(shades, "1 iteration"), Histograms(10), budget="15 iterations").run()
    html = page(out)
    assert shades_in(html) == [1, 3, 5, 7, 9, 11, 13, 15]
    assert "&lt;script&gt;" in html and "<script" not in html
    assert html.count('class="ridge"') == 1 and "{&#x27;media" not in html

    fit(out, Show(shades), budget="1 epoch").run()  # the first run is now log.1.jsonl
    assert shades_in(page(out / "log.1.jsonl", out)) == [1, 6, 10, 15, 10]
    monkeypatch.setattr(_gallery, "_MAX_BYTES", 2 * len(to_png("", np.zeros((2, 3)))) + 20)
    html = page(out / "log.1.jsonl", out)
    assert shades_in(html) == [15, 10] and "no room for media.1/grey-00000001.png" in html


def test_the_report_reads_no_file_outside_the_media_folder(tmp_path):
    (out := tmp_path / "out").mkdir()
    (tmp_path / "private.txt").write_text("not for the page")
    values = {"a": {"media": "media/../../private.txt"}, "b": {"media": "media/gone.png"}}
    (out / "log.jsonl").write_text(json.dumps({"iteration": 1, "epoch": 0, "elapsed": 0} | values))
    html = page(out)
    assert "not for the page" not in html and "media/gone.png is missing" in html
