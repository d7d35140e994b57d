import enum
import hashlib
import io
import json
import struct
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from checkpoint_parts import Holder, Scores, files, make, name, path, run
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from treadle import ConfigError, TreadleError, TreadleWarning
from treadle_checkpoint import Checkpoint, _format, _tensors
from treadle_checkpoint._export import export
from treadle_checkpoint._inspect import inspect

Pair = namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "ON OFF")


class Child(Pair):
    pass


def exact(value):
    """A form of `value` that is equal only for the same types and the same bits."""
    cls = type(value)
    if isinstance(value, np.ndarray | np.generic):
        fields = value.dtype.names
        content = [exact(value[field]) for field in fields] if fields else value.tobytes()
        return cls, value.dtype, value.shape, content
    if isinstance(value, float | complex):
        return cls, struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict):
        return cls, getattr(value, "default_factory", None), exact(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return cls, getattr(value, "maxlen", None), list(map(exact, value))
    return cls, value


text = st.text(st.characters(), max_size=6) | st.sampled_from(["array", "dict", "a/b", "1", "tree"])
keys = st.none() | st.booleans() | st.integers() | text | st.tuples(st.integers(), text)
dtypes = hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.array_dtypes(max_size=2)
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.fractions(),
    st.binary(max_size=6),
    st.frozensets(st.integers(), max_size=3),
    st.sampled_from([Mode.OFF, range(1, 9, 2), Path("a/b"), -(10**50), bytearray(b"x"), {1, 2}]),
    hnp.arrays(dtypes, shapes),
    hnp.arrays(dtypes, shapes).map(lambda array: array.T),
    hnp.scalar_dtypes().flatmap(hnp.from_dtype),
)


def containers(children):
    lists, dicts = st.lists(children, max_size=4), st.dictionaries(keys, children, max_size=4)
    return st.one_of(
        *(lists, lists.map(tuple), lists.map(lambda items: deque(items, 5))),
        *(dicts, dicts.map(OrderedDict), dicts.map(Counter)),
        dicts.map(lambda items: defaultdict(list, items)),
        *(st.builds(cls, children, children) for cls in (Pair, Child)),
    )


def round_trip(out, value):
    run(out, 1, Checkpoint(), Holder(value))
    return run(out, 1, Checkpoint(), Holder()).plugins["holder"].value


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.lists(st.recursive(leaves, containers, max_leaves=8), min_size=2, max_size=4))
def test_any_state_tree_comes_back_exactly(tmp_path_factory, tree):
    assert exact(round_trip(tmp_path_factory.mktemp("tree"), tree)) == exact(tree)


def test_keys_that_are_spelt_alike_keep_their_own_arrays(tmp_path):
    tree = {1: np.ones(1), "1": np.ones(2), "a/b": np.ones(3), "a": {"b": np.ones(4)}}
    tree |= {"\ud800\n": np.ones(5, ">c16"), "fraction": Fraction(1, 3), "empty": np.str_("")}
    back = round_trip(tmp_path, tree)
    assert exact(back) == exact(tree)
    assert back[1].flags.writeable


def test_a_named_tuple_whose_class_is_gone_keeps_its_fields(tmp_path):
    gone = namedtuple("Gone", "a b")
    run(tmp_path, 1, Checkpoint(), Holder(gone(1, 2)))
    gone.__qualname__ = "Renamed"
    back = run(tmp_path, 1, Checkpoint(), Holder()).plugins["holder"].value
    assert (type(back).__name__, back.a, back.b) == ("Gone", 1, 2)


loop = []
loop.append(loop)


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (object(), "of the type object"),
        (lambda: 0, "of the type function"),
        (np.array([None]), "Python objects"),
        (np.ma.masked_array([1], [True]), "a mask"),
        (defaultdict(lambda: 0), "of the type defaultdict"),
        (loop, "holds itself"),
    ],
)
def test_what_cannot_be_saved_fails_before_the_first_step_by_its_path(tmp_path, value, why):
    trainer = make(tmp_path, 5, Checkpoint(), Holder({"deep": [0, value]}))
    with pytest.raises(ConfigError, match=f"cannot save plugins/holder/value/deep/1.*{why}"):
        trainer.run()
    assert trainer.updater.seen == []


def test_weights_that_safetensors_lacks_a_type_for_fail_before_the_first_step(tmp_path):
    trainer = make(tmp_path, 5, Checkpoint(save_separately=["model"]))
    trainer.updater.model["z"] = np.ones(2, complex)
    with pytest.raises(ConfigError, match="z is complex128"):
        trainer.run()
    assert trainer.updater.seen == []


@pytest.fixture
def saved(tmp_path):
    return path(run(tmp_path, 7, Checkpoint(save_separately=["model"])).out, 7)


def test_no_changed_byte_goes_unnoticed(saved):
    manifest = _format.read_manifest(saved) | {"versions": {}}
    tensors = {"a": _format.Bits(np.ones((2, 3), "f4"), "float32", "")}
    _format.write(buffer := io.BytesIO(), manifest, {"array": "a"}, tensors)
    saved.write_bytes(data := buffer.getvalue())
    _format.verify(saved)
    with saved.open("r+b", buffering=0) as file:
        for place, byte in enumerate(data):
            for changed in (byte ^ 1, byte ^ 0x0F, byte):  # 0x0F turns F32 into I32
                file.seek(place)
                file.write(bytes([changed]))
                if changed != byte:
                    with pytest.raises(_format.Unsound):
                        _format.verify(saved)


def test_a_newer_format_is_an_error_and_is_not_passed_over(tmp_path, saved):
    with safe_open(saved, "numpy") as file:
        manifest = json.dumps(json.loads(file.metadata()["treadle.manifest"]) | {"format": 3})
    digest = hashlib.sha256(manifest.encode()).hexdigest()
    save_file(load_file(saved), saved, {"treadle.manifest": manifest, "treadle.sha256": digest})
    with pytest.raises(ConfigError, match=r"format version 3.*upgrade"):
        run(tmp_path, 9, Checkpoint())


def test_a_header_that_could_not_be_read_again_is_not_written(tmp_path, saved, monkeypatch):
    monkeypatch.setattr(_tensors, "MAX_HEADER", 20_000)
    before = files(tmp_path)
    with pytest.raises(TreadleError, match=r"cannot save 1\d\d arrays.*Join small arrays"):
        run(tmp_path, 9, Checkpoint(keep=2), Holder(list(np.ones((100, 1)))))
    assert name(7) in before and files(tmp_path) == before


def test_the_limit_on_the_header_is_the_librarys(tmp_path):
    for size, said in ((_tensors.MAX_HEADER, "invalid"), (_tensors.MAX_HEADER + 1, "too large")):
        (tmp_path / "file").write_bytes(size.to_bytes(8, "little") + b"{}")
        with pytest.raises(SafetensorError, match=said):
            safe_open(tmp_path / "file", "numpy")


def test_a_checkpoint_has_the_permissions_of_any_other_file(tmp_path, saved):
    assert saved.stat().st_mode == (tmp_path / "log.jsonl").stat().st_mode


def test_inspect_shows_a_checkpoint_and_its_damage(tmp_path, saved, capsys):
    assert inspect([str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"iteration 7", "epoch 1", "state/updater/model/table float64 (2000,) 16.0 kB"} <= {
        *lines
    }
    assert lines[-1].startswith(f"{saved} is valid")
    table = load_file(saved)["state/updater/model/table"].tobytes()
    saved.write_bytes(saved.read_bytes().replace(table, table[::-1]))
    assert inspect([str(saved)]) == 1
    assert "is damaged: state/updater/model/table does not match" in capsys.readouterr().out


def test_inspect_refuses_what_is_no_checkpoint(tmp_path, saved):
    for file, said in [
        (tmp_path / "log.jsonl", "not a checkpoint"),
        (saved.with_suffix(".model.safetensors"), "not a checkpoint, but plain weights"),
        (tmp_path / "missing", "there is no file"),
    ]:
        with pytest.raises(ConfigError, match=said):
            inspect([str(file)])


def test_inspect_is_a_command_and_shows_names_as_text(tmp_path):
    trainer = make(tmp_path, 1, Checkpoint(), Holder({"\x1b[2J": np.ones(1)}))
    trainer.settings = {"experiment": {"title\x1b": "\x9b31m", "rate": float("inf")}}
    trainer.run()
    command = [sys.executable, "-m", "treadle", "inspect", path(tmp_path, 1)]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "experiment.title\\x1b" in shown and "value/\\x1b[2J" in shown
    assert shown.replace("\n", "").isprintable()


def test_export_writes_what_save_separately_does(tmp_path, saved):
    export([str(saved), str(file := tmp_path / "new/weights.safetensors")])
    assert file.read_bytes() == saved.with_suffix(".model.safetensors").read_bytes()


def test_an_instances_name_stands_for_its_newest_file(tmp_path, capsys):
    out, file = tmp_path / "run", tmp_path / "w.safetensors"
    run(out, 3, Scores([2, 1, 3]), Checkpoint(), best=Checkpoint({"min": "score"}))
    export([str(out / "best"), str(file)])
    assert (load_file(file)["w"] == load_file(path(out, 2, "best"))["state/updater/model/w"]).all()
    assert inspect([str(out / "checkpoints/best")]) == 0
    assert f"{name(2, 'best')} is valid" in capsys.readouterr().out
    assert len(run(tmp_path / "next", 3, Checkpoint(resume_from=out / "best")).updater.seen) == 1
    trainer = make(out, 3, saver := Checkpoint())
    assert saver.evaluate_load(trainer, Path("best")) == path(out, 2, "best")
    with pytest.raises(ConfigError, match="has checkpoints of: best, checkpoint"):
        saver.evaluate_load(trainer, Path("bets"))


def test_export_never_writes_over_a_checkpoint_or_passes_for_one(tmp_path, saved):
    (copy := tmp_path / "copy.safetensors").write_bytes(saved.read_bytes())
    for file in (saved, copy, path(tmp_path, 99), tmp_path / "log.jsonl"):
        with pytest.raises(ConfigError, match=r"choose another name|be a \.safetensors file"):
            export([str(saved), str(file)])


def test_export_says_that_frozen_weights_are_missing(tmp_path):
    run(tmp_path, 1, Checkpoint(frozen=False))
    with pytest.warns(TreadleWarning, match="lacks 1 of the model's 2 keys"):
        export([str(tmp_path), str(tmp_path / "w.safetensors")])
    assert list(load_file(tmp_path / "w.safetensors")) == ["w"]
