"""What a weaver has recorded. This is the hot path: it runs once for every node.

A handle is `(key, value, depth)`. The key is an object that stands for one type in one weaver,
so one comparison checks both. Such a tuple is cheap to make, no sum of them passes for a handle,
and the garbage collector stops tracking it on first sight; instances of a class would be walked
again and again.

A depth is kept multiplied by the number of kinds, so that one number holds it and a node's kind.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from treadle_loom._nodes import Nodes, mixed_outputs
from treadle_loom._signature import Signature
from treadle_loom._types import Array, Handle, LoomError

_ABSENT = object()

# Written out for each op, since loops over its inputs and outputs triple a call's cost.
_CALLER = """
def bind(misfit, count, calls, arguments, keys):
    {named_keys}
    def call({parameters}, /, *more):
        try:
            {unpack}
        except (TypeError, ValueError):
            raise misfit({kind}, [{handles}, *more]) from None
        if more or {wrong_key}:
            raise misfit({kind}, [{handles}, *more])
        {steps}
        depth0 += {level}
        calls.append(depth0 + {kind})
        first = count[0]
        count[0] = first + {output_count}
        return {results}
    return call
"""


@functools.lru_cache(maxsize=4096)
def _binder(
    kind: int, level: int, inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> Callable[..., Callable[..., Any]]:
    ins = range(len(inputs))
    steps = [f"if depth{i} > depth0: depth0 = depth{i}" for i in ins[1:]]
    steps += [f"arguments.append(value{i})" for i in ins]
    values = ["first", *(f"first + {i}" for i in range(1, len(outputs)))]
    source = _CALLER.format(
        kind=kind,
        level=level,
        named_keys="; ".join(f"type{t} = keys[{t}]" for t in {*inputs, *outputs}),
        parameters=", ".join(f"handle{i}=absent" for i in ins),
        handles=", ".join(f"handle{i}" for i in ins),
        unpack="; ".join(f"key{i}, value{i}, depth{i} = handle{i}" for i in ins),
        wrong_key=" or ".join(f"key{i} is not type{t}" for i, t in enumerate(inputs)),
        steps="\n        ".join(steps),
        output_count=len(outputs),
        results=", ".join(f"(type{t}, {v}, depth0)" for t, v in zip(outputs, values, strict=True)),
    )
    namespace: dict[str, Any] = {"absent": _ABSENT}
    exec(compile(source, "<loom call>", "exec"), namespace)
    return namespace["bind"]  # type: ignore[no-any-return]


def _is_handle(thing: Any) -> bool:
    return type(thing) is tuple and len(thing) == 3 and type(thing[0]) is object


def _fix_for(thing: Any) -> str:
    """The likely fix, where `thing` was given for a handle."""
    items = thing if isinstance(thing, tuple | list) else [thing]
    if any(map(_is_handle, items)):
        return "an op with several outputs returns a tuple of handles, so unpack it"
    if any(type(item) is object for item in items):  # a key: `+`, `*` or `[0]` met a handle's tuple
        return "a handle has no arithmetic and no parts, so compute with ops and pass it whole"
    if thing is None:
        return "check that the function which weaves it returns its handle"
    return "bring a value in with weaver.constant(value)"


class Record:
    """The graph so far, in flat lists of integers."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.keys = [object() for _ in signature.types]
        self.level = len(signature.kinds)  # what each depth adds
        self.count = [0]  # of values; in a list, which the callers share
        self.calls: list[int] = []  # each node's depth plus its kind
        self.arguments: list[int] = []
        self.rows: list[int] = []
        self.constants: list[list[Any]] = [[] for _ in signature.types]
        self.scalar_types: dict[type, int] = {}

    def source(self, kind: int) -> Handle:
        self.calls.append(kind)
        self.count[0] += 1
        key = self.keys[self.signature.kinds[kind].outputs[0]]
        return cast(Handle, (key, self.count[0] - 1, 0))

    def constant(self, value: Any, tag: str = "") -> Handle:
        if tag or (t := self.scalar_types.get(type(value))) is None:
            t, value = self._typed(value, tag)
        self.constants[t].append(value)
        self.calls.append(t)  # as in `source`, but without a second call for every leaf
        count = self.count
        count[0] = (number := count[0]) + 1
        return self.keys[t], number, 0  # type: ignore[return-value]

    def _typed(self, value: Any, tag: str) -> tuple[int, Array]:
        if _is_handle(value):
            raise LoomError("the constant is a handle already; pass it to an op as it is")
        if getattr(value, "requires_grad", False):
            raise LoomError(
                "the constant requires a gradient, and would get none; declare it in the loom's "
                "tensors= or batch_inputs=, or pass value.detach()"
            )
        try:
            array = np.asarray(value).copy()  # the caller may use its buffer again
        except (TypeError, ValueError, RuntimeError) as error:
            raise LoomError(f"the constant cannot be made a NumPy array: {error}") from None
        t = self.signature.type_numbers.get((_DTYPE_NAMES.get(array.dtype, ""), array.shape, tag))
        if t is None:
            tagged = f" tagged {tag!r}" if tag else ""
            raise LoomError(
                f"the constant is {array.dtype} {array.shape}{tagged}, but the loom's types are "
                f"{', '.join(map(str, self.signature.types))}; give it the dtype, shape and tag "
                "of one"
            )
        if not tag and isinstance(value, np.generic | float):  # whose class settles the type
            self.scalar_types[type(value)] = t
        return t, array

    def caller(self, kind: int) -> Callable[..., Any]:
        """The function that records a call of one op."""
        _, name, inputs, outputs = self.signature.kinds[kind]
        bind = _binder(kind, self.level, inputs, outputs)
        call = bind(self.misfit, self.count, self.calls, self.arguments, self.keys)
        call.__name__ = call.__qualname__ = name
        return call

    def misfit(self, kind: int, given: Sequence[Any]) -> LoomError:
        _, name, inputs, _ = self.signature.kinds[kind]
        types, handles = self.signature.types, [each for each in given if each is not _ABSENT]
        if len(handles) == len(inputs):
            for i, (t, handle) in enumerate(zip(inputs, handles, strict=True)):
                if (actual := self.type_of(handle, f"argument {i} of op {name!r}")) != t:
                    return LoomError(
                        f"argument {i} of op {name!r} must be {types[t]}, but is {types[actual]}"
                    )
        return LoomError(
            f"op {name!r} takes {len(inputs)} argument{'s' * (len(inputs) > 1)} "
            f"({', '.join(str(types[t]) for t in inputs)}), but got {len(handles)}"
        )

    def type_of(self, handle: Any, what: str) -> int:
        if not _is_handle(handle):
            given = type(handle).__name__
            raise LoomError(f"{what} must be a handle, not of type {given}; {_fix_for(handle)}")
        if handle[0] not in self.keys:
            raise LoomError(
                f"{what} is a handle from another weaver; use one weaver for a whole graph, and "
                "join graphs with Schedule.merge"
            )
        return self.keys.index(handle[0])

    def nodes(self, outputs: Iterable[Iterable[Handle]]) -> Nodes:
        values = tuple(map(self._values, outputs))  # first, since a generator may still be weaving
        types = self.signature.types
        constants = {
            t: np.array(each, types[t].dtype) for t, each in enumerate(self.constants) if each
        }
        calls, arguments, rows = map(_array, (self.calls, self.arguments, self.rows))
        depths = calls // self.level  # several times as fast as divmod
        kinds = calls - depths * self.level
        return Nodes(self.signature, kinds, depths, arguments, rows, constants, values)

    def _values(self, outputs: Iterable[Any]) -> Array:
        if isinstance(outputs, dict):
            raise LoomError(
                "outputs are handles in a list, not a dict; give arrays to run by keyword, as "
                "batch_inputs={name: array}"
            )
        if _is_handle(outputs) or not isinstance(outputs, Iterable):
            raise LoomError("outputs are handles in a list, even when there is one: write [root]")
        handles = list(outputs)
        wanted = handles and self.keys[self.type_of(handles[0], "output 0")]
        try:
            values = [value for key, value, _ in handles if key is wanted]
        except (TypeError, ValueError):
            values = []
        if len(values) < len(handles):
            types = [self.type_of(handle, f"output {i}") for i, handle in enumerate(handles)]
            raise mixed_outputs(np.array(types), self.signature)
        return _array(values)


def _array(numbers: list[int]) -> Array:
    # Less than half the cost of np.array or np.fromiter.
    return np.frombuffer(bytearray(struct.Struct(f"{len(numbers)}q").pack(*numbers)), np.int64)


# `dtype.name` is worked out in Python at each use, and costs more than a whole call.
_DTYPE_NAMES = {np.dtype(code): np.dtype(code).name for code in np.typecodes["All"]}
