"""Whatever plain value a run changes is saved and put back, and what cannot be is named."""

import copy
import dataclasses
import enum
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from core_parts import Keeping, Recording, plugin, rows
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import SerialIterator, Trainer, TreadleWarning
from treadle._state import memory, search


class Calling(treadle.Updater):
    """Reports what a function makes of each batch, so that any state it lost shows in the log."""

    def __init__(self, function):
        self.function = function

    def update(self, batch):
        treadle.report({"out": float(np.sum(self.function(batch)))})

    evaluate = update


def run(function, data=range(4), state=None, plugins=(), budget="3 epochs"):
    plugins = [Recording(), Keeping(state), *plugins]
    trainer = Trainer(Calling(function), data, budget, plugins=plugins)
    trainer.run()
    return trainer


def assert_resumes(make=lambda: np.sum, data=lambda: range(4), plugins=list):
    """From inside an epoch and from its end, twice over. It returns what had changed at last."""

    def go(state=None):
        treadle.seed(0)
        return run(make(), data(), state, plugins()).plugins["keeping"].states

    states, reference = go(), rows()
    for state in states[1:-2:2]:
        later = go(state)
        assert rows() == reference
        go(later[0])
        assert rows() == reference
    return states[-1]["changed"]


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


@dataclasses.dataclass(frozen=True)
class Frozen:
    total: float = 0.0


class Slotted:
    __slots__ = ("later", "n")

    def __init__(self):
        self.n = 0


class Declaring:
    def __init__(self):
        self.hidden = iter(range(99))
        self.n = 0

    def next(self):
        self.n += 1
        return next(self.hidden)

    def state_dict(self):
        return {"n": self.n}

    def load_state_dict(self, state):
        self.n, self.hidden = state["n"], iter(range(state["n"], 99))


class Wrapping:
    """Its state holds another object that has one, as a warm-up scheduler's does."""

    def __init__(self):
        self.inner = Declaring()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def holding(change, **attributes):
    """A maker of functions that change an object with these attributes, and read it."""

    def make():
        holder = SimpleNamespace(**copy.deepcopy(attributes))
        return lambda batch: change(holder, batch + 1)

    return make


def put(holder, name, value):
    setattr(holder, name, value)
    return value


def closure():
    total = 0

    def function(batch):
        nonlocal total
        total += batch
        return total

    return function


def on_the_class():
    class Counting:
        calls, rng = 0, np.random.default_rng(1)

        def __call__(self, batch):
            Counting.calls += 1
            return self.calls + self.rng.random()

    return Counting()


STEP = 0


def in_a_global():
    global STEP
    STEP = 0

    def function(batch):
        global STEP
        STEP += 1
        return STEP

    return function


def deep():
    holder = leaf = SimpleNamespace(rng=random.Random(2))
    for _ in range(40):
        holder = SimpleNamespace(inner={"of": [holder]})
    holder.cycle = holder
    function = lambda batch, holder=holder: _leaf(holder).rng.random()  # noqa: E731
    assert _leaf(holder) is leaf
    return function


def _leaf(holder):
    return _leaf(holder.inner["of"][0]) if hasattr(holder, "inner") else holder


def swap(h, x):
    h.a, h.b = h.b, h.a
    h.a[0] += x
    return h.a[0] - 2 * h.b[0]


def lazily(h, x):
    h.rng = h.rng or np.random.default_rng(5)
    return h.rng.random()


def slots(h, x):
    h.s.later = getattr(h.s, "later", 0) + h.s.n
    return put(h.s, "n", h.s.n + x) + h.s.later


def delete(h, x):
    return vars(h).pop("once", 0)


def recent(h, x):
    h.order[x % 3] = h.order.pop(x % 3, 0) + 1
    return [place * key for place, key in enumerate(h.order)]


SHARED = np.zeros(2)
KINDS = {
    "counter": holding(lambda h, x: put(h, "n", h.n + 1), n=0),
    "new attribute": holding(lambda h, x: put(h, "n", getattr(h, "n", 0) + x)),
    "deleted attribute": holding(delete, once=7),
    "enum": holding(lambda h, x: put(h, "m", Mode(-h.m.value)).value, m=Mode.UP),
    "array in place": holding(lambda h, x: np.add(h.a, x, out=h.a) + h.b, a=SHARED, b=SHARED),
    "array replaced": holding(lambda h, x: put(h, "a", h.a + x) + 3 * h.b, a=SHARED, b=SHARED),
    "deque": holding(lambda h, x: h.q.append(x * len(h.q)) or list(h.q), q=deque(maxlen=3)),
    "list of arrays": holding(lambda h, x: h.xs.append(np.full(2, x)) or h.xs, xs=[]),
    "counter dict": holding(lambda h, x: h.c.update([x]) or h.c[x], c=Counter()),
    "default dict": holding(lambda h, x: h.d[x].append(x) or h.d[x], d=defaultdict(list)),
    "ordered dict": holding(recent, order=OrderedDict()),
    "set": holding(lambda h, x: h.s.add(len(h.s)) or len(h.s), s=set()),
    "swapped": holding(swap, a=[0], b=[5]),
    "frozen object": holding(lambda h, x: put(h, "f", Frozen(h.f.total + x)).total, f=Frozen()),
    "slots": holding(slots, s=Slotted()),
    "generator made later": holding(lazily, rng=None),
    "declared state": holding(lambda h, x: h.d.next(), d=Declaring()),
    "state in a state": holding(lambda h, x: h.w.inner.next(), w=Wrapping()),
    "closure": closure,
    "class": on_the_class,
    "global": in_a_global,
    "deep": deep,
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_updater_changes_comes_back(kind):
    assert_resumes(KINDS[kind])


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"declared state", "state in a state"}))
def test_what_an_evaluation_changes_is_put_back(kind):
    def evaluate(trainer):
        with trainer.isolated():
            trainer.observe(7, "validation")

    def go(*plugins):
        updater = Calling(None)
        updater.function = function = KINDS[kind]()
        # Held as an attribute too, since what only a closure holds may be a hook's findings.
        updater.held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        Trainer(updater, range(4), "2 epochs", plugins=[Recording(), *plugins]).run()
        return rows()

    assert go(plugin(on_report=evaluate)) == go()


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2)
trees = st.recursive(
    atoms | st.builds(np.array, st.lists(st.integers(0, 9), max_size=2)),
    lambda x: st.lists(x, max_size=3) | st.tuples(x) | st.dictionaries(atoms, x, max_size=3),
    max_leaves=6,
)


@settings(max_examples=40)
@given(trees, trees, st.booleans())
def test_any_plain_value_comes_back_as_it_was(first, second, in_place):
    def build():
        updater = Calling(np.sum)
        updater.box = [copy.deepcopy(first)]
        return Trainer(updater, [1], "1 epoch")

    one, other = build(), build()
    one.run()
    if in_place:
        one.updater.box.insert(0, second)
    else:
        one.updater.box = second
    other.load_state_dict(one.state_dict())
    assert repr(other.updater.box) == repr(one.updater.box)


def test_what_has_not_changed_is_not_stored():
    data = SerialIterator((np.zeros((9, 2)),), 3, shuffle=True)
    trainer = run(holding(lambda h, x: 0, table=np.ones(5), words=["a"] * 99)().__call__, range(3))
    assert trainer.state_dict()["changed"].keys() == {"built"}
    assert run(len, data).state_dict()["changed"] == {}


def test_an_earlier_state_undoes_later_changes():
    trainer = run(holding(lambda h, x: (x > 2 and h.seen.append(x)) or len(h.seen), seen=[])())
    reference = rows()
    trainer.load_state_dict(trainer.plugins["keeping"].states[0])
    trainer.run()
    assert rows() == reference


def test_a_pickled_trainer_still_saves_what_had_changed():
    def build():
        updater = Calling(np.sum)
        updater.note = "built"
        return Trainer(updater, [1], "1 epoch")

    (first := build()).run()
    first.updater.note = "changed"
    (second := build()).load_state_dict(pickle.loads(pickle.dumps(first)).state_dict())
    assert second.updater.note == "changed"


class Examples:
    def __init__(self):
        self.items = [{"x": np.full(2, float(i))} for i in range(12)]
        self.opened, self.file, self.cache, self.reads = False, None, {}, 0

    def __len__(self):
        return 4

    def __iter__(self):
        random.shuffle(self.items)
        return (self.read(item) for item in self.items[:4])

    def read(self, item):
        if not self.opened:
            self.opened, self.file = True, Handle()
        self.reads += 1
        decoded = self.cache.setdefault(item["x"][0], item["x"] * 2)
        return decoded + self.file.offset + self.reads


class Handle:
    offset = 3

    def close(self):
        pass


def test_data_keeps_its_order_and_counts_but_not_its_examples_cache_or_file():
    changed = assert_resumes(data=Examples)["data"]
    assert changed.keys() == {"data/items[:]", "data/reads"}
    assert changed["data/items[:]"]["treadle.order"].shape == (12,)


def test_what_a_plugin_puts_into_the_data_between_passes_is_no_cache():
    class Labelled:
        def __init__(self):
            self.labels = {}

        def __len__(self):
            return 3

        def __iter__(self):
            return (self.labels.get(index, np.zeros(1)) for index in range(3))

    def label(trainer):
        trainer.data.labels[trainer.epoch] = np.random.rand(1)

    assert_resumes(data=Labelled, plugins=lambda: [plugin(after_epoch=label)])


def test_the_datas_own_state_may_hold_an_object_that_has_one():
    class Stream(Wrapping):
        def __len__(self):
            return 4

        def __iter__(self):
            return (self.inner.next() for _ in range(4 - self.inner.n % 4))

    assert_resumes(data=Stream)


def test_a_batch_size_that_a_plugin_raises_comes_back():
    def grow(trainer):
        trainer.data.batch_size += trainer.epoch

    def data():
        return SerialIterator(np.arange(8), 2, shuffle=True)

    assert_resumes(data=data, plugins=lambda: [plugin(before_epoch=grow)])


def test_a_plugins_generator_is_found():
    class Noise:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        @treadle.hookimpl
        def after_step(self):
            treadle.report({"noise": self.rng.random()})

    assert_resumes(plugins=lambda: [Noise()])


class Scaled:
    scale, steps = 1.0, 0

    def __call__(self, batch):
        self.steps += 1
        return self.scale * self.steps + (self.helper.bump() if hasattr(self, "helper") else 0)


class Helper:
    n = 0

    def bump(self):
        return put(self, "n", self.n + 1)


def beginning(action):
    return [plugin(before_training=lambda trainer: action(trainer.updater.function, trainer))]


@pytest.mark.parametrize(
    "action",
    [
        lambda model, trainer: put(model, "scale", model.scale * 2),
        lambda model, trainer: trainer.iteration or put(model, "scale", 3.0),
        lambda model, trainer: put(model, "steps", 5),
        lambda model, trainer: put(model, "helper", Helper()),
    ],
    ids=["doubles", "only at first", "resets", "adds an object"],
)
def test_before_training_counts_once_over_a_resume(action):
    assert_resumes(Scaled, plugins=lambda: beginning(action))


def test_an_edited_option_that_before_training_sets_applies():
    def go(scale, state=None):
        return run(Scaled(), state=state, plugins=beginning(lambda m, _: put(m, "scale", scale)))

    assert go(5.0, go(2.0).plugins["keeping"].states[3]).updater.function.scale == 5.0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (holding(lambda h, x: next(h.it), it=iter(range(99))), r"/it \(it is an iterator"),
        (holding(lambda h, x: put(h, "new", Helper()).n), r"/new \(it is a new Helper"),
        (
            holding(lambda h, x: put(h, "a", np.array([None])).size),
            r"/a \(it is of the type ndarray",
        ),
    ],
)
def test_what_cannot_be_stored_is_named_once_on_saving_and_on_resuming(make, message):
    with pytest.warns(TreadleWarning, match=f"will not be exact.*{message}") as caught:
        state = run(make()).state_dict()
    assert len(caught) == 1
    with pytest.warns(TreadleWarning, match=f"is not exact.*{message}"):
        Trainer(Calling(make()), range(4)).load_state_dict(state)


def test_an_iterator_that_outlives_a_pass_is_named():
    class Cycling:
        def __init__(self):
            self.source = (n for n in range(99))

        def __iter__(self):
            return (next(self.source) for _ in range(2))

    with pytest.warns(TreadleWarning, match=r"data/source \(it is an iterator"):
        run(np.sum, Cycling())


def test_a_cache_of_random_examples_is_named_once_a_resume_has_filled_it_otherwise():
    class Augmented:
        def __init__(self):
            self.cache = {}

        def __iter__(self):
            return (self.cache.setdefault(index, np.random.rand(2)) for index in range(3))

    state = run(np.sum, Augmented(), budget="1 epoch").state_dict()
    with pytest.warns(TreadleWarning, match=r"data/cache\[:\] \(it is a cache"):
        run(np.sum, Augmented(), state)


@pytest.mark.parametrize("make", [lambda: (n / 2 for n in range(9)), lambda: iter(range(9))])
def test_an_iterator_that_an_evaluation_moves_is_named(make, caplog):
    weights = make()
    trainer = Trainer(Calling(lambda batch: next(weights)), [1])
    with trainer.prepared():
        with trainer.isolated():
            pass
        assert not caplog.text
        with trainer.isolated():
            trainer.observe(7, "validation")
    assert "moved the iterator updater/function/weights" in caplog.text


def test_an_attribute_can_be_left_out_of_a_class_or_an_instance():
    class Model(Scaled):
        treadle_ignore = ("steps",)

    one = Scaled()
    one.treadle_ignore = "steps"
    assert run(Model()).state_dict()["changed"] == run(one).state_dict()["changed"] == {}


def test_a_state_sets_nothing_that_the_search_does_not_reach(caplog):
    state = run(Scaled()).state_dict()
    state["changed"]["updater"] = {
        "updater/function/__class__": 1,
        "updater/update": 1,
        "updater/trainer/iteration": 99,
        "globals/os/sep/value": "!",
        "updater/function/rng": {"treadle.generator": ["os", "system", "touch made"]},
    }
    trainer = run(Scaled(), state=state)
    assert (trainer.iteration, vars(trainer.updater.function)) == (12, {})
    assert "update" not in vars(trainer.updater) and not Path("made").exists()
    assert "which this one lacks" in caplog.text


def test_an_array_that_is_built_differently_is_mentioned(caplog):
    def make(seed):
        return holding(lambda h, x: h.table, table=np.random.default_rng(seed).random(3))()

    state = run(make(0)).state_dict()
    run(make(0), state=state)
    assert "other values" not in caplog.text
    run(make(1), state=state)
    assert "table was built with other values" in caplog.text


def test_a_search_past_its_limit_says_so(monkeypatch):
    monkeypatch.setattr(search, "MAX_DEPTH", 20)
    with pytest.warns(TreadleWarning, match="search for changed values stops at"):
        run(deep())


def test_what_a_closure_collects_in_an_evaluation_is_left_with_a_notice(caplog):
    seen = []
    trainer = Trainer(Calling(lambda batch: seen.append([batch]) or 0), [1])
    with trainer.prepared(), trainer.isolated():
        trainer.observe(7, "validation")
    assert seen == [[7]] and "it was not put back" in caplog.text


def test_an_array_too_large_to_copy_is_named_and_then_put_back(monkeypatch):
    monkeypatch.setattr(memory, "ROOM", 1)
    trainer = Trainer(Calling(np.sum), [1])
    table = trainer.updater.table = np.zeros(100_000)
    with trainer.prepared():
        with pytest.warns(TreadleWarning, match="updater/table.* too large"), trainer.isolated():
            table += 1
        with trainer.isolated():
            table += 1
    assert table[0] == 1
