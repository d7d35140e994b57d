"""The Stanford Sentiment Treebank's files, and its trees as calls to a weaver."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle import ConfigError
from treadle_loom import Handle, LoomOp, TypeShape, Weaver

CLASSES = 5
SOURCE = "https://nlp.stanford.edu/sentiment/trainDevTestTrees_PTB.zip"
# An opening bracket with its label, a closing one, or a word. A few words hold spaces.
TOKEN = re.compile(r"\(\s*[^()\s]*|\)|[^()\s][^()]*")


class Tree(NamedTuple):
    """The nodes, each after its children, so the root is last."""

    words: list[str | None]  # None joins the two subtrees before it
    labels: list[int]


def parse(line: str) -> Tree:
    """A tree written as `(3 (2 It) (4 sings))`."""
    tree = Tree([], [])
    open_nodes: list[tuple[int, list[str | None]]] = []
    for token in TOKEN.findall(line):
        if not open_nodes and (tree.words or token[0] != "("):
            raise ValueError(f"{token!r} stands outside the tree")
        if token[0] == "(":
            if (label := token[1:].strip()) not in ("0", "1", "2", "3", "4"):
                raise ValueError(f"a label is 0 to 4, not {label!r}")
            if open_nodes:
                open_nodes[-1][1].append(None)
            open_nodes.append((int(label), []))
        elif token == ")":
            number, children = open_nodes.pop()
            if children != [None, None] and (len(children) != 1 or children[0] is None):
                raise ValueError("a node must hold one word or two subtrees")
            tree.words.append(children[0])
            tree.labels.append(number)
        else:
            open_nodes[-1][1].append(token.rstrip().lower())
    if open_nodes:
        raise ValueError("a bracket is left open")
    return tree


def read(path: Path) -> list[Tree]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot read {path} ({error}). Unzip {SOURCE}, and name the folder that holds "
            "train.txt, dev.txt and test.txt"
        ) from None
    trees = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                trees.append(parse(line))
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    if not trees:
        raise ConfigError(f"{path} holds no trees")
    return trees


def vocabulary(trees: list[Tree]) -> dict[str, np.int64]:
    """Each word's id, from 1. An unknown word's is 0."""
    words = sorted({word for tree in trees for word in tree.words if word is not None})
    return {word: np.int64(number) for number, word in enumerate(words, 1)}


def encode(tree: Tree, ids: dict[str, np.int64]) -> list[np.int64 | None]:
    return [None if word is None else ids.get(word, np.int64(0)) for word in tree.words]


def weave(weaver: Weaver, words: list[np.int64 | None]) -> list[Handle]:
    """Record one tree, and return the hidden state of each of its nodes."""
    stack, hidden = [], []
    for word in words:
        if word is None:
            (right_h, right_c), (left_h, left_c) = stack.pop(), stack.pop()
            state = weaver.cell(left_h, left_c, right_h, right_c)
        else:
            state = weaver.leaf(weaver.constant(word))
        stack.append(state)
        hidden.append(state[0])
    return hidden


def loom_ops(leaf: Callable[..., Any], cell: Callable[..., Any], size: int) -> dict[str, LoomOp]:
    # The tags make it an error to pass a memory cell for a hidden state.
    state = [TypeShape("float32", (size,), "hidden"), TypeShape("float32", (size,), "memory")]
    return {
        "leaf": LoomOp(leaf, [TypeShape("int64", ())], state),
        "cell": LoomOp(cell, state + state, state),
    }
