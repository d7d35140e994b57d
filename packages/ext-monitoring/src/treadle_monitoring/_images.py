"""Arrays, images and figures as PNG files."""

import io
import math
import sys
from typing import Any

import numpy as np

from treadle import ConfigError, arrays
from treadle_monitoring._aggregations import Array
from treadle_monitoring._moments import is_real

_CHANNELS = (1, 3, 4)
_NOT_FINITE, _GAP = (255, 0, 255, 255), 128  # magenta; grey


def to_png(key: str, value: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    if hasattr(figure := getattr(value, "figure", value), "savefig"):
        figure.savefig(file, format="png")
        if getattr(figure.canvas, "manager", None):  # pyplot would keep it for ever
            sys.modules["matplotlib.pyplot"].close(figure)
    elif isinstance(value, Image.Image):
        plain = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        if not plain and len(value.getbands()) == 1:  # floats, or integers of more than 8 bits
            return to_png(key, np.asarray(value))
        (value if plain else value.convert("RGB")).save(file, "PNG")
    elif arrays.is_array(value) and is_real(value):
        Image.fromarray(_pixels(key, arrays.to_host(value))).save(file, "PNG")
    else:
        raise ConfigError(
            f"cannot show {key!r}: give a string, an array of pixels, a Pillow image or a "
            f"Matplotlib figure, not this {type(value).__name__}"
        )
    return file.getvalue()


def _pixels(key: str, array: Array) -> Array:
    batch = array[None, ..., None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    if batch.ndim == 4 and batch.shape[3] not in _CHANNELS:
        batch = batch.transpose(0, 2, 3, 1)
    if batch.ndim != 4 or batch.shape[3] not in _CHANNELS or not batch.size:
        raise ConfigError(
            f"cannot show {key!r} of shape {array.shape}: an image is H×W, or has 1, 3 or 4 "
            "channels first or last. A batch of images is N×C×H×W or N×H×W×C."
        )
    grid = _grid(_bytes(batch))
    return grid[..., 0] if grid.shape[2] == 1 else grid


def _bytes(batch: Array) -> Array:
    """Floats in 0..1 and integers in 0..255 keep their brightness. Others are stretched to fit."""
    values, finite = batch.astype(np.float64), np.isfinite(batch)
    low, high = 0.0, 255.0 if batch.dtype.kind in "iu" else 1.0
    if (seen := values[finite]).size and not low <= seen.min() <= seen.max() <= high:
        low, high = seen.min(), seen.max()
    share = (np.where(finite, values, low) / 2 - low / 2) / (high / 2 - low / 2 or 1)  # no overflow
    pixels = np.rint(255 * share).astype(np.uint8)
    if not finite.all():
        pixels = pixels.repeat(3, 3) if pixels.shape[3] == 1 else pixels
        pixels[~finite.all(3)] = _NOT_FINITE[: pixels.shape[3]]
    return pixels


def _grid(batch: Array) -> Array:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    room = ((0, rows * columns - count), (0, 1), (0, 1), (0, 0))
    tiles = np.pad(batch, room, constant_values=_GAP)
    tiles = tiles.reshape(rows, columns, height + 1, width + 1, channels).swapaxes(1, 2)
    return tiles.reshape(rows * (height + 1), -1, channels)[:-1, :-1]
