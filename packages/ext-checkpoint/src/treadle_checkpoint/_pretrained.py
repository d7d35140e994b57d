"""`treadle export --pretrained`. The model's own `save_pretrained` writes the folder."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import treadle
from treadle import ConfigError, Trainer, TreadleError, arrays
from treadle_checkpoint import _format, _loading, _snapshot
from treadle_checkpoint._plugin import Checkpoint


def export(source: Path, folder: Path, config: Path, changes: Sequence[str]) -> Path:
    """Write the model that `config` builds, with the weights in `source`, and return their file."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ConfigError(f"{folder} exists already: name a new folder, or an empty one")
    trainer = treadle.load_config(config, changes)
    loader = next((p for p in trainer.plugins.values() if isinstance(p, Checkpoint)), Checkpoint())
    with trainer.prepared():
        models = _models(trainer)
        built = _digests(trainer.updater.state_dict()["model"])
        loaded = loader.evaluate_load(trainer, source)
        now = _digests(trainer.updater.state_dict()["model"])
        trained = {key: digest for key, digest in now.items() if built.get(key) != digest}
        held = {path: set(_digests(model.state_dict()).values()) for path, model in models.items()}
        # A teacher or a reference model is as it was built, and is left out.
        changed = {path: m for path, m in models.items() if held[path] & {*trained.values()}}
        places = _write(changed or models, folder)
    kept: set[str] = set()
    for path, place in places.items():
        kept |= _in_adapter(place) or held[path]
    if lost := [key for key, digest in trained.items() if digest not in kept]:
        _loading.warn(
            f"{folder} lacks {len(lost)} of the weights that differ from those that the factory "
            f"builds ({', '.join(lost[:3])}{', ...' * (len(lost) > 3)}), so its outputs differ "
            "from the run's: save_pretrained leaves them out. A plain export has them all."
        )
    return loaded or source


def _models(trainer: Trainer) -> dict[str, Any]:
    """The outermost modules that have `save_pretrained`, by path."""
    found: dict[str, Any] = {}
    for path, module in trainer.updater.modules().items():
        inner = path.startswith(tuple(f"{outer}/" for outer in found))
        if not inner and hasattr(module, "save_pretrained"):
            found[path] = module
    if not found:
        raise ConfigError(
            "--pretrained is for a Hugging Face model or a PEFT adapter, and no module of this "
            "model has save_pretrained: export plain weights to a .safetensors file instead"
        )
    return found


def _digests(weights: Mapping[str, Any]) -> dict[str, str]:
    """By content, since a library has its own names for the weights in its files."""
    return {key: _snapshot.digest(x) for key, x in weights.items() if arrays.is_array(x)}


def _write(models: Mapping[str, Any], folder: Path) -> dict[str, Path]:
    """Fill the folder whole or not at all. Each of several models goes under its path."""
    folder, inside = folder.resolve(), {path: path * (len(models) > 1) for path in models}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
            staged = Path(scratch, "folder")
            for path, model in models.items():
                model.save_pretrained(str(staged / inside[path]))
            if folder.exists():
                folder.rmdir()
            staged.rename(folder)
    except OSError as error:
        raise TreadleError(f"cannot write {folder}: {error.strerror or error}") from error
    return {path: folder / inside[path] for path in models}


def _in_adapter(folder: Path) -> set[str]:
    """The digests of what PEFT has written, which is only a part of the model."""
    files = folder.rglob("adapter_model.safetensors")
    tensors = (bits for file in files for bits in _format.read_weights(file, "torch").values())
    return {_snapshot.digest(arrays.from_bits(bits)) for bits in tensors}
