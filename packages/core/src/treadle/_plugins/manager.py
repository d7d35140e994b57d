"""A trainer's plugins, registered with a pluggy manager of its own, which calls them."""

import functools
from time import perf_counter
from types import ModuleType
from typing import Any

import pluggy

from treadle import _discovery
from treadle._errors import ConfigError
from treadle._plugins import checks
from treadle._plugins.specs import CORE, Function, hookimpl
from treadle._position import Position


class Hook(pluggy.HookCaller):
    """pluggy's caller, but in the order listed. It is false when nobody implements it."""

    __slots__ = ()
    __call__ = pluggy.HookCaller.__call__

    def __bool__(self) -> bool:
        return bool(self.get_hookimpls())

    @property
    def plugins(self) -> list[str]:
        """The names of the plugins that implement it."""
        return [each.plugin_name for each in reversed(self.get_hookimpls())]

    def _add_hookimpl(self, hookimpl: pluggy.HookImpl) -> None:
        # pluggy calls this list from its end, and would put the newest there.
        self._hookimpls.insert(0, hookimpl)
        self._hookimpls.sort(key=lambda x: (x.wrapper or x.hookwrapper, x.tryfirst - x.trylast))


class Plugins:
    def __init__(self, position: Position) -> None:
        self.named: dict[str, Any] = {}
        self.seconds: dict[str, float] | None = None  # the timings, once they are asked for
        self._position, self._inner = position, 0.0
        self._manager = pluggy.PluginManager("treadle")

    def add(self, plugin: object, name: str | None) -> None:
        if isinstance(plugin, type):
            raise ConfigError(f"a plugin is an instance, not a class: write {plugin.__name__}()")
        name = _discovery.default_name(type(plugin)) if name is None else name
        if name in self.named:
            raise ConfigError(f"there is already a plugin named {name!r}: give one another name")
        if (known := self.name_of(plugin)) is not None:
            raise ConfigError(f"this plugin has already been added, as {known!r}")
        checks.check_plugin(name, plugin)
        self.named[name] = plugin
        vars(self).pop("hook", None)
        if any(hook.is_historic() for hook in vars(self._manager.hook).values()):
            self._register(complete=False)  # a latecomer hears of historic calls at once

    def remove(self, name: str) -> None:
        del self.named[name]
        vars(self).pop("hook", None)
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)

    def name_of(self, plugin: object) -> str | None:
        return next((name for name, other in self.named.items() if other is plugin), None)

    @functools.cached_property
    def hook(self) -> pluggy.HookRelay:
        self._register(complete=True)
        return self._manager.hook

    def call_each(self, hook: str, **arguments: Any) -> list[BaseException]:
        """Call every plugin, whatever the others do, and return what they raised."""
        manager, errors = self._manager, []
        for _, one in manager.list_name_plugin():
            try:
                manager.subset_hook_caller(hook, manager.get_plugins() - {one})(**arguments)
            except BaseException as error:
                errors.append(error)
        return errors

    def start_timing(self) -> None:
        keys = [f"plugins/{name}" for name, x in self.named.items() if checks.marks_of(type(x))]
        self.seconds = self.seconds or dict.fromkeys([*keys, "data", "update"], 0.0)

    def timed(self, key: str, function: Function) -> Function:
        return function if self.seconds is None else functools.partial(self._time, key, function)

    def _time(self, key: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        started = self.start_clock()  # no context manager, which would cost more than most hooks
        try:
            return function(*args, **kwargs)
        finally:
            self.stop_clock(key, *started)

    def start_clock(self) -> tuple[float, float]:
        outer, self._inner = self._inner, 0.0
        return outer, perf_counter()

    def stop_clock(self, key: str, outer: float, start: float) -> None:
        """Add up the seconds since `start_clock`, without those that were timed in between."""
        seconds, spent = self.seconds or {}, perf_counter() - start
        seconds[key] = seconds.get(key, 0.0) + spent - self._inner
        self._inner = outer + spent

    def _register(self, complete: bool) -> None:
        """Tell pluggy of the specs and the plugins that it does not know yet."""
        manager, specs = self._manager, dict(CORE)
        for plugin in self.named.values():
            specs |= checks.specs_of(plugin)
        for name, plugin in self.named.items():
            checks.check_methods(name, plugin, specs, complete)
        for name, spec in specs.items():
            if not hasattr(manager.hook, name) or not getattr(manager.hook, name).has_spec():
                manager.add_hookspecs(_module({name: _positional(spec)}))
                getattr(manager.hook, name).__class__ = Hook
        for name, plugin in self.named.items():
            if not manager.has_plugin(name):
                marks = checks.marks_of(type(plugin)).items()
                methods = {m: hookimpl(**mark)(self._tracked(name, m, mark)) for m, mark in marks}
                manager.register(_module(methods), name)
                for hook in vars(manager.hook).values():
                    hook.__class__ = Hook

    def _tracked(self, name: str, method: str, mark: Any) -> Function:
        """A plugin's method, made to say who is running, and who has failed."""
        position, plugin = self._position, self.named[name]
        function = _positional(getattr(plugin, method))
        timed = functools.partial(self._time, f"plugins/{name}", function)

        def wrap(*args: Any, **kwargs: Any) -> Any:
            return (yield from function(*args, **kwargs))

        def call(*args: Any, **kwargs: Any) -> Any:
            outer, position.plugin = position.plugin, name
            try:
                return (function if self.seconds is None else timed)(*args, **kwargs)
            except Exception as error:
                origin, hook = _discovery.origin_of(plugin), mark["specname"] or method
                error.add_note(f"in plugin {name!r} ({origin}), hook {hook}")
                raise
            finally:
                position.plugin = outer

        return functools.wraps(function)(wrap if mark["wrapper"] or mark["hookwrapper"] else call)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_manager": pluggy.PluginManager("treadle")}
        return {name: value for name, value in state.items() if name != "hook"}


def _module(functions: dict[str, Function]) -> ModuleType:
    """What pluggy is given in a plugin's place, as it would take two equal dataclasses for one."""
    module = ModuleType("plugin")
    vars(module).update(functions)
    return module


def _positional(function: Function) -> Function:
    """`function`, with a signature that has no keyword-only arguments, which pluggy overlooks."""
    arguments = checks.arguments_of(function).values()
    if all(each.kind is not each.KEYWORD_ONLY for each in arguments):
        return function
    needed = [each.name for each in arguments if each.default is each.empty]
    names = (*needed, *(each.name for each in arguments if each.name not in needed))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(**dict(zip(needed, args, strict=True)), **kwargs)

    call.__wrapped__ = shown = lambda: None  # pluggy reads the names from the innermost code
    count = len(names)
    shown.__code__ = shown.__code__.replace(co_argcount=count, co_nlocals=count, co_varnames=names)
    shown.__defaults__ = tuple(each.default for each in arguments if each.name not in needed)
    return call
