"""Which parameters are frozen, and which parts of an optimizer's state are theirs."""

from collections.abc import Collection

from treadle_jax._packing import Leaves
from treadle_jax._trees import Tree, is_injected


def moments_of(frozen: Collection[str], params: Tree, state: Tree) -> set[str]:
    """The names of the state's leaves for these parameters.

    optax keeps them in copies of the parameters' tree, so each one's path ends in its parameter's.
    """
    names = dict(zip(params.paths, params.names, strict=True))
    found = set()
    for path, name in zip(state.paths, state.names, strict=True):
        ends = (path[start:] for start in range(len(path) + 1))
        if next((names[end] for end in ends if end in names), None) in frozen and not is_injected(
            path
        ):
            found.add(name)
    return found


def kept(names: Collection[str], tree: Tree, old: Leaves, new: Leaves) -> Leaves:
    """`new`, but with the `old` leaves of these names."""
    return [a if name in names else b for name, a, b in zip(tree.names, old, new, strict=True)]
