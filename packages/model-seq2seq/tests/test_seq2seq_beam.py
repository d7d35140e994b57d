import itertools

import numpy as np
import pytest

from treadle import TreadleError
from treadle_seq2seq import beam_search


class Model:
    """Every prefix has a random distribution of its own. The state numbers the prefix."""

    def __init__(self, seed, symbols, length):
        rng = np.random.default_rng(seed)
        table = rng.dirichlet(np.ones(symbols), (symbols + 1) ** length)
        table[rng.random(table.shape) < 0.1] = 0
        with np.errstate(divide="ignore"):
            self.table, self.symbols, self.calls = np.log(table), symbols, 0

    def step(self, state, symbols):
        self.calls += 1
        prefix = state["prefix"][0]
        prefix = prefix if symbols is None else prefix * (self.symbols + 1) + symbols + 1
        return {"prefix": [prefix], "nothing": None, "calls": self.calls}, self.table[prefix]

    def search(self, **options):
        return beam_search(self.step, {"prefix": [np.zeros(1, int)]}, **options)

    def cost(self, sequence):
        prefix = total = 0
        for symbol in sequence:
            total -= self.table[prefix, symbol]
            prefix = prefix * (self.symbols + 1) + symbol + 1
        return total


@pytest.mark.parametrize("normalize", [0, 0.6, 1])
@pytest.mark.parametrize("seed", range(12))
def test_a_wide_enough_beam_equals_exhaustive_search(seed, normalize):
    symbols, length, end = 2 + seed % 3, 1 + seed % 4, [0, 1, None][seed // 4]
    model = Model(seed, symbols, length)
    every = [
        (model.cost(s) / n**normalize, s)
        for n in range(1, length + 1)
        for s in itertools.product(range(symbols), repeat=n)
        if end not in s[:-1] and (s[-1] == end or n == length) and model.cost(s) < np.inf
    ]
    found = model.search(end=end, max_length=length, width=symbols**length, normalize=normalize)
    assert [h.symbols for h in found] == [s for _, s in sorted(every)]
    assert [h.score for h in found] == pytest.approx([score for score, _ in sorted(every)])
    assert [h.cost for h in found] == pytest.approx([model.cost(h.symbols) for h in found])
    assert [h.finished for h in found] == [h.symbols[-1] == end for h in found]


@pytest.mark.parametrize("seed", range(5))
def test_a_beam_of_one_is_greedy(seed):
    model, greedy = Model(seed, 4, 5), ()
    while len(greedy) < 5 and 0 not in greedy:
        greedy += (min(range(4), key=lambda symbol: model.cost((*greedy, symbol))),)
    assert [h.symbols for h in model.search(end=0, max_length=5, width=1)] == [greedy]


def constant(*probabilities):
    return lambda state, symbols: (state, np.log([probabilities] * len(state)))


def test_it_stops_once_nothing_live_can_win():
    found = beam_search(constant(0.6, 0.4), np.zeros(1), end=0, max_length=10**9, width=3)
    assert [h.symbols for h in found] == [(0,), (1, 0), (1, 1, 0)]


def test_normalisation_lets_a_longer_sequence_win():
    def best(normalize):
        options = {"end": 0, "max_length": 4, "normalize": normalize}
        return beam_search(constant(0.45, 0.55), np.zeros(1), **options)[0].symbols

    assert (best(0), best(1)) == ((0,), (1, 1, 1, 1))


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (constant(0.5, 0.5), {"width": 0}, "width must be a whole number"),
        (constant(0.5, 0.5), {"max_length": 2.5}, "max_length must be a whole number"),
        (constant(0.5, 0.5), {"normalize": -1}, "0 or more"),
        (constant(0.5, 0.5), {"end": 2}, "symbols are 0 to 1"),
        (constant(0.5, np.nan), {}, "nan, which is not a log-probability"),
        (constant(0.5, 3), {}, "apply log_softmax"),
        (lambda state, symbols: (state, np.zeros(2)), {}, r"\(1, symbols\)"),
    ],
)
def test_a_mistake_names_its_cause(step, options, message):
    with pytest.raises(TreadleError, match=message):
        beam_search(step, np.zeros(1), **{"end": 0, "max_length": 3, **options})
