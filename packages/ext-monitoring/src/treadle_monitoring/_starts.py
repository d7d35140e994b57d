"""The report's section on what `provenance` recorded. See docs/formats.md."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from treadle import ConfigError
from treadle_monitoring._markup import badge, folded, row, table, text
from treadle_monitoring._runs import Run

_MAX_DIFF, _OPEN_STARTS = 100_000, 12  # characters; lines of the table


def _starts(run: Run) -> Iterator[dict[str, Any]]:
    path = run.folder / "provenance.jsonl"
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        if line.strip() and (start := json.loads(line))["run"] == run.id:
            yield start


def provenance(runs: Sequence[Run]) -> str:
    """A line for each start, and then each distinct diff and list of packages once."""
    lines: list[str] = []
    details: dict[str, str] = {}  # the title of each content
    for number, run in enumerate(runs):
        try:
            for start in _starts(run):
                cells = [badge(number, run)] * (len(runs) > 1) + _cells(start, run.folder, details)
                lines.append(row(cells, differs=bool(start["changes"])))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            path = run.folder / "provenance.jsonl"
            raise ConfigError(f"{path} is damaged ({error!r}): fix or remove it") from None
    header = [*["run"] * (len(runs) > 1), "start", "command", "machine", "code", "changes"]
    starts = table(header, lines)
    starts = folded(f"{len(lines)} starts", starts) if len(lines) > _OPEN_STARTS else starts
    shown = (folded(title, f"<pre>{escape(content)}</pre>") for content, title in details.items())
    return starts * bool(lines) + "".join(shown)


def _cells(start: dict[str, Any], folder: Path, details: dict[str, str]) -> list[str]:
    def titled(kind: str, content: str) -> str:
        number = 1 + sum(title.startswith(kind) for title in details.values())
        return details.setdefault(content, f"{kind} {number}")

    git, machine = start["git"], start["hardware"]
    code = [f"commit {text((git['commit'] or 'none')[:10])}" if git else "not in git"]
    if git and git["diff"] and re.fullmatch(r"provenance/\w+\.diff", git["diff"]):
        path = folder / git["diff"]
        diff = path.read_text("utf-8", "replace") if path.is_file() else f"{path.name} is missing."
        more = f"\nMore in {git['diff']}." * (len(diff) > _MAX_DIFF)
        code[0] += f" + {titled('diff', diff[:_MAX_DIFF] + more)}"
    versions = "\n".join(f"{name} {version}" for name, version in start["packages"].items())
    code.append(f"Python {text(start['python'])}, {titled('package list', versions)}")
    parts = [f"{machine['cpu']}, {machine['cores']} cores", *machine["accelerators"]]
    return [
        f"iteration {start['iteration']:,}<br><small>{text(start['time'])}</small>",
        f"<code>{text(shlex.join(start['command']))}</code>",
        f"{text(', '.join(start['hosts']))}<br><small>{text('; '.join(parts))}</small>",
        "<br>".join(code),
        "<br>".join(map(text, start["changes"])),
    ]
