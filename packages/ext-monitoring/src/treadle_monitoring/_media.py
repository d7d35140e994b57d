"""Attachments and histograms, as rows hold them. See docs/formats.md."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle import arrays
from treadle_monitoring._keys import Keys

#: By suffix.
IMAGE_TYPES = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "gif": "gif", "svg": "svg+xml"}
TEXT_TYPES = ("txt", "md", "csv", "json")
_BINS, _CHUNK = 64, 1 << 20
_PATH = re.compile(r"media/([\w%-][\w%.-]*)")


def histogram(value: Any) -> dict[str, Any]:
    """Equal bins from the lowest finite element to the highest."""
    flat = arrays.to_host(value).ravel()
    flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
    finite = flat if np.isfinite(flat).all() else flat[np.isfinite(flat)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    # np.histogram refuses a range that is too narrow or too wide for its floats.
    half, counts = high / 2 - low / 2, np.zeros(_BINS, np.int64)
    for start in range(0, finite.size if half else 0, _CHUNK):
        share = (finite[start : start + _CHUNK].astype(np.float64) / 2 - low / 2) / half
        counts += np.bincount(np.minimum(share * _BINS, _BINS - 1).astype(np.intp), minlength=_BINS)
    found = {"histogram": counts.tolist() if half else [finite.size], "range": [low, high]}
    return found | {"nonfinite": flat.size - finite.size} if finite.size < flat.size else found


def is_histogram(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    counts, ends = value.get("histogram"), value.get("range")
    lists = isinstance(counts, list) and isinstance(ends, list) and len(ends) == 2 and counts
    return bool(lists) and all(isinstance(x, int | float) for x in [*counts, *ends])  # type: ignore[misc]


def edges(value: Mapping[str, Any]) -> list[float]:
    (low, high), bins = value["range"], len(value["histogram"])
    return [low * (1 - n / bins) + high * (n / bins) for n in range(bins + 1)]


def attached(value: Any) -> str | None:
    """The name of the file in the media folder that a row's value refers to."""
    path = value.get("media") if isinstance(value, dict) else None
    return match[1] if isinstance(path, str) and (match := _PATH.fullmatch(path)) else None


def suffix_of(path: Path) -> str:
    return path.suffix[1:].lower()


def is_media(value: Any) -> bool:
    return isinstance(value, dict) and bool(attached(value) or is_histogram(value))


def media_in(row: Mapping[str, Any], keys: Keys) -> Iterator[tuple[str, Any]]:
    """The chosen keys that hold an attachment or a histogram."""
    for key, value in row.items():
        if is_media(value) and key in keys:
            yield key, value
