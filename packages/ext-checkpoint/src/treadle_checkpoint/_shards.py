"""Writing a sharded checkpoint: each rank's file of parts, and the index that rank 0 makes."""

import itertools
import json
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle import ConfigError, TreadleError, World, arrays, printable
from treadle.arrays import Bits
from treadle.files import staged
from treadle_checkpoint import _format, _tensors, _tree


@dataclass
class Shards:
    """The sharded arrays of one save."""

    #: Each array's entry for the manifest, still without its parts.
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: This rank's parts, by their array's name and their offset.
    parts: dict[tuple[str, tuple[int, ...]], Bits] = field(default_factory=dict)
    #: A checksum of each value of the updater's that is not sharded, so is saved by rank 0 alone.
    copies: dict[str, object] = field(default_factory=dict)
    save: str = ""  # tells this save's files from those of a killed attempt at the same iteration

    def add(self, name: str, value: Any) -> None:
        parts = arrays.to_shards(value)
        array, dtype, engine = parts[0][1]
        shape = (*value.shape, *array.shape[len(value.shape) :])  # a JAX key's bits have an axis
        entry = _format.entry(array.dtype, shape, dtype, engine)
        self.entries[name] = entry | {"layout": arrays.layout(value), "shards": []}
        self.parts |= {(name, offset): bits for offset, bits in parts if bits.array.size}

    def note_numbers(self, tree: Any, name: str) -> None:
        if isinstance(tree, int | float):
            self.copies[name] = repr(tree)
        elif isinstance(tree, Mapping | list | tuple):
            for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
                self.note_numbers(item, f"{name}/{key}")

    def share_out(self, world: World) -> list[str]:
        """Keep only the parts that this rank is to write. Copies go to whoever has least to do.

        It returns the names of the `copies` that are not the same on all ranks.
        """
        sizes = {key: bits.array.nbytes for key, bits in self.parts.items()}
        mine = secrets.token_hex(16), sizes, self.copies
        tokens, held, copies = zip(*world.gather(mine), strict=True)
        holders: dict[Any, list[int]] = {}
        for rank, keys in enumerate(held):
            for key in keys:
                holders.setdefault(key, []).append(rank)
        self.save, loads = tokens[0], [0] * world.size
        for key, ranks in holders.items():
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += held[writer][key]
            if writer != world.rank:
                self.parts.pop(key, None)
        return sorted({name for each in copies for name, _ in each.items() ^ copies[0].items()})

    def write(self, path: Path) -> None:
        tensors, index = {}, []
        for (name, offset), (array, _, _) in self.parts.items():
            stored = _tensors.stored_as(array.dtype, array.shape)
            tensors[_format.part_name(name, offset)] = (*stored, array)
            index.append([name, offset, array.shape, _tensors.crc32(array)])
        with staged(path) as file:
            about = json.dumps({"save": self.save, "parts": index})
            _tensors.write(file, tensors, {_format.SHARD: about})

    def index(
        self, paths: list[Path], patience: Callable[[], float]
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Wait for every rank's file, and return the whole entries and the files' digests."""
        entries: dict[str, Any] = {
            name: entry | {"shards": []} for name, entry in self.entries.items()
        }
        digests = []
        for rank, path in enumerate(paths):
            text = self._awaited(path, patience)
            digests.append(_format.sha256(text))
            for name, offset, shape, crc32 in json.loads(text)["parts"]:
                if name not in entries:
                    raise TreadleError(f"cannot save {name}: rank 0 has no such sharded array")
                part = {"file": rank, "offset": offset, "shape": shape, "crc32": crc32}
                entries[name]["shards"].append(part)
        for name, entry in entries.items():
            if sum(math.prod(part["shape"]) for part in entry["shards"]) != math.prod(
                entry["shape"]
            ):
                raise TreadleError(
                    f"cannot save {name}: the ranks' parts do not make up the whole array. Every "
                    "rank's state_dict must give it, under the same name."
                )
        return entries, digests

    def _awaited(self, path: Path, patience: Callable[[], float]) -> str:
        """The writers meet on the disk, since the ranks' collectives belong to the loop."""
        partial, size, since = path.with_name(f".{path.name}.partial"), 0, time.monotonic()
        for attempt in itertools.count():
            if (text := _about(path)) and json.loads(text)["save"] == self.save:
                break
            now = _size(partial)
            if now != size or patience() == math.inf:
                size, since = now, time.monotonic()
            if time.monotonic() - since >= patience():
                raise TreadleError(
                    f"{path} has not appeared: its rank has failed, or out is not on a file system "
                    "that all ranks share. The run can be resumed from the checkpoint before it."
                )
            time.sleep(min(0.002 * (attempt + 1), 0.2))
        return text


def not_exact(manifest: Mapping[str, Any]) -> str:
    """Why a resume from this checkpoint is not exact, or ""."""
    if not (names := manifest.get("unequal")):
        return ""
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return (
        f"the ranks have different values for {printable(names[0])}{more}, and only rank 0's are "
        "saved. Keep such values in sharded arrays, or make them the same on all ranks."
    )


def save_of(path: Path) -> str | None:
    """Which save wrote this file of parts."""
    return json.loads(text)["save"] if (text := _about(path)) else None


def any_in(state: Mapping[str, Any]) -> bool:
    found: list[Any] = []

    def note(where: _tree.Where, value: Any) -> str:
        found.append(arrays.layout(value))
        return ""

    _tree.encode(state, note)
    return any(found)


def _about(path: Path) -> str:
    try:
        text = _format.metadata(path).get(_format.SHARD, "")
        return text if "save" in json.loads(text) else ""
    except (ConfigError, ValueError):
        return ""


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
