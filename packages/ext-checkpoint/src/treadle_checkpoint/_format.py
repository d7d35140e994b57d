"""The checkpoint file, format version 1, and the file of plain weights. See docs/formats.md."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from treadle import ConfigError
from treadle.arrays import Bits
from treadle_checkpoint import _tensors

VERSION = 1
TREE = "tree"
_MANIFEST, _CHECKSUM = "treadle.manifest", "treadle.sha256"
_FROZEN = "treadle.frozen"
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


@dataclass(frozen=True)
class Contents:
    """A checkpoint, read whole and found sound."""

    path: Path
    manifest: dict[str, Any]
    tree: Any
    stored: dict[str, NDArray[Any]]

    def bits(self, name: str) -> Bits:
        # Not done on reading: a type that a library adds is unknown until that is imported.
        entry, array = self.manifest["tensors"][name], self.stored[name]
        if list(array.shape) != entry["shape"]:
            array = np.ndarray(entry["shape"], _tensors.parse_dtype(entry["numpy"]), array)
        return Bits(array, entry["dtype"], entry["engine"])


def write(
    file: IO[bytes], manifest: Mapping[str, Any], tree: Any, tensors: Mapping[str, Bits]
) -> None:
    text = json.dumps(tree, separators=(",", ":"), allow_nan=False).encode()
    tensors = {TREE: Bits(np.frombuffer(text, np.uint8), "uint8", ""), **tensors}
    index = {
        name: {
            "dtype": dtype,
            "shape": array.shape,
            "engine": engine,
            "numpy": _tensors.describe_dtype(array.dtype),
            "stored": _tensors.stored_as(array.dtype, array.shape),
            "crc32": _crc32(array),
        }
        for name, (array, dtype, engine) in tensors.items()
    }
    whole = json.dumps({"format": VERSION, **manifest, "tensors": index}, allow_nan=False)
    _tensors.write(
        file,
        {name: (*_tensors.stored_as(a.dtype, a.shape), a) for name, (a, _, _) in tensors.items()},
        {_MANIFEST: whole, _CHECKSUM: _sha256(whole)},
    )


def read_manifest(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        return _manifest(path, file)


def read_tree(path: Path) -> Any:
    """The state's tree alone, of a file that `verify` has passed."""
    with _opened(path) as file:
        return json.loads(file.get_tensor(TREE).tobytes())


def verify(path: Path) -> None:
    """Raise unless the file is sound. Only one tensor is in memory at a time."""
    with _opened(path) as file:
        for _ in _checked_tensors(path, file, _manifest(path, file)):
            pass


def read(path: Path) -> Contents:
    with _opened(path) as file:
        manifest = _manifest(path, file)
        tensors = dict(_checked_tensors(path, file, manifest))
        return Contents(path, manifest, json.loads(tensors.pop(TREE).tobytes()), tensors)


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
    with _opened(path) as file:
        digests = dict(json.loads((file.metadata() or {}).get(_FROZEN, "{}")))
    return {key: str(digest) for key, digest in digests.items()}


def read_weights(path: Path, engine: str) -> dict[str, Bits]:
    """The tensors of any safetensors file, as that engine's."""
    names = {code: name for name, code in (_tensors.CODES | _tensors.OTHER_CODES).items()}
    weights = {}
    for key, tensor in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if (dtype := names.get(tensor["dtype"])) is None:
            raise ConfigError(f"{path}: {key} has the type {tensor['dtype']}, which is not read")
        host = "uint16" if dtype == "bfloat16" else "uint8" if "float8" in dtype else dtype
        if host != dtype and not engine:
            raise ConfigError(f"{path}: {key} is {dtype}, which NumPy lacks: convert the file")
        array = np.frombuffer(tensor["data"], host).reshape(tensor["shape"])
        weights[key] = Bits(array, dtype, engine)
    return weights


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as raw, NpzFile(raw, allow_pickle=False) as file:
            return {name: np.asarray(value) for name, value in file.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"cannot read {path} as an .npz file of arrays: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        path.open("rb").close()  # the library's own error doesn't give the cause
        if path.suffix == ".npz":
            raise _only_weights(path)
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except OSError as error:  # it may be sound, so it must not be passed over
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from error
    except ConfigError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise Unsound(f"{path} is cut short, damaged or not a checkpoint ({error})") from error


def _manifest(path: Path, file: Any) -> dict[str, Any]:
    metadata = file.metadata() or {}
    if _MANIFEST not in metadata and _CHECKSUM not in metadata:
        raise _only_weights(path)
    # The checksum comes first, or a changed byte could pass for a newer version.
    if _sha256(metadata.get(_MANIFEST, "")) != metadata.get(_CHECKSUM):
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


def _checked_tensors(path: Path, file: Any, manifest: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if set(file.keys()) != manifest["tensors"].keys():
        raise Unsound(f"{path} is damaged: its tensors are not those that its manifest lists")
    for name, entry in manifest["tensors"].items():
        found = file.get_slice(name)
        if [found.get_dtype(), found.get_shape()] != entry["stored"]:
            raise Unsound(f"{path} is damaged: {name} has the wrong type or shape")
        stored = file.get_tensor(name)
        if _crc32(stored) != entry["crc32"]:
            raise Unsound(f"{path} is damaged: {name} does not match its checksum")
        yield name, stored


def _crc32(array: NDArray[Any]) -> int:
    checksum = 0
    for chunk in _tensors.chunks(array):
        checksum = zlib.crc32(chunk.data, checksum)
    return checksum


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
