"""Every operation's value against NumPy, and its gradient against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from treadle_numpy import ShapeError, Variable, check_gradients
from treadle_numpy import functions as F

seeded = settings(max_examples=8, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)
shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
tensors = arrays.array_shapes(min_dims=1, max_dims=3, max_side=3)


def draw(seed, *all_shapes):
    """Values that stay clear of 0 and of each other, where operations have corners."""
    rng = np.random.default_rng(seed)
    sizes = [int(np.prod(shape)) for shape in all_shapes]
    pool = rng.permutation(np.linspace(0.1, 2, sum(sizes))) * rng.choice([-1, 1], sum(sizes))
    parts = np.split(pool, np.cumsum(sizes)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, all_shapes, strict=True)]


def verify(function, reference, *inputs):
    """The value, the gradient, and that float32 stays float32 both ways."""
    given_inputs = [x.copy() for x in inputs]
    found, expected = function(*map(Variable, inputs)).data, np.asarray(reference(*inputs))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    check_gradients(function, *inputs)
    for x, before in zip(inputs, given_inputs, strict=True):
        np.testing.assert_array_equal(x, before)
    singles = [Variable(x.astype(np.float32)) for x in inputs]
    y = function(*singles)
    y.sum().backward()
    assert y.dtype == np.float32
    assert [(x.grad.dtype, x.grad.shape) for x in singles] == [(x.dtype, x.shape) for x in singles]


def both(name):
    return getattr(F, name), getattr(np, name)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


UNARY = {
    "neg": (lambda x: -x, np.negative),
    "abs": (F.abs, np.abs),
    "exp": (F.exp, np.exp),
    "log": (lambda x: F.log(abs(x)), lambda x: np.log(abs(x))),
    "sqrt": (lambda x: F.sqrt(abs(x)), lambda x: np.sqrt(abs(x))),
    "square": (F.square, np.square),
    "sin": (F.sin, np.sin),
    "cos": (F.cos, np.cos),
    "identity": (F.identity, lambda x: x),
    "numbers": (lambda x: 2 - 3 / x + 0.5 * x**3 + 2**x,) * 2,
    "clip": (lambda x: F.clip(x, -0.777, 1.234), lambda x: np.clip(x, -0.777, 1.234)),
    "relu": (F.relu, lambda x: np.maximum(x, 0)),
    "leaky_relu": (F.leaky_relu, lambda x: np.where(x > 0, x, x / 100)),
    "elu": (F.elu, lambda x: np.where(x > 0, x, np.exp(x) - 1)),
    "tanh": (F.tanh, np.tanh),
    "sigmoid": (F.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (F.softplus, lambda x: np.log(1 + np.exp(x))),
    "silu": (F.silu, lambda x: x / (1 + np.exp(-x))),
    "gelu": (F.gelu, lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
}
BINARY = {
    "add": (lambda a, b: a + b,) * 2,
    "sub": (lambda a, b: a - b,) * 2,
    "mul": (lambda a, b: a * b,) * 2,
    "div": (lambda a, b: a / b,) * 2,
    "pow": (lambda a, b: abs(a) ** b,) * 2,
    "reused": (lambda a, b: (a + b) * (a + b) + a + a * b + b,) * 2,
    "maximum": (F.maximum, np.maximum),
    "minimum": (F.minimum, np.minimum),
    "where": (lambda a, b: F.where(a > b, a * 2, b), lambda a, b: np.where(a > b, a * 2, b)),
}
REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "logsumexp": lambda x, axis, keepdims: np.log(np.exp(x).sum(axis, keepdims=keepdims)),
}


@pytest.mark.parametrize("name", UNARY)
@seeded
@given(seeds, shapes)
def test_element_wise_function(name, seed, shape):
    verify(*UNARY[name], *draw(seed, shape))


@pytest.mark.parametrize("name", BINARY)
@seeded
@given(seeds, arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3))
def test_arithmetic_broadcasts(name, seed, both):
    verify(*BINARY[name], *draw(seed, *both.input_shapes))


@settings(seeded, max_examples=30)
@given(
    seeds,
    arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3),
)
def test_matmul_broadcasts(seed, both):
    verify(F.matmul, np.matmul, *draw(seed, *both.input_shapes))


@seeded
@given(seeds, tensors)
def test_linear_maps_the_last_axis(seed, shape):
    verify(F.linear, lambda x, w, b: x @ w.T + b, *draw(seed, shape, (2, shape[-1]), (2,)))


@pytest.mark.parametrize("name", REDUCTIONS)
@seeded
@given(seeds, tensors, st.booleans(), st.data())
def test_reduction(name, seed, shape, keepdims, data):
    axis = data.draw(st.none() | arrays.valid_tuple_axes(len(shape), min_size=1))
    verify(
        lambda x: getattr(F, name)(x, axis, keepdims=keepdims),
        lambda x: REDUCTIONS[name](x, axis, keepdims=keepdims),
        *draw(seed, shape),
    )


@seeded
@given(seeds, tensors, st.integers(-1, 0))
def test_softmax_and_its_logarithm(seed, shape, axis):
    (x,) = draw(seed, shape)
    verify(lambda x: F.softmax(x, axis), lambda x: softmax(x, axis), x)
    verify(lambda x: F.log_softmax(x, axis), lambda x: np.log(softmax(x, axis)), x)


@seeded
@given(seeds, tensors, st.data())
def test_moving_values_about(seed, shape, data):
    a, b = draw(seed, shape, shape)
    axes = data.draw(st.permutations(range(-len(shape), 0)))
    axis = axes[0]
    for name, *arguments in [
        ("transpose", axes),
        ("transpose",),
        ("reshape", (-1, 1)),
        ("swapaxes", 0, axis),
        ("expand_dims", axis),
        ("squeeze",),
        ("broadcast_to", (2, *shape)),
    ]:
        verify(*[lambda x, f=f, a=arguments: f(x, *a) for f in both(name)], a)
    verify(F.flatten, lambda x: x.reshape(len(x), -1), a)
    for name in ("concatenate", "stack"):
        verify(*[lambda a, b, f=f: f([a, b, a], axis) for f in both(name)], a, b)
    verify(*[lambda x, f=f: f(x, [1], axis)[0] for f in both("split")], a)
    check_gradients(lambda x: F.split(x, shape[axis], axis), a)


@settings(seeded, max_examples=30)
@given(seeds, tensors, st.data())
def test_indexing(seed, shape, data):
    key = data.draw(
        arrays.basic_indices(shape, allow_newaxis=True) | arrays.integer_array_indices(shape)
    )
    (x,) = draw(seed, shape)
    verify(lambda x: x[key], lambda x: x[key], x)
    verify(*[lambda x: (y := x * 2)[key].sum() * y + y[key].sum()] * 2, x)
    verify(*[lambda x: x[x > 0]] * 2, x)


@seeded
@given(seeds, tensors, st.integers(-1, 0))
def test_gather_adds_up_repeated_indices(seed, shape, axis):
    ids = np.random.default_rng(seed).integers(-shape[axis], shape[axis], (2, 3))
    (x,) = draw(seed, shape)
    verify(lambda x: F.gather(x, ids, axis), lambda x: x.take(ids, axis), x)
    verify(lambda x: F.embedding(ids % len(x), x), lambda x: x[ids % len(x)], x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@seeded
@given(seeds, tensors, st.booleans(), st.booleans())
def test_losses(reduction, seed, shape, weighted, ignoring):
    rng = np.random.default_rng(seed)
    labels, weight = rng.integers(0, 4, shape), rng.uniform(1, 2, 4) if weighted else np.ones(4)
    if ignoring:
        labels.flat[1::2] = -1
    share = weight[labels] * (labels >= 0)

    def reduced(losses, count):
        return {"mean": losses.sum() / count, "sum": losses.sum(), "none": losses}[reduction]

    def cross_entropy(x):
        picked = np.take_along_axis(softmax(x), labels[..., None], -1)[..., 0]
        return reduced(-np.log(picked) * share, share.sum())

    def binary(x, t):
        p, t = 1 / (1 + np.exp(-x)), abs(t) / 3
        return reduced(-t * np.log(p) - (1 - t) * np.log(1 - p), x.size)

    options = {
        "class_weights": weight if weighted else None,
        "ignore_label": -1 if ignoring else None,
    }
    logits, a, b = draw(seed, (*shape, 4), shape, shape)
    how = {"reduction": reduction}
    verify(lambda x: F.cross_entropy(x, labels, **how, **options), cross_entropy, logits)
    verify(lambda *x: F.squared_error(*x, **how), lambda a, b: reduced((a - b) ** 2, a.size), a, b)
    verify(lambda x, t: F.binary_cross_entropy(x, abs(t) / 3, **how), binary, a, b)


def windows(x, size, stride, padding, filler=0.0):
    x = np.pad(x, [(0, 0), (0, 0), *[(p, p) for p in padding]], constant_values=filler)
    view = np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))
    return view[:, :, :: stride[0], :: stride[1]]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(seeded, max_examples=40)
@given(seeds, pairs(1, 2), pairs(0, 3), pairs(1, 4), pairs(1, 3), pairs(0, 3))
def test_convolution(seed, front, spare, kernel, stride, padding):
    size = [max(1, k - 2 * p) + s for k, p, s in zip(kernel, padding, spare, strict=True)]

    def reference(x, w, b):
        patches = windows(x, kernel, stride, padding)
        return np.einsum("nchwij,ocij->nohw", patches, w) + b[:, None, None]

    inputs = draw(seed, (*front, *size), (2, front[1], *kernel), (2,))
    verify(lambda *x: F.conv2d(*x, stride=stride, padding=padding), reference, *inputs)


@settings(seeded, max_examples=25)
@given(seeds, pairs(0, 3), pairs(1, 3), st.none() | pairs(1, 3), st.booleans())
def test_pooling(seed, spare, size, stride, padded):
    padding = [padded * (n // 2) for n in size]
    (x,) = draw(seed, (2, 1, size[0] + spare[0], size[1] + spare[1]))
    options, how = (size, stride or size, padding), {"stride": stride, "padding": padding}
    verify(
        lambda x: F.max_pool2d(x, size, **how),
        lambda x: windows(x, *options, -np.inf).max((4, 5)),
        x,
    )
    verify(lambda x: F.avg_pool2d(x, size, **how), lambda x: windows(x, *options).mean((4, 5)), x)


@seeded
@given(seeds, shapes, st.booleans())
def test_normalisation(seed, rest, train):
    x, weight, bias = draw(seed, (3, 2, *rest), (2,), (2,))

    def batch_norm(x, w, b):
        return F.batch_norm(x, w, b, np.ones(2, x.dtype), np.full(2, 3, x.dtype), train=train)

    def reference(x, w, b):
        x, axes = np.moveaxis(x, 1, -1), tuple(range(x.ndim - 1))
        mean, variance = (x.mean(axes), x.var(axes)) if train else (1, 3)
        return np.moveaxis((x - mean) / np.sqrt(variance + 1e-5) * w + b, -1, 1)

    def layer_norm(x, w, b):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b

    verify(batch_norm, reference, x, weight, bias)
    verify(F.layer_norm, layer_norm, *draw(seed, (*rest, 4), (4,), (4,)))


def test_dropout_keeps_the_mean_and_drops_the_gradient_with_the_value():
    np.random.seed(0)
    y = F.dropout(np.ones(20_000, np.float32), 0.25).data
    assert y.dtype == np.float32
    assert set(y.tolist()) == {0, np.float32(4 / 3)}
    assert y.mean() == pytest.approx(1, abs=0.02)
    check_gradients(F.dropout, np.arange(12.0))


def test_cast_carries_the_gradient_back_in_the_inputs_dtype():
    x = Variable(np.ones(2, np.float32))
    (F.cast(x, np.float64) * 3).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (np.float32, [3, 3])


def test_of_equal_values_in_a_window_the_first_takes_the_gradient():
    x = Variable(np.array([[[[0.0, 1.0], [1.0, 1.0]]]]))
    F.max_pool2d(x, 2).backward()
    assert x.grad.ravel().tolist() == [0, 1, 0, 0]


def test_extreme_scores_give_finite_losses_and_gradients():
    x = Variable(np.array([[1e4, -1e4, -np.inf]], np.float32))
    loss = F.cross_entropy(x, [1]) + F.binary_cross_entropy(x[:, :2], [[0, 1]])
    loss.backward()
    assert loss.item() == 3e4
    assert x.grad.tolist() == [[1.5, -1.5, 0]]


def test_the_sigmoid_is_quiet_at_extremes_and_accurate_near_zero():
    y = F.sigmoid(np.array([-1e4, -50, 1e4], np.float32)).data
    np.testing.assert_allclose(y, [0, np.exp(-50), 1], rtol=1e-5)


def test_a_batch_whose_labels_are_all_ignored_has_no_loss_and_no_gradient():
    x = Variable(np.ones((2, 3), np.float32))
    loss = F.cross_entropy(x, [-1, -1], ignore_label=-1)
    loss.backward()
    assert (loss.item(), x.grad.any()) == (0, False)


def test_accuracy_and_argmax_pick_the_highest_score():
    scores = np.array([[0, 1], [1, 0], [0, 1]], np.float32)
    assert Variable(scores).argmax(1).data.tolist() == [1, 0, 1]
    assert f"{F.accuracy(scores, [1, 1, -1], ignore_label=-1):.2f}" == "0.50"


def test_plain_numbers_and_arrays_never_widen_float32():
    x = Variable(np.ones(3, np.float32))
    results = [x * np.float64(2), np.ones(3) + x, x / np.arange(1, 4), F.where(x > 0, x, 0.0)]
    results.append((x > 0).sum() / 2)
    assert {y.dtype for y in results} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + Variable(np.ones(4, np.float32)), r"Add.*\(2, 3\).*\(4,\)"),
        (lambda x: x @ x, r"MatMul.*\(2, 3\).*\(2, 3\)"),
        (lambda x: x * Variable(np.ones(3)), r"float32 \(2, 3\) with float64 \(3,\)"),
        (lambda x: F.cross_entropy(x, [0, 3]), "label 3 is out of range"),
        (lambda x: F.cross_entropy(x, [0, -1]), "label -1 is out of range"),
        (lambda x: F.cross_entropy(x, [0.0, 1.0]), "must be integers"),
        (lambda x: F.cross_entropy(x, [[0], [1]]), r"\(2, 3\).*\(2, 1\)"),
        (lambda x: F.squared_error(x, np.ones(3)), r"\(2, 3\).*\(3,\)"),
        (lambda x: F.binary_cross_entropy(x, x.data * 2), "target 2.0 is out of range"),
        (lambda x: F.embedding([2], x), "id 2 is out of range"),
        (lambda x: F.squeeze(x, 0), r"squeeze.*\(2, 3\)"),
        (lambda x: F.swapaxes(x, 0, 4), r"\(2, 3\).*axis 4"),
        (lambda x: F.split(x, 2, 1), r"\(2, 3\) into 2"),
        (lambda x: F.max_pool2d(x, 2), r"\(2, 3\).*batch, channels"),
        (lambda x: F.max_pool2d(x[None, None], 3), r"\(1, 1, 2, 3\).*\(3, 3\)"),
    ],
)
def test_a_mistake_shows_the_shapes_or_the_value(mistake, message):
    with pytest.raises(ShapeError, match=message):
        mistake(Variable(np.ones((2, 3), np.float32)))
