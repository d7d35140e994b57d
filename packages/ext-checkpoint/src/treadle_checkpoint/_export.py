"""`treadle export`. For plain weights it needs no framework, as it only copies bits."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from treadle import ConfigError, TreadleError, printable
from treadle.arrays import Bits
from treadle_checkpoint import _folder, _format, _loading, _pretrained, _tensors, _tree


def export(argv: Sequence[str]) -> None:
    """Export a checkpoint's weights for use without Treadle."""
    parser = argparse.ArgumentParser(prog="treadle export", description=export.__doc__)
    parser.add_argument("source", type=Path, metavar="CHECKPOINT", help=_loading.WAYS_TO_NAME)
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="the .safetensors file to write, or with --pretrained, a new or empty folder",
    )
    parser.add_argument(
        "--pretrained",
        type=Path,
        metavar="CONFIG",
        help="build the model from this config, and save it for Hugging Face's from_pretrained",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="a.b=VALUE",
        help="change a key of that config; can be repeated",
    )
    args = parser.parse_args(argv)
    if args.pretrained:
        source = _pretrained.export(args.source, args.file, args.pretrained, args.set)
        print(printable(f"wrote the model of {source} to {args.file}"))
        return
    if args.set:
        raise ConfigError("--set changes a config, so it needs --pretrained CONFIG")
    if args.file.suffix != ".safetensors":
        raise ConfigError(
            f"FILE must be a .safetensors file, not {args.file}; a folder needs --pretrained"
        )
    if _folder.manifest_of(args.file) or _folder.is_checkpoints_name(args.file):
        raise ConfigError(f"{args.file} is a checkpoint, or is named like one: choose another name")
    contents = _loading.checkpoint_at(args.source)
    frozen = contents.manifest["frozen"]
    model = _tree.decode(
        _loading.model_in(contents), lambda name: None if name in frozen else contents.later(name)
    )
    weights = {str(key): bits for key, bits in model.items() if isinstance(bits, Bits)}
    for key, bits in weights.items():
        if _tensors.plain_code(bits) is None:
            raise ConfigError(f"{key} is {bits.dtype}, which a plain safetensors file cannot hold")
    left_out = {entry["key"]: entry["sha256"] for entry in frozen.values()}
    try:
        _folder.publish(
            {args.file: lambda f: _format.write_weights(f, weights, contents.manifest, left_out)}
        )
    except OSError as error:
        raise TreadleError(f"cannot write {args.file}: {error.strerror}") from error
    if frozen:
        _loading.warn(
            f"the checkpoint has only checksums of frozen parameters, so {args.file} lacks "
            f"{len(frozen)} of the model's {len(model)} keys: load it over the pretrained weights"
        )
    print(printable(f"wrote the weights of {contents.path} to {args.file}"))
