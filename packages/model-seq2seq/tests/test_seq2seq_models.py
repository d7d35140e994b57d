import itertools

import numpy as np
import pytest

from treadle import TreadleError
from treadle_numpy import GRUCell, LSTMCell, Variable
from treadle_numpy import functions as F
from treadle_seq2seq import Bidirectional, ContentAttention, Recurrent, SequenceGenerator, pad

LENGTHS = (4, 1, 3)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def ragged():
    return [np.random.randn(n, 3) for n in LENGTHS]


def first(state):
    return state[0] if isinstance(state, tuple) else state


def looped(cell, xs):
    states = [None]
    for x in xs:
        states.append(cell(x[None], states[-1]))
    return F.concatenate([first(state) for state in states[1:]])


def gradients(module, loss):
    module.clear_gradients()
    loss.backward()
    return np.concatenate([p.grad.ravel() for p in module.parameters().values()])


def test_pad_fills_out_the_ends_and_masks_them():
    padded, mask = pad([[1, 2], [], [3]], value=-1)
    assert (padded.tolist(), padded.dtype.kind) == ([[1, 2], [-1, -1], [3, -1]], "i")
    assert mask.tolist() == [[True, True], [False, False], [True, False]]
    padded, _ = pad([np.ones((2, 5), np.float32), []])
    assert (padded.shape, padded.dtype) == ((2, 2, 5), np.float32)
    assert pad([[], []])[0].shape == (2, 0)


@pytest.mark.parametrize("kind", [GRUCell, LSTMCell])
@pytest.mark.parametrize("sizes", [(4, 4), (4, 5)])
def test_padding_changes_neither_direction_nor_any_gradient(kind, sizes):
    layer, examples = Bidirectional(*map(kind, sizes)), ragged()
    xs, mask = pad(examples, np.nan)
    outputs, (end, start) = layer(xs, mask, None)
    alone = [
        F.concatenate(
            [looped(layer.forward_cell, x), looped(layer.backward_cell, x[::-1])[::-1]], 1
        )
        for x in examples
    ]
    np.testing.assert_allclose(outputs.data[mask], F.concatenate(alone).data)
    np.testing.assert_allclose(first(end).data, [y.data[-1, :4] for y in alone])
    np.testing.assert_allclose(first(start).data, [y.data[0, 4:] for y in alone])
    np.testing.assert_allclose(
        gradients(layer, F.sin(outputs[mask]).sum()),
        gradients(layer, F.sin(F.concatenate(alone)).sum()),
        atol=1e-12,
    )


def test_a_recurrent_layer_goes_on_from_a_state_and_takes_a_mask_of_numbers():
    layer, xs = Recurrent(LSTMCell(4)), np.random.randn(2, 6, 3)
    _, state = layer(xs[:, :2])
    np.testing.assert_allclose(
        layer(xs[:, 2:], np.ones((2, 4)), state)[0].data, layer(xs)[0].data[:, 2:]
    )
    back, _ = Recurrent(layer.cell, reverse=True)(xs[:, ::-1])
    np.testing.assert_allclose(back.data[:, ::-1], layer(xs)[0].data)


def test_attention_follows_its_formula_and_an_empty_mask_gives_zeros():
    attention, state = ContentAttention(5), Variable(np.random.randn(3, 2))
    annotations, mask = pad([*ragged()[::2], np.zeros((0, 3))], np.nan)
    glimpse, weights = attention(state, annotations, mask)
    p = {name: value.data for name, value in attention.parameters().items()}
    inner = p["query/weight"] @ state.data[1] + annotations[1, :3] @ p["key/weight"].T
    scores = np.exp(np.tanh(inner + p["key/bias"]) @ p["score/weight"][0])
    np.testing.assert_allclose(weights.data[1], [*scores / scores.sum(), 0])
    np.testing.assert_allclose(glimpse.data[1], weights.data[1, :3] @ annotations[1, :3])
    assert not weights.data[2].any() and not glimpse.data[2].any()
    assert np.isfinite(gradients(attention, glimpse.sum())).all()


def attending(kind=GRUCell):
    return SequenceGenerator(3, kind(4), ContentAttention(5), embedding_size=2).astype(np.float64)


@pytest.mark.parametrize("kind", [GRUCell, LSTMCell])
def test_the_cost_and_its_gradient_are_those_of_the_steps_written_out(kind):
    generator, examples = attending(kind), ragged()
    targets = [[2, 1], [0, 1, 1, 2, 0], [1]]
    cost = generator(*pad(targets, -100), *pad(examples, np.nan))
    total = 0
    for target, annotations in zip(targets, examples, strict=True):
        state, fed = generator.first_state, generator.feedback([3])
        for symbol in target:
            glimpse, _ = generator.attention(first(state), annotations[None])
            scores = generator.readout(F.concatenate([first(state), glimpse, fed], 1))
            total -= F.log_softmax(scores)[0, symbol] / 3
            fed = generator.feedback([symbol])
            state = generator.cell(F.concatenate([fed, glimpse], 1), state)
    assert cost.item() == pytest.approx(total.item())
    np.testing.assert_allclose(gradients(generator, cost), gradients(generator, total), atol=1e-12)


def test_samples_stop_at_the_end_symbol_and_cost_what_teacher_forcing_says():
    generator, (annotations, mask) = attending(), pad(ragged())
    drawn = generator.sample(annotations, mask, max_length=500, end=1)
    lengths = (drawn.symbols == 1).argmax(1) + 1
    assert drawn.mask.sum(1).tolist() == lengths.tolist()
    assert drawn.weights.shape == (3, lengths.max(), 4)
    costs = generator.costs(drawn.symbols, drawn.mask, annotations, mask)
    np.testing.assert_allclose(drawn.costs, costs.data)


def test_samples_come_as_often_as_the_model_says():
    generator = SequenceGenerator(3, GRUCell(4))
    every = np.array(list(itertools.product(range(3), repeat=2)))
    drawn = generator.sample(max_length=2, count=20_000).symbols
    expected = np.exp(-generator.costs(every).data.sum(1))
    np.testing.assert_allclose(np.bincount(drawn @ [3, 1]) / 20_000, expected, atol=0.012)


@pytest.mark.parametrize("kind", [GRUCell, LSTMCell])
def test_a_wide_search_ranks_every_sequence_by_its_cost_and_a_narrow_one_is_greedy(kind):
    generator, annotations = attending(kind), ragged()[0]
    every = np.array(list(itertools.product(range(3), repeat=3)))
    costs = generator.costs(every, None, annotations[None]).data.sum(1)
    found = generator.search(annotations, end=None, max_length=3, width=27)
    assert [list(h.symbols) for h in found] == every[costs.argsort()].tolist()
    assert [h.cost for h in found] == pytest.approx(sorted(costs))
    [greedy] = generator.search(annotations, end=0, max_length=6, width=1)
    coldest = generator.sample(annotations[None], end=0, max_length=6, temperature=0)
    assert coldest.symbols.tolist() == [list(greedy.symbols)]


XS, IDS = np.ones((2, 3, 4)), np.ones((2, 3), int)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pad([]), "no sequences"),
        (lambda: pad([[1, 2], [3]], np.nan), "cannot hold the padding nan"),
        (lambda: pad([np.uint8([1])], -1), "cannot hold the padding -1"),
        (lambda: Bidirectional(GRUCell(2), GRUCell(2))(XS, None, XS[:, 0]), "must be a pair"),
        (lambda: attending().sample(XS, count=0, max_length=2), "count must be a whole number"),
        (lambda: pad(["ab", "c"]), "symbol ids first"),
        (lambda: pad([XS[0], XS[0].T]), "differ only in length"),
        (lambda: Recurrent(GRUCell), "a cell must be a module"),
        (lambda: Recurrent(GRUCell(2))(IDS), "through an Embedding"),
        (lambda: Recurrent(GRUCell(2))(XS, IDS.T), r"needs \(batch, time\), here \(2, 3\)"),
        (lambda: attending()(IDS), "it has an attention"),
        (lambda: attending()(XS, None, XS), "need to be symbol ids"),
        (lambda: attending()(IDS * 3, None, XS), "label 3 is out of range"),
        (lambda: attending()(IDS.T, None, XS), r"\(batch, time, features\)"),
        (lambda: attending().search(XS, end=0, max_length=2), "one example's annotations"),
        (lambda: attending().sample(XS, end=3, max_length=2), "symbols are 0 to 2"),
        (lambda: attending().sample(XS, temperature=-1, max_length=2), "0 or more"),
    ],
)
def test_a_mistake_names_its_cause(mistake, message):
    with pytest.raises(TreadleError, match=message):
        mistake()
