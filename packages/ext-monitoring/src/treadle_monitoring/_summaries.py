"""Attachments and histograms as the fields of TensorBoard's `Summary.Value`."""

import struct
from pathlib import Path
from typing import Any

from treadle_monitoring._media import IMAGE_TYPES, TEXT_TYPES, attached, edges, suffix_of

_STRING = 7  # DT_STRING


def summary_of(value: Any, out: Path) -> dict[str, Any] | None:
    """None for a file that is gone, or of a kind that TensorBoard does not show."""
    if (name := attached(value)) is None:
        counts, (low, high) = value["histogram"], value["range"]
        buckets = {"bucket_limit": edges(value)[1:], "bucket": counts}
        return {"histo": {"min": low, "max": high, "num": sum(counts), **buckets}}
    suffix = suffix_of(path := out / "media" / name)
    if suffix not in (*IMAGE_TYPES, *TEXT_TYPES) or not path.is_file():
        return None
    if suffix in IMAGE_TYPES:
        content = path.read_bytes()
        png = suffix == "png" and len(content) >= 24
        width, height = struct.unpack_from(">ii", content, 16) if png else (0, 0)
        return {"image": {"encoded_image_string": content, "width": width, "height": height}}
    text = path.read_text("utf-8", "replace")
    if suffix != "md":  # TensorBoard reads Markdown, in which an indented block stays as it is
        text = "\n".join(f"    {line}" for line in text.split("\n"))
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": _STRING, "string_val": [text.encode()]},
    }
