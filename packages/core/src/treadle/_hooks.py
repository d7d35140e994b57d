"""Checks plugins against the hook specs, and calls them.

pluggy marks, collects and verifies. The calls are made here: they run in the order listed, know
which plugin is running, and cost a fraction of pluggy's.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import pluggy

from treadle import _discovery, _hookspecs
from treadle._errors import ConfigError, warn

Function = Callable[..., Any]
_reader = pluggy.PluginManager("treadle")  # it holds no plugins: it only reads the marks
CORE: dict[str, Function] = {
    name: value
    for name, value in vars(_hookspecs).items()
    if _reader.parse_hookspec_opts(_hookspecs, name)
}
_NEWER = "If the spelling is right, the plugin is written for a newer Treadle: upgrade."


class Stopwatch:
    """Adds up the seconds spent in functions, without those of timed functions inside them."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._inner = 0.0

    def timed(self, key: str, function: Function) -> Function:
        self.seconds.setdefault(key, 0.0)

        def call(*args: Any) -> Any:
            outer, self._inner, start = self._inner, 0.0, perf_counter()
            try:
                return function(*args)
            finally:
                spent = perf_counter() - start
                self.seconds[key] += spent - self._inner
                self._inner = outer + spent

        return call


class Hook:
    """One hook's implementations. It is false when there are none."""

    def __init__(self, hooks: Hooks, name: str, arguments: tuple[str, ...], first: bool) -> None:
        self._hooks, self._name, self._arguments, self._first = hooks, name, arguments, first
        self._calls: list[tuple[str, Function]] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    @property
    def plugins(self) -> list[str]:
        """The names of the plugins that implement it."""
        return [name for name, _ in self._calls]

    def __call__(self, **arguments: Any) -> Any:
        """Call it as pluggy would: by keyword, for the list of results that aren't None."""
        if arguments.keys() != set(self._arguments):
            raise TypeError(f"{self._name} takes {self._arguments}, not {tuple(arguments)}")
        results = self._call(*(arguments[name] for name in self._arguments))
        return next(iter(results), None) if self._first else list(results)

    def _call(self, *args: Any) -> tuple[Any, ...]:
        hooks = self._hooks
        outer, results = hooks._running, ()
        try:
            for hooks._running, function in self._calls:
                if (result := function(*args)) is not None:
                    results += (result,)  # type: ignore[assignment]
                    if self._first:
                        break
        except Exception as error:
            self._blame(error)
            raise
        finally:
            hooks._running = outer
        return results

    def _call_each(self, *args: Any) -> list[BaseException]:
        """Call every implementation, whatever the others do, and return what they raised."""
        hooks, errors = self._hooks, []
        for hooks._running, function in self._calls:
            try:
                function(*args)
            except BaseException as error:
                self._blame(error)
                errors.append(error)
        hooks._running = None
        return errors

    def _blame(self, error: BaseException) -> None:
        name = self._hooks._running or ""
        origin = _discovery.origin_of(self._hooks._plugins[name])
        error.add_note(f"in plugin {name!r} ({origin}), hook {self._name}")


class Hooks:
    """`trainer.hook`: an attribute for each hook of the core and of the plugins."""

    def __init__(self, plugins: Mapping[str, Any], stopwatch: Stopwatch | None = None) -> None:
        self._plugins = plugins
        self._running: str | None = None
        specs = CORE | {k: v for plugin in plugins.values() for k, v in specs_of(plugin).items()}
        manager = _Manager("treadle")
        manager.add_hookspecs(_Namespace(**specs))  # type: ignore[arg-type]
        for name, spec in specs.items():
            first = _options_of(spec)["firstresult"]
            setattr(self, name, Hook(self, name, _arguments_of(spec), first))
        for name, plugin in plugins.items():
            _check_implementations(name, plugin, specs, complete=True)
            manager.register(_Methods(plugin), name)
        for name in specs:
            hook = getattr(self, name)
            for found in getattr(manager.hook, name).get_hookimpls():
                call = _positional(found.function, hook._arguments)
                if stopwatch:
                    call = stopwatch.timed(f"plugins/{found.plugin_name}", call)
                hook._calls.append((found.plugin_name, call))

    def __getattr__(self, name: str) -> Hook:
        raise AttributeError(f"no plugin of this trainer declares the hook {name!r}")


class _Namespace(SimpleNamespace):
    # pluggy compares plugins with ==, which would make two equal dataclasses one.
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Methods(_Namespace):
    def __init__(self, plugin: object) -> None:
        self._marks = marks_of(type(plugin))
        super().__init__(**{name: getattr(plugin, name) for name in self._marks})


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: Any, name: str) -> Any:
        return plugin._marks.get(name)


def marks_of(cls: type) -> dict[str, Any]:
    """The options of each hook method. An override keeps the mark of the method it replaces."""
    return {
        name: mark
        for base in reversed(cls.__mro__)
        for name in vars(base)
        if (mark := _reader.parse_hookimpl_opts(base, name)) and getattr(cls, name) is not None
    }


def _options_of(spec: object) -> Any:
    """A hook spec's options, or None for anything else."""
    return _reader.parse_hookspec_opts(_Namespace(spec=spec), "spec")  # type: ignore[arg-type]


def specs_of(plugin: Any) -> dict[str, Function]:
    """The hooks in a plugin's `hookspecs`: a class, a module, or a list of those or functions."""
    listed = getattr(plugin, "hookspecs", ())
    return {
        value.__name__: value
        for item in (listed if isinstance(listed, Iterable) else [listed])
        for value in (item, *(getattr(item, name, None) for name in dir(item)))
        if value is not None and _options_of(value)
    }


def check_plugin(name: str, plugin: Any) -> None:
    """Refuse what can be seen to be wrong without knowing the other plugins."""
    cls, marks = type(plugin), marks_of(type(plugin))
    if hasattr(plugin, "state_dict") != hasattr(plugin, "load_state_dict"):
        raise ConfigError(f"plugin {name!r} needs both state_dict and load_state_dict, or neither")
    if not (marks or hasattr(plugin, "state_dict") or hasattr(plugin, "hookspecs")):
        raise ConfigError(f"plugin {name!r} has no hooks: mark its methods with @treadle.hookimpl")
    for hook in CORE:
        if hook not in marks and callable(method := getattr(cls, hook, None)):
            plain = inspect.isfunction(method) or inspect.ismethod(method)
            fault = "lacks @treadle.hookimpl" if plain else "is not a plain function"
            warn(f"plugin {name!r}: {hook} {fault}, so it is never called")
    for hook in specs_of(plugin):
        prefixes = [_discovery.default_name(base).replace("-", "_") + "_" for base in cls.__mro__]
        if hook in CORE or not hook.startswith(tuple(prefixes)):
            raise ConfigError(
                f"plugin {name!r}: a hook of its own needs a new name that begins with "
                f"{prefixes[0]!r}, not {hook!r}"
            )
    _check_implementations(name, plugin, CORE, complete=False)


def _check_implementations(
    name: str, plugin: object, specs: Mapping[str, Function], *, complete: bool
) -> None:
    for method, mark in marks_of(type(plugin)).items():
        hook, function = mark["specname"] or method, getattr(plugin, method)
        problem = None
        if any(mark[option] for option in ("tryfirst", "trylast", "wrapper", "hookwrapper")):
            problem = "hooks are phases, with no tryfirst, trylast or wrappers: use another hook"
        elif inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            problem = "a hook is a plain function, with no yield and no async"
        elif hook in specs:
            offered = _arguments_of(specs[hook])
            for argument, parameter in _parameters_of(function).items():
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


def _parameters_of(function: Function) -> dict[str, inspect.Parameter]:
    found = inspect.signature(function).parameters.values()
    return {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _arguments_of(spec: Function) -> tuple[str, ...]:
    return tuple(name for name in _parameters_of(spec) if name != "self")


def _positional(function: Function, offered: tuple[str, ...]) -> Function:
    """`function`, made to take all of a hook's arguments in the spec's order."""
    parameters = _parameters_of(function)
    places = {name: offered.index(name) for name in parameters if name in offered}
    if any(p.kind is p.KEYWORD_ONLY or name not in places for name, p in parameters.items()):
        return lambda *args: function(**{name: args[place] for name, place in places.items()})
    if tuple(places) == offered:
        return function
    if not places:
        return lambda *args: function()
    pick = operator.itemgetter(*places.values())
    if len(places) == 1:
        return lambda *args: function(pick(args))
    return lambda *args: function(*pick(args))
