"""Finding a checkpoint, and loading it."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle import ConfigError, Trainer, TreadleWarning, World, arrays
from treadle.arrays import Bits
from treadle_checkpoint import _folder, _format, _snapshot, _tree
from treadle_checkpoint._format import Contents
from treadle_checkpoint._placing import Reader, from_rank_zero

WAYS_TO_NAME = (
    "a checkpoint file, a run's folder (for its newest checkpoint), or FOLDER/NAME (for the newest "
    "checkpoint of the plugin instance NAME, as in result/best)"
)
_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".h5", ".keras", ".msgpack")


def newest(
    folder: Path, own: Collection[str] | None = None, reader: Reader | None = None
) -> Contents | None:
    """The newest valid checkpoint. Without one, a damaged file of the `own` series is an error."""
    lost, world = [], reader.world if reader else World()
    for entry in from_rank_zero(world, lambda: _folder.named_by(folder)):
        if entry.path.is_symlink() and not entry.path.exists():
            raise _folder.missing(entry.path)
        try:
            return (reader or _format).read(entry.path)
        except _format.Unsound as error:
            if world.rank == 0:
                warn(f"{error}; skipping it")
            if own is None or entry.series in own:
                lost.append(entry.path.name)
    if lost:
        raise ConfigError(
            f"no checkpoint in {folder} is valid ({', '.join(lost)}): put a good copy there, or "
            "start over with --restart, which moves this run aside"
        )
    return None


def check_exists(path: Path, option: str = "") -> None:
    if not (path.exists() or _folder.named_by(path)):
        series = sorted({entry.series for entry in _folder.named_by(path.parent)})
        there = f". {path.parent} has checkpoints of: {', '.join(series)}" if series else ""
        raise ConfigError(f"{option}{': ' * bool(option)}there is no file or folder {path}{there}")


def checkpoint_at(path: Path, reader: Reader | None = None) -> Contents:
    """A checkpoint given in any of the `WAYS_TO_NAME` one."""
    check_exists(path)
    if path.is_file():
        try:
            return (reader or _format).read(path)
        except _format.Unsound as error:
            if isinstance(error, _format.NoManifest) or path.suffix not in _OTHER_FORMATS:
                raise
            raise ConfigError(
                f"{path} is not a checkpoint, nor a .safetensors or .npz file, and no other "
                "format is read: load it in the factory, or convert it"
            ) from None
    if (contents := newest(path, reader=reader)) is None:
        raise ConfigError(f"there is no checkpoint in {path}")
    return contents


def weights_at(trainer: Trainer, path: Path, base: Path | None = None) -> dict[str, Any]:
    """The model in a checkpoint, a run's folder or a file of plain weights."""
    try:
        # Only a sharded model's ranks are sure to come here together.
        world = trainer.world if trainer.world.sharded else World()
        contents = checkpoint_at(path, Reader(trainer, world, model_only=True))
    except _format.NoManifest:
        if path.suffix == ".npz":
            model = _model(trainer)
            return {key: _like(a, model.get(key)) for key, a in _format.read_npz(path).items()}
        weights = _format.read_weights(path, _engine_of(trainer))
        wanted = {key: {"key": key, "sha256": x} for key, x in _format.left_out_of(path).items()}
        frozen = _frozen_weights(trainer, path, wanted, base)
        return frozen | {key: _array(bits) for key, bits in weights.items()}
    return _decoded(trainer, contents, model_in(contents), base)  # type: ignore[no-any-return]


def model_in(contents: Contents) -> Any:
    """The model's branch of the tree, still encoded."""
    if (model := _tree.branch(contents.tree, *_snapshot.MODEL)) is None:
        raise ConfigError(f'{contents.path} has no weights: its updater\'s state has no "model"')
    return model


def load_weights(trainer: Trainer, path: Path, base: Path | None = None) -> None:
    weights = weights_at(trainer, path, base)
    with _fitting(path, "The weights must all fit. To load only some, do so in the factory."):
        _check_model(trainer, weights)
        trainer.updater.load_state_dict({"model": weights})


def load_state(
    trainer: Trainer, contents: Contents, base: Path | None, replay: bool = True
) -> None:
    """`base` is where frozen weights may be found that the model doesn't have already."""
    state = _decoded(trainer, contents, contents.tree, base)
    with _fitting(contents.path, f"Build the model as it was, or {way_out(trainer, contents)}."):
        _check_model(trainer, state["updater"].get("model"))
        trainer.load_state_dict(state, replay=replay)


def warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=2)


def _array(bits: Bits) -> Any:
    try:
        return arrays.from_bits(bits)
    except ConfigError:  # its framework came with a plugin that has been dropped since
        if bits.dtype != bits.array.dtype.name:
            raise
        return bits.array


def _like(array: Any, own: Any) -> Any:
    """An .npz file has bfloat16 as float32. Any other difference is the updater's to refuse."""
    fits = arrays.is_array(own) and arrays.to_host(own).dtype == array.dtype
    return arrays.like(array, own) if fits else array


def _model(trainer: Trainer) -> Mapping[str, Any]:
    return trainer.updater.state_dict().get("model", {})  # type: ignore[no-any-return]


def _engine_of(trainer: Trainer) -> str:
    values = filter(arrays.is_array, _model(trainer).values())
    return next((arrays.to_shards(value)[0][1].engine for value in values), "")


def _decoded(trainer: Trainer, contents: Contents, tree: Any, base: Path | None) -> Any:
    frozen = _frozen_weights(trainer, contents.path, contents.manifest["frozen"], base)
    ready, contents.ready = contents.ready | frozen, {}  # whoever loads them may keep them

    def fetch(name: str) -> Any:
        return ready[name] if name in ready else _array(contents.bits(name))

    try:
        return _tree.decode(tree, fetch)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ConfigError(f"cannot read the state in {contents.path}: {error}") from error


def _frozen_weights(
    trainer: Trainer, path: Path, entries: Mapping[str, Any], base: Path | None
) -> dict[str, Any]:
    """The arrays that the file has only checksums of, by their tensors' names."""
    wanted, found = dict(entries), {}

    def search(model: Mapping[str, Any]) -> None:
        for name, entry in list(wanted.items()):
            key = entry["key"]
            if key in model and _snapshot.digest(model[key]) == entry["sha256"]:
                found[name] = model[key]
                del wanted[name]

    if wanted:
        search(_model(trainer))
    if wanted and base is not None:
        search(weights_at(trainer, base))
    if wanted:
        entry, model = next(iter(wanted.values())), _model(trainer)
        now = _snapshot.digest(model[entry["key"]])[:12] if entry["key"] in model else "missing"
        raise ConfigError(
            f"{path} has only checksums of frozen parameters, and {len(wanted)} of the "
            f"model's differ: {entry['key']} was {entry['sha256'][:12]} and is now {now}. Start "
            "from the same pretrained weights as that run did."
        )
    return found


def _check_model(trainer: Trainer, saved: Mapping[str, Any] | None) -> None:
    """An updater that loads its own state checks it too; `set_parameters` need not."""
    if saved is None or trainer.updater.implements("load_state_dict"):
        return
    then, now = (
        {key: f"{value.dtype} {tuple(value.shape)}" for key, value in arrays.fields(model)}
        for model in (saved, _model(trainer))
    )
    for key in then | now:
        if then.get(key) != now.get(key):
            raise ConfigError(f"{key} was {then.get(key, 'absent')}, is {now.get(key, 'absent')}")


def way_out(trainer: Trainer, contents: Contents) -> str:
    """A restart would come to another run's checkpoint again."""
    own = contents.path.resolve().is_relative_to(trainer.out.resolve())
    return "start over with --restart" if own else "take only the weights with init_from"


@contextmanager
def _fitting(path: Path, fix: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(
            f"{path} does not fit this trainer: {str(error).rstrip('.')}. {fix}"
        ) from error
