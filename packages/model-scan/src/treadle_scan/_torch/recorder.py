"""Watch one real step, and note what it does, or why it cannot be repeated without its Python.

Tensors are numbered as they appear. Work on what the step closes over is left to PyTorch, and
its results count as closed over too. This runs at every call of `scan`, so it is kept lean.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import internals
from .frozen import Untraceable, freeze, thaw
from .libraries import DTYPES
from .rules import ARITHMETIC, PURE

_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype"}
_METADATA |= {"device", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "layout"}
_METADATA |= {"is_floating_point", "is_complex", "requires_grad", "element_size", "get_device"}
_NEVER = {"__set__", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
_NEVER |= {"register_hook", "retain_grad", "backward", "grad", "requires_grad_", "detach_"}
_NEVER |= {"as_strided", "apply_", "map_", "set_", "resize_"}
_IN_PLACE = {f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}
_IN_PLACE |= {"__setitem__"}
_LARGEST_FLOAT = torch.finfo(torch.float32).max
_PROBES = "treadle_torch._taps"  # all that Treadle's probes do in a step is called from there

Spec = tuple[tuple[int, ...], torch.dtype]
_USUAL = (Tensor, torch.nn.Parameter)


class Operation(NamedTuple):
    """`arguments` are frozen, and `names` are those of the last few, which are keywords.

    If it draws random numbers, `strides` are those of the operands that are permuted.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    names: tuple[str, ...]
    operands: tuple[int, ...]
    results: tuple[tuple[int, Spec], ...]
    stopped: bool
    in_place: bool
    strides: tuple[tuple[int, ...] | None, ...]

    def given(self, operands: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The call's `args` and `kwargs`, with these in place of its tensors."""
        values, first = thaw(self.arguments, iter(operands)), len(self.arguments) - len(self.names)
        return values[:first], dict(zip(self.names, values[first:], strict=True))


class Record(NamedTuple):
    """All that the code for a step depends on. The first slots are the carries' first values."""

    slots: tuple[tuple[int, str, Spec], ...]
    operations: tuple[Operation, ...]
    nexts: tuple[int, ...]
    stacks: tuple[int, ...]
    until: int | None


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
        self.met: list[int] = []  # the ids of the tensors that the step closes over
        self.fixed: list[Any] = []  # all that it does to those alone
        self._earlier = set(map(id, earlier.varying)) if earlier else set()
        self._numbers: dict[int, int] = {}
        self._constants: dict[int, Tensor] = {}
        self._varies: set[int] = set()
        self._made: set[int] = set()  # by the step, as opposed to given or closed over
        self._read: set[int] = set()  # by the operations on what varies
        self._count = 0
        self._slots: list[tuple[int, str, Spec]] = []
        self._operations: list[Operation] = []
        self._grad, self._forward_grad = torch.is_grad_enabled(), internals.forward_grad_enabled()
        self._probes = getattr(sys.modules.get(_PROBES), "__dict__", None)
        self.caller: FrameType | None = None

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def given(self, kind: str, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self._slots.append((self._add(x, True), kind, (x.shape, x.dtype)))

    def finish(self, nexts: list[Tensor], ys: list[Tensor], stop: Tensor | None) -> Record | None:
        try:
            self._check_unseen()
            carries, stacks = tuple(map(self._number, nexts)), tuple(map(self._number, ys))
            until = None if stop is None else self._number(stop)
        except Untraceable as error:
            self.refuse(str(error))
        if self.obstacle:
            return None
        self._read.update(carries, stacks, [] if until is None else [until])
        self.captured = {n: x for n, x in self._constants.items() if n in self._read}
        self._slots += [(n, "input", _spec(x)) for n, x in self.captured.items()]
        return Record(tuple(self._slots), tuple(self._operations), carries, stacks, until)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, metadata, pure, in_place = _about(func)
        kwargs = kwargs or {}
        if metadata:
            return func(*args, **kwargs)
        operands: list[Tensor] = []
        if not self.obstacle and not (self._probes and self._probing()):
            try:
                self._check(name, kwargs)
                if len(args) == 2 and isinstance(args[1], float) and func in ARITHMETIC:
                    args = args[0], self._as_input(args[1], args[0])
                frozen = freeze((*args, *kwargs.values()) if kwargs else args, operands)
                numbers = tuple(map(self._number, operands))
                if in_place := (in_place or bool(kwargs.get("inplace"))) and bool(operands):
                    self._release(operands[0], numbers[0], name)
            except Untraceable as error:
                self.refuse(str(error))
            else:
                if pure:
                    with internals.unobserved():
                        result = func(*args, **kwargs)
                else:
                    result = func(*args, **kwargs)
                try:
                    call = func, frozen, tuple(kwargs), numbers
                    self._note(call, operands, result, name, pure, in_place)
                except Untraceable as error:
                    self.refuse(str(error))
                return result
        with internals.unobserved():
            return func(*args, **kwargs)

    def _probing(self) -> bool:
        frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
        while frame is not None and frame is not self.caller:
            if frame.f_globals is self._probes:
                self.watched = True
                return True
            frame = frame.f_back
        return False

    def _check_unseen(self) -> None:
        if self.kernels.ran:
            kernel = self.kernels.ran[0][0]
            raise Untraceable(f"{kernel} is called from TorchScript, an extension or other C++")

    def _check(self, name: str, kwargs: dict[str, Any]) -> None:
        if self.kernels.ran:
            self._check_unseen()
        if name in _NEVER or (kwargs and kwargs.get("out") is not None):
            raise Untraceable(f"the step uses {name}{' with out=' * ('out' in kwargs)}")
        if kwargs and (kwargs.get("sparse") or kwargs.get("sparse_grad")):
            raise Untraceable(f"{name} has a sparse gradient")
        if internals.forward_grad_enabled() != self._forward_grad:
            raise Untraceable("the step calls an autograd.Function, or enters inference mode")
        if internals.autocasting():
            raise Untraceable("autocast is on")

    def _as_input(self, value: float, other: Any) -> Any:
        """A number may change from call to call, as a temperature does, without new code."""
        floating = getattr(other, "dtype", None) in (torch.float32, torch.float64)
        if value == 1 or abs(value) > _LARGEST_FLOAT or not floating:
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
            raise Untraceable(f"{name} changes outside state, an argument or a view in place")
        if number in self._constants:
            with internals.unobserved():
                self._constants[number] = x.clone()

    def _note(
        self,
        call: tuple[Any, ...],
        operands: list[Tensor],
        result: Any,
        name: str,
        pure: bool,
        in_place: bool,
    ) -> None:
        """`call` is the first four fields of an `Operation`."""
        numbers = call[3]
        varies = not self._varies.isdisjoint(numbers)
        ran = bool(self.kernels.ran)
        draws = ran and self._inspect(name, operands, in_place, varies)
        varies |= draws
        if in_place:
            tensors = operands[:1]
        elif id(result) in self._numbers:
            # Another operand may have decided that, as a dropout rate of 0 does.
            if ran and self._varies.intersection(numbers) - {self._numbers[id(result)]}:
                raise Untraceable(f"the step reads a value in Python, through {name}")
            return  # such as `x.contiguous()`, or dropout that is switched off
        elif type(result) is Tensor:
            tensors = [result]
        elif not (tensors := results_of(result)):
            if varies and name != "type":
                raise Untraceable(f"the step reads a value in Python, through {name}")
            return
        elif varies and name == "where":  # with no values to choose from, it is `nonzero`
            raise Untraceable("the shape that where gives depends on values")
        elif not self._numbers.keys().isdisjoint(map(id, tensors)):
            raise Untraceable(f"{name} returns some of its arguments")
        if (stopped := torch.is_grad_enabled() != self._grad) and not self._grad:
            raise Untraceable("the step switches gradients on")
        results = []
        for y in tensors:
            self._made.add(number := self._add(y, varies))
            results.append((number, _spec(y)))
        if not varies:
            self.fixed.append((call, stopped))
            return
        if not (pure and results[0][1][1] in DTYPES) and (obstacle := unsupported(tensors)):
            raise Untraceable(obstacle)
        self._read.update(numbers)
        strides = tuple([_strides(x) for x in operands]) if draws else ()
        fields = *call, tuple(results), stopped, in_place, strides
        self._operations.append(tuple.__new__(Operation, fields))  # quicker than calling the class

    def _inspect(self, name: str, operands: list[Tensor], in_place: bool, varies: bool) -> bool:
        """Whether the kernels that a function ran drew random numbers."""
        ran, self.kernels.ran = self.kernels.ran, []
        draws = any(drew for *_, drew in ran)
        for kernel, written, selects, _ in ran:
            if kernel.namespace != "aten":
                raise Untraceable(f"{kernel} is not one of PyTorch's own operations")
            if selects and varies:
                raise Untraceable(f"the shape that {name} gives depends on values")
            for y in results_of(written):
                if any(internals.share_memory(x, y) for x in operands[in_place:]):
                    raise Untraceable(f"{name} changes one of its arguments in place")
        self.draws |= draws
        return draws

    def _add(self, x: Tensor, varies: bool) -> int:
        number = self._count
        if varies:
            if self._numbers.get(id(x)) not in self._varies:
                self.varying.append(x)
            self._varies.add(number)
        else:
            self._constants[number] = x
        self._numbers[id(x)], self._count = number, number + 1
        return number

    def _number(self, x: Tensor) -> int:
        if (number := self._numbers.get(id(x))) is not None:
            return number
        if id(x) in self._earlier:
            raise Untraceable("the step reads a tensor that an earlier step stored")
        if type(x) not in _USUAL:
            raise Untraceable(f"the step uses a {type(x).__name__}")
        self.met.append(id(x))
        return self._add(x, False)


@lru_cache(maxsize=4096)
def _about(function: Any) -> tuple[str, bool, bool, bool]:
    """Its name; whether it only reads metadata, needs no watching, and works in place."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = function.__self__.__name__
    in_place = name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
    return name, name in _METADATA, function in PURE, in_place


def results_of(result: Any) -> list[Tensor]:
    if isinstance(result, tuple | list):
        return [x for item in result for x in results_of(item)]
    return [result] if isinstance(result, Tensor) else []


def unsupported(tensors: Sequence[Tensor]) -> str | None:
    for x in tensors:
        if type(x) not in _USUAL:
            return f"the step uses a {type(x).__name__}"
        if x.dtype not in DTYPES or x.layout != torch.strided or x.is_nested:
            return f"the step uses a tensor of {x.dtype} and {x.layout}"
    return None


def _spec(x: Tensor) -> Spec:
    return () if x.is_nested else x.shape, x.dtype


def _strides(x: Tensor) -> tuple[int, ...] | None:
    """Random numbers are drawn in the order of memory, so a call must get the same order."""
    if x.is_contiguous():
        return None
    with internals.unobserved():
        like = torch.empty_like(x)
    return None if like.is_contiguous() else like.stride()
