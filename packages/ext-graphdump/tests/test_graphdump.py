"""Graphs are built here as plain data, and read back through the real `dot`."""

import json
import logging
import os
import pickle
import random
import re
import subprocess
from graphlib import TopologicalSorter
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import ConfigError, Graph, Node, Trainer, TreadleError, TreadleWarning, config
from treadle_graphdump import DumpGraph, dump_graph
from treadle_graphdump._flow import Flow
from treadle_graphdump._outline import calls
from treadle_graphdump._repeats import repeats
from treadle_graphdump._runs import Runs
from treadle_graphdump._scene import Scene
from treadle_graphdump._view import Detail, plan_to, view_of


class Tape:
    def __init__(self):
        self.nodes, self.modules = [], {}

    def add(self, *node):
        self.nodes.append(Node(*node))
        return len(self.nodes) - 1

    def input(self, name="x"):
        return self.add("input", name, (), (2, 4), "float32")

    def parameter(self, name, shape=(4, 4)):
        return self.add("parameter", name, (), shape, "float32", name.rpartition("/")[0])

    def apply(self, name, *inputs, scope="", shape=(2, 4)):
        operation = self.add("operation", name, inputs, None, None, scope)
        return self.add("value", "", (operation,), shape, "float32", scope)

    def linear(self, x, scope):
        self.modules[scope] = "Linear"
        return self.apply("matmul", x, self.parameter(f"{scope}/weight"), scope=scope)

    def block(self, x, scope):
        self.modules[scope] = "Block"
        y = self.apply("relu", self.linear(x, f"{scope}/up"), scope=scope)
        y = self.apply("drop", self.linear(y, f"{scope}/down"), scope=scope)
        return self.apply("add", x, y, scope=scope)

    def graph(self, *roots):
        return Graph(self.nodes, roots or (len(self.nodes) - 1,), self.modules)


def small():
    tape = Tape()
    tape.modules["main"] = "Net"
    tape.apply("mean", tape.block(tape.input(), "main/block"), scope="main", shape=())
    return tape


def recurrence(steps):
    tape = Tape()
    weight, state = tape.parameter("main/weight"), tape.input("start")
    for _ in range(steps):
        state = tape.apply("tanh", tape.apply("mix", state, tape.input(), weight))
    return tape.graph()


class Parsed:
    """What `dot` makes of a DOT text: each node's and cluster's drawn text, and the edges."""

    def __init__(self, source):
        done = subprocess.run(["dot", "-Tjson"], input=source.encode(), capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        parsed = json.loads(done.stdout)
        every = parsed["objects"]
        text = [" ".join(x["text"] for x in o.get("_ldraw_", ()) if "text" in x) for o in every]
        self.nodes = {t: o for t, o in zip(text, every, strict=True) if "nodes" not in o}
        self.boxes = {
            t: [text[i] for i in o["nodes"]]
            for t, o in zip(text, every, strict=True)
            if "nodes" in o
        }
        self.edges = [(text[e["tail"]], text[e["head"]]) for e in parsed.get("edges", ())]
        self.rankdir = parsed["rankdir"]


class Picture:
    def __init__(self, graph, **options):
        self.svg = dump_graph(graph, **options)._repr_svg_()
        root = ElementTree.fromstring(self.svg)
        self.size = [float(root.get(side)[:-2]) * 96 / 72 for side in ("width", "height")]
        self.text = " ".join(text.text for text in root.findall(".//{*}text"))

    def fits(self, width=1920, height=1080):
        return self.size[0] <= width + 12 and self.size[1] <= height + 12  # dot pads the page


class Replay(treadle.Updater):
    """Reports a graph as its loss, and notes the flag at each step."""

    def __init__(self, graph=None, trainable=()):
        self.loss, self.trainable, self.flags = graph or small().graph(), trainable, []

    def update(self, batch):
        self.flags.append(config.keep_graph_on_report)
        treadle.report({"loss": self.loss, "accuracy": 0.5})

    def parameters(self):
        return dict.fromkeys(self.trainable, 0.0)

    def graph(self, value):
        if not isinstance(value, Graph):
            raise ConfigError("it is a plain number")
        return value


def trainer_of(out, *plugins, updater=None, budget="3 iterations"):
    trainer = Trainer(updater or Replay(), range(10), budget, out=out)
    for number, plugin in enumerate(plugins):
        trainer.extend(plugin, f"plugin{number}")
    return trainer


def fake_dot(folder, monkeypatch, script):
    (folder / "dot").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


# The whole graph.


def test_nodes_have_names_shapes_and_dtypes_in_nested_boxes():
    parsed = Parsed(dump_graph(small().graph()).dot)
    weight = "main/block/up/weight (4, 4) float32"
    assert {(weight, "matmul"), ("x (2, 4) float32", "add"), ("mean", "scalar float32")} <= set(
        parsed.edges
    )
    up, block, main = (
        parsed.boxes[title]
        for title in (
            "up  Linear · 16 parameters",
            "block  Block · 32 parameters",
            "main  Net · 32 parameters",
        )
    )
    assert weight in up
    assert set(up) < set(block) < set(main)
    assert "x (2, 4) float32" not in main


def test_parameters_inputs_and_roots_stand_out_and_can_be_restyled():
    kinds = ("main/block/up/weight (4, 4) float32", "x (2, 4) float32", "scalar float32", "add")
    nodes = Parsed(dump_graph(small().graph()).dot).nodes
    assert len({nodes[text]["fillcolor"] for text in (*kinds, "(2, 4) float32")}) == 5
    styles = {"operation": {"fillcolor": "red", "penwidth": 3}}
    parsed = Parsed(dump_graph(small().graph(), styles=styles, rankdir="LR").dot)
    assert (parsed.nodes["add"]["fillcolor"], parsed.nodes["add"]["penwidth"]) == ("red", "3")
    assert parsed.rankdir == "LR"


def test_hiding_variables_joins_operations():
    parsed = Parsed(dump_graph(small().graph(), variables=False).dot)
    assert ("add → (2, 4) float32", "mean → scalar float32") in parsed.edges
    assert not any("weight" in text for text in parsed.nodes)


def test_a_value_used_twice_by_one_operation_has_one_edge():
    tape = Tape()
    x = tape.input()
    tape.apply("mul", x, x)
    assert Parsed(dump_graph(tape.graph()).dot).edges.count(("x (2, 4) float32", "mul")) == 1


NAMES = [
    *('say "hi"', "back\\", "a -> b", "<b>bold</b>", "<html>", "{a|b}", "größe 重み"),
    *("\\N \\G \\l \\n", "&amp; &#65; &", "]; x [", "two\nlines"),
]


@pytest.mark.parametrize("shape", ["box", "record"])
@pytest.mark.parametrize("name", NAMES)
def test_names_show_literally(name, shape):
    tape = Tape()
    scope = name.replace("/", "")
    tape.modules[scope] = name
    tape.apply(name, tape.input(name), tape.parameter(name), scope=scope)
    graph = Graph(tape.nodes, (len(tape.nodes) - 1,), tape.modules, (name,))
    styles = {"operation": {"shape": shape}}
    shown = name.replace("\n", " ")
    parsed = Parsed(dump_graph(graph, styles=styles).dot)
    assert {shown, f"{shown} (2, 4) float32", f"{shown} (4, 4) float32"} <= set(parsed.nodes)
    assert shown in next(iter(parsed.boxes))
    assert Picture(graph, styles=styles).text.count(shown) >= 5


def test_control_characters_and_endless_names_do_not_break_dot():
    tape = Tape()
    tape.apply("\x00\x1b[31m\ud800", tape.input("x" * 50_000), scope="a" * 50_000)
    assert "\\x00\\x1b[31m\\ud800" in Parsed(dump_graph(tape.graph()).dot).nodes
    assert "\\x00\\x1b[31m\\ud800" in Picture(tape.graph()).text


def test_very_deep_scopes_share_a_box():
    tape = Tape()
    tape.apply("deep", tape.input(), scope="/".join(["inner"] * 5000))
    assert dump_graph(tape.graph()).dot.count("subgraph") == 32
    assert "deep" in Picture(tape.graph()).text


def test_a_graph_out_of_order_is_refused():
    nodes = [Node("value", "", (1,)), Node("operation", "f", (0,))]
    with pytest.raises(TreadleError, match="after their inputs"):
        dump_graph(Graph(nodes, (0,)))


# The picture.


def test_a_small_graph_is_drawn_whole():
    text = Picture(small().graph()).text
    assert text.count("matmul") == 2
    assert "folded" not in text.lower()


def test_depth_folds_a_module_into_its_parameter_count_and_output():
    text = Picture(small().graph(), depth=1).text
    assert "block Block · 32 parameters → (2, 4) float32" in text
    assert "matmul" not in text
    assert "Folded at depth 1" in text
    assert "matmul" in dump_graph(small().graph(), depth=1).dot


def test_a_long_recurrence_is_whole_in_the_file_and_one_step_in_the_picture(tmp_path):
    dump_graph(recurrence(2000), tmp_path / "cg.dot")
    counted = subprocess.run(["gc", "-n", "-e", tmp_path / "cg.dot"], capture_output=True)
    assert counted.stdout.split()[:2] == [b"10002", b"12000"]
    picture = Picture(recurrence(2000))
    assert picture.svg == (tmp_path / "cg.svg").read_text(encoding="utf-8")
    assert "2,000 × step 16 shared parameters" in picture.text
    assert "Repeats are folded" in picture.text
    assert picture.text.count("tanh") == picture.svg.count("stroke-dasharray") == 1
    assert picture.fits()


def test_like_blocks_are_drawn_once_with_their_count():
    tape = Tape()
    x = tape.input()
    for number in range(12):
        x = tape.block(x, f"main/blocks/{number}")
    text = Picture(tape.graph()).text
    assert "12 × Block main/blocks/0…11 · 32 parameters each" in text
    assert text.count("relu") == 1
    assert "12 × Block" in Picture(tape.graph(), depth=2).text


def test_a_loop_within_a_loop_has_both_counts():
    tape = Tape()
    x = tape.input()
    for _ in range(7):
        for _ in range(30):
            x = tape.apply("sin", tape.apply("cos", x))
        x = tape.apply("norm", x)
    text = Picture(tape.graph()).text
    assert sorted(re.findall(r"(\d+) × step", text)) == ["30", "7"]


def test_the_same_operations_wired_otherwise_are_not_alike():
    tape = Tape()
    x = tape.input()
    for number in range(4):
        a = tape.apply("a", x)
        b = tape.apply("b", a if number % 3 else x)
        x = tape.apply("c", a, b)
    assert "×" not in Picture(tape.graph()).text


def test_layers_with_different_names_are_not_alike():
    tape = Tape()
    x = tape.input()
    tape.apply("attend", *(tape.linear(x, f"main/{name}") for name in ("query", "key", "value")))
    assert "×" not in Picture(tape.graph()).text


def test_parallel_repeats_are_not_taken_for_a_chain():
    tape = Tape()
    x = tape.input()
    tape.apply("join", *(tape.linear(x, f"main/head{number}") for number in range(8)))
    assert "8 × Linear head0…head7 · 16 parameters each · side by side" in (
        Picture(tape.graph(), depth=1).text.replace("main/", "")
    )


def test_steps_that_only_grow_are_folded_and_said_to_vary():
    tape = Tape()
    x = tape.input()
    for step in range(100):
        x = tape.apply("attend", tape.apply("append", x, shape=(step, 4)))
    assert "100 × step sizes vary" in Picture(tape.graph()).text


def tangle(seed, operations):
    """Random operations, in random modules, with stretches that repeat."""
    rng, tape = random.Random(seed), Tape()
    values, scope = [tape.input()], ["main"]
    while len(values) < operations:
        scope = scope[: rng.randint(1, 3)] + [f"m{rng.randrange(3)}"] * rng.randrange(2)
        step = [(rng.choice("abcdef"), rng.randint(1, 5)) for _ in range(rng.randint(1, 4))]
        for _ in range(rng.choice([1, 1, 1, 2, 5])):
            for name, back in step:
                inputs = [values[-1], values[-min(back, len(values))]]
                inputs += [tape.parameter(f"w{len(values)}")] if name == "a" else []
                inputs += [tape.input()] if name == "b" else []
                values.append(tape.apply(name, *inputs, scope="/".join(scope)))
    return tape.graph(values[-1], values[len(values) // 2])


@pytest.mark.parametrize("seed", range(8))
def test_any_graph_fits_the_screen_and_says_what_it_hides(seed):
    size = [(1920, 1080), (1000, 600)][seed % 2]
    picture = Picture(
        tangle(seed, 80 * 3 ** (seed // 2)), size=size, rankdir=["TB", "LR"][seed == 4]
    )
    assert picture.fits(*size)
    assert "Folded to fit" in picture.text
    assert picture.text.count("output") == 2


def test_folding_loses_no_operation_and_no_dependence():
    for seed in range(150):
        flow = Flow(tangle(seed, 60))
        scene = Scene(flow, Runs(flow).fold(calls(flow)), brief=True)
        names = [operation.name for operation in flow.operations]
        assert [names[twin] for twin in scene.twin] == names
        view = view_of(scene, plan_to(seed % 4 or None, scene.top), Detail(seed % 3))
        order = TopologicalSorter()
        for source, target in view.arrows:
            order.add(target, source)
        order.prepare()  # only dashed arrows may close a cycle
        feeding = {source for source, _ in view.arrows | view.carries}
        assert all(i in feeding or kind == "root" for i, (kind, _) in enumerate(view.shapes))


def test_many_inputs_do_not_widen_the_picture():
    tape = Tape()
    tape.apply("stack", *(tape.input(f"x{number}") for number in range(500)))
    picture = Picture(tape.graph())
    assert "500 × input" in picture.text
    assert picture.fits()


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.lists(st.integers(0, 3), max_size=6), st.integers(1, 5)), max_size=6))
def test_repeats_are_true_and_apart(parts):
    tokens, end = [token for unit, count in parts for token in unit * count], 0
    found = repeats(tokens, lambda repeat: True)
    for start, stop, period in found:
        assert end <= start <= stop - 2 * period
        assert tokens[start : stop - period] == tokens[start + period : stop]
        end = stop
    assert found or not any(unit and count > 2 for unit, count in parts)


@pytest.mark.parametrize(("name", "magic"), [("g.png", b"\x89PNG"), ("g.PDF", b"%PDF")])
def test_a_picture_name_picks_the_format(tmp_path, name, magic):
    dump_graph(small().graph(), tmp_path / "new" / name)
    assert (tmp_path / "new" / name).read_bytes().startswith(magic)
    assert (tmp_path / "new/g.dot").read_text(encoding="utf-8").startswith("digraph")


# The plugin.


def test_only_the_first_step_keeps_its_graph(tmp_path):
    trainer = trainer_of(tmp_path, DumpGraph("main/loss"))
    pickle.loads(pickle.dumps(trainer)).run()
    assert "main/loss scalar float32" in Parsed((tmp_path / "cg.dot").read_text("utf-8")).nodes
    assert (tmp_path / "cg.svg").exists()
    trainer.run()
    assert trainer.updater.flags == [True, False, False]
    assert pickle.loads(pickle.dumps(trainer)).iteration == 3


def test_a_resumed_run_neither_dumps_nor_keeps_a_graph(tmp_path):
    first = trainer_of(tmp_path, DumpGraph("main/loss", picture=False), budget="5 iterations")
    first.run()
    (tmp_path / "cg.dot").unlink()
    second = trainer_of(tmp_path, DumpGraph("main/loss"), budget="8 iterations")
    second.load_state_dict(first.state_dict())
    second.run()
    assert second.updater.flags[5:] == [False] * 3  # the first five came back with the state
    assert not list(tmp_path.glob("cg.*"))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("failing", ["update", "graph"])
def test_the_flag_is_put_back_after_a_failure(tmp_path, before, failing):
    updater = Replay()
    setattr(updater, failing, lambda value: 1 / 0)
    dumpers = DumpGraph("main/loss"), DumpGraph("main/loss", "other.dot")
    with treadle.using_config("keep_graph_on_report", before):
        with pytest.raises(ZeroDivisionError):
            trainer_of(tmp_path, *dumpers, updater=updater).run()
        assert config.keep_graph_on_report is before


def test_two_dumpers_leave_the_flag_as_it_was(tmp_path):
    trainer = trainer_of(tmp_path, DumpGraph("main/loss"), DumpGraph("main/loss", "b.dot", depth=1))
    trainer.run()
    assert trainer.updater.flags == [True, False, False]
    assert config.keep_graph_on_report is False
    assert (tmp_path / "cg.dot").read_bytes() == (tmp_path / "b.dot").read_bytes()


def test_a_graph_that_cannot_be_written_does_not_end_the_run(tmp_path):
    (tmp_path / "cg.dot").mkdir()
    trainer = trainer_of(tmp_path, DumpGraph("main/loss"))
    with pytest.warns(treadle.TreadleWarning, match="cannot write the graph"):
        trainer.run()
    assert trainer.iteration == 3


def test_two_dumpers_cannot_share_a_file(tmp_path):
    with pytest.raises(ConfigError, match="'plugin0' and 'plugin1' would write the same file"):
        trainer_of(tmp_path, DumpGraph("main/loss"), DumpGraph("main/loss", "cg.gv")).run()


def test_a_root_that_was_not_reported_lists_those_that_were(tmp_path):
    with pytest.raises(ConfigError, match=r"Did you mean 'main/loss'.*main/accuracy, main/loss"):
        trainer_of(tmp_path, DumpGraph("main/los")).run()


def test_a_root_without_a_graph_is_named_with_the_reason(tmp_path):
    with pytest.raises(ConfigError, match="cannot draw 'main/accuracy': it is a plain number"):
        trainer_of(tmp_path, DumpGraph(["main/loss", "main/accuracy"])).run()


def test_an_updater_without_graphs_is_refused_before_the_first_step(tmp_path):
    class Bare(treadle.Updater):
        def update(self, batch):
            raise AssertionError

    with pytest.raises(ConfigError, match=r"graph\(\) is needed"):
        trainer_of(tmp_path, DumpGraph("main/loss"), updater=Bare()).run()


def test_parameters_that_the_root_does_not_depend_on_are_named(tmp_path):
    updater = Replay(trainable=["main/block/up/weight", "main/spare/weight"])
    with pytest.warns(TreadleWarning, match=r"1 trainable parameter, [^:]*: main/spare/weight\."):
        trainer_of(tmp_path, DumpGraph("main/loss"), updater=updater).run()
    assert "Unused parameters: main/spare/weight" in (tmp_path / "cg.svg").read_text("utf-8")
    trainer_of(tmp_path, DumpGraph("main/loss", warn_unused=False), updater=updater).run()


def test_without_dot_the_file_is_written_and_training_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    trainer = trainer_of(tmp_path, DumpGraph("main/loss"))
    with caplog.at_level(logging.INFO, "treadle"):
        trainer.run()
    assert sum("program dot" in message for message in caplog.messages) == 1
    assert [path.name for path in tmp_path.glob("cg.*")] == ["cg.dot"]
    assert trainer.iteration == 3


@pytest.mark.parametrize(
    ("script", "said"),
    [("exec sleep 60", "timed out"), ("echo broken >&2; exit 3", "3: broken"), ("echo", "answer")],
)
def test_a_renderer_that_hangs_or_fails_costs_only_the_picture(tmp_path, monkeypatch, script, said):
    fake_dot(tmp_path, monkeypatch, script)
    (tmp_path / "cg.svg").write_text("of another model")
    timeout = "0.3 seconds" if "sleep" in script else "20 seconds"
    trainer = trainer_of(tmp_path, DumpGraph("main/loss", timeout=timeout))
    with pytest.warns(TreadleWarning, match=said):
        trainer.run()
    assert [path.name for path in tmp_path.glob("cg.*")] == ["cg.dot"]
    assert trainer.iteration == 3


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"root": []}, "root must be a reported key"),
        ({"out_name": ""}, "needs a file name"),
        ({"out_name": "cg.JPG"}, "would hold DOT text"),
        ({"out_name": "log.jsonl"}, "would hold DOT text"),
        ({"out_name": "../cg.dot"}, "a file inside out"),
        ({"out_name": "cg.png", "picture": False}, "picture is off"),
        ({"rankdir": "up"}, "BT, LR, RL, TB"),
        ({"depth": -1}, "depth must be a whole number"),
        ({"size": (0, 5)}, "width and a height"),
        ({"timeout": 20}, 'a time, such as "20 seconds"'),
        ({"timeout": "3 epochs"}, "timeout must be a time"),
        ({"styles": {"parameters": {}}}, "Did you mean 'parameter'"),
        ({"styles": {"root": "red"}}, "table of Graphviz attributes"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, said):
    with pytest.raises(ConfigError, match=said):
        DumpGraph(**{"root": "main/loss"} | options)


@pytest.mark.parametrize(
    ("value", "said"),
    [(1.5, "float carries no graph"), ([], "at least one"), (len, "pass its result")],
)
def test_dump_graph_says_why_it_cannot_draw(value, said):
    with pytest.raises(ConfigError, match=said):
        dump_graph(value)


def test_a_style_that_graphviz_does_not_know_draws_one_warning():
    with pytest.warns(TreadleWarning, match="styles.*glod") as caught:
        picture = Picture(small().graph(), styles={"parameter": {"fillcolor": "glod"}})
    assert len(caught) == 1
    assert "weight" in picture.text


def test_a_trigger_chooses_the_step_that_is_drawn(tmp_path):
    plugin = DumpGraph("main/loss", picture=False, trigger={"at": "3 iterations"})
    trainer = trainer_of(tmp_path, plugin, budget="4 iterations")
    trainer.run()
    assert trainer.updater.flags == [False, False, True, False] and (tmp_path / "cg.dot").exists()
