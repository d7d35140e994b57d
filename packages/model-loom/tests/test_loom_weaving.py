import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest

from treadle import ConfigError
from treadle_loom import Loom, LoomError, LoomOp, TypeShape

X, WORD = TypeShape("float32", (2,)), TypeShape("int64", ())
TAGGED = TypeShape("float32", (2,), "other")
OPS = {
    "embed": LoomOp(np.negative, [WORD], [X]),
    "add": LoomOp(operator.add, [X, X], [X]),
    "fork": LoomOp(np.modf, [X], [X, TAGGED]),
}
ONE = np.ones(2, np.float32)


@pytest.fixture
def loom():
    return Loom(OPS, tensors={"start": ONE}, batch_inputs={"rows": X})


@pytest.fixture
def weaver(loom):
    return loom.weaver()


def test_a_call_is_one_deeper_than_its_deepest_argument(weaver):
    leaf = weaver.embed(weaver.constant(3))
    deep = weaver.add(weaver.start, leaf)
    same, other = weaver.op("fork", weaver.add(deep, weaver.batch_input("rows", 0)))
    assert [weaver.depth(h) for h in (weaver.start, leaf, deep, same, other)] == [0, 1, 2, 4, 4]
    assert [weaver.type_of(h) for h in (same, other)] == [X, TAGGED]


def test_an_unknown_op_names_the_nearest(weaver):
    for call in (lambda: weaver.embd(weaver.start), lambda: weaver.op("embd", weaver.start)):
        with pytest.raises(LoomError, match="Did you mean 'embed'"):
            call()
    assert not hasattr(weaver, "embd")


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_wrong_number_of_arguments_is_refused(weaver, count):
    with pytest.raises(LoomError, match=f"op 'add' takes 2 arguments .* but got {count}"):
        weaver.add(*[weaver.start] * count)


def test_a_wrong_type_names_the_op_the_argument_and_both_types(weaver):
    with pytest.raises(
        LoomError, match=r"argument 1 of op 'add' must be float32 \(2,\), but is int"
    ):
        weaver.add(weaver.start, weaver.constant(np.int64(1)))
    with pytest.raises(LoomError, match=r"argument 0 .* tagged 'other'"):
        weaver.add(weaver.constant(ONE, "other"), weaver.start)


@pytest.mark.parametrize("thing", [0, np.int64(0), "abc", ONE, np.ones(3), (0, 0, 0)])
def test_a_value_that_is_no_handle_is_refused(weaver, thing):
    with pytest.raises(LoomError, match=r"argument 1 of op 'add' must be a handle.*constant"):
        weaver.add(weaver.start, thing)
    with pytest.raises(LoomError, match="output 1 must be a handle"):
        weaver.schedule([weaver.start, thing])


def test_several_outputs_passed_as_one_argument_are_explained(weaver):
    with pytest.raises(LoomError, match="unpack"):
        weaver.add(weaver.fork(weaver.start), weaver.start)


def test_a_handle_from_another_weaver_is_refused_everywhere(loom, weaver):
    own, foreign = weaver.start, loom.weaver().start
    uses = [
        lambda: weaver.add(own, foreign),
        lambda: weaver.schedule([own, foreign]),
        lambda: weaver.run([foreign]),
        lambda: weaver.depth(foreign),
    ]
    for use in uses:
        with pytest.raises(LoomError, match="another weaver"):
            use()


def test_a_refused_call_leaves_the_weaver_usable(weaver):
    with pytest.raises(LoomError):
        weaver.add(weaver.start, weaver.constant(3))
    with pytest.raises(LoomError):
        weaver.constant(np.float64(1))
    assert weaver.run([weaver.add(weaver.start, weaver.start)]).data.tolist() == [[2, 2]]


@pytest.mark.parametrize("value", [np.ones(2), np.ones(3, np.float32), np.int32(1), 0.5, True, "a"])
def test_a_constant_must_match_a_type_exactly(weaver, value):
    weaver.constant(1)
    with pytest.raises(LoomError, match=r"the loom's types are float32 \(2,\)"):
        weaver.constant(value)


def test_an_integer_too_large_for_its_type_is_refused_at_the_call(weaver):
    weaver.constant(1)
    with pytest.raises(LoomError, match="the constant is"):
        weaver.constant(2**63)


def test_a_constant_is_copied(weaver):
    buffer, handles = np.zeros(2, np.float32), []
    for i in range(2):
        buffer[:] = i
        handles.append(weaver.constant(buffer))
    assert weaver.run(handles).data.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("row", [-1, 0.0, True, "0", 2**70])
def test_a_row_must_be_a_whole_number(weaver, row):
    with pytest.raises(LoomError, match="a row of 'rows' must be a whole number"):
        weaver.batch_input("rows", row)


def test_outputs_come_in_lists_of_one_type(weaver):
    with pytest.raises(LoomError, match=r"write \[root\]"):
        weaver.run(weaver.start)
    with pytest.raises(LoomError, match=r"output 1 is int64 \(\); pass a list for each type"):
        weaver.run([weaver.start, weaver.constant(3)])
    with pytest.raises(LoomError, match="list 0 of outputs is empty"):
        weaver.run([])


def test_outputs_may_be_woven_by_a_generator(weaver):
    result = weaver.run(weaver.add(weaver.start, weaver.constant(ONE * i)) for i in range(2))
    assert result.data.tolist() == [[1, 1], [2, 2]]


def test_a_weaver_says_what_to_pickle_instead(weaver):
    with pytest.raises(LoomError, match=r"weaver\.schedule"):
        pickle.dumps(weaver)


def test_types_are_equal_however_they_are_spelt():
    assert len({X, TypeShape(np.float32, [np.int64(2)]), TypeShape(np.dtype("f4"), (2,))}) == 1


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: TypeShape("flaot32", ()), "a dtype must be numeric"),
        (lambda: TypeShape(None, ()), "a dtype must be numeric"),
        (lambda: TypeShape(str, ()), "a dtype must be numeric"),
        (lambda: TypeShape("float32", 128), r"such as \(128,\)"),
        (lambda: TypeShape("float32", (-1, 2)), "without the batch axis"),
        (lambda: TypeShape("float32", (), 3), "a tag must be a string"),
        (lambda: LoomOp([X], [X], [X]), "must be a function"),
        (lambda: LoomOp(abs, [], [X]), "inputs must be a list of one or more"),
        (lambda: LoomOp(abs, [X], X), "outputs must be a list of one or more"),
        (lambda: Loom({}), "needs an op"),
        (lambda: Loom([OPS["add"]]), "ops must be a dict"),
        (lambda: Loom({"add": np.add}), "must be a LoomOp"),
        (lambda: Loom({"run": OPS["add"]}), "'run' is taken"),
        (lambda: Loom(OPS, tensors={"add": ONE}), "'add' is taken"),
        (lambda: Loom(OPS, tensors={"start": [1.0]}), "must be an array"),
        (lambda: Loom(OPS, batch_inputs={"rows": ONE}), "must be a TypeShape"),
        (lambda: Loom(OPS, engine="pytorch"), "Did you mean 'torch'"),
        (lambda: Loom(OPS, device="cuda"), 'needs engine="torch"'),
    ],
)
def test_a_wrong_declaration_is_explained(declare, message):
    with pytest.raises(ConfigError, match=message):
        declare()


def test_scheduling_needs_no_engine_and_running_names_the_missing_one():
    script = """
import sys
sys.modules["torch"] = sys.modules["treadle_numpy"] = None
from treadle_loom import *
x = TypeShape("float64", ())
loom = Loom({"neg": LoomOp(abs, [x], [x])}, engine="torch")
weaver = loom.weaver()
schedule = Schedule.merge([weaver.schedule([weaver.neg(weaver.constant(1.0))])] * 2)
print(schedule)
loom.run(schedule)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "<Schedule: 2 calls, 1 deep, 2 outputs>\n"
    assert "install treadle-torch" in done.stderr


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: w.add(w.start + w.start, w.start), "argument 0 .* no arithmetic"),
        (lambda w: w.schedule([w.start * 2]), "output 0 .* no arithmetic"),
        (lambda w: w.schedule([w.start[0]]), "output 0 .* no parts"),
        (lambda w: w.add(w.start, None), "argument 1 .* returns its handle"),
        (lambda w: w.constant([[1], [1, 2]]), "cannot be made a NumPy array"),
        (lambda w: w.run([w.start], {"rows": ONE}), "by keyword, as batch_inputs="),
        (lambda w: w.run([w.start], batch_inputs=ONE), "batch_inputs must be a dict"),
    ],
)
def test_a_slip_in_weaving_names_its_own_fix(weaver, mistake, message):
    with pytest.raises(LoomError, match=message):
        mistake(weaver)


@pytest.mark.parametrize("name", ["tensors", "batch_inputs"])
def test_an_array_in_place_of_a_dict_is_refused(name):
    with pytest.raises(ConfigError, match=f"{name} must be a dict by name, not a ndarray"):
        Loom(OPS, **{name: ONE})


def test_bfloat16_is_refused_on_numpy():
    with pytest.raises(ConfigError, match="NumPy has no bfloat16"):
        Loom(OPS, batch_inputs={"rows": TypeShape("bfloat16", ())})
