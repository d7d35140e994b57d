"""A trainer's state at one moment, ready to be written while training goes on."""

import hashlib
import json
import platform
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import treadle
from treadle import ConfigError, Trainer, arrays
from treadle.arrays import Bits
from treadle_checkpoint import _tensors, _tree
from treadle_checkpoint._buffers import Buffers
from treadle_checkpoint._shards import Shards

MODEL = ("updater", "model")


@dataclass
class Snapshot:
    manifest: dict[str, Any]
    log_size: int
    tree: Any = None
    tensors: dict[str, Bits] = field(default_factory=dict)
    #: The tensor of each of the model's keys.
    model: dict[str, str] = field(default_factory=dict)
    #: The arrays that the ranks write in parts, which are not among the `tensors`.
    shards: Shards | None = None


def take(
    trainer: Trainer,
    state: Mapping[str, Any],
    buffers: Buffers | None,
    without: frozenset[str],
    sharded: bool = False,
) -> Snapshot:
    """`state` without those keys of the model. With no buffers, it is valid until the next step.

    If it is `sharded`, all ranks take one, and each keeps only what it is to write.
    """
    log = trainer.log.path
    snapshot = Snapshot({}, log.stat().st_size if log.exists() else 0)
    names, unequal = set[str](), list[str]()
    shards = snapshot.shards = Shards() if sharded else None

    def store(where: _tree.Where, value: Any) -> str:
        name = treadle.printable("/".join(map(str, ("state", *where))))
        while name in names:  # keys that differ can be spelt alike: 1 and "1"
            name += f"#{len(shards.entries if shards and arrays.layout(value) else names)}"
        names.add(name)
        if where[:-1] == MODEL:
            snapshot.model[where[-1]] = name
            if where[-1] in without:
                return name
        if shards and arrays.layout(value):
            shards.add(name, value)
            return name
        if shards and where[0] == "updater":
            shards.copies[name] = _tensors.crc32(_bits(where, value).array)
        if not (shards and trainer.world.rank):
            snapshot.tensors[name] = kept(name, _bits(where, value))
        return name

    def kept(name: str, bits: Bits) -> Bits:
        return bits._replace(array=copy(name, bits.array)) if copy else bits

    with buffers.filling() if buffers else nullcontext() as copy:
        snapshot.tree = _tree.encode(state, store)
        if shards:
            shards.note_numbers(state["updater"], "state/updater")
            unequal = shards.share_out(trainer.world)
            shards.parts = {key: kept(repr(key), bits) for key, bits in shards.parts.items()}
    engines = {bits.engine for bits in snapshot.tensors.values()}
    engines |= {entry["engine"] for entry in (shards.entries.values() if shards else ())}
    snapshot.manifest = {
        "run": trainer.log.run_id,
        "iteration": trainer.iteration,
        "epoch": trainer.epoch,
        "elapsed": float(trainer.elapsed),
        "ranks": trainer.world.size,
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": as_json(trainer.settings),
        "versions": versions(engines),
    } | ({"unequal": unequal} if unequal else {})
    return snapshot


def check(state: Mapping[str, Any], plain_weights: bool) -> None:
    """Raise if `state` cannot be saved or, if that is asked for, its model as plain weights."""

    def store(where: _tree.Where, value: Any) -> str:
        bits = arrays.to_shards(value)[0][1] if arrays.layout(value) else _bits(where, value)
        if plain_weights and where[:-1] == MODEL and _tensors.plain_code(bits) is None:
            raise ConfigError(
                f"{where[-1]} is {bits.dtype}, which a plain safetensors file cannot hold: "
                'take "model" out of save_separately'
            )
        return ""

    _tree.encode(state, store)
    if plain_weights and not isinstance(state["updater"].get("model"), Mapping):
        raise ConfigError(
            'save_separately has "model", but the updater\'s state_dict has no "model": give it '
            "one, a dict of its weights"
        )


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config as strict JSON: TOML's dates, `nan` and `inf` become strings."""
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str), parse_constant=str)
    return plain


def versions(frameworks: set[str]) -> dict[str, str]:
    modules = ["treadle", "numpy", *sorted(frameworks - {""})]
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in modules}
    return {"python": platform.python_version()} | {k: str(v) for k, v in found.items() if v}


def digest(value: Any) -> str:
    """What stands for a frozen parameter that is not stored."""
    array, dtype, _ = arrays.to_bits(value)
    sha = hashlib.sha256(f"{dtype}{list(array.shape)}".encode())
    for chunk in _tensors.chunks(array):
        sha.update(chunk.data)
    return sha.hexdigest()


def _bits(where: _tree.Where, value: Any) -> Bits:
    try:
        return arrays.to_bits(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _tree.unsavable(where, str(error).rstrip(".")) from error
