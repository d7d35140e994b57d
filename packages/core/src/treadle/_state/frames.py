"""The variables of a running function, read and set as a debugger would."""

import ctypes
import dis
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from treadle._state.kinds import globals_used

_SNAPSHOTS = sys.version_info < (3, 13)  # `f_locals` is then a copy, and not the variables


class Scope:
    """The variables that a frame's code mentions from the instruction at `start` on."""

    def __init__(self, frame: FrameType, start: int) -> None:
        self._frame, code = frame, frame.f_code
        self._instructions = [each for each in dis.get_instructions(code) if each.offset >= start]
        self._function = bool(code.co_flags & inspect.CO_OPTIMIZED)
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.names = list(dict.fromkeys(n for x in self._instructions for n in _variables(x)))
        stores = (each for each in self._instructions if each.opname.startswith("STORE"))
        #: Those of `names` that the code assigns to.
        self.assigned = {name for each in stores for name in _variables(each)}

    def read(self, names: Collection[str]) -> dict[str, Any]:
        own, outer, found = self._frame.f_locals, self._frame.f_globals, {}
        for name in names:
            if name in own:
                found[name] = own[name]
            elif name in outer and name not in self._locals:
                found[name] = outer[name]
        if _SNAPSHOTS and self._function:
            own.clear()  # or it would keep a step's temporaries alive through the next
        return found

    def write(self, values: Mapping[str, Any]) -> None:
        frame, own = self._frame, self._frame.f_locals
        for name, value in values.items():
            (frame.f_globals if self._function and name not in self._locals else own)[name] = value
        if _SNAPSHOTS and self._function:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def words_of_statement(self) -> set[str]:
        """The names and attributes in what has run of the statement that the frame is in."""
        run = (each for each in self._instructions if each.offset <= self._frame.f_lasti)
        line = self._frame.f_lineno
        own = (each for each in run if each.positions and (each.positions.lineno or 0) >= line)
        return {each.argval for each in own if isinstance(each.argval, str)}


def scopes(opener: FrameType, start: int, caller: FrameType) -> dict[str, Scope]:
    """The functions that a loop is in, by a prefix for their variables' names.

    `opener` began the block at `start`, and `caller` asks for a batch. Iterators that stand
    between them, such as a progress bar, are no part of the loop.
    """
    frames: list[FrameType] = []
    frame: FrameType | None = caller
    while frame and frame is not opener:
        code = frame.f_code
        if not code.co_flags & inspect.CO_GENERATOR and code.co_name != "__next__":
            frames.append(frame)
        frame = frame.f_back
    if frame is None:  # a function of the user's own opened the block, and has returned
        return {"": Scope(frames[0], 0)} if frames else {}
    return {"": Scope(opener, start)} | {f"{f.f_code.co_name}/": Scope(f, 0) for f in frames}


def _variables(instruction: dis.Instruction) -> Iterator[str]:
    value, name = instruction.argval, instruction.opname
    if isinstance(value, CodeType):
        yield from globals_used(value)
    elif instruction.opcode in (*dis.haslocal, *dis.hasfree) or (
        name.endswith(("_NAME", "_GLOBAL")) and name != "IMPORT_NAME"
    ):
        yield from filter(str.isidentifier, value if isinstance(value, tuple) else [value])
