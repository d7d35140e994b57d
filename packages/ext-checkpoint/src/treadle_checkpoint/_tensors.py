"""Arrays in a safetensors file.

The library reads the files. They are written here, as its writer needs every array contiguous at
once, makes a private temporary file that a kill leaves behind, and has no place for an fsync.
"""

import ast
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from treadle import TreadleError
from treadle.arrays import Bits

#: safetensors' names for the types that NumPy has too, and for those that only frameworks have.
CODES = {"bool": "BOOL"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
OTHER_CODES = {
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_CHUNK = 1 << 22
MAX_HEADER = 100_000_000  # bytes: the library reads no file with more


@dataclass
class Later:
    """Stands for an array in `write`, which then holds only one at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def describe_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.isbuiltin == 2:  # one that a library has added, such as bfloat16
        return dtype.name
    return str(np.lib.format.dtype_to_descr(dtype))


def parse_dtype(text: str) -> np.dtype[Any]:
    description: Any = ast.literal_eval(text) if text.startswith("[") else text
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of Python objects")
    return dtype


def chunks(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """An array's bytes in C order, with no large copy."""
    if array.nbytes == 0:
        return
    if array.flags.c_contiguous or array.nbytes <= _CHUNK:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from chunks(array[0, ...])
    else:
        yield from chunks(array[: len(array) // 2])
        yield from chunks(array[len(array) // 2 :])


def crc32(array: NDArray[Any]) -> int:
    """The same number as zlib's, which would take as long as reading the file."""
    checksum = 0
    for chunk in chunks(array):
        checksum = zlib_ng.crc32(chunk.data, checksum)
    return checksum


def stored_as(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, list[int]]:
    """The type and shape in a checkpoint's header: ones that NumPy alone can read, or bytes."""
    if (code := CODES.get(dtype.name)) and dtype.isnative:
        return code, list(shape)
    return "U8", [*shape, dtype.itemsize]


def plain_code(bits: Bits) -> str | None:
    """The type under which a framework expects to find this array, if safetensors has it."""
    # Numbers held as another type's bits would load as other numbers. A JAX key is only bits.
    numbers = bits.dtype.startswith(("float", "bfloat", "int", "uint", "complex"))
    code = (CODES | OTHER_CODES).get(bits.dtype if numbers else bits.array.dtype.name)
    return code if bits.array.dtype.isnative else None


def write(
    file: IO[bytes],
    tensors: Mapping[str, tuple[str, list[int], NDArray[Any]]],
    metadata: Mapping[str, str],
) -> None:
    """Write tensors, each given as its type's code, its shape and its content."""
    header: dict[str, Any] = {"__metadata__": metadata}
    # Wide types go first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda n: 0 if tensors[n][0] == "U8" else -tensors[n][2].itemsize)
    end = 0
    for name in names:
        code, shape, array = tensors[name]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise TreadleError(
            f"cannot save {len(tensors):,} arrays: their names and shapes take {len(text):,} "
            f"bytes, and a safetensors file has room for {MAX_HEADER:,}. Join small arrays in "
            "state_dict. The run can be resumed from the checkpoint before this one."
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        content: Any = tensors[name][2]
        content = content.read() if isinstance(content, Later) else content
        file.writelines(chunk.data for chunk in chunks(content))
