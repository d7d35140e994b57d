"""Checkpoints, in format versions 1 and 2, and files of plain weights. See docs/formats.md."""

import hashlib
import json
import os
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from treadle import ConfigError
from treadle.arrays import Bits
from treadle_checkpoint import _tensors

VERSION = 2
TREE, SHARD = "tree", "treadle.shard"
_MANIFEST, _CHECKSUM = "treadle.manifest", "treadle.sha256"
_FROZEN = "treadle.frozen"
_NUMPY = {code: name for name, code in _tensors.CODES.items()}
_CACHED = 1 << 19  # bytes that are still in the processor's cache when they have been read
_MAX_OPEN = 128  # files of shards
_LAYOUTS = {"torch": "pt", "jax": "flax"}  # Hugging Face's loaders refuse a file that names none
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("run", "plugin", "written"), str),
    **dict.fromkeys(("iteration", "epoch", "ranks"), int),
    **dict.fromkeys(("settings", "versions", "tensors", "frozen"), dict),
    "elapsed": int | float,
}


class Unsound(ConfigError):
    """The file is damaged, or never was a checkpoint."""


class NoManifest(Unsound):
    """The file is of plain weights, and no checkpoint."""


class _File:
    """An open safetensors file. The library checks it, but would take thrice as long to read it."""

    def __init__(self, path: Path) -> None:
        self.metadata, self._raw = metadata(path), path.open("rb")
        weakref.finalize(self, self._raw.close)
        self.tensors = json.loads(self._raw.read(int.from_bytes(self._raw.read(8), "little")))
        self.tensors.pop("__metadata__", None)
        self._start = self._raw.tell()

    def read(self, key: str) -> tuple[NDArray[Any], int]:
        """The tensor, and its CRC-32."""
        entry, checksum = self.tensors[key], 0
        array = np.empty(entry["shape"], _NUMPY[entry["dtype"]])
        flat = array.reshape(-1).view(np.uint8)
        self._raw.seek(self._start + entry["data_offsets"][0])
        for start in range(0, len(flat), _CACHED):
            self._raw.readinto(piece := flat[start : start + _CACHED].data)
            checksum = zlib_ng.crc32(piece, checksum)
        return array, checksum


class Contents:
    """An open checkpoint. A tensor is read, and checked, when it is asked for."""

    def __init__(self, path: Path, manifest: dict[str, Any] | None = None) -> None:
        """With a `manifest`, the file itself is not written yet, and only shards can be read."""
        self.path = path
        #: Arrays that have been read for a trainer, by name.
        self.ready: dict[str, Any] = {}
        self._shards: dict[int, _File] = {}
        self._last: tuple[Any, NDArray[Any]] | None = None
        if manifest is not None:
            self.manifest = manifest
            return
        with _reading(path):
            self._file = _File(path)
            self.manifest = _manifest(path, self._file.metadata)
            whole = {name for name, x in self.manifest["tensors"].items() if "shards" not in x}
            if self._file.tensors.keys() != whole:
                raise Unsound(f"{path} is damaged: its tensors are not those in its manifest")
            self.tree = json.loads(self._stored(TREE, None).tobytes())
        for number in range(len(self.manifest.get("shards", ()))):
            if not os.path.lexists(shard := shard_path(path, number)):
                raise Unsound(f"{path} is incomplete: its shard {shard.name} is missing")

    def bits(self, name: str) -> Bits:
        shape = self.manifest["tensors"][name]["shape"]
        return self.part(name, (0,) * len(shape), shape)

    def later(self, name: str) -> Bits:
        """For `write_weights`: bits that are read only when they are written."""
        entry = self.manifest["tensors"][name]
        dtype = _tensors.parse_dtype(entry["numpy"])
        array: Any = _tensors.Later(tuple(entry["shape"]), dtype, lambda: self.bits(name).array)
        return Bits(array, entry["dtype"], entry["engine"])

    def part(self, name: str, offset: Sequence[int], shape: Sequence[int]) -> Bits:
        """A block of a tensor, in memory of its own. Only the parts that overlap it are read."""
        entry, box = self.manifest["tensors"][name], [list(offset), list(shape)]
        # Not done on opening: a type that a library adds is unknown until that is imported.
        dtype, block = _tensors.parse_dtype(entry["numpy"]), None
        for part in entry.get("shards", [None]):
            start, size = (
                (part["offset"], part["shape"]) if part else ([0] * len(shape), entry["shape"])
            )
            if [start, size] == box:
                block = _viewed(self._stored(name, part), size, dtype)
                break
            low = np.maximum(start, offset)
            high = np.minimum(np.add(start, size), np.add(offset, shape))
            if (low < high).all():
                if self._last is None or self._last[0] != (name, part):  # devices ask in turn
                    self._last = None
                    self._last = (name, part), _viewed(self._stored(name, part), size, dtype)
                block = np.empty(shape, dtype) if block is None else block
                source = self._last[1][tuple(map(slice, low - start, high - start))]
                block[tuple(map(slice, low - offset, high - offset))] = source
        block = np.empty(shape, dtype) if block is None else block
        return Bits(block, entry["dtype"], entry["engine"])

    def check(self, name: str) -> None:
        for part in self.manifest["tensors"][name].get("shards", [None]):
            self._stored(name, part)

    def shard(self, number: int) -> _File:
        if number not in self._shards:
            if len(self._shards) == _MAX_OPEN:
                self._shards.popitem()
            with _reading(path := shard_path(self.path, number)):
                file = _File(path)
                if sha256(file.metadata.get(SHARD, "")) != self.manifest["shards"][number]:
                    raise Unsound(f"{path} is damaged, or was written by another save")
            self._shards[number] = file
        return self._shards[number]

    def _stored(self, name: str, part: Mapping[str, Any] | None) -> NDArray[Any]:
        entry, path, key = self.manifest["tensors"][name], self.path, name
        code, shape = entry["stored"]
        if part:
            path, key = shard_path(path, part["file"]), part_name(name, part["offset"])
            shape = [*part["shape"], *shape[len(part["shape"]) :]]
        file = self.shard(part["file"]) if part else self._file
        with _reading(path):
            if [file.tensors[key]["dtype"], file.tensors[key]["shape"]] != [code, shape]:
                raise Unsound(f"{path} is damaged: {name} has the wrong type or shape")
            stored, checksum = file.read(key)
            if checksum != (part or entry)["crc32"]:
                raise Unsound(f"{path} is damaged: {name} does not match its checksum")
        return stored


def shard_path(path: Path, number: int) -> Path:
    return path.with_suffix(f".shard-{number}.safetensors")


def part_name(name: str, offset: Sequence[int]) -> str:
    return f"{name}@{','.join(map(str, offset))}"


def entry(numpy: np.dtype[Any], shape: tuple[int, ...], dtype: str, engine: str) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "shape": list(shape),
        "engine": engine,
        "numpy": _tensors.describe_dtype(numpy),
        "stored": _tensors.stored_as(numpy, shape),
    }


def write(
    file: IO[bytes], manifest: Mapping[str, Any], tree: Any, tensors: Mapping[str, Bits]
) -> None:
    """If the checkpoint has "shards", the manifest has the entries of the tensors in those."""
    text = json.dumps(tree, separators=(",", ":"), allow_nan=False).encode()
    tensors = {TREE: Bits(np.frombuffer(text, np.uint8), "uint8", ""), **tensors}
    index = {
        name: entry(array.dtype, array.shape, dtype, engine) | {"crc32": _tensors.crc32(array)}
        for name, (array, dtype, engine) in tensors.items()
    }
    version = 2 if "shards" in manifest else 1  # so that older releases read all that they can
    index |= manifest["tensors"] if "shards" in manifest else {}
    whole = json.dumps({"format": version, **manifest, "tensors": index}, allow_nan=False)
    _tensors.write(
        file,
        {name: (*_tensors.stored_as(a.dtype, a.shape), a) for name, (a, _, _) in tensors.items()},
        {_MANIFEST: whole, _CHECKSUM: sha256(whole)},
    )


def read_manifest(path: Path) -> dict[str, Any]:
    with _reading(path):
        return _manifest(path, metadata(path))


def metadata(path: Path) -> dict[str, str]:
    with _reading(path):
        return _open(path).metadata() or {}


def read(path: Path) -> Contents:
    """A checkpoint that has been found sound. Only one tensor is in memory at a time."""
    contents = Contents(path)
    for number in range(len(contents.manifest.get("shards", ()))):
        contents.shard(number)
    for name in contents.manifest["tensors"]:
        contents.check(name)
    return contents


def verify(path: Path) -> None:
    """Raise unless the checkpoint is sound."""
    read(path)


def write_weights(
    file: IO[bytes],
    weights: Mapping[str, Bits],
    manifest: Mapping[str, Any],
    left_out: Mapping[str, str] | None = None,
) -> None:
    """Tied weights are written under each of their names, which is what a strict load wants.

    `left_out` has the digests of the frozen weights that are not among them, by key.
    """
    tensors = {}
    for name, bits in weights.items():
        code, shape = _tensors.stored_as(bits.array.dtype, bits.array.shape)
        if plain := _tensors.plain_code(bits):
            code, shape = plain, list(bits.array.shape)
        tensors[name] = code, shape, bits.array
    about = {f"treadle.{field}": str(manifest[field]) for field in ("run", "iteration")}
    engines = {bits.engine for bits in weights.values()}
    about["format"] = next((code for name, code in _LAYOUTS.items() if name in engines), "np")
    _tensors.write(file, tensors, about | ({_FROZEN: json.dumps(left_out)} if left_out else {}))


def left_out_of(path: Path) -> dict[str, str]:
    """The digests of the frozen weights that a file of plain weights lacks, by key."""
    with _reading(path):
        digests = dict(json.loads(metadata(path).get(_FROZEN, "{}")))
    return {key: str(digest) for key, digest in digests.items()}


def read_weights(path: Path, engine: str) -> dict[str, Bits]:
    """The tensors of any safetensors file, as that engine's."""
    names = {code: name for name, code in (_tensors.CODES | _tensors.OTHER_CODES).items()}
    weights, file = {}, _open(path)  # which checks the header
    # Mapped, so that a rank reads only its own part of a model that does not fit its memory.
    data = np.asarray(np.memmap(path, mode="c"))
    at = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for key in file.offset_keys():
        code, shape = (tensor := file.get_slice(key)).get_dtype(), tensor.get_shape()
        if (dtype := names.get(code)) is None:
            raise ConfigError(f"{path}: {key} has the type {code}, which is not read")
        host = "uint16" if dtype == "bfloat16" else "uint8" if "float8" in dtype else dtype
        if host != dtype and not engine:
            raise ConfigError(f"{path}: {key} is {dtype}, which NumPy lacks: convert the file")
        array = np.ndarray(shape, host, data, at)
        weights[key], at = Bits(np.require(array, None, "A"), dtype, engine), at + array.nbytes
    return weights


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as raw, NpzFile(raw, allow_pickle=False) as file:
            return {name: np.asarray(value) for name, value in file.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"cannot read {path} as an .npz file of arrays: {error}") from error


def _open(path: Path) -> Any:
    """The file is closed when nothing refers to this any more."""
    path.open("rb").close()  # the library's own error doesn't give the cause
    if path.suffix == ".npz":
        raise _only_weights(path)
    return safetensors.safe_open(path, "numpy", backend="pread")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # it may be sound, so it must not be passed over
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from error
    except ConfigError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise Unsound(f"{path} is cut short, damaged or not a checkpoint ({error})") from error


def _manifest(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _MANIFEST not in metadata and _CHECKSUM not in metadata:
        raise _only_weights(path)
    # The checksum comes first, or a changed byte could pass for a newer version.
    if sha256(metadata.get(_MANIFEST, "")) != metadata.get(_CHECKSUM):
        raise Unsound(f"{path} is damaged: its manifest does not match its checksum")
    manifest: dict[str, Any] = json.loads(metadata[_MANIFEST])
    if manifest["format"] > VERSION:
        raise ConfigError(
            f"{path} has format version {manifest['format']}, and this treadle-checkpoint reads "
            f"up to version {VERSION}: upgrade it"
        )
    for field, kind in _FIELDS.items():
        if not isinstance(manifest.get(field), kind):
            raise Unsound(f"{path} is damaged: its manifest lacks {field!r}")
    return manifest


def _only_weights(path: Path) -> NoManifest:
    return NoManifest(f"{path} is not a checkpoint, but plain weights: init_from takes those")


def _viewed(stored: NDArray[Any], shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    return stored if list(stored.shape) == shape else np.ndarray(shape, dtype, stored)


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
