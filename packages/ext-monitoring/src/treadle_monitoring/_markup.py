"""The pieces that the report's sections share."""

from collections.abc import Iterable, Sequence
from html import escape

from treadle import printable
from treadle_monitoring._runs import Run


def text(value: object) -> str:
    return escape(printable(value))


def table(header: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in header)
    return f'<div class="scroll"><table><tr>{head}</tr>{"".join(rows)}</table></div>'


def row(cells: Iterable[str], differs: bool = False) -> str:
    opening = '<tr class="differs">' if differs else "<tr>"
    return opening + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def badge(number: int, run: Run) -> str:
    return f'<span class="dot c{number % 8}"></span>{text(run.name)}'
