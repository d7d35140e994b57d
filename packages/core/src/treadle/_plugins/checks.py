"""What a plugin declares, and what is wrong with it, in words that pluggy's errors lack."""

from collections.abc import Iterable, Mapping
from inspect import Parameter, iscoroutinefunction, isgeneratorfunction, isroutine, signature
from types import FunctionType, MethodType
from typing import Any

import pluggy

from treadle import _discovery
from treadle._errors import ConfigError, warn
from treadle._plugins.specs import CORE, Function

_reader = pluggy.PluginManager("treadle")  # it holds no plugins: it only reads the marks
_NEWER = "If the spelling is right, the plugin is written for a newer Treadle: upgrade."


def marks_of(cls: type) -> dict[str, Any]:
    """The options of each hook method. An override keeps the mark of the method it replaces."""
    return {
        name: mark
        for base in reversed(cls.__mro__)
        for name in vars(base)
        if (mark := _reader.parse_hookimpl_opts(base, name)) and getattr(cls, name) is not None
    }


def specs_of(plugin: Any) -> dict[str, Function]:
    """The hooks in a plugin's `hookspecs`: a class, a module, or a list of those or functions."""
    listed = getattr(plugin, "hookspecs", ())
    return {
        value.__name__: value
        for item in (listed if isinstance(listed, Iterable) else [listed])
        for value in (item, *(getattr(item, name, None) for name in dir(item)))
        if isroutine(value) and hasattr(value, "treadle_spec")
    }


def arguments_of(function: Function) -> dict[str, Parameter]:
    found = signature(function).parameters.values()
    named = (p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {p.name: p for p in named if p.name != "self"}


def check_plugin(name: str, plugin: Any) -> None:
    """Refuse what can be seen to be wrong without knowing the other plugins."""
    cls, marks = type(plugin), marks_of(type(plugin))
    if hasattr(plugin, "state_dict") != hasattr(plugin, "load_state_dict"):
        raise ConfigError(f"plugin {name!r} needs both state_dict and load_state_dict, or neither")
    if not (marks or hasattr(plugin, "state_dict") or hasattr(plugin, "hookspecs")):
        raise ConfigError(f"plugin {name!r} has no hooks: mark its methods with @treadle.hookimpl")
    for hook in CORE:
        if hook not in marks and callable(method := getattr(cls, hook, None)):
            plain = isinstance(method, FunctionType | MethodType)
            fault = "lacks @treadle.hookimpl" if plain else "is not a plain function"
            warn(f"plugin {name!r}: {hook} {fault}, so it is never called")
    for hook in specs_of(plugin):
        prefixes = [_discovery.default_name(base).replace("-", "_") + "_" for base in cls.__mro__]
        if hook in CORE or not hook.startswith(tuple(prefixes)):
            raise ConfigError(
                f"plugin {name!r}: a hook of its own needs a new name that begins with "
                f"{prefixes[0]!r}, not {hook!r}"
            )
    check_methods(name, plugin, CORE, complete=False)


def check_methods(name: str, plugin: object, specs: Mapping[str, Function], complete: bool) -> None:
    """Check each hook method against `specs`. If those are `complete`, it must be among them."""
    for method, mark in marks_of(type(plugin)).items():
        hook, function = mark["specname"] or method, getattr(plugin, method)
        wraps, problem = mark["wrapper"] or mark["hookwrapper"], None
        if hook in CORE and (wraps or mark["tryfirst"] or mark["trylast"]):
            problem = "hooks are phases, with no tryfirst, trylast or wrappers: use another hook"
        elif isgeneratorfunction(function) != wraps or iscoroutinefunction(function):
            problem = "a hook is a plain function, with no yield and no async; a wrapper must yield"
        elif wraps and hook in specs and vars(specs[hook])["treadle_spec"]["historic"]:
            problem = "a historic hook takes no wrappers"
        elif hook in specs:
            offered = arguments_of(specs[hook])
            for argument, parameter in arguments_of(function).items():
                if argument not in offered and parameter.default is parameter.empty:
                    problem = f"{ConfigError.unknown('argument', argument, offered)} {_NEWER}"
        elif complete and not mark["optionalhook"]:
            problem = (
                f"{ConfigError.unknown('hook', hook, specs)} Mark another plugin's hook with "
                f"@treadle.hookimpl(optionalhook=True). {_NEWER}"
            )
        if problem:
            origin = _discovery.origin_of(plugin)
            raise ConfigError(f"plugin {name!r} ({origin}), method {method}: {problem}")
