"""Choosing among a model's inner values."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from treadle import ConfigError, Tag
from treadle_monitoring._keys import Globs, Keys, matches

Modules: TypeAlias = str | type | Sequence[str | type]
PARAMETERS = ("parameter", "weight", "bias")
_ROLES = ("input", "output", "tagged", *PARAMETERS)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _names(entry: str | type, path: str, module: Any) -> bool:
    if isinstance(entry, type):
        return isinstance(module, entry)
    classes = () if module is None else type(module).__mro__
    return matches(path, entry) or any(cls.__name__ == entry for cls in classes)


class ModuleChoice:
    """The modules that a filter's `modules=` takes."""

    def __init__(self, modules: Modules | None) -> None:
        self.wanted: list[str | type] = []
        self._left_out: list[str] = []
        for module in _listed(modules):
            if isinstance(module, str) and module.startswith("!"):
                self._left_out.append(module[1:])
            elif isinstance(module, str | type):
                self.wanted.append(module)
            else:
                raise ConfigError(
                    f"modules takes path globs or classes, not a {type(module).__name__}: "
                    'give its path, such as "main/predictor/0"'
                )

    def takes(self, path: str, module: Any) -> bool:
        wanted = not self.wanted or any(_names(each, path, module) for each in self.wanted)
        return wanted and not any(_names(each, path, module) for each in self._left_out)

    def idle(self, modules: Mapping[str, Any]) -> list[str]:
        """The entries of `modules=` that name none of these."""
        return [
            each if isinstance(each, str) else each.__name__
            for each in (*self.wanted, *self._left_out)
            if not any(_names(each, path, module) for path, module in modules.items())
        ]


class VariableFilter:
    """Select values inside a model, for a `Probe`.

    A filter is a function of a `treadle.Tag`. It accepts a value that meets every criterion given.
    Each criterion may be a list of alternatives. In `modules`, `name` and `method`, an entry that
    begins with `!` leaves its matches out.

    Args:
        modules: Globs of module paths (`"main/encoder/*"`), class names (`"Linear"`) or classes.
        roles: `"input"`, `"output"`, `"tagged"`, `"weight"`, `"bias"` or `"parameter"`. The last
            includes weights and biases.
        name: Globs of the name of the argument, parameter or tag.
        method: Globs of the name of the module's method, such as `"forward"`.

    Example:
        >>> outputs = VariableFilter("main/encoder/*", roles="output")
        >>> outputs(treadle.Tag("main/encoder/0", "output", "output", "forward", None))
        True
    """

    def __init__(
        self,
        modules: Modules | None = None,
        *,
        roles: str | Sequence[str] | None = None,
        name: Globs | None = None,
        method: Globs | None = None,
    ) -> None:
        self._given = {"modules": modules, "roles": roles, "name": name, "method": method}
        self._name, self._method, self._roles = Keys(name), Keys(method), set(_listed(roles))
        self._modules = ModuleChoice(modules)
        for role in sorted(self._roles.difference(_ROLES)):
            raise ConfigError.unknown("role", role, _ROLES)
        if "parameter" in self._roles:
            self._roles.update(PARAMETERS)

    def __call__(self, tag: Tag) -> bool:
        return (
            (not self._roles or tag.role in self._roles)
            and tag.name in self._name
            and (not self._method.wanted if tag.method is None else tag.method in self._method)
            and self._modules.takes(tag.path, tag.module)
        )

    def __repr__(self) -> str:
        given = (f"{key}={value!r}" for key, value in self._given.items() if value is not None)
        return f"VariableFilter({', '.join(given)})"


def modules_of(filter: object) -> ModuleChoice:
    """A user's own function counts as a filter that names no module."""
    return filter._modules if isinstance(filter, VariableFilter) else ModuleChoice(None)  # noqa: SLF001
