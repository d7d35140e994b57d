import operator
import pickle
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from treadle_loom import Loom, LoomError, LoomOp, Schedule, TypeShape

X, WORD = TypeShape("float64", ()), TypeShape("int64", ())
OPS = {"add": LoomOp(operator.add, [X, X], [X]), "neg": LoomOp(operator.neg, [X], [X])}
LOOM = Loom(OPS, batch_inputs={"xs": X, "ids": WORD})
GIVEN = {"xs": np.arange(10.0) * 100, "ids": np.arange(10)}


def example(value):
    weaver = LOOM.weaver()
    total = weaver.add(weaver.neg(weaver.constant(value)), weaver.batch_input("xs", 1))
    return weaver.schedule([total], [weaver.batch_input("ids", 2), weaver.constant(7)])


def run(schedule, loom=LOOM):
    return [each.data.tolist() for each in loom.run(schedule, batch_inputs=GIVEN)]


def test_merged_outputs_keep_their_order():
    merged = Schedule.merge([example(1.0), Schedule.merge([example(2.0), example(3.0)])])
    assert run(merged) == [[99, 98, 97], [2, 7] * 3]


def test_offsets_shift_the_rows_of_one_batch_input():
    parts = [example(1.0), example(2.0)]
    assert run(Schedule.merge(parts, offsets={"xs": [0, 5]})) == [[99, 598], [2, 7, 2, 7]]
    assert run(parts[1]) == [[98], [2, 7]]


def test_a_schedule_with_no_outputs_can_be_stored_and_merged():
    empty = Schedule(LOOM.weaver().schedule([], []).to_arrays())
    assert run(Schedule.merge([empty, example(1.0), empty])) == [[99], [2, 7]]


def test_a_schedule_survives_a_file_and_another_loom(tmp_path):
    np.savez(tmp_path / "s.npz", **example(1.0).to_arrays())
    with np.load(tmp_path / "s.npz") as arrays:
        loaded = Schedule(arrays)
    reordered = Loom(dict(reversed(OPS.items())), batch_inputs={"ids": WORD, "xs": X})
    assert run(Schedule.merge([loaded, example(2.0)]), reordered)[0] == [99, 98]


def test_a_loom_and_a_schedule_pickle():
    assert run(*pickle.loads(pickle.dumps((example(1.0), LOOM)))) == [[99], [2, 7]]


def test_a_schedule_for_other_declarations_is_refused():
    other = Loom({**OPS, "neg": LoomOp(abs, [WORD], [X])}, batch_inputs={"xs": X, "ids": WORD})
    with pytest.raises(LoomError, match=r"'neg' \[float64 \(\)\].*'neg' \[int64 \(\)\]"):
        other.run(example(1.0))
    with pytest.raises(LoomError, match="schedules 0 and 1 were made for different looms"):
        Schedule.merge([example(1.0), other.weaver().schedule([], [])])


@pytest.mark.parametrize(
    ("parts", "offsets", "message"),
    [
        ([], None, "no schedules"),
        ([example(1.0), LOOM.weaver()], None, "item 1 is a Weaver"),
        ([example(1.0), LOOM.weaver().schedule([])], None, "2 and 1 lists"),
        ([example(1.0)], {"x": [0]}, "unknown batch input 'x'"),
        ([example(1.0)], {"xs": [0, 1]}, "one for each schedule"),
        ([example(1.0)], {"xs": [-1]}, "0 or more"),
    ],
)
def test_a_wrong_merge_is_explained(parts, offsets, message):
    with pytest.raises(LoomError, match=message):
        Schedule.merge(parts, offsets=offsets)


def test_outputs_of_different_types_are_refused_after_a_merge():
    weaver = LOOM.weaver()
    merged = Schedule.merge(weaver.schedule([weaver.constant(value)]) for value in (1.0, 1))
    with pytest.raises(LoomError, match=r"output 0 is float64 \(\) and output 1 is int64"):
        LOOM.run(merged)


@pytest.mark.parametrize(
    "name", ["signature", "kinds", "depths", "arguments", "rows", "constants.0"]
)
def test_a_missing_or_short_array_is_refused(name):
    arrays = example(1.0).to_arrays()
    short = arrays.pop(name)[:-1]
    for damaged in (arrays, {**arrays, name: short}):
        with pytest.raises(LoomError, match="not a schedule"):
            Schedule(damaged)


def test_damaged_arrays_are_refused_or_read_only_values_that_exist():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(500):
        arrays = example(1.0).to_arrays()
        array = arrays[rng.choice(["signature", "kinds", "depths", "arguments", "outputs.0"])]
        values = list(b'0123"[],') if array.dtype == np.uint8 else range(-2, 9)
        array[rng.integers(len(array))] = rng.choice(values)
        try:
            (value,), _ = run(Schedule(arrays))
        except LoomError:
            refused += 1
        else:
            assert value in (1, -1, 2, -2, 0, 7, 99, 100, 101, 200)
    assert 250 < refused < 500


@pytest.fixture
def drawn(tmp_path):
    def draw(schedule, **options):
        """The texts in the picture, and how many frames it has."""
        schedule.save_dot(path := tmp_path / "schedule.dot", **options)
        done = subprocess.run(["dot", "-Tsvg", path], capture_output=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")
        svg = ElementTree.fromstring(done.stdout)
        frames = svg.findall(".//{*}g[@class='cluster']")
        return [text.text for text in svg.findall(".//{*}text")], len(frames)

    return draw


def test_a_drawing_frames_each_batched_call(drawn):
    texts, frames = drawn(Schedule.merge([example(1.5), example(2.5)]))
    assert {"neg × 2", "add × 2", "depth 2", "2.5", "row 1", "4 calls run as 2"} <= set(texts)
    assert frames == 6


def test_a_large_drawing_is_folded_and_says_what_it_leaves_out(drawn):
    weaver = LOOM.weaver()
    values = [weaver.constant(1.0)]
    for _ in range(2000):
        values.append(weaver.neg(values[-1]))
    texts, frames = drawn(weaver.schedule([values[-2]]), max_nodes=50)
    assert (frames, texts.count("neg × 1")) == (0, 49)
    assert "the deepest 1950 boxes are left out" in texts
    assert "1 that no output needs are not run" in texts


@pytest.mark.parametrize("name", ['a"b', "end\\", "\\N", "a -> <b>", "{x|y}", "&lt;", "größe"])
def test_a_name_is_drawn_literally(name, drawn):
    weaver = Loom({name: OPS["neg"]}).weaver()
    assert name in drawn(weaver.schedule([weaver.op(name, weaver.constant(1.0))]))[0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: Schedule.merge(s), "in one list"),
        (lambda s: Schedule.merge([s, s], offsets=np.array([0, 2])), "offsets must be a dict"),
        (lambda s: Schedule.merge([s, s], offsets={"xs": 2}), "must be 2 whole numbers"),
        (lambda s: Schedule("first.npz"), r"np\.load\(path\), must be a dict"),
    ],
)
def test_a_slip_with_schedules_names_its_own_fix(mistake, message):
    with pytest.raises(LoomError, match=message):
        mistake(example(1.0))


def test_a_drawing_labels_the_needed_constants_and_rows(drawn):
    weaver = LOOM.weaver()
    constants = [weaver.constant(value) for value in (1.5, 2.5, 3.5)]
    rows = [weaver.batch_input(name, row) for name, row in [("ids", 4), ("xs", 5), ("xs", 6)]]
    texts = set(drawn(weaver.schedule([weaver.add(constants[1], rows[2])]))[0])
    assert {"2.5", "row 6"} <= texts
    assert not {"1.5", "3.5", "row 4", "row 5"} & texts
