"""A wiring as a listing, and in the DOT language."""

import html
import json
from collections.abc import Iterator
from typing import Any

from treadle import ConfigError, printable
from treadle_dag import _nests
from treadle_dag._wiring import Wiring

_ENDS = {
    "input": 'fillcolor="#ccf2d6" color="#2f9e55"',
    "output": 'fillcolor="#fdd8d8" color="#d64545"',
}


def _places(nest: Any, path: str) -> Iterator[tuple[int, str]]:
    if not _nests.is_nest(nest):
        yield nest, path
        return
    for key, part in _nests.entries(nest):
        yield from _places(part, f"{path}[{key!r}]")


def listing(title: str, wiring: Wiring) -> str:
    """One line a node, in running order; if there is none yet, as mentioned, with the reason."""
    try:
        order, fault = [step.place for step in wiring.steps()], []
    except ConfigError as error:
        order, fault = list(range(len(wiring.nodes))), [f"cannot run: {error}"]
    nodes = wiring.nodes
    takes = [[nodes[source].name for source in node.sources] for node in nodes]
    gives: list[list[str]] = [[] for _ in nodes]
    for ends, nest, end in ((takes, wiring.inputs, "input"), (gives, wiring.outputs, "output")):
        for index, path in _places(nest, end):
            ends[index].append(printable(path))
    width = max((len(str(node)) for node in nodes), default=0)
    lines = [
        f"{nodes[i]!s:{min(width, 40)}}  <- {', '.join(takes[i]) or 'nothing'}"
        + (f"  -> {', '.join(gives[i])}" if gives[i] else "")
        for i in order
    ]
    return "\n  ".join([f"{title}(", *lines, *fault]) + "\n)"


def _quoted(*texts: str) -> str:
    lines = (printable(line) for text in texts if text for line in text[:1000].split("\n"))
    # Graphviz reads entities in any label, and JSON's escapes of quotes, backslashes and newlines.
    return json.dumps(html.escape("\n".join(lines), quote=False), ensure_ascii=False)


def dot(wiring: Wiring) -> str:
    lines = [
        "digraph dag {",
        "graph [fontname=Helvetica fontsize=10 ranksep=0.3 labeljust=l style=rounded color=gray60]",
        'node [fontname=Helvetica fontsize=10 shape=box height=0.3 style="filled,rounded"]',
        'edge [fontname=Helvetica fontsize=10 arrowsize=0.6 color="#71717a"]',
    ]
    edges: list[str] = []
    placed: set[int] = set()

    def place(index: int, role: str, colours: str) -> None:
        node = wiring.nodes[index]
        label = _quoted(node.label, f"{node.name}: {node.kind}", role)
        lines.append(f"n{index} [label={label} {colours}]")
        placed.add(index)

    def nest(part: Any, end: str, path: str, name: str) -> None:
        if _nests.is_nest(part):
            lines.append(f"subgraph cluster_{name} {{ label={_quoted(path)}")
            for number, (key, inner) in enumerate(_nests.entries(part), 1):
                nest(inner, end, f"{path}[{key!r}]", f"{name}_{number}")
            lines.append("}")
        elif part in placed:  # a node can sit in one cluster only, so this one gets a stand-in
            lines.append(f"{name} [label={_quoted(path)} {_ENDS[end]}]")
            edges.append(f"n{part} -> {name} [style=dashed]")
        else:
            place(part, path, _ENDS[end])

    for end, part in (("input", wiring.inputs), ("output", wiring.outputs)):
        if part != ():
            nest(part, end, end, end)
    for index, node in enumerate(wiring.nodes):
        if index not in placed:
            fill, line = ("#e9e3fb", "#8b74d1") if node.is_module else ("#dbeafe", "#6b9bd8")
            place(index, "", f'fillcolor="{fill}" color="{line}"')
        for number, source in enumerate(node.sources, 1):
            edges.append(f"n{source} -> n{index}" + f" [label={number}]" * (len(node.sources) > 1))
    return "\n".join([*lines, *edges, "}\n"])
