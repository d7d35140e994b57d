"""Choosing among a model's inner values."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle import ConfigError, Tag
from treadle_monitoring._keys import Globs, Keys, matches

Modules: TypeAlias = str | type | Sequence[str | type]
PARAMETERS = ("parameter", "weight", "bias")
_ROLES = ("input", "output", "tagged", *PARAMETERS)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class VariableFilter:
    """Accepts a `Tag` that meets every criterion given; a criterion may list alternatives.

    `modules` holds globs of paths, classes, or names of classes. The role "parameter" takes in
    "weight" and "bias". `name` and `method` are globs.
    """

    def __init__(
        self,
        modules: Modules | None = None,
        roles: str | Sequence[str] | None = None,
        name: Globs | None = None,
        method: Globs | None = None,
    ) -> None:
        self._given = {"modules": modules, "roles": roles, "name": name, "method": method}
        self._modules, self._roles = _listed(modules), set(_listed(roles))
        self._name, self._method = Keys(name), Keys(method)
        for module in self._modules:
            if not isinstance(module, str | type):
                raise ConfigError(
                    f"modules takes globs of paths and classes, not a {type(module).__name__}: "
                    'give its path, such as "main/predictor/0"'
                )
        for role in sorted(self._roles.difference(_ROLES)):
            raise ConfigError.unknown("role", role, _ROLES)
        if "parameter" in self._roles:
            self._roles.update(PARAMETERS)

    def __call__(self, tag: Tag) -> bool:
        return (
            (not self._roles or tag.role in self._roles)
            and tag.name in self._name
            and (not self._method.wanted if tag.method is None else tag.method in self._method)
            and self._takes(tag.path, tag.module)
        )

    def _takes(self, path: str, module: Any) -> bool:
        classes = () if module is None else type(module).__mro__
        return not self._modules or any(
            isinstance(module, each)
            if isinstance(each, type)
            else matches(path, each) or any(cls.__name__ == each for cls in classes)
            for each in self._modules
        )

    def __repr__(self) -> str:
        given = (f"{key}={value!r}" for key, value in self._given.items() if value is not None)
        return f"VariableFilter({', '.join(given)})"
