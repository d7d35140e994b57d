"""Values and durations as short text."""

import sys
from contextlib import suppress
from typing import Any, TextIO

from treadle import printable
from treadle_monitoring._media import attached, is_histogram


def short(value: Any, digits: int = 4) -> str:
    if isinstance(value, float):
        if 10**digits <= abs(value) < 1e7:  # shorter than with an exponent
            return f"{value:.0f}"
        return f"{value:#.{digits}g}".rstrip(".")
    if isinstance(value, list):
        items = [short(item, digits) for item in value[:8]] + ["..."] * (len(value) > 8)
        return f"[{', '.join(items)}]"
    if is_histogram(value):
        return " to ".join(short(end, digits) for end in value["range"])
    return printable(attached(value) or value)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def is_terminal(stream: TextIO | None) -> bool:
    # While a progress bar is drawn, the standard streams are rich's stand-ins.
    stream = getattr(stream, "rich_proxied_file", stream)
    return stream is not None and stream.isatty()


def say(*lines: str) -> None:
    """Print, with escapes for what the stream's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):  # a stand-in for the stream, such as a user's tee, may fail
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
