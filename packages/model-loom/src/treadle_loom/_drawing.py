"""A schedule as DOT text."""

import html
import json
from collections import Counter
from collections.abc import Iterator

import numpy as np

from treadle import printable
from treadle_loom._nodes import Nodes
from treadle_loom._plan import Batch, group
from treadle_loom._types import Array

_FILLS = ("#cfe3f7", "#fde2bf", "#d3eccd", "#f6d0d4", "#e2d6f0", "#f7f0b9", "#c9ece9", "#e8d9c9")
_SOURCE_FILL = "#eeeeee"
_HEAD = (
    "digraph schedule {",
    'graph [rankdir=BT, newrank=true, fontname="Helvetica", fontsize=11, ranksep=0.35];',
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", '
    "fillcolor=white, width=0.4, height=0.3];",
    'edge [fontname="Helvetica", fontsize=9, color="#555555", arrowsize=0.6];',
)


def to_dot(nodes: Nodes, max_nodes: int) -> str:
    batches, members = group(nodes, nodes.value_edges())
    groups = [(batch, members[batch.kind][batch.start : batch.stop]) for batch in batches]
    count = sum(len(own) for _, own in groups)
    calls = sum(len(own) for batch, own in groups if batch.depth)
    notes = [f"{calls} calls run as {sum(batch.depth > 0 for batch in batches)}"]
    if unneeded := np.count_nonzero(nodes.depths) - calls:
        notes.append(f"{unneeded} that no output needs are not run")
    if count <= max_nodes:
        body = _each_node(nodes, groups)
    else:
        body = _each_batch(nodes, groups[:max_nodes])
        notes += ["a box is a batched call", "an arrow counts its values from the depth before"]
        if len(groups) > max_nodes:
            notes.append(f"the deepest {len(groups) - max_nodes} boxes are left out")
    return "\n".join([*_HEAD, *body, f"label={_quoted(*notes)};", "}", ""])


def _quoted(*lines: str) -> str:
    short = (line if len(line) <= 80 else f"{line[:79]}…" for line in map(printable, lines))
    # Graphviz reads entities in any label, and JSON's escapes of quotes, backslashes and newlines.
    return json.dumps(html.escape("\n".join(short), quote=False), ensure_ascii=False)


def _caption(nodes: Nodes, batch: Batch) -> tuple[str, str]:
    """A batch's label and colour."""
    signature = nodes.signature
    role, name, _, outputs = signature.kinds[batch.kind]
    detail = f"depth {batch.depth}" if role == "op" else str(signature.types[outputs[0]])
    label = _quoted(f"{name} × {batch.stop - batch.start}", detail)
    if role != "op":
        return label, _SOURCE_FILL
    return label, _FILLS[(batch.kind - min(signature.numbers["op"].values())) % len(_FILLS)]


def _node_labels(nodes: Nodes, kind: int, own: Array) -> list[str]:
    role, name, _, _ = nodes.signature.kinds[kind]
    if role == "batch input":
        return [f"row {row}" for row in nodes.rows_of(own)]
    if role == "constant":
        return [str(value) if value.size <= 3 else "[…]" for value in nodes.constants_of(kind, own)]
    return [name] * len(own)


def _each_node(nodes: Nodes, groups: list[tuple[Batch, Array]]) -> Iterator[str]:
    makers, argument_edges = nodes.makers(), nodes.argument_edges()
    outputs = set(makers[np.concatenate(nodes.outputs)].tolist())
    for number, (batch, own) in enumerate(groups):
        label, fill = _caption(nodes, batch)
        yield f"subgraph cluster_{number} {{"
        yield f'label={label}; labeljust=l; labelloc=b; style="rounded,filled"; color="{fill}";'
        for node, text in zip(own.tolist(), _node_labels(nodes, batch.kind, own), strict=True):
            ring = ", peripheries=2" if node in outputs else ""
            yield f"n{node} [label={_quoted(text)}{ring}];"
        yield "}"
        for node in own.tolist():
            values = nodes.arguments[argument_edges[node] : argument_edges[node + 1]]
            positions: dict[int, list[str]] = {}
            for i, maker in enumerate(makers[values].tolist()):
                positions.setdefault(maker, []).append(str(i))
            for maker, taken in positions.items():
                text = f" {','.join(taken)}" if len(values) > 1 else ""
                span = batch.depth - nodes.depths[maker]  # keeps each depth on one line
                yield f"n{maker} -> n{node} [label={_quoted(text)}, minlen={span}];"


def _each_batch(nodes: Nodes, groups: list[tuple[Batch, Array]]) -> Iterator[str]:
    makers, argument_edges = nodes.makers(), nodes.argument_edges()
    box_of = np.empty(len(nodes.kinds), np.int64)
    for number, (batch, own) in enumerate(groups):
        box_of[own] = number
        label, fill = _caption(nodes, batch)
        yield f'b{number} [label={label}, fillcolor="{fill}"];'
        arity = nodes.signature.input_counts[batch.kind]
        values = nodes.arguments[argument_edges[own][:, None] + np.arange(arity)]
        sources = makers[values]
        sources = sources[nodes.depths[sources] == batch.depth - 1]  # longer arrows make a tangle
        for source, rows in sorted(Counter(box_of[sources].tolist()).items()):
            yield f'b{source} -> b{number} [label=" {rows}"];'
