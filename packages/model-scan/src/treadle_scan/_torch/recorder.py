"""Watch one real step, and note what it does, or why it cannot be repeated without its Python.

Tensors are numbered as they appear. Work on what the step closes over is left to PyTorch, and
its results count as closed over too. This runs at every call of `scan`, so it is kept lean.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import internals
from .libraries import DTYPES
from .rules import ARITHMETIC, PURE

_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format}
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype"}
_METADATA |= {"device", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "layout", "type"}
_METADATA |= {"is_floating_point", "is_complex", "requires_grad", "element_size", "get_device"}
_NEVER = {"__set__", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
_NEVER |= {"register_hook", "retain_grad", "backward", "grad", "requires_grad_", "detach_"}
_NEVER |= {"as_strided", "apply_", "map_", "set_", "resize_"}
_IN_PLACE = {f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}
_IN_PLACE |= {"__setitem__"}
_PROBES = "treadle_torch._taps"  # all that Treadle's probes do in a step is called from there

Spec = tuple[tuple[int, ...], torch.dtype]


class Operation(NamedTuple):
    """`args` and `kwargs` are frozen. `strides` are those of the operands that are permuted."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    operands: tuple[int, ...]
    results: tuple[tuple[int, Spec], ...]
    stopped: bool
    in_place: bool
    strides: tuple[tuple[int, ...] | None, ...]


class Record(NamedTuple):
    """All that the code for a step depends on. The first slots are the carries' first values."""

    slots: tuple[tuple[int, str, Spec], ...]
    operations: tuple[Operation, ...]
    nexts: tuple[int, ...]
    stacks: tuple[int, ...]
    until: int | None


class _Untraceable(Exception):
    pass


class _Kernels(internals.KernelMode):
    """Sees what a function of PyTorch's does inside, and what runs without calling one."""

    def __init__(self, random_state: Callable[[], list[Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ran: list[tuple[Any, list[Any], bool, bool]] = []
        self._random_state = random_state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        selects = torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:
            selects = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        # The tag is not enough: attention and dropout have it even when they draw nothing.
        before = self._random_state() if torch.Tag.nondeterministic_seeded in func.tags else []
        result = func(*args, **kwargs)
        drew = bool(before) and not all(map(torch.equal, before, self._random_state()))
        self.ran.append((func, internals.written(func, args, kwargs), selects, drew))
        return result


class Recorder(TorchFunctionMode):
    """`obstacle` says why the step needs a plain loop. `earlier` recorded the step before."""

    def __init__(self, earlier: Recorder | None, random_state: Callable[[], list[Tensor]]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.draws = self.watched = False
        self.kernels = _Kernels(random_state)
        self.varying: list[Tensor] = []
        self.captured: dict[int, Tensor] = {}
        self.fixed: list[Any] = []  # what the step closes over, and all that it does to that
        self._earlier = set(map(id, earlier.varying)) if earlier else set()
        self._numbers: dict[int, int] = {}
        self._constants: dict[int, Tensor] = {}
        self._made: set[int] = set()
        self._count = 0
        self._slots: list[tuple[int, str, Spec]] = []
        self._operations: list[Operation] = []
        self._grad, self._forward_grad = torch.is_grad_enabled(), internals.forward_grad_enabled()
        self.caller: FrameType | None = None

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def given(self, kind: str, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self._slots.append((self._add(x, True), kind, _spec(x)))

    def finish(self, nexts: list[Tensor], ys: list[Tensor], stop: Tensor | None) -> Record | None:
        try:
            self._check_unseen()
            carries, stacks, stops = (
                tuple([self._read(self._number(x)) for x in each])
                for each in (nexts, ys, [] if stop is None else [stop])
            )
        except _Untraceable as error:
            self.refuse(str(error))
        if self.obstacle:
            return None
        until = stops[0] if stops else None
        return Record(tuple(self._slots), tuple(self._operations), carries, stacks, until)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        if not self.obstacle and not self._probing():
            if name in _METADATA and name != "type":
                return func(*args, **kwargs)
            try:
                prepared = self._prepare(func, name, args, kwargs)
            except _Untraceable as error:
                self.refuse(str(error))
            else:
                return self._run(func, name, kwargs, *prepared)
        with internals.unobserved():
            return func(*args, **kwargs)

    def _probing(self) -> bool:
        frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
        while frame is not None and frame is not self.caller:
            if frame.f_globals.get("__name__") == _PROBES:
                self.watched = True
                return True
            frame = frame.f_back
        return False

    def _check_unseen(self) -> None:
        if self.kernels.ran:
            kernel = self.kernels.ran[0][0]
            raise _Untraceable(f"{kernel} is called from TorchScript, an extension or other C++")

    def _prepare(self, func: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
        self._check_unseen()
        if name in _NEVER or kwargs.get("out") is not None:
            raise _Untraceable(f"the step uses {name}{' with out=' * ('out' in kwargs)}")
        if internals.forward_grad_enabled() != self._forward_grad:
            raise _Untraceable("the step calls an autograd.Function, or enters inference mode")
        if internals.autocasting():
            raise _Untraceable("autocast is on")
        if func in ARITHMETIC and len(args) == 2 and isinstance(args[1], float):
            args = args[0], self._as_input(args[1], args[0])
        operands: list[Tensor] = []
        if 0 < len(args) < 3 and isinstance(args[0], Tensor) and isinstance(args[-1], Tensor):
            operands, frozen = [*args], (tuple, (None,) * len(args))  # the usual case
        else:
            frozen = self._freeze(args, operands)
        named = self._freeze(tuple(kwargs.items()), operands) if kwargs else ()
        numbers = tuple([self._number(x) for x in operands])
        in_place = name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
        if in_place := bool(operands) and (in_place or kwargs.get("inplace") is True):
            self._release(operands[0], numbers[0], name)
        return args, operands, numbers, frozen, named, in_place

    def _as_input(self, value: float, other: Any) -> Any:
        """A number may change from call to call, as a temperature does, without new code."""
        if value == 1 or getattr(other, "dtype", None) not in (torch.float32, torch.float64):
            return value
        with internals.unobserved():
            x = torch.scalar_tensor(value, dtype=other.dtype, device=other.device)
        self._add(x, False)
        self.fixed.append(value.hex())
        return x

    def _release(self, x: Tensor, number: int, name: str) -> None:
        """A change in place is like any other result, if nothing else can see the old value."""
        others = (y for y in (*self.varying, *self._constants.values()) if y is not x)
        if (
            number not in self._made
            or (x.requires_grad and not torch.is_grad_enabled())
            or any(internals.share_memory(x, y) for y in others)
        ):
            raise _Untraceable(f"{name} changes outside state, an argument or a view in place")
        if number in self._constants:
            with internals.unobserved():
                self._constants[number] = x.clone()
            if number in self.captured:
                self.captured[number] = self._constants[number]

    def _run(self, func: Any, name: str, kwargs: Any, *prepared: Any) -> Any:
        args, operands, numbers, frozen, named, in_place = prepared
        if func in PURE:
            with internals.unobserved():
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        varies = not all(map(self._constants.__contains__, numbers))
        if varies and func in PURE and not in_place and type(result) is Tensor:
            return self._note(func, frozen, named, numbers, result)
        try:
            draws = bool(self.kernels.ran) and self._inspect(name, operands, in_place, varies)
            tensors = operands[:1] if in_place else results_of(result)
            if varies and not tensors and name not in _METADATA:
                raise _Untraceable(f"the step reads a value in Python, through {name}")
            if not tensors or (not in_place and id(result) in self._numbers):
                return result  # such as `x.contiguous()`, or dropout that is switched off
            if not in_place and any(id(y) in self._numbers for y in tensors):
                raise _Untraceable(f"{name} returns some of its arguments")
            varies |= draws
            results = tuple([(self._add(y, varies), _spec(y)) for y in tensors])
            self._made.update([number for number, _ in results])
            stopped = self._grad and not torch.is_grad_enabled()
            if not varies:
                self.fixed.append((func, frozen, named, numbers, stopped))
                return result
            for number in numbers:
                self._read(number)
            for y in tensors:
                _check(y)
            strides = () if func in PURE else tuple([_strides(x) for x in operands])
            self._operations.append(
                Operation(func, frozen, named, numbers, results, stopped, in_place, strides)
            )
        except _Untraceable as error:
            self.refuse(str(error))
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, numbers: Any, y: Tensor) -> Tensor:
        """`_run` in short, for most operations: pure ones, on the state, with one result."""
        if id(y) not in self._numbers:
            try:
                for number in numbers:
                    self._read(number)
                _check(y)
            except _Untraceable as error:
                self.refuse(str(error))
                return y
            self._made.add(number := self._add(y, True))
            results = ((number, (tuple(y.shape), y.dtype)),)
            stopped = self._grad and not torch.is_grad_enabled()
            operation = Operation(func, args, kwargs, numbers, results, stopped, False, ())
            self._operations.append(operation)
        return y

    def _inspect(self, name: str, operands: list[Tensor], in_place: bool, varies: bool) -> bool:
        """Whether the kernels that a function ran drew random numbers."""
        ran, self.kernels.ran = self.kernels.ran, []
        draws = any(drew for *_, drew in ran)
        for kernel, written, selects, _ in ran:
            if kernel.namespace != "aten":
                raise _Untraceable(f"{kernel} is not one of PyTorch's own operations")
            if selects and varies:
                raise _Untraceable(f"the shape that {name} gives depends on values")
            for y in results_of(written):
                if any(internals.share_memory(x, y) for x in operands[in_place:]):
                    raise _Untraceable(f"{name} changes one of its arguments in place")
        self.draws |= draws
        return draws

    def _freeze(self, value: Any, tensors: list[Tensor]) -> Any:
        """A form that can be hashed, with None for each tensor, in which 1 is not 1.0 or True."""
        if isinstance(value, Tensor):
            tensors.append(value)
            return None
        if isinstance(value, np.generic):
            value = value.item()
        if (kind := type(value)) in _PLAIN:
            return kind, value
        if kind is float:
            return float, value.hex()
        if kind is slice:
            return slice, self._freeze((value.start, value.stop, value.step), tensors)
        if isinstance(value, tuple | list):
            items = tuple([self._freeze(item, tensors) for item in value])
            return list if kind is list else tuple, items
        raise _Untraceable(f"the step gives PyTorch a {kind.__name__}")

    def _add(self, x: Tensor, varies: bool) -> int:
        if not varies:
            self._constants[self._count] = x
        elif (old := self._numbers.get(id(x))) is None or old in self._constants:
            self.varying.append(x)
        self._numbers[id(x)] = self._count
        self._count += 1
        return self._count - 1

    def _number(self, x: Tensor) -> int:
        if (number := self._numbers.get(id(x))) is not None:
            return number
        if id(x) in self._earlier:
            raise _Untraceable("the step reads a tensor that an earlier step stored")
        if type(x) not in (Tensor, torch.nn.Parameter):
            raise _Untraceable(f"the step uses a {type(x).__name__}")
        self.fixed.append(id(x))
        return self._add(x, False)

    def _read(self, number: int) -> int:
        if number in self._constants and number not in self.captured:
            x = self.captured[number] = self._constants[number]
            _check(x)
            self._slots.append((number, "input", _spec(x)))
        return number


def results_of(result: Any) -> list[Tensor]:
    if isinstance(result, tuple | list):
        return [x for item in result for x in results_of(item)]
    return [result] if isinstance(result, Tensor) else []


def thaw(frozen: Any, operands: Any) -> Any:
    """The arguments again, with the next of `operands` for each tensor."""
    if frozen is None:
        return next(operands)
    if not frozen:
        return ()
    kind, value = frozen
    if kind in (tuple, list):
        return kind([thaw(item, operands) for item in value])
    if kind is slice:
        return slice(*thaw(value, operands))
    return float.fromhex(value) if kind is float else value


def unsupported(tensors: Sequence[Tensor]) -> str | None:
    for x in tensors:
        if type(x) not in (Tensor, torch.nn.Parameter):
            return f"the step uses a {type(x).__name__}"
        if x.dtype not in DTYPES or x.layout != torch.strided or x.is_nested:
            return f"the step uses a tensor of {x.dtype} and {x.layout}"
    return None


def _check(x: Tensor) -> None:
    if obstacle := unsupported((x,)):
        raise _Untraceable(obstacle)


def _spec(x: Tensor) -> Spec:
    return () if x.is_nested else tuple(x.shape), x.dtype


def _strides(x: Tensor) -> tuple[int, ...] | None:
    """Random numbers are drawn in the order of memory, so a call must get the same order."""
    if x.is_contiguous():
        return None
    with internals.unobserved():
        like = torch.empty_like(x)
    return None if like.is_contiguous() else like.stride()
