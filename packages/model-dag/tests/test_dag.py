import copy
import json
import pickle
import subprocess
import weakref
from collections import namedtuple
from functools import partial

import numpy as np
import pytest

from treadle import ConfigError, TreadleError
from treadle_dag.numpy import DAG
from treadle_numpy import SGD, Linear, Module, StandardUpdater
from treadle_numpy import functions as F

X = np.ones((2, 3), np.float32)


def nodes(names, calls=None):
    """Functions that spell out what they were given."""

    def make(name):
        def node(x):
            if calls is not None:
                calls.append(name)
            return f"{name}({x})".replace("'", "")

        node.__name__ = name
        return node

    return [make(name) for name in names]


def residual():
    dag, first, last = DAG(), Linear(3), Linear(2)
    dag.connect(first, F.relu, dag.add("inner", Linear(3)), sum, last).connect(first, sum)
    return dag.set_input(first).set_output(last)


def parsed(dag, folder):
    dag.save_dot(folder / "dag.dot")
    done = subprocess.run(["dot", "-Tjson", folder / "dag.dot"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    graph = json.loads(done.stdout)
    for each in graph["objects"]:
        each["text"] = [x["text"] for x in each["_ldraw_"] if "text" in x]
    return graph


def test_several_predecessors_arrive_as_a_list_in_the_order_connected():
    a, b, c, d = nodes("abcd")
    dag = DAG().connect(a, b).connect(a, c, d).connect(b, d).connect(c, d)
    assert dag.set_input(a).set_output(d)("x") == "d([c(a(x)), b(a(x)), c(a(x))])"


def test_arguments_and_results_have_the_nesting_given():
    Pair = namedtuple("Pair", "left right")
    a, b, c, d = nodes("abcd")
    dag = DAG().connect(a, d).connect(b, d).connect(c, d)
    dag.set_input({"one": a, "more": [b, (c,)]}).set_output([d, {"inner": Pair(a, (d,))}])
    result = dag({"more": (2, [[3, 4]]), "one": 1})
    end = "d([a(1), b(2), c([3, 4])])"
    assert result == [end, {"inner": ("a(1)", (end,))}]
    assert result[1]["inner"].left == "a(1)"


def test_several_arguments_count_as_a_tuple():
    a, b, c = nodes("abc")
    dag = DAG().connect(a, c).connect(b, c).set_input([a, b]).set_output(c)
    assert dag(1, 2) == dag([1, 2]) == "c([a(1), b(2)])"


def test_one_node_can_be_both_ends():
    assert DAG().set_input(abs).set_output(abs)(-2) == 2


def test_ties_run_in_order_of_mention_and_an_edit_reorders():
    calls = []
    a, b, c, d = nodes("abcd", calls)
    dag = DAG().connect(a, b, d).connect(a, c, d).set_input(a).set_output(d)
    dag(0)
    order = dag._wiring.steps()
    dag(0)
    assert dag._wiring.steps() is order
    dag.connect(c, b)(0)
    assert "".join(calls) == "abcdabcdacbd"


def test_a_result_is_let_go_after_its_last_use():
    made = []

    def make(x):
        array = np.ones(3)
        made.append(weakref.ref(array))
        return array

    def check(x):
        return made[0]()

    assert DAG().connect(make, len, check).set_input(make).set_output(check)(0) is None


def test_a_chain_of_ten_thousand_runs_prints_copies_and_differentiates(tmp_path):
    first, chain = Linear(3), [partial(F.identity) for _ in range(9999)]
    dag = DAG().connect(first, *chain).set_input(first).set_output(chain[-1])
    F.sum(dag(X)).backward()
    assert first.bias.grad.tolist() == [2, 2, 2]
    assert len(str(dag).splitlines()) == 10_002
    assert np.array_equal(copy.deepcopy(dag)(X).data, dag(X).data)
    dag.save_dot(tmp_path / "chain.dot")
    assert (tmp_path / "chain.dot").read_text().count("->") == 9999
    with pytest.raises(ConfigError, match="cycle") as caught:
        dag.connect(chain[-1], chain[0])(X)
    assert len(str(caught.value)) < 1000


def test_parameter_names_outlast_labels_and_edits():
    dag = residual()
    dag(X)
    names = ["inner/weight", "inner/bias", "1/weight", "1/bias", "4/weight", "4/bias"]
    assert list(dag.parameters()) == names
    dag.set_label(dag.inner, "renamed").connect(F.tanh, dag.inner).connect(
        getattr(dag, "1"), F.tanh
    )
    assert list(dag.parameters()) == names
    saved, other = residual(), residual()
    expected = saved(X).data
    other.load_state_dict(saved.state_dict())
    assert np.array_equal(other(X).data, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda dag: pickle.loads(pickle.dumps(dag))])
def test_a_copy_has_its_own_nodes_and_can_be_edited(clone):
    dag = residual()
    dag(X)
    other = clone(dag).set_label(sum, "join")
    assert other.inner is not dag.inner
    assert other.set_output([other.inner, getattr(other, "4")])(X)[0].shape == (2, 3)
    assert "join" not in str(dag)


def test_a_method_is_one_node_and_brings_its_modules_parameters():
    class Coder(Module):
        def __init__(self):
            self.layer = Linear(2)

        def encode(self, x):
            return self.layer(x)

    coder = Coder()
    dag = DAG().connect(coder.encode, F.relu).set_input(coder.encode).set_output(F.relu)
    assert dag(X).shape == (2, 2)
    assert list(dag.parameters()) == ["0/layer/weight", "0/layer/bias"]


def test_a_dag_can_be_a_node():
    inner = residual()
    outer = DAG().connect(inner, F.tanh).set_input(inner).set_output(F.tanh)
    assert np.array_equal(outer(X).data, np.tanh(inner(X).data))
    assert "0/inner/weight" in outer.parameters()


def test_the_listing_is_in_running_order():
    assert str(residual().set_label(sum, "skip\x1b")).splitlines() == [
        "DAG(",
        "  1: Linear          <- input",
        "  2: relu            <- 1",
        "  inner: Linear      <- 2",
        "  3: sum [skip\\x1b]  <- inner, 1",
        "  4: Linear          <- 3  -> output",
        ")",
    ]
    assert "cannot run: the DAG has no input" in str(DAG().connect(abs, sum))


def test_the_drawing_has_nested_clusters_and_numbers_only_where_edges_meet(tmp_path):
    a, b, c, d, e = nodes("abcde")
    dag = DAG().connect(b, d).connect(a, d, e).connect(c, d)
    graph = parsed(dag.set_input([a, {"k": b, "l": c}]).set_output([e, e, a]), tmp_path)
    every = graph["objects"]
    inside = {o["name"]: {every[i]["text"][0] for i in o["nodes"]} for o in every if "nodes" in o}
    assert inside == {
        "cluster_input": {"2: a", "0: b", "4: c"},
        "cluster_input_2": {"0: b", "4: c"},
        "cluster_output": {"3: e", "output[1]", "output[2]"},
    }
    numbers = {every[x["tail"]]["text"][0]: x["label"] for x in graph["edges"] if x["label"]}
    assert numbers == {"0: b": "1", "2: a": "2", "4: c": "3"}


@pytest.mark.parametrize(
    "label", ['a "b"', "back\\", "a -> b", "<b>", "{a|b}", "x\ny", "größe", "\\N &amp;"]
)
def test_labels_show_literally(tmp_path, label):
    dag = DAG().connect(abs, sum).set_label(abs, label)
    assert parsed(dag, tmp_path)["objects"][0]["text"] == [*label.split("\n"), "0: abs"]


def test_faults_of_wiring_name_their_nodes():
    a, b, c, d = nodes("abcd")

    def chain():
        return DAG().connect(a, b, c).set_input(a).set_output(c)

    for dag, said in [
        (chain().connect(c, b), r"cycle: \(1: b\) -> \(2: c\) -> \(1: b\)"),
        (chain().connect(b, b), r"cycle: \(1: b\) -> \(1: b\)"),
        (chain().connect(d, b), r"unreachable from the DAG's inputs: \(3: d\)\."),
        (chain().connect(b, d).set_label(d, "spare"), r"dead end.*: \(3: d \[spare\]\)\."),
        (chain().connect(d, a), r"input \(0: a\) has an incoming edge from \(3: d\)"),
        (DAG().connect(a, b).set_input(a), "no output"),
    ]:
        with pytest.raises(ConfigError, match=said):
            dag(0)
    with pytest.raises(ConfigError, match=r"input \(1: b\) has an incoming edge"):
        chain().set_input(b)
    with pytest.raises(ConfigError, match=r"\(0: a\) is listed twice"):
        chain().set_input([a, a])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (X, r"input must be a dict with the keys \['k'\], for \(0: a\), \(2: b\), .* one ndarray"),
        ({"j": 1}, r"but it is a dict with the keys \['j'\]"),
        ({"k": [1, 2, 3]}, r"input\['k'\] must be a list of 2, .* a list of 3"),
        ({"k": X}, r"input\['k'\] must be a list of 2, .* one ndarray"),
    ],
)
def test_an_input_of_the_wrong_nesting_says_where(given, said):
    a, b, c = nodes("abc")
    with pytest.raises(TreadleError, match=said):
        DAG().connect(a, c).connect(b, c).set_input({"k": [a, b]}).set_output(c)(given)


def test_an_error_in_a_node_keeps_its_type_and_names_the_node():
    dag = DAG().connect(abs, len).set_input(abs).set_output(len).set_label(len, "size")
    with pytest.raises(TypeError) as caught:
        dag(1)
    assert str(caught.value).startswith("in the DAG's node (1: len [size]): object of type")
    lookup = {}.__getitem__
    with pytest.raises(KeyError) as caught:
        DAG().set_input(lookup).set_output(lookup)("k")
    assert caught.value.args == ("k",)
    assert caught.value.__notes__ == ["in the DAG's node (0: __getitem__)"]


def test_a_wrong_edit_is_refused_and_changes_nothing():
    dag, endless = residual(), []
    endless.append(endless)
    before = str(dag)
    for edit, said in [
        (lambda: dag.connect(abs), "two or more"),
        (lambda: dag.connect(abs, [sum, len]), "not a list of 2"),
        (lambda: dag.connect(abs, Linear), r"write Linear\("),
        (lambda: dag.connect(abs, dag), "itself"),
        (lambda: dag.set_output([abs, "head"]), "not one str"),
        (lambda: dag.set_output([]), "at least one"),
        (lambda: dag.set_input(endless), "100 deep"),
        (lambda: dag.set_label(abs, "x"), "not in the DAG"),
        (lambda: dag.add("inner", abs), "already has something named 'inner'"),
        (lambda: dag.add("forward", abs), "already has something named"),
        (lambda: dag.add("a/b", abs), "identifier"),
        (lambda: dag.add("again", sum), "in the DAG already"),
    ]:
        with pytest.raises(ConfigError, match=said):
            edit()
    assert str(dag) == before


def test_named_arguments_are_a_dict_as_an_updater_passes_one():
    dag, (a, b, c) = DAG(), nodes("abc")
    dag.connect(a, c).connect(b, c).set_input({"x": a, "y": b}).set_output(c)
    assert dag(y=2, x=1) == dag({"x": 1, "y": 2}) == "c([a(1), b(2)])"


def test_a_function_that_two_branches_share_by_mistake_is_named():
    dag, left, right = DAG(), Linear(2), Linear(2)
    dag.connect(left, F.relu).connect(right, F.relu).set_input([left, right]).set_output(F.relu)
    with pytest.raises(TreadleError, match=r"node \(1: relu\).*a list of 2"):
        dag(X, X)


def test_a_probe_sees_a_method_that_is_a_node():
    class Coder(Module):
        def encode(self, x):
            return x + 1

    dag, coder = DAG(), Coder()
    dag.connect(coder.encode, F.tanh).set_input(coder.encode).set_output(F.tanh)
    with StandardUpdater(dag, SGD()).watch(lambda tag: tag.method == "encode") as found:
        dag(X)
    assert [(tag.path, tag.name, x.max()) for tag, x in found] == [
        ("main/0", "x", 1),
        ("main/0", "output", 2),
    ]
