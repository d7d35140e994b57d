import pickle
from collections import UserDict, namedtuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import treadle
from treadle import ConfigError, arrays
from treadle_jax import JaxUpdater, StandardUpdater, _engine, _packing

X = np.arange(12, dtype="float32").reshape(4, 3) / 10
SGD = optax.sgd(0.1)


def line():
    return {"w": jnp.ones(3), "b": jnp.zeros(())}


def squares(params, x, key):
    return jnp.mean((x @ params["w"] + params["b"]) ** 2)


@pytest.fixture
def compiled():
    """The programs that JAX compiles during a test, by name."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_step_is_one_program_for_each_batch_shape(train, compiled):
    updater = StandardUpdater(squares, {"w": np.ones(3), "b": 0.0}, optax.adam(0.1), clip_norm=1)
    compiled.clear()
    train(updater, [X, X, X[:2]], "3 epochs")
    assert compiled == ["jit(_step)"] * 2


@pytest.mark.parametrize("how", ["hook", "option"])
def test_the_step_is_split_in_two_on_request_and_gives_the_same(train, compiled, how):
    whole = StandardUpdater(squares, line(), SGD)
    train(whole, [X, X])
    split = StandardUpdater(squares, line(), SGD, split=how == "option")
    compiled.clear()
    train(split, [X, X], **({"before_update": lambda: None} if how == "hook" else {}))
    assert compiled == ["jit(_gradients)", "jit(apply)"]
    assert_allclose(split.params["w"], whole.params["w"], rtol=1e-6)


def test_buffers_are_donated_but_not_the_callers_nor_the_copies_handed_out(train):
    def loss(params, state, x, key):
        treadle.report({"w": params, "state": state})
        return params.sum() * x.sum(), state

    mine, state = jnp.ones(10_000), jnp.ones(2)
    updater = StandardUpdater(loss, mine, SGD, state=state)
    live = updater.parameters()["main/params"]
    kept = [mine, state, updater.params, updater.state, arrays.copy(live)]
    first, _ = train(updater, [X, X])
    assert live.is_deleted()
    for array in (*kept, first["main/w"].value, first["main/state"].value):
        assert_array_equal(array, 1)


def test_a_host_view_is_not_overwritten_by_the_next_step(train):
    updater = StandardUpdater(lambda p, x, key: p.sum(), jnp.ones(10_000), SGD)
    view = arrays.to_host(updater.parameters()["main/params"])
    train(updater, [X, X])
    assert_array_equal(view, 1)


def test_one_array_in_two_places_trains_as_two_parameters(train):
    w = jnp.ones(10_000)
    optimizer = optax.chain(SGD, optax.ema(0.0))
    updater = StandardUpdater(lambda p, x, key: p[0].sum() + 2 * p[1].sum(), [w, w], optimizer)
    train(updater, [X])
    assert_allclose([leaf[0] for leaf in updater.params], [0.9, 0.8], rtol=1e-6)


Pair = namedtuple("Pair", "left right")
LEAVES = st.builds(
    lambda shape, dtype: np.full(shape, 2, dtype),
    st.sampled_from([(), (0,), (3,), (2, 2), (5000,)]),
    st.sampled_from(["float32", "float16", "int32"]),
)
TREES = st.recursive(
    LEAVES | st.none() | st.just("text"),
    lambda inner: st.builds(Pair, inner, inner) | st.dictionaries(st.integers(0, 3), inner),
    max_leaves=6,
)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(TREES)
def test_any_pytree_trains_its_floats_and_keeps_the_rest(extra):
    def is_float(leaf):
        return hasattr(leaf, "dtype") and leaf.dtype.kind == "f"

    def loss(params, batch, key):
        return sum(x.sum(dtype="float32") for x in jax.tree.leaves(params) if is_float(x))

    tree = [np.full(2, 2, "float32"), extra]
    updater, other = (StandardUpdater(loss, tree, optax.sgd(0.5)) for _ in range(2))
    updater.update(X)
    other.load_state_dict(updater.state_dict())
    assert jax.tree.structure(other.params) == jax.tree.structure(tree)
    for new, old in zip(jax.tree.leaves(other.params), jax.tree.leaves(tree), strict=True):
        assert_array_equal(new, old - old.dtype.type(0.5) if is_float(old) else old, strict=True)


def test_an_equinox_model_with_batch_norm_and_dropout_trains_as_it_is(train):
    def layers(key):
        norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        return eqx.nn.Sequential([eqx.nn.Linear(3, 4, key=key), norm, eqx.nn.Dropout(0.25)])

    def loss(model, state, x, key):
        run = jax.vmap(lambda x: model(x, state, key=key), out_axes=(0, None), axis_name="batch")
        y, state = run(x)
        treadle.report({"mean": y.mean()}, model.layers[1])
        return jnp.mean((y - 1) ** 2), state

    model, state = eqx.nn.make_with_state(layers)(jax.random.key(0))
    updater = StandardUpdater(loss, model, SGD, state=state, key=0)
    steps = train(updater, [X] * 20)
    assert steps[-1]["main/layers/1/mean"].value > 0.3
    assert updater.params.layers[2].p == 0.25
    assert "main/layers/0/weight" in updater.parameters()
    assert any(
        np.any(a != b) for a, b in zip(*map(jax.tree.leaves, (updater.state, state)), strict=True)
    )


def test_a_box_around_one_array_adds_nothing_to_its_name():
    Box, Bounded = namedtuple("Box", "value"), namedtuple("Bounded", "value limit")
    updater = StandardUpdater(squares, {"a": Box(1.0), "b": Bounded(1.0, 2.0)}, SGD)
    assert list(updater.parameters()) == ["main/a", "main/b/value", "main/b/limit"]


def test_half_precision_gradients_are_accumulated_in_single_precision(train):
    updater = StandardUpdater(
        lambda p, x, key: p.sum(), jnp.zeros(2, jnp.bfloat16), optax.sgd(1.0), accumulate=600
    )
    train(updater, [X] * 600)
    assert_array_equal(arrays.to_host(updater.params), -1)
    assert updater.params.dtype == jnp.bfloat16


def test_complex_parameters_go_downhill(train):
    updater = StandardUpdater(lambda z, x, key: jnp.abs(z) ** 2, jnp.array(1 + 1j), SGD)
    train(updater, [X])
    assert_allclose(updater.params, 0.8 + 0.8j, rtol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adamw(0.1, mu_dtype=jnp.bfloat16)),
        optax.MultiSteps(optax.apply_if_finite(optax.adafactor(0.1), 2), 2),
        optax.partition({"on": SGD, "off": optax.set_to_zero()}, {"w": "on", "b": "off"}),
    ],
)
def test_an_optimizers_state_goes_through_its_bits(train, optimizer):
    first, second = (StandardUpdater(squares, line(), optimizer) for _ in range(2))
    train(first, [X] * 3)
    state = first.state_dict()
    bits = {name: arrays.to_bits(value) for name, value in state["optimizers"].items()}
    second.load_state_dict(
        state | {"optimizers": {k: arrays.from_bits(v) for k, v in bits.items()}}
    )
    for updater in (first, second):
        train(updater, [X] * 3)
    assert_array_equal(first.params["w"], second.params["w"])


def test_a_skipped_update_leaves_the_model_state_too(train):
    def loss(params, total, x, key):
        return squares(params, x, key), total + x.sum()

    def guard(trainer):
        if not np.isfinite(trainer.observation["main/loss"].value):
            trainer.skip_update()

    updater = StandardUpdater(loss, line(), SGD, state=0.0)
    train(updater, [X, X * np.nan, X], before_update=guard)
    assert_allclose(updater.state, 2 * X.sum())


def drawn(params, batch, key):
    treadle.report({"key": jax.random.key_data(key)})
    return params**2


@pytest.mark.parametrize("key", [None, 7, jax.random.key(7), jax.random.PRNGKey(7)])
def test_batch_n_gets_the_key_folded_with_n(train, key):
    treadle.seed(7 if key is None else 8)
    steps = train(StandardUpdater(drawn, 1.0, SGD, key=key), [X] * 3)
    expected = [jax.random.fold_in(jax.random.PRNGKey(7), n) for n in range(3)]
    assert_array_equal([step["main/key"].value for step in steps], expected)


def test_each_rank_has_its_own_key_also_after_loading_rank_0s_state(tmp_path):
    class Mirror(treadle.World):
        rank, size = 1, 2

        def gather(self, value):
            return [value, value]

    saved = StandardUpdater(drawn, 1.0, SGD, key=7)
    saved.next_key()
    other = StandardUpdater(drawn, 1.0, SGD, key=8)
    trainer = treadle.Trainer(other, [X], out=tmp_path)
    trainer.world = Mirror()
    keys = []
    with trainer.prepared():
        for _ in range(2):
            other.load_state_dict(saved.state_dict())
            keys.append(other.next_key())
    assert keys[0] == keys[1] != saved.next_key()


def test_every_evaluation_gets_the_same_keys_and_each_batch_its_own(train):
    keys = []

    def evaluate(trainer):
        with trainer.isolated():
            keys.append([trainer.observe(X, "v")["v/main/key"].value.tolist() for _ in range(2)])

    train(StandardUpdater(drawn, 1.0, SGD), [X, X], after_step=evaluate)
    assert keys[0] == keys[1] and keys[0][0] != keys[0][1]


def test_a_mappings_loss_is_minimised_and_its_scalars_are_reported(train):
    def loss(params, x, key):
        return {"loss": params**2, "double": 2 * params, "logits": x, "name": "a"}

    [step] = train(updater := StandardUpdater(loss, 3.0, optax.sgd(0.5)), [X])
    assert {key: report.value for key, report in step.items()} == {"main/loss": 9, "main/double": 6}
    assert updater.params == 0


def test_setting_a_rate_compiles_nothing(train, compiled):
    updater = StandardUpdater(lambda p, x, key: p, 0.0, optax.inject_hyperparams(optax.sgd)(0.1))
    assert updater.hyperparameters() == {"lr": 0.1}
    compiled.clear()
    train(
        updater,
        [X] * 4,
        before_step=lambda trainer: updater.set_hyperparameter("lr", trainer.iteration),
    )
    assert compiled == ["jit(_step)"]
    assert updater.params == -6


def test_a_resume_takes_an_edited_hyperparameter_unless_the_run_had_changed_it():
    def build(lr, momentum):
        return StandardUpdater(squares, line(), optax.inject_hyperparams(optax.sgd)(lr, momentum))

    first, second, third = build(0.1, 0.5), build(0.2, 0.6), build(0.3, 0.7)
    first.set_hyperparameter("momentum", 0.9)
    assert first.step("main", first._main_loss, X) is True
    for earlier, later, lr in ((first, second, 0.2), (second, third, 0.3)):
        later.load_state_dict(earlier.state_dict())
        assert later.hyperparameters() == {"lr": lr, "momentum": 0.9}


def test_the_rates_of_a_partition_go_by_their_labels():
    sgd = optax.inject_hyperparams(optax.sgd)
    optimizer = optax.partition({"body": sgd(0.1), "head": sgd(0.2)}, {"w": "body", "b": "head"})
    updater = StandardUpdater(squares, line(), optimizer)
    assert updater.hyperparameters() == {"body/lr": 0.1, "head/lr": 0.2}


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (SGD, "optax.inject_hyperparams"),
        (optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1, 0, 5)), "optax schedule"),
        (optax.inject_hyperparams(optax.sgd)(1), "decimal point"),
    ],
)
def test_a_rate_that_cannot_be_set_says_why(optimizer, words):
    with pytest.raises(ConfigError, match=words):
        StandardUpdater(squares, line(), optimizer).set_hyperparameter("lr", 0.5)


def test_other_libraries_arrays_and_mappings_are_taken(train):
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return X

    updater = StandardUpdater(lambda p, batch, key: squares(p, batch["x"], key), line(), SGD)
    [step] = train(updater, [UserDict(x=Tensor())])
    assert_allclose(step["main/loss"].value, squares(line(), X, None), rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "options", "words"),
    [
        (lambda p, x, key: (squares(p, x, key), {}), {}, "returned a tuple.*treadle.report"),
        (lambda p, x, key: {"cost": p["b"]}, {}, "and no 'loss'"),
        (lambda p, x, key: p["w"].argmax(), {}, "floating-point scalar"),
        (lambda p, x, key: squares(line(), x, key), {}, "doesn't depend on the parameters"),
        (lambda p, x: 0, {}, r"called as loss\(params, batch, key\), but it takes \(p, x\)"),
        (lambda p, s, x, key: 0, {}, "pass state="),
        (lambda p, s, x, key: squares(p, x, key), {"state": 0.0}, r"must return \(loss, state\)"),
        (lambda p, s, x, key: (p["b"], [s]), {"state": 0.0}, "a state like the one"),
        (lambda p, s, x, key: (p["b"], {"n": x.sum()}), {"state": {"n": 0}}, "'n' went.*int32"),
        (squares, {"key": "seven"}, "key must be a seed"),
        (squares, {"weight": lambda x: x}, "one number"),
        (line(), {}, "first argument must be a function"),
    ],
)
def test_a_wrong_loss_or_option_is_named_by_the_first_step(train, loss, options, words):
    with pytest.raises(ConfigError, match=words):
        train(StandardUpdater(loss, line(), SGD, **options), [X])


@pytest.mark.parametrize(
    ("params", "optimizer", "words"),
    [
        (line(), optax.adam, "with its arguments"),
        (line(), optax.lbfgs(), "more than gradients"),
        (object(), SGD, "no floating-point array"),
        ({"a/b": 1.0, "a": {"b": 1.0}}, SGD, "named 'a/b'"),
    ],
)
def test_wrong_parameters_or_a_wrong_optimizer_are_refused_at_once(params, optimizer, words):
    with pytest.raises(ConfigError, match=words):
        StandardUpdater(squares, params, optimizer)


def test_text_in_a_batch_is_named_and_the_users_own_error_is_left_alone(train):
    with pytest.raises(ConfigError, match="field 'file/0' is a str"):
        train(StandardUpdater(squares, line(), SGD), [{"x": X, "file": ["a.png"]}])
    with pytest.raises(TypeError, match="contracting dimensions"):
        train(StandardUpdater(squares, line(), SGD), [X.T])


def test_a_state_that_does_not_fit_changes_nothing(train):
    other = StandardUpdater(squares, line(), optax.adam(0.1))
    train(other, [X])
    updater = StandardUpdater(squares, line(), SGD)
    with pytest.raises(ConfigError, match="main/0/count"):
        updater.load_state_dict(other.state_dict())
    assert_array_equal(updater.params["w"], 1)


class Student(JaxUpdater):
    def update(self, batch):
        self.step("student", self.loss, batch)

    def loss(self, params, x, key):
        return jnp.sum((params["student"] - params["teacher"]["w"]) ** 2)


@pytest.mark.parametrize("bad", ["deleted", "numbers"])
def test_an_unusable_array_is_named_and_changes_nothing(train, bad):
    updater = StandardUpdater(squares, line(), SGD)
    value = np.array(["a", "b", "c"]) if bad == "numbers" else jnp.ones(3)
    if bad == "deleted":
        value.delete()
    with pytest.raises(ConfigError, match=f"'main/w'.*{bad}"):
        updater.set_parameters({"main/b": 5.0, "main/w": value})
    with pytest.raises(ConfigError, match=f"'w'.*{bad}"):
        updater.load_state_dict({"model": {"b": np.float32(5), "w": value}})
    assert updater.params["b"] == 0


def test_an_interrupt_while_setting_parameters_leaves_a_model(monkeypatch):
    def interrupt(leaves):
        raise KeyboardInterrupt

    updater = StandardUpdater(squares, line(), SGD)
    monkeypatch.setattr(_packing, "_joined", interrupt)
    with pytest.raises(KeyboardInterrupt):
        updater.set_parameters({"main/b": 5.0})
    assert_array_equal(updater.params["w"], np.ones(3))


def test_a_key_in_the_state_loads_from_plain_weights():
    def loss(params, state, x, key):
        return squares(params, x, key), state

    def updater(seed):
        return StandardUpdater(loss, line(), SGD, state={"k": jax.random.key(seed)})

    plain = {name: arrays.to_host(x) for name, x in updater(3).state_dict()["model"].items()}
    (other := updater(4)).load_state_dict({"model": plain})
    assert other.state["k"] == jax.random.key(3)


def test_like_works_in_jitted_code():
    template = jnp.ones(2, jnp.bfloat16)
    assert jax.jit(lambda x: arrays.like(x, template))(jnp.ones(2)).dtype == jnp.bfloat16


def test_a_pytree_without_an_optimizer_is_saved_as_frozen(train):
    updater = Student({"teacher": line(), "student": jnp.zeros(3)}, {"student": optax.sgd(0.25)})
    [step] = train(updater, [X])
    assert step["student/loss"].value == 3
    assert_array_equal(updater.params["student"], 0.5)
    assert list(updater.parameters()) == ["student/params"]
    assert updater.frozen() == ["teacher/b", "teacher/w"]


def test_a_new_loss_function_at_every_step_draws_a_warning(train):
    class Closing(JaxUpdater):
        def update(self, batch):
            self.step("w", lambda params, x, key: params["w"], batch)

    with pytest.warns(treadle.TreadleWarning, match="define the function once"):
        train(Closing({"w": 0.0}, {"w": SGD}), [X] * 9)


def start(params):
    return ()


def halve(gradients, state, params):
    return jax.tree.map(lambda g: -g / 2, gradients), state


def test_an_updater_whose_parts_pickle_pickles_after_a_step():
    updater = StandardUpdater(squares, line(), optax.GradientTransformation(start, halve))
    updater.update(X)
    twin = pickle.loads(pickle.dumps(updater))
    for each in (updater, twin):
        each.update(X)
    assert_array_equal(twin.params["w"], updater.params["w"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "key", "rbg"])
def test_arrays_go_through_their_bits(dtype):
    keys = {"key": jax.random.key(1), "rbg": jax.random.key(1, impl="rbg")}
    value = keys[dtype] if dtype in keys else jnp.array([[0, 1.5, -3]], dtype).T
    bits = arrays.to_bits(value)
    back = arrays.from_bits(bits)
    assert bits.array.dtype.kind in "ub"
    assert back.dtype == value.dtype and jnp.all(back == value)


@pytest.mark.parametrize("how", ["sum", "mean", "std", "min", "max", "norm", "zeros", "nonfinite"])
def test_the_reductions_for_accelerators_agree_with_the_cpus(how):
    for value in (jnp.array([[300, 0], [-2, 60_000]], jnp.float16), jnp.array([np.inf, np.nan])):
        assert_allclose(_engine._reduce(value, how), arrays.reduce(value, how), rtol=1e-6)


def test_half_precision_is_reduced_in_single():
    assert arrays.reduce(jnp.full(1000, 300, jnp.float16), "sum") == 300_000


def test_a_changed_dtype_is_refused_on_a_resume_and_cast_in_weights_to_start_from():
    def make(dtype, optimizer):
        return StandardUpdater(lambda p, b, k: p["w"].sum(), {"w": jnp.ones(2, dtype)}, optimizer)

    saved = make("float32", optax.adam(0.1)).state_dict()
    half = make("bfloat16", optax.adam(0.1))
    with pytest.raises(ConfigError, match=r"'w' was float32 \(2,\), and is bfloat16 \(2,\)"):
        half.load_state_dict(saved)
    with pytest.raises(ConfigError, match=r"optimizer has changed: 'main/0/count' was int32"):
        make("float32", optax.sgd(0.1)).load_state_dict(saved)
    half.load_state_dict({"model": {"w": np.full(2, 3.0)}})
    assert (half.params["w"].dtype, half.params["w"].tolist()) == (jnp.bfloat16, [3, 3])


@pytest.mark.parametrize("split", [False, True])
def test_a_rate_set_at_some_steps_applies_is_saved_and_compiles_nothing(split, caplog):
    def make():
        optimizer = optax.inject_hyperparams(optax.sgd)(1.0)
        return StandardUpdater(lambda p, b, k: p.sum(), jnp.zeros(2), optimizer, split=split)

    updater, other = make(), make()
    updater.update(X)
    with jax.log_compiles():
        for rate in (0.5, 0.25):
            updater.set_hyperparameter("lr", rate)
            updater.update(X)
            updater.update(X)
    assert [line for line in caplog.messages if "Compiling" in line] == []
    updater.set_hyperparameter("lr", 2.0)
    other.set_hyperparameter("lr", 9.0)
    other.load_state_dict(updater.state_dict())
    other.update(X)
    assert (other.params.tolist(), other.hyperparameters()["lr"]) == ([-4.5, -4.5], 2.0)
