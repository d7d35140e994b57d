"""Loom against per-node recursion, hand batching and DyNet's autobatching.

    python benchmarks/loom.py FOLDER    # the Stanford Sentiment Treebank; or set SST_DIR

The model is the TreeLSTM of examples/sentiment, of size 128 and without dropout. A step is the
forward and backward pass of a loss over every node, on trees drawn at random from the training
set. Times are per node of the parse trees, where a leaf is one node.

- Loom weaves and schedules each batch anew, inside the time.
- Recursion calls the same PyTorch modules once for each node.
- Hand batching gives all of a batch's trees one shape, that of a real tree of the mean size, and
  calls the modules once for each node of that shape.
- Both of those look up all words in one call and classify all nodes in one call, as Loom does.
- DyNet (`pip install dynet38`) builds the same model node by node, with autobatching on.

"Scheduling" is all that happens before the first op runs: walking the trees, recording and
checking the calls, making the schedule, and planning the batches. The last table makes the input
ten times larger, with ops so small that Loom's own cost dominates; linear growth is a ratio near
1, or below it where a fixed cost is spread over more nodes.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import tracemalloc
from functools import partial
from pathlib import Path

from harness import THREADS, bar, pin, race, seconds, table, timed

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "sentiment"))

import numpy as np
import torch
import tree_numpy
import tree_torch
import treebank

from treadle import ConfigError
from treadle_loom._plan import plan

SIZE = 128
BARS = {32: 9, 256: 15}


def nodes_in(batches):
    return sum(len(tree.words) for batch in batches for tree in batch)


def over(step, batches):
    """A contender that takes the next batch at each turn."""
    turns = itertools.cycle([timed(partial(step, b), per=nodes_in([b])) for b in batches])
    return lambda: next(turns)()


def run_all(step, batches):
    for batch in batches:
        step(batch)


def labels_of(batch):
    return np.array([label for tree in batch for label in tree.labels])


def schedule_of(loom, batch):
    weaver = loom.weaver()
    return weaver.schedule([h for tree in batch for h in treebank.weave(weaver, tree.words)])


def loom_step(model, clear):
    def step(batch):
        clear()
        model(np.array([0]), labels_of(batch), schedule_of(model.loom, batch)).backward()

    return step


def fold(words, leaf, cell):
    """Every node's hidden state, computed one node at a time."""
    stack, hidden = [], []
    for word in words:
        if word is None:
            right, left = stack.pop(), stack.pop()
        stack.append(cell(*left, *right) if word is None else leaf(word))
        hidden.append(stack[-1][0])
    return hidden


def torch_step(model, by_hand):
    def step(batch):
        model.zero_grad()
        if by_hand:
            ids = torch.from_numpy(np.array([[w for w in t.words if w is not None] for t in batch]))
            vectors, shapes = iter(model.embed(ids.T).unbind()), batch[:1]
            labels = np.array([tree.labels for tree in batch]).T.ravel()
        else:
            ids = torch.from_numpy(np.array([w for t in batch for w in t.words if w is not None]))
            vectors, shapes, labels = iter(model.embed(ids).split(1)), batch, labels_of(batch)
        hidden = [
            h
            for tree in shapes
            for h in fold(tree.words, lambda _: model.from_vectors(next(vectors)), model.cell)
        ]
        scores = model.classify(torch.cat(hidden))
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(labels)).backward()

    return step


def dynet_step(words):
    import dynet_config

    dynet_config.set(mem=1024, random_seed=1, autobatch=1)
    import dynet as dy

    model = dy.ParameterCollection()
    embed = model.add_lookup_parameters((words, SIZE))
    leaf_gates, cell_gates, classify = (
        [model.add_parameters(rows), model.add_parameters((rows, columns))]
        for rows, columns in ((3 * SIZE, SIZE), (5 * SIZE, 2 * SIZE), (treebank.CLASSES, SIZE))
    )

    def parts(gates, count):
        return [dy.pick_range(gates, i * SIZE, (i + 1) * SIZE) for i in range(count)]

    def leaf(word):
        i, o, u = parts(dy.affine_transform([*leaf_gates, embed[int(word)]]), 3)
        c = dy.cmult(dy.logistic(i), dy.tanh(u))
        return dy.cmult(dy.logistic(o), dy.tanh(c)), c

    def cell(left_h, left_c, right_h, right_c):
        gates = dy.affine_transform([*cell_gates, dy.concatenate([left_h, right_h])])
        i, left, right, o, u = parts(gates, 5)
        c = dy.cmult(dy.logistic(i), dy.tanh(u))
        c += dy.cmult(dy.logistic(left), left_c) + dy.cmult(dy.logistic(right), right_c)
        return dy.cmult(dy.logistic(o), dy.tanh(c)), c

    def step(batch, model=model):  # which must outlive its parameters
        dy.renew_cg()
        losses = [
            dy.pickneglogsoftmax(dy.affine_transform([*classify, h]), label)
            for tree in batch
            for h, label in zip(fold(tree.words, leaf, cell), tree.labels, strict=True)
        ]
        loss = dy.esum(losses) / len(losses)
        loss.forward()
        loss.backward()

    return step


def same_shape(trees, count, words, rng):
    """`count` trees with random words, shaped like a real one of the mean size."""
    mean = nodes_in([trees]) / len(trees)
    shape = min(trees, key=lambda tree: abs(len(tree.words) - mean))
    return [
        shape._replace(words=[None if w is None else rng.integers(words) for w in shape.words])
        for _ in range(count)
    ]


def speed(trees, words, rng):
    on_torch, on_numpy = (m.TreeLSTM(words, SIZE, 0.0) for m in (tree_torch, tree_numpy))
    dynet = dynet_step(words) if importlib.util.find_spec("dynet") else None
    columns = []
    for size, at_least in BARS.items():
        batches = [trees[i : i + size] for i in range(0, len(trees), size)]
        alike = [same_shape(trees, size, words, rng) for _ in batches]
        step = loom_step(on_torch, on_torch.zero_grad)
        contenders = {
            "One shape by hand, PyTorch": over(torch_step(on_torch, True), alike),
            "Loom, PyTorch": over(step, batches),
            "Loom, NumPy": over(loom_step(on_numpy, on_numpy.clear_gradients), batches),
            "Scheduling": over(lambda b: plan(schedule_of(on_torch.loom, b)._nodes), batches),
            **({"DyNet, autobatched": over(dynet, batches)} if dynet else {}),
        }
        rounds = 9 if size > 32 else 31
        times = race(contenders, rounds)
        by_hand, loom, numpy, scheduling, *peer = times.values()
        # A race of its own, since it is too slow for as many rounds. Loom's turn is 256 trees, so
        # that the caches which recursion has emptied don't weigh on one short step.
        pair = {
            "recursion": over(torch_step(on_torch, False), batches),
            "loom": timed(partial(run_all, step, batches[: 256 // size]), nodes_in([trees[:256]])),
        }
        recursion, beside = race(pair, rounds // 3).values()
        times = {"Recursion, PyTorch": recursion, **times}
        columns.append(
            {name: seconds(time) for name, time in times.items()}
            | {
                "Recursion / Loom on PyTorch": bar(recursion / beside, at_least=at_least),
                "Loom on PyTorch / by hand": bar(loom / by_hand, at_most=1.4),
                "Loom on NumPy / on PyTorch": bar(numpy / loom, at_most=1),
                "Scheduling, µs a node": bar(scheduling * 1e6, at_most=1.5),
                "DyNet / Loom on PyTorch": bar(peer[0] / loom) if peer else "not installed",
            }
        )
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    table(["TreeLSTM, per node", *(f"Batch {size}" for size in BARS)], rows)


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(trees, words):
    def chain(depth):
        word = np.int64(0)
        return [treebank.Tree([word, *[word, None] * depth], [0] * (2 * depth + 1))]

    on_torch, on_numpy = (m.TreeLSTM(words, 4, 0.0) for m in (tree_torch, tree_numpy))
    steps = loom_step(on_torch, on_torch.zero_grad), loom_step(on_numpy, on_numpy.clear_gradients)
    inputs = {"Trees": (trees, trees * 10), "A chain": (chain(100), chain(1000))}
    rows = []
    for name, sizes in inputs.items():
        counts = [nodes_in([batch]) for batch in sizes]
        times = [race({i: over(step, [sizes[i]]) for i in (0, 1)}, rounds=3) for step in steps]
        small, large = (peak_bytes(lambda b=b: steps[1](b)) / nodes_in([b]) for b in sizes)
        ratios = [each[1] / each[0] for each in times] + [large / small]
        rows.append([f"{name}, {counts[0]:,} to {counts[1]:,} nodes", *map(bar, ratios)])
    table(["Growth per node", "Time, PyTorch", "Time, NumPy", "Memory, NumPy"], rows)


def main():
    parser = argparse.ArgumentParser(description="Loom on the Stanford Sentiment Treebank")
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("SST_DIR"))
    folder = parser.parse_args().folder
    if folder is None:
        parser.error(f"name the folder that holds train.txt, from {treebank.SOURCE}")
    try:
        every = treebank.read(folder / "train.txt")
    except ConfigError as error:
        parser.error(str(error))
    pin()
    torch.set_num_threads(THREADS)
    rng = np.random.default_rng(0)
    drawn = [every[i] for i in rng.permutation(len(every))[:512]]
    ids = treebank.vocabulary(drawn)
    trees = [tree._replace(words=treebank.encode(tree, ids)) for tree in drawn]
    speed(trees, len(ids) + 1, rng)
    growth(trees[:128], len(ids) + 1)


if __name__ == "__main__":
    main()
