import copy
import pickle

import numpy as np
import pytest

import treadle_numpy as tn
from treadle import ConfigError, TreadleWarning, intercept, report, using_config
from treadle_numpy import Linear, Module, Parameter, Sequential, ShapeError, rules
from treadle_numpy import functions as F
from treadle_numpy.initializers import Constant, Gaussian, Glorot, He, Orthogonal, Uniform

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


class Net(Module):
    def __init__(self, **initializers):
        super().__init__(**initializers)
        self.body = Sequential(Linear(5), F.tanh, tn.BatchNorm())
        self.heads = {"a": Linear(2)}
        self.extras = []
        self.extras.append(Linear(2, in_size=2))
        self.gain = Parameter(2.0)

    def forward(self, x):
        return self.extras[0](self.heads["a"](self.body(x))) * self.gain


def train(model, optimizer, steps=1):
    for _ in range(steps):
        model.clear_gradients()
        F.square(model(X) - 1).sum().backward()
        optimizer.update(model)


def assert_equal_states(a, b):
    np.testing.assert_equal(a.state_dict(), b.state_dict())


def test_members_are_found_in_attributes_lists_and_dicts():
    owners = ["body/0", "body/2", "heads/a", "extras/0"]
    expected = [f"{owner}/{name}" for owner in owners for name in ("weight", "bias")]
    assert list(Net().parameters()) == [*expected, "gain"]


def test_a_module_prints_as_a_tree_of_shapes():
    assert repr(Sequential(Linear(2), Sequential(tn.Dropout()))).splitlines() == [
        "Sequential(",
        "  0=Linear(weight=(2, None), bias=(None,)),",
        "  1=Sequential(",
        "    0=Dropout()",
        "  )",
        ")",
    ]


def test_globs_select_parameters_or_whole_modules():
    net = Net()
    assert list(net.parameters("heads", "gain")) == ["heads/a/weight", "heads/a/bias", "gain"]
    assert list(net.parameters("body/*/bias")) == ["body/0/bias", "body/2/bias"]
    with pytest.raises(ConfigError, match=r"'haeds'.*heads/a/weight"):
        net.parameters("haeds")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sizes_and_dtype_come_from_the_first_input(dtype):
    layer = Linear(2)
    with pytest.raises(ShapeError, match="no values yet"):
        layer.weight.data  # noqa: B018
    assert layer.state_dict() == {}
    assert layer(X.astype(dtype)).dtype == dtype
    assert (layer.weight.shape, layer.bias.dtype) == ((2, 3), dtype)


def test_first_values_depend_on_the_seed_at_construction_and_use_none_later():
    def built(draws):
        np.random.seed(0)
        net = Net()
        np.random.rand(draws)
        before = pickle.dumps(np.random.get_state())
        net(X)
        assert pickle.dumps(np.random.get_state()) == before
        return net

    assert_equal_states(built(0), built(5))
    assert not np.array_equal(*[Linear(2, in_size=2).weight.data for _ in range(2)])


def test_loading_can_be_the_first_use():
    trained, fresh = Net(), Net()
    train(trained, tn.SGD(0.1))
    fresh.load_state_dict(trained.state_dict())
    with using_config("train", False):
        np.testing.assert_array_equal(fresh(X), trained(X))
    assert not np.shares_memory(fresh.gain.data, trained.gain.data)


def test_a_value_that_does_not_fit_is_named_and_nothing_is_loaded():
    layer = Linear(2, in_size=3)
    with pytest.raises(ConfigError, match=r"weight has shape \(2, 3\).*\(2, 4\)"):
        layer.load_state_dict({"bias": np.ones(2), "weight": np.ones((2, 4))})
    assert not layer.bias.data.any()
    with pytest.raises(ConfigError, match="has weight, for which no value"):
        layer.load_state_dict({"bias": np.ones(2)})
    with pytest.raises(ConfigError, match=r"'wieght'\. Did you mean 'weight'"):
        layer.load_state_dict({"wieght": np.ones(2)}, partial=True)


def test_a_parents_initialisers_reach_the_children_that_set_none():
    net = Net(weight_init=Constant(3), bias_init=Constant(4))
    net.heads["a"].weight_init = Constant(5)
    net.body.bias_init = Constant(6)
    net(X)
    firsts = [p.data.flat[0] for p in net.parameters().values()]
    assert firsts == [3, 6, 1, 0, 5, 4, 3, 4, 2]


def test_a_parents_initialiser_reaches_a_child_that_is_read_directly():
    inner = Linear(2, in_size=2)
    Sequential(Sequential(inner), weight_init=Constant(7))
    assert (inner.weight.data == 7).all()


@pytest.mark.parametrize(
    ("init", "std"),
    [
        (Gaussian(0.3), 0.3),
        (Uniform(0.3), 0.3 / 3**0.5),
        (Glorot(), (2 / (180 + 360)) ** 0.5),
        (He(), (2 / 180) ** 0.5),
    ],
)
def test_an_initialiser_has_its_spread(init, std):
    assert init((40, 20, 3, 3), np.random.default_rng(0)).std() == pytest.approx(std, rel=0.03)


def test_orthogonal_gives_orthonormal_rows_or_columns():
    wide, tall = (Orthogonal(2)(shape, np.random.default_rng(0)) for shape in [(3, 5), (5, 3)])
    np.testing.assert_allclose([wide @ wide.T, tall.T @ tall], [4 * np.eye(3)] * 2, atol=1e-12)


def test_frozen_modules_keep_their_parameters_and_statistics_until_unfrozen():
    net, optimizer = Net(), tn.AdamW(0.1)
    train(net, optimizer)
    body, head = copy.deepcopy(net.body), net.heads["a"].weight.data.copy()
    train(net.freeze("body"), optimizer)
    assert_equal_states(net.body, body)
    assert (net.heads["a"].weight.data != head).all()
    train(net.unfreeze(), optimizer)
    assert (net.body[0].weight.data != body[0].weight.data).all()


def test_a_shared_parameter_is_updated_once_from_the_sum_of_its_gradients():
    first, second = Linear(1, bias=False), Linear(1, bias=False)
    first.weight = second.weight = Parameter([[2.0]])
    model = Sequential(first, second, first)
    model(np.ones((1, 1), np.float32)).backward()
    tn.SGD(0.125).update(model)
    assert list(model.parameters()) == ["0/weight"]
    assert second.weight.item() == 2 - 0.125 * 12


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, :2], r"in Net/body/0 \(Linear\).*\(4, 2\).*\(5, 3\)"),
        (X.astype(np.float64), r"in Net/body/0 \(Linear\).*float64 \(4, 3\).*float32 \(5, 3\)"),
        (X[:1], r"in Net/body/2 \(BatchNorm\).*\(1, 5\).*drop_last"),
    ],
)
def test_a_mistake_names_the_modules_path(x, message):
    net = Net()
    net(X)
    with pytest.raises(ShapeError, match=message):
        net(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Linear(0),
        lambda: Linear(2.5),
        lambda: Linear(2, weight_init=Gaussian),
        lambda: tn.Conv2d(2, 3, stride=0),
        lambda: tn.Dropout(1),
        lambda: tn.MultiHeadAttention(5, 2),
        lambda: Sequential([Linear(2)]),
        lambda: tn.Adam(lr=-1),
        lambda: tn.Adam(beta1=1),
        lambda: tn.Adam(Linear(2).parameters()),
        lambda: tn.SGD(nesterov=True),
        lambda: tn.Optimizer(rules.Scale),
    ],
)
def test_a_bad_option_is_refused_at_construction(build):
    with pytest.raises(ConfigError):
        build()


@pytest.mark.parametrize(
    "layer", [tn.GRUCell(2), tn.LSTMCell(2), tn.MultiHeadAttention(4, 2, dropout=0.3)], ids=type
)
def test_a_composite_layer_has_the_right_gradients_and_keeps_float32(layer):
    x = X.reshape(2, 2, 3)
    assert {part.dtype for part in layer(x)} == {np.dtype(np.float32)}
    tn.check_gradients(layer.astype(np.float64), x, parameters=layer.parameters().values())


def test_a_plain_array_as_a_cells_state_takes_the_cells_dtype():
    assert tn.GRUCell(2)(X, np.zeros((4, 2))).dtype == np.float32


def test_a_query_that_may_see_no_key_gives_no_nan():
    x = tn.Variable(X[None])
    y = tn.MultiHeadAttention(4, 2)(x, mask=np.zeros((1, 4), bool))
    y.sum().backward()
    assert not y.data.any() and not x.grad.any()


@pytest.mark.parametrize("steps", [0, 2])
def test_a_pickled_model_and_optimizer_go_on_identically(steps):
    pair = Net(), tn.Adam(0.1)
    train(*pair, steps)
    copied = pickle.loads(pickle.dumps(pair))
    train(*pair, 3), train(*copied, 3)
    assert_equal_states(pair[0], copied[0])


def test_the_order_of_rules_matters_and_the_gradient_is_left_alone():
    for chain, step in [
        ((rules.ClipNorm(1), rules.Scale(0.1)), [0.06, 0.08]),
        ((rules.Scale(0.1), rules.ClipNorm(1)), [0.3, 0.4]),
    ]:
        parameters = {"a": Parameter(np.zeros(1)), "b": Parameter(np.zeros(1, np.float32))}
        parameters["a"].grad, parameters["b"].grad = np.array([3.0]), np.array([4], np.float32)
        tn.Optimizer(*chain).update(parameters)
        assert [-p.item() for p in parameters.values()] == pytest.approx(step)
        assert [p.grad.item() for p in parameters.values()] == [3, 4]


def test_a_restricted_rule_has_a_rate_of_its_own():
    layer = Linear(1, in_size=1, weight_init=Constant(0))
    optimizer = tn.Optimizer(rules.Scale(0.5), rules.Restrict(rules.Scale(1.0), to="bias"))
    optimizer.set_hyperparameter("lr_2", 0.25)
    layer(np.ones((1, 1), np.float32)).backward()
    optimizer.update(layer)
    assert (layer.weight.item(), layer.bias.item()) == (-0.5, -0.125)


def test_a_restriction_that_matches_nothing_is_an_error():
    with pytest.raises(ConfigError, match=r"restricted to haeds.*heads/a/weight"):
        train(Net(), tn.Optimizer(rules.Restrict(rules.Scale(0.1), to="haeds")))


def test_a_saved_optimizer_restores_changed_rates_and_respects_edited_ones():
    optimizer, edited = tn.Adam(0.1), tn.Adam(0.1, eps=0.5)
    optimizer.lr = 0.2
    edited.load_state_dict(optimizer.state_dict())
    assert (edited.lr, edited.hyperparameters()["eps"]) == (0.2, 0.5)
    with pytest.raises(ConfigError, match="same step rules"):
        tn.SGD(0.1, 0.9).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    "use",
    [
        lambda v: F.sum([v, v]),
        lambda v: F.relu([[v], [v]]),
        lambda v: v + [v, v],  # noqa: RUF005
        lambda v: F.squared_error([v, v], np.ones((2, 4, 3))),
        lambda v: Sequential(tn.LSTMCell(2), Linear(2))(v),
    ],
)
def test_a_list_of_variables_never_loses_its_gradients_silently(use):
    with pytest.raises(ShapeError, match=r"of [12] with variables in it.*stack"):
        use(tn.Variable(X))


def test_a_list_of_constants_is_an_array_and_none_is_not_nan():
    v = tn.Variable(X)
    assert F.sum([v.detach(), X]).item() == pytest.approx(2 * X.sum(), abs=1e-6)
    with pytest.raises(ShapeError, match="with None"):
        v + None


def test_initialisers_reach_a_layer_that_a_child_makes_at_first_use():
    class Late(Module):
        def forward(self, x):
            self.layer = Linear(2)
            return self.layer(x)

    model = Sequential(Late(), weight_init=Constant(3))
    model(X)
    assert (model[0].layer.weight.data == 3).all()


def test_adding_and_first_using_layers_does_not_walk_the_model_for_each():
    walks = []

    class First(Module):
        def _members(self):
            walks.append(self)
            return super()._members()

    class Chain(Module):
        def forward(self, x):
            for number in range(50):
                x = getattr(self, f"layer{number}")(x)
                report({"mean": x.mean()}, getattr(self, f"layer{number}"))
            return x.mean()

    model = Chain(weight_init=Constant(0))
    model.first = First()
    for number in range(50):
        setattr(model, f"layer{number}", Linear(2))
    assert len(walks) == 1
    updater = tn.StandardUpdater(model, tn.SGD())
    with intercept(report=lambda values, observer, weight: updater.path_of(observer)):
        updater.update(X)
    assert len(walks) < 10


@pytest.mark.parametrize("globs", [{"exclude": "*bais"}, {"to": ["*weight", "*bais"]}])
def test_a_restriction_warns_of_a_glob_that_matches_nothing(globs):
    optimizer = tn.Optimizer(rules.Restrict(rules.WeightDecay(0.1), **globs), rules.Scale(0.1))
    with pytest.warns(TreadleWarning, match=r"'\*bais'.*main/gain"):
        train(Net(), optimizer)


def test_the_checker_takes_a_modules_parameters_and_passes_over_frozen_ones():
    model = Sequential(Linear(2), F.tanh, Linear(1)).freeze("0/bias")
    tn.check_gradients(model, X, parameters=model.parameters())
    with pytest.raises(AssertionError, match="parameter 2/weight is wrong"):
        tn.check_gradients(lambda: model[2].weight.detach(), parameters=model.parameters("2"))
