"""A typed signature as the schema of a config table."""

import enum
import importlib
import inspect
import operator
import re
import sys
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

from treadle._durations import Duration
from treadle._errors import ConfigError
from treadle._plugins.triggers import Trigger, TriggerSpec
from treadle.files._paths import URL, expand

Base = Callable[[str], Path]  # the folder of the relative paths under a dotted key
_REFERENCE = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")
_WORDS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number"}
_WORDS |= {str: "a string in quotes", Path: "a path in quotes", PathLike: "a path in quotes"}
_WORDS |= {abc.Callable: '"module:function"', type: '"module:Class"', Any: "any value"}
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection)
# What a module may import for type checkers alone.
_USUAL = {**vars(typing), **vars(abc), "Path": Path, "TriggerSpec": TriggerSpec}


class _Mismatch(Exception):
    """The value isn't of this type; in a union, it may be of the next."""


@contextmanager
def at(where: object) -> Iterator[None]:
    """Put the place in front of a ConfigError's message."""
    try:
        yield
    except ConfigError as error:
        error.args = (f"{where}: {error}",)
        raise


def resolve(reference: Any) -> Any:
    """Import what "module:name" names. An error in that module's own code keeps its traceback."""
    if not (isinstance(reference, str) and (match := _REFERENCE.fullmatch(reference.strip()))):
        raise ConfigError(f'expected "module:name", such as "digits:build", not {reference!r}')
    module_name, name = match.groups()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        fix = ": leave out the .py" if module_name.endswith(".py") else ""
        raise ConfigError(
            f"there is no module {module_name!r} beside the config, and none is installed{fix}"
        ) from None
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise ConfigError.unknown(f"name in {module_name}:", name, known) from None


def options_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that a table can give, with their annotations evaluated."""
    owner = inspect.unwrap(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
    scope = _USUAL | getattr(sys.modules.get(getattr(owner, "__module__", "")), "__dict__", {})
    options = {}
    for name, parameter in inspect.signature(target).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            holder = SimpleNamespace(__annotations__={name: parameter.annotation})
            try:
                hint = typing.get_type_hints(holder, scope)[name]
            except (NameError, AttributeError, TypeError):  # a name only type checkers import
                hint = Any
            options[name] = parameter.replace(annotation=Any if hint is parameter.empty else hint)
    return options


def arguments_for(
    target: Callable[..., Any], table: Mapping[str, Any], where: str, base: Base
) -> dict[str, Any]:
    """`table` as checked keyword arguments."""
    options = options_of(target)
    rest = next((p for p in options.values() if p.kind is p.VAR_KEYWORD), None)
    named = {name: option for name, option in options.items() if option is not rest}
    arguments = {}
    for key, value in table.items():
        with at(f"{where}.{key}"):
            if (option := named.get(key, rest)) is None:
                raise ConfigError.unknown("option", key, named)
            arguments[key] = convert(value, option.annotation, _below(base, f"{where}.{key}"))
    for name, option in named.items():
        if name not in table and option.default is option.empty:
            raise ConfigError(f"{where}.{name} is missing: give {in_words(option.annotation)}")
        if isinstance(option.default, Path) and Path in _members(option.annotation):
            arguments.setdefault(name, base("") / expand(str(option.default)))
    return arguments


def _below(base: Base, key: str) -> Base:
    return lambda inner: base(f"{key}.{inner}")


def convert(value: Any, hint: Any, base: Base) -> Any:
    try:
        return _convert(value, hint, base)
    except _Mismatch:
        raise ConfigError(f"expected {in_words(hint)}, not {value!r}") from None


def _members(hint: Any) -> list[Any]:
    union = typing.get_origin(hint) in (typing.Union, UnionType)
    return [m for m in typing.get_args(hint) if m is not NoneType] if union else [hint]


def _kind(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def _convert(value: Any, hint: Any, base: Base) -> Any:
    members = _members(hint)
    if Trigger in members:
        return _trigger(value, members)
    first: tuple[Any, ...] = (type(value),)  # `float | int` keeps a whole number whole
    if isinstance(value, str):  # `str | Path` means a path, and `str | Callable` may mean either
        first = (Path, PathLike, *((abc.Callable, type) if _REFERENCE.fullmatch(value) else ()))
    members.sort(key=lambda each: (_kind(each) is not typing.Literal, _kind(each) not in first))
    for member in members:
        with suppress(_Mismatch):
            return _convert_one(value, member, base)
    raise _Mismatch


def _trigger(value: Any, members: list[Any]) -> Any:
    if isinstance(value, bool) and bool in members:
        return value
    items = value if isinstance(value, list) else [value]
    items = [resolve(x) if isinstance(x, str) and _REFERENCE.fullmatch(x) else x for x in items]
    spec = items if isinstance(value, list) else items[0]
    trigger = Trigger(spec)
    return spec if str in members else trigger


def _convert_one(value: Any, hint: Any, base: Base) -> Any:
    kind, args = _kind(hint), typing.get_args(hint)
    if kind is typing.Literal:
        if any(value == choice and type(value) is type(choice) for choice in args):
            return value
    elif kind in (bool, int, float, str):
        if type(value) is kind or (kind is float and type(value) is int):
            with suppress(OverflowError):
                return kind(value)
    elif kind in (Path, PathLike):
        if isinstance(value, str) and value and "\0" not in value and not URL.match(value):
            return base("") / expand(value)
    elif kind in (abc.Callable, type):
        if isinstance(value, str) and ":" in value:
            return resolve(value)
    elif kind in _LISTS:
        fixed = kind is tuple and bool(args) and args[-1] is not ...
        if isinstance(value, list) and not (fixed and len(value) != len(args)):
            hints = args if fixed else [args[0] if args else Any] * len(value)
            items = [_convert(item, each, base) for item, each in zip(value, hints, strict=True)]
            return kind(items) if kind in (tuple, set, frozenset) else items
    elif kind in (dict, abc.Mapping):
        if isinstance(value, dict):
            keys, each = args or (str, Any)
            items = [_convert(item, each, _below(base, key)) for key, item in value.items()]
            return dict(zip((_key(key, keys) for key in value), items, strict=True))
    elif isinstance(kind, enum.EnumType):
        for member in list(kind):  # type: ignore[var-annotated]
            if value == member.value:
                return member
    else:  # a type that TOML cannot spell is left to the code that declared it
        return value
    raise _Mismatch


def _key(key: str, hint: Any) -> Any:
    """TOML's keys are all strings, also where numbers are meant."""
    try:
        return hint(key) if hint in (int, float) else key
    except ValueError:
        raise ConfigError(f"expected {in_words(hint)} as a key, not {key!r}") from None


def in_words(hint: Any) -> str:
    members = _members(hint)
    if Trigger in members:
        return "a trigger"
    if Duration in members:
        return 'a duration, such as "3 epochs"'
    if len(members) > 1:
        return " or ".join(dict.fromkeys(map(in_words, members)))
    kind, args = _kind(members[0]), typing.get_args(members[0])
    if kind is typing.Literal or isinstance(kind, enum.EnumType):
        choices: Any = args or kind
        return " or ".join(repr(getattr(choice, "value", choice)) for choice in choices)
    if kind is tuple and args and args[-1] is not ...:
        return f"a list of {len(args)} ({', '.join(map(in_words, args))})"
    if kind in _LISTS:
        return f"a list (each {in_words(args[0])})" if args else "a list"
    if kind in (dict, abc.Mapping):
        return f"a table (each {in_words(args[1])})" if args else "a table"
    return _WORDS.get(kind, f"a {getattr(kind, '__name__', kind)}")
