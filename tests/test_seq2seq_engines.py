"""Beam search over each framework's own arrays."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from treadle_seq2seq import beam_search


def search(array, tanh, log):
    rng = np.random.default_rng(0)
    embed, recur, read = (array(rng.normal(size=(4, 4)).astype(np.float32)) for _ in range(3))

    def step(state, symbols):
        h = state["h"] if symbols is None else tanh(state["h"] @ recur + embed[symbols])
        odds = (h @ read) ** 2
        return {"h": h}, log(odds / odds.sum(1)[:, None])

    return beam_search(step, {"h": embed[:1]}, end=0, max_length=4, width=3)


@pytest.mark.parametrize(
    "framework",
    [
        (lambda x: torch.tensor(x, requires_grad=True), torch.tanh, torch.log),
        (jnp.asarray, jnp.tanh, jnp.log),
    ],
    ids=["torch", "jax"],
)
def test_the_search_finds_the_same_as_on_numpy(framework):
    found, expected = search(*framework), search(np.asarray, np.tanh, np.log)
    assert [h.symbols for h in found] == [h.symbols for h in expected]
    assert [h.cost for h in found] == pytest.approx([h.cost for h in expected], rel=1e-3)
