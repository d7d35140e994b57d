"""A view as DOT text."""

import functools
import html
import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence

import graphviz

from treadle import printable
from treadle_graphdump._labels import Label
from treadle_graphdump._options import STYLES, Options
from treadle_graphdump._view import Frame, View

#: In points: a node's height, and the gap between two rows.
NODE_HEIGHT, ROW_GAP = 16, 11

_FONT = {"fontname": "Helvetica", "fontsize": "9"}
# Graphviz reads entities and backslashes in any label, and bars and brackets in a record's.
_IN_TEXT = str.maketrans({"&": "&amp;"} | {c: f"\\{c}" for c in "\\{}|<>"})
_IN_MARKUP = str.maketrans({"\\": "\\\\"} | {c: f"&#{ord(c)};" for c in "{}|"})
_LIGHT = "#52525b"
_GAP = '<TD WIDTH="6"></TD>'
# Written from user to maker and drawn backwards, which dot routes more neatly.
_CARRY = 'style=dashed color="#d9772b" dir=back weight=0'
_FRAMES = {
    "module": {"style": "filled,rounded", "fillcolor": "#8b74d10e", "color": "#b9aee0"},
    "run": {"style": "filled,rounded,bold", "fillcolor": "#d9772b12", "color": "#d9772b"},
}


def _lines(text: str, longest: int) -> list[str]:
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-longest // 2 :]}"
    return [printable(line) for line in text.replace("\r\n", "\n").split("\n")]


def plain(label: Label) -> str:
    """A label in two lines, which is easy for other programs to read."""
    lines = [line for part in label if part for line in _lines(part, 1000)]
    return str(graphviz.nohtml("\\n".join(line.translate(_IN_TEXT) for line in lines)))


def _markup(text: str, longest: int) -> str:
    lines = (html.escape(line).translate(_IN_MARKUP) for line in _lines(text, longest))
    return "<BR/>".join(line or " " for line in lines)


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = (_GAP.join(f'<TD ALIGN="LEFT">{cell}</TD>' for cell in row) for row in rows)
    body = "".join(f"<TR>{row}</TR>" for row in cells)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{body}</TABLE>>'


def styled(label: Label, stacked: bool) -> str:
    """A label with its title in bold. On one line, more rows fit on a screen."""
    # Graphviz sets <B> text on another baseline than the text beside it; a bold face is level.
    parts = [f'<FONT FACE="Helvetica-Bold">{_markup(label.title, 100)}</FONT>'] * bool(label.title)
    if label.detail:
        pieces = label.detail.replace(" → ", " · → ").split(" · ") if stacked else [label.detail]
        parts += (f'<FONT COLOR="{_LIGHT}">{_markup(x, 160)}</FONT>' for x in pieces)
    return _table([[part] for part in parts] if stacked else [parts]) if parts else ""


def source(view: View, options: Options, caption: Sequence[str], *, picture: bool) -> str:
    across = options.rankdir in ("LR", "RL")
    text: Callable[[Label], str] = functools.partial(styled, stacked=across) if picture else plain
    lines = [line for sentence in caption for line in textwrap.wrap(sentence, 110)]
    small = [[f'<FONT COLOR="{_LIGHT}">{_markup(line, 200)}</FONT>'] for line in lines]
    dot = graphviz.Digraph(
        "treadle",
        graph_attr={
            **_FONT,
            "rankdir": options.rankdir,
            "ranksep": f"{ROW_GAP / 72:.3f}",
            "nodesep": "0.2",
            "labeljust": "l",
            "label": _table(small) if picture else plain(Label("\n".join(lines))),
        },
        node_attr={
            **_FONT,
            "shape": "box",
            "height": f"{NODE_HEIGHT / 72:.3f}",
            "margin": "0.08,0.03",
        },
        edge_attr={"color": "#71717a", "arrowsize": "0.5"},
    )
    styles = {
        kind: style | {key: str(value) for key, value in options.styles.get(kind, {}).items()}
        for kind, style in STYLES.items()
    }

    # Quoting is most of the cost of a large graph, and its labels are few: each is quoted once.
    scratch = graphviz.Digraph()

    @functools.cache
    def attributes(kind: str, label: Label) -> str:
        scratch.node("n", **{"label": text(label)} | styles[kind])
        return str(scratch.body.pop().removeprefix("\tn"))

    @functools.cache
    def heading(kind: str, label: Label) -> str:
        title = styled(label, False) if picture else plain(Label("  ".join(label).strip()))
        scratch.attr("graph", label=title, margin="6", **_FRAMES[kind])
        return str(scratch.body.pop())

    numbers = itertools.count()

    def contents(frame: Frame) -> Iterator[str]:
        yield "".join([f"\tn{i}{attributes(*view.shapes[i])}" for i in frame.shapes])
        for inner in frame.frames:
            yield f"\tsubgraph cluster_{next(numbers)} {{\n{heading(inner.kind, inner.label)}"
            yield from contents(inner)
            yield "\t}\n"

    dot.body += contents(view.top)
    longer = _entrances(view) if picture else set()
    dot.body += (f"\tn{a} -> n{b}{' [minlen=2]' * ((a, b) in longer)}\n" for a, b in view.arrows)
    dot.body += (f"\tn{b} -> n{a} [{_CARRY}]\n" for a, b in view.carries)
    return str(dot.source)


def _entrances(view: View) -> set[tuple[int, int]]:
    """Arrows that enter a frame beside its parameters. If longer, they keep the frames in line."""
    homes: dict[int, Frame] = {}
    todo = [view.top]
    while todo:
        frame = todo.pop()
        homes |= dict.fromkeys(frame.shapes, frame)
        todo += frame.frames
    held = ("parameter", "constant")
    fed = {b for a, b in view.arrows if view.shapes[a][0] in held and homes[a] is homes[b]}
    return {(a, b) for a, b in view.arrows if b in fed and homes[a] is not homes[b]}
