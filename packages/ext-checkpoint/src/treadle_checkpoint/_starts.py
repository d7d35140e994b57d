"""What the `provenance` plugin recorded of a run, for `treadle diff`. See docs/formats.md."""

import json
from typing import Any

from treadle import ConfigError
from treadle_checkpoint._runs import Run


def provenance(run: Run, iteration: float) -> dict[str, Any]:
    """The code and machine that trained `iteration`, and the changes at resumes on the way."""
    path = run.folder / "provenance.jsonl"
    lines = path.read_bytes().splitlines() if path.is_file() else []
    chain: list[dict[str, Any]] = []  # without the starts that were killed or rewound
    try:
        for start in (json.loads(line) for line in reversed(lines) if line.strip()):
            if start["run"] == run.id and start["iteration"] < iteration:
                chain.append(start)
                iteration = start["iteration"]
        if not chain:
            return {}
        last, git = chain[0], chain[0]["git"] or {}
        facts = {"commit": git.get("commit"), "uncommitted": git.get("diff")}
        changed = (each for each in reversed(chain) if each["changes"])
        facts |= {f"resumed at {x['iteration']}": "; ".join(x["changes"]) for x in changed}
        keys = ("hosts", "hardware", "python", "sources", "packages")
        return facts | {key: last[key] for key in keys}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged ({error!r}): fix or remove it") from None
