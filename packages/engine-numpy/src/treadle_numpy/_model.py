"""An updater's modules, indexed by path and by identity."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from treadle import StepOptions, TreadleWarning

from ._context import Frame, state, structure
from ._member import Member
from ._module import Module
from ._parameter import Buffer, Parameter


class Model(Member):
    """The root of the tree. The index is rebuilt only when some module's members have changed."""

    def __init__(self, roots: Mapping[str, Module]) -> None:
        self.roots = dict(roots)
        self.updating = False
        self.plain: set[int] = set()  # the ids of the modules, which need no checking when called
        self._version: int | None = None
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.roots,)  # ids mean nothing in a copy

    def current(self) -> Model:
        if self._version != structure.version:
            self._version = structure.version
            members = self._walk_members(self.roots.items())
            self.modules = {path: m for path, m in members.items() if isinstance(m, Module)}
            self.values = {path: p for path, p in members.items() if isinstance(p, Parameter)}
            self.parameters = {n: p for n, p in self.values.items() if not isinstance(p, Buffer)}
            self.plain = set(map(id, self.modules.values()))
            self._paths = {id(member): path for path, member in members.items()}
            self._under: dict[str, dict[str, Parameter]] = {"": self.parameters}
        return self

    def path_of(self, member: object) -> str | None:
        self.current()
        return self._paths.get(id(member))

    def scope(self, frame: Frame | None) -> str:
        """The path of the innermost of the model's modules on a stack of frames."""
        while frame is not None:
            module, frame = frame
            if (path := self.path_of(module)) is not None:
                return path
        return ""

    def under(self, path: str) -> dict[str, Parameter]:
        """The parameters of the module at `path`, those that it shares too; all for ""."""
        self.current()
        if path not in self._under:
            own = set(map(id, self.modules[path].parameters().values()))
            self._under[path] = {n: p for n, p in self.parameters.items() if id(p) in own}
        return self._under[path]

    def call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a module that is not in the index, and warn if it has parameters to train."""
        result = module.forward(*args, **kwargs)
        caller = state.frame and state.frame[1]
        if self.updating and state.recording and (not caller or self.path_of(caller[0])):
            who = self.scope(caller) or "the updater"
            message = (
                f"{who} calls a {type(module).__name__} that is not part of the model, so its "
                "parameters will never train. Make it once and keep it in an attribute (a list or "
                "dict will do), or freeze() it if that is intended."
            )
            if message not in self._warned and self._has_outsiders(module):
                self._version = None  # it may have been appended to a list, which nothing notices
                if self._has_outsiders(module):
                    self._warned.add(message)
                    warnings.warn(message, TreadleWarning, stacklevel=3)
        return result

    def _has_outsiders(self, module: Module) -> bool:
        return any(p.requires_grad and not self.path_of(p) for p in module.parameters().values())


class Switches:
    """Which parameters train. Only what has changed is saved, so that the factory may change."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first: dict[str, bool] | None = None

    def first(self) -> dict[str, bool]:
        """As they were when a run or a plugin first came to them."""
        self._first = self._now() if self._first is None else self._first
        return self._first

    def _now(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self._model.current().parameters.items()}

    def switch(self, names: str | Iterable[str], trains: bool) -> None:
        self.first()
        self._set(dict.fromkeys(StepOptions.select(names, self._now()), trains))

    def changed(self) -> dict[str, bool]:
        first = self.first()
        return {name: now for name, now in self._now().items() if now != first.get(name, True)}

    def restore(self, changed: Mapping[str, bool]) -> None:
        self._set({**self.first(), **changed})

    def _set(self, values: Mapping[str, bool]) -> None:
        for name, p in self._model.current().parameters.items():
            p.requires_grad = values.get(name, p.requires_grad)
            p.grad = p.grad if p.requires_grad else None
