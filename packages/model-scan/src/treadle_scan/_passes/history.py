"""Hold on only to the steps' values that the backward loop will read.

Without this pass every value of every step is held, as a tape would hold it.
"""

from __future__ import annotations

from .._ir import VIEWS, Loop, Varies


def run(loop: Loop) -> list[str]:
    loop.whole_history = False
    changing = (Varies.WITH_SEQUENCES, Varies.WITH_STATE)
    computed = {
        node
        for node in loop.nodes()
        if node.varies in changing and node.op not in VIEWS and (node.args or node.op == "state")
    }
    dropped = len(computed.difference(loop.kept))
    return [f"values not kept: {dropped} of {len(computed)}"] if dropped else []
