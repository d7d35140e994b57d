import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
import treadle_numpy as tn
from treadle import ConfigError, SerialIterator, Trainer, TreadleWarning, hookimpl, using_config
from treadle_numpy import Linear, Module, Sequential, StandardUpdater, extend
from treadle_numpy import functions as F

X = np.random.default_rng(0).normal(size=(22, 3))
Y = (X[:, 0] > 0).astype(int)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier(*middle, seed=0):
    treadle.seed(seed)
    return tn.Classifier(Sequential(Linear(4), *middle, F.tanh, Linear(2)))


def noisy(seed=0):
    return StandardUpdater(classifier(tn.BatchNorm(), tn.Dropout(0.2), seed=seed), tn.Adam(0.05))


def trainer_of(updater, budget="2 epochs", batch_size=4, plugins=(), data=(X, Y), shuffle=True):
    data = SerialIterator(data, batch_size, shuffle=shuffle)
    return Trainer(updater, data, budget, plugins=plugins)


def trained(*arguments, **options):
    trainer = trainer_of(*arguments, **options)
    trainer.run()
    return trainer.updater.state_dict()["model"]


def assert_close(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], atol=1e-12, err_msg=name)


class Observations:
    def __init__(self):
        self.seen = []

    @hookimpl
    def on_report(self, observation):
        self.seen.append(observation)


def test_a_classifier_learns_and_reports_plain_arrays():
    observer = Observations()
    trained(StandardUpdater(classifier(), tn.Adam(0.1)), "30 epochs", 22, [observer])
    last = observer.seen[-1]
    assert set(last) == {"main/loss", "main/accuracy"}
    assert last["main/accuracy"] == (1, 22)
    assert type(last["main/loss"].value) is np.ndarray
    assert last["main/loss"].value < 0.05


@pytest.mark.parametrize("stop", [1, 5, 6])
def test_resuming_into_an_unallocated_model_is_exact(stop):
    reference = trained(noisy())
    first = trainer_of(noisy(), (stop, "iteration"))
    first.run()
    state = copy.deepcopy(first.state_dict())

    class Restore:
        @hookimpl
        def restore(self, trainer):
            trainer.load_state_dict(state)

    np.testing.assert_equal(trained(noisy(seed=9), plugins=[Restore()]), reference)


def test_a_layer_first_used_after_a_resume_gets_the_values_it_would_have_had():
    first, second = noisy(1), noisy(2)
    second.load_state_dict(first.state_dict())
    for updater in (first, second):
        updater.evaluate((X, Y))
    np.testing.assert_equal(first.parameters(), second.parameters())


def test_another_precision_takes_the_weights_but_refuses_to_resume():
    single = StandardUpdater(Linear(2, in_size=3), tn.SGD())
    state = StandardUpdater(Linear(2, in_size=3).astype(np.float64), tn.SGD()).state_dict()
    with pytest.raises(ConfigError, match="weight is float32, but was saved as float64"):
        single.load_state_dict(state)
    single.load_state_dict({"model": state["model"]})
    np.testing.assert_array_equal(single.model.weight, np.float32(state["model"]["weight"]))


def test_a_pickled_trainer_goes_on_exactly():
    reference = trained(noisy())
    trainer = trainer_of(noisy(), "7 iterations")
    trainer.run()
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.budget = "2 epochs"
    trainer.run()
    np.testing.assert_equal(trainer.updater.state_dict()["model"], reference)


def test_evaluating_before_training_watching_and_keeping_graphs_change_nothing():
    class Nosy:
        @hookimpl
        def before_training(self, trainer):
            with trainer.isolated():
                self.keys = set(trainer.observe((X, Y), "validation"))

    updater, nosy = noisy(), Nosy()
    with updater.watch(lambda tag: True), using_config("keep_graph_on_report", True):
        observed = trained(updater, plugins=[nosy])
    np.testing.assert_equal(observed, trained(noisy()))
    assert nosy.keys == {"validation/main/loss", "validation/main/accuracy"}


@pytest.mark.parametrize("per_label", [False, True])
def test_accumulating_equals_one_large_batch_also_in_the_short_tail(per_label):
    labels = np.where((np.arange(22) < 4) | (np.arange(22) % 5 == 0), -1, Y) if per_label else Y
    weight = (lambda batch: (batch[1] >= 0).sum()) if per_label else None

    def run(accumulate):
        model, observer = tn.Classifier(classifier().predictor, ignore_label=-1), Observations()
        updater = StandardUpdater(model, tn.SGD(0.5), accumulate=accumulate, weight=weight)
        size, data = 12 // accumulate, (X, labels)
        weights = trained(updater, "2 epochs", size, [observer], data, shuffle=False)
        return weights | {"reports": [list(each.values()) for each in observer.seen]}

    assert_close(run(3), run(1))


def test_gradients_are_transformed_then_read_then_clipped_and_an_update_can_be_skipped():
    class Meddler:
        @hookimpl
        def transform_gradients(self, trainer):
            ones = {name: np.ones_like(g) for name, g in trainer.updater.gradients().items()}
            trainer.updater.set_gradients(ones)

        @hookimpl
        def before_update(self, trainer):
            assert all((g == 1).all() for g in trainer.updater.gradients().values())
            if trainer.iteration:
                trainer.skip_update()

    updater = StandardUpdater(classifier(), tn.SGD(1.0), clip_norm=0.5)
    after = trained(updater, "3 iterations", plugins=[Meddler()])
    assert after["predictor/0/bias"] == pytest.approx([-0.5 / 26**0.5] * 4)


def test_a_step_says_whether_it_updated_and_one_of_no_weight_calls_no_hook():
    calls, updated = [], []

    class Skipper:
        @hookimpl
        def before_update(self, trainer):
            calls.append(trainer.iteration)
            if trainer.iteration == 2:
                trainer.skip_update()

    class Custom(tn.NumpyUpdater):
        def update(self, batch):
            updated.append(self.step("main", lambda part: model(X, Y)))

    model = classifier()
    updater = Custom({"main": model}, {"main": tn.SGD()}, weight=lambda batch: batch)
    Trainer(updater, [1, 0, 1], "1 epoch", plugins=[Skipper()]).run()
    assert (updated, calls) == ([True, False, False], [0, 2])


class Pair(tn.NumpyUpdater):
    def __init__(self):
        self.a, self.b = Linear(2, in_size=3).astype(float), Linear(1, in_size=2).astype(float)
        super().__init__({"a": self.a, "b": self.b}, {"a": tn.SGD(0.1), "b": tn.Adam(0.2)})

    def update(self, batch):
        for name in "ab":
            self.step(name, F.square(self.b(self.a(batch[0]))).mean())


def test_each_optimizer_steps_and_shows_only_its_own_module():
    seen = []

    class Reader:
        @hookimpl
        def before_update(self, trainer):
            seen.append(list(trainer.updater.gradients()))

    updater = Pair()
    before = copy.deepcopy(updater.parameters())
    updater.set_hyperparameter("a/lr", 0)
    after = trained(updater, "1 iteration", plugins=[Reader()])
    assert seen == [["a/weight", "a/bias"], ["b/weight", "b/bias"]]
    assert [(after[name] == before[name]).all() for name in before] == [True, True, False, False]
    assert updater.hyperparameters()["b/lr"] == 0.2
    with pytest.raises(ConfigError, match="a/lr"):
        updater.set_hyperparameter("lr", 1)


def test_the_saved_model_loads_into_the_module_by_itself_and_lists_what_is_frozen():
    updater = StandardUpdater(classifier().freeze("predictor/0"), tn.SGD())
    fresh = classifier(seed=1)
    fresh.load_state_dict(trained(updater))
    assert fresh(X, Y).item() == updater.model(X, Y).item()
    assert updater.frozen() == ["predictor/0/weight", "predictor/0/bias"]
    assert list(updater.parameters()) == ["main/predictor/2/weight", "main/predictor/2/bias"]


def test_the_graph_has_operations_in_order_with_scopes_shapes_and_parameter_names():
    updater, observer = StandardUpdater(classifier(), tn.SGD()), Observations()
    with using_config("keep_graph_on_report", True):
        trained(updater, "1 iteration", plugins=[observer])
    loss = observer.seen[0]["main/loss"].value
    graph = updater.graph(loss)
    assert [(n.name, n.scope) for n in graph.nodes if n.kind == "operation"] == [
        ("Affine", "main/predictor/0"),
        ("Tanh", "main/predictor"),
        ("Affine", "main/predictor/2"),
        ("CrossEntropy", "main"),
    ]
    shapes = {n.name: n.shape for n in graph.nodes if n.kind == "parameter"}
    assert shapes == {name: value.shape for name, value in updater.parameters().items()}
    assert all(i < at for at, node in enumerate(graph.nodes) for i in node.inputs)
    assert graph.nodes[graph.roots[0]][3:5] == ((), "float64")
    assert graph.modules["main/predictor"] == "Sequential"
    assert [n.name for n in graph.nodes if n.kind == "input"] == ["0", "1"]
    updater.model.spare = Linear(1, in_size=1, bias=False)
    alone = treadle.arrays.graph([loss])
    kept = [[n for n in each.nodes if n.kind != "input"] for each in (graph, alone)]
    assert kept[1] == [
        *kept[0],
        ("parameter", "main/spare/weight", (), (1, 1), "float32", "main/spare"),
    ]


def test_a_value_without_a_graph_says_why():
    model = classifier()
    loss = model(X, Y)
    loss.backward()
    with pytest.raises(ConfigError, match="freed"):
        treadle.arrays.graph([loss])
    with tn.no_grad(), pytest.raises(ConfigError, match="no_grad"):
        treadle.arrays.graph([model(X, Y)])


class Coder(Module):
    def __init__(self):
        self.inner = Linear(2)

    def encode(self, x):
        return treadle.tag(F.relu(self.inner(x)), "code")

    def forward(self, x, y):
        return self.encode(x).sum()


def test_watching_shows_inputs_outputs_methods_and_tags_and_leaves_nothing_behind():
    updater = StandardUpdater(Coder(), tn.SGD())
    with updater.watch(lambda tag: True) as found:
        updater.update((X, Y))
    assert [(t.path, t.role, t.name, t.method) for t, _ in found] == [
        ("main", "input", "x", "forward"),
        ("main", "input", "y", "forward"),
        ("main", "input", "x", "encode"),
        ("main/inner", "input", "x", "forward"),
        ("main/inner", "output", "output", "forward"),
        ("main", "tagged", "code", None),
        ("main", "output", "output", "encode"),
        ("main", "output", "output", "forward"),
        ("main/inner", "weight", "weight", None),
        ("main/inner", "bias", "bias", None),
    ]
    np.testing.assert_array_equal(found[5][1], found[4][1].clip(0))
    pickle.dumps(updater)


def test_a_tracer_decides_what_probes_see_of_traced_values():
    updater = StandardUpdater(Coder(), tn.SGD())
    with updater.watch(lambda tag: tag.role == "tagged") as found:
        with extend.Trace() as trace:
            updater.model(X, Y)
        assert not found
        for _, show in trace.watched:
            show(np.zeros(7))
    assert [value.shape for _, value in found] == [(7,)]


class Caller(Module):
    def __init__(self, other):
        self.own, self.later, self.other = Linear(1), [], lambda x: other(x)

    def forward(self, x, y):
        return self.own(tn.Dropout(0.1)(self.other(x))).sum()


def test_calling_a_module_outside_the_model_warns_once():
    with pytest.warns(TreadleWarning, match="main calls a Sequential.*never train") as caught:
        trained(StandardUpdater(Caller(Sequential(Linear(2))), tn.SGD()))
    assert len(caught) == 1


def test_a_frozen_outsider_and_a_late_member_draw_no_warning():
    trained(StandardUpdater(Caller(Linear(2).freeze()), tn.SGD()))
    late = Linear(2)
    updater = StandardUpdater(Caller(late), tn.SGD())
    updater.evaluate((X, Y))
    updater.parameters()
    updater.model.later.append(late)
    assert trained(updater)["later/0/bias"].any()


def test_a_mistake_in_training_names_the_path_in_the_model():
    with pytest.raises(tn.ShapeError, match=r"in main \(Classifier\): label 2 is out of range"):
        trained(noisy(), data=(X, Y + 1))
    model = tn.Classifier(Sequential(Linear(4), Linear(2, in_size=5).astype(float)))
    with pytest.raises(tn.ShapeError, match=r"main/predictor/1 \(Linear\).*\(4, 4\).*\(2, 5\)"):
        trained(StandardUpdater(model, tn.SGD()))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y: None, "no loss"),
        (lambda y: y, r"scalar.*\(22, 2\)"),
        (lambda y: y.data.sum(), "Variable.*float64"),
        (lambda y: y.sum().detach(), "no trainable parameter"),
    ],
)
def test_a_wrong_loss_is_refused_at_the_first_step(finish, message):
    with pytest.raises(ConfigError, match=message):
        StandardUpdater(Sequential(Linear(2), finish), tn.SGD()).update(X)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: StandardUpdater(Linear(1), tn.Adam), "the class Adam"),
        (lambda: StandardUpdater(F.relu, tn.Adam()), "Module"),
        (lambda: StandardUpdater(Linear(1), tn.Adam(), clip_norm=-1), "clip_norm"),
        (lambda: tn.NumpyUpdater({"a": Linear(1)}, {"a": tn.SGD(), "c": tn.SGD()}), "'c' has no"),
    ],
)
def test_a_wrong_part_is_refused_at_construction(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


class ThreadWorld(treadle.World):
    size = 2

    def __init__(self, rank, board, barrier):
        self.rank, self._board, self._barrier, self.sums = rank, board, barrier, 0

    def gather(self, value):
        self._board[self.rank] = copy.deepcopy(value)
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def sum(self, array):
        self.sums += array.size > 2  # the loop has a small exchange of its own
        return np.sum(self.gather(array), 0)


def on_two_ranks(build, **options):
    board, barrier = [None, None], threading.Barrier(2, timeout=20)
    trainers = [trainer_of(build(seed), shuffle=False, **options) for seed in (0, 1)]
    for rank, trainer in enumerate(trainers):
        trainer.world = ThreadWorld(rank, board, barrier)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Trainer.run, trainers))
    np.testing.assert_equal(*[trainer.updater.state_dict() for trainer in trainers])
    return trainers[0]


@pytest.mark.parametrize("count", [17, 19])
def test_two_ranks_equal_one_with_twice_the_batch_in_one_exchange_a_step(count):
    def build(seed):
        return StandardUpdater(classifier(seed=seed), tn.Adam(0.05))

    data = X[:count], Y[:count]
    trainer = on_two_ranks(build, data=data)
    alone = trained(build(0), batch_size=8, data=data, shuffle=False)
    assert_close(trainer.updater.state_dict()["model"], alone)
    assert trainer.world.sums == trainer.iteration == 6


def test_ranks_stay_equal_in_buffers_and_in_a_branch_that_only_one_takes_late():
    class Branching(Module):
        def __init__(self):
            self.usual, self.rare = Sequential(Linear(2), tn.BatchNorm()), Linear(1)

        def forward(self, x, index):
            return F.exp((self.rare if 11 in index else self.usual)(x)).mean()

    def build(seed):
        treadle.seed(seed)
        return StandardUpdater(Branching(), tn.Adam())

    state = on_two_ranks(build, data=(X, np.arange(22))).updater.state_dict()
    assert state["optimizers"]["main"]["parameters"]["main/rare/bias"]["count"] == 2
    assert state["model"]["usual/1/running_mean"].any()


def test_a_classifier_says_that_it_takes_no_dict():
    with pytest.raises(ConfigError, match=r"named fields x, y; give the data as a tuple"):
        trained(StandardUpdater(classifier(), tn.SGD()), data={"x": X, "y": Y})


@pytest.mark.parametrize("head", [lambda m, h: m(h), lambda m, h: h @ m.weight.T])
def test_a_loss_computed_before_another_step_changed_its_weights_is_refused(head):
    class Both(tn.NumpyUpdater):
        def update(self, order):
            parts = self.modules()
            loss = F.square(head(parts["head"], parts["body"](X.astype("f")))).mean()
            for name in order:
                self.step(name, loss, retain_graph=True)

    def both():
        modules = {"body": Linear(2), "head": Linear(1, in_size=2)}
        return Both(modules, {"body": tn.SGD(), "head": tn.SGD()})

    both().update(["body", "head"])  # the head's gradient needs none of the body's weights
    with pytest.raises(ConfigError, match="for 'body' was computed with head/weight"):
        both().update(["head", "body"])
