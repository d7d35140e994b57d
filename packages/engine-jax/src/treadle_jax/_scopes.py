"""Where in the model each operation of a jaxpr is: in which named scopes and which modules."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax.extend import core

from treadle import Tag
from treadle_jax._jaxprs import scopes, variables
from treadle_jax._marks import Call, mark_p

#: An operation, after those in whose bodies it is. One body can serve several operations.
Place = tuple[core.JaxprEqn, ...]


class Scopes:
    """A scope's name is relative. A module's is its whole path, with "/" in front."""

    def __init__(
        self, name: str, groups: Collection[str], jaxpr: Any, parameters: Mapping[core.Var, str]
    ) -> None:
        self._name, self._groups = name, groups
        #: The modules that were called, without their arrays, by path.
        self.modules: dict[str, Any] = {}
        #: Values in a loop or a branch, from which none can be taken, and that operation's name.
        self.hidden: list[tuple[Tag, str]] = []
        self._names: dict[tuple[int, ...], list[str]] = {}
        # The latest path of each call. A jitted function's calls recur, with other parameters.
        self._calls: dict[str, str] = {}
        self._nameless: Counter[str] = Counter()
        self._walk(jaxpr, dict(parameters), (), [])

    def names(self, place: Place) -> list[str]:
        """The scopes around an operation, as far as the body that it is in."""
        return self._names[tuple(map(id, place))]

    def path(self, names: Sequence[str]) -> str:
        """Nested scopes as a path, which begins with the name of a pytree."""
        start = max((i for i, name in enumerate(names) if name.startswith("/")), default=0)
        path = "/".join(names[start:]).lstrip("/")
        return path if path.partition("/")[0] in self._groups else f"{self._name}/{path}".strip("/")

    def tag(self, eqn: core.JaxprEqn, names: Sequence[str]) -> Tag | None:
        """What a mark shows to probes, if anything."""
        if (
            eqn.primitive is not mark_p
            or (mark := eqn.params["mark"]).path is not None
            or mark.call
        ):
            return None
        module = self.modules.get(path := self.path(names))
        return Tag(path, mark.role, mark.name, None if module is None else "__call__", module)

    def _walk(
        self, jaxpr: Any, sources: dict[core.Var, str], outer: Place, around: list[str]
    ) -> None:
        """`sources` names the values that are a parameter, or made from one and nothing else."""
        for eqn in jaxpr.eqns:
            given = [sources.get(x, "") if isinstance(x, core.Var) else "" for x in eqn.invars]
            if eqn.primitive is mark_p and (call := eqn.params["mark"].call):
                path = self._identify(call, given, [*around, *self._resolved(scopes(eqn)[:-1])])
                self._calls[call.scope] = path
                self.modules.setdefault(path, call.module)
            names = self._names[tuple(map(id, (*outer, eqn)))] = self._resolved(scopes(eqn))
            if outer and (tag := self.tag(eqn, [*around, *names])):
                self.hidden.append((tag, outer[0].primitive.name))
            if len([*variables(eqn.invars)]) == 1:  # such as a cast to half precision
                sources |= dict.fromkeys(eqn.outvars, max(given))
            for body in core.jaxprs_in_params(eqn.params):
                # A branch's index and a loop's condition come first, so count from the end.
                inside = dict(zip(body.invars[::-1], given[::-1], strict=False))
                self._walk(body, inside, (*outer, eqn), [*around, *names])

    def _resolved(self, names: list[str]) -> list[str]:
        """Equinox's own scope, which is named after the class, gives way to the module's."""
        return [
            f"/{self._calls[name]}" if name in self._calls else name
            for name, before in zip(names, ["", *names], strict=False)
            if not (name.startswith("eqx.nn.") and before in self._calls)
        ]

    def _identify(self, call: Call, sources: list[str], around: list[str]) -> str:
        caller = next((name[1:] for name in reversed(around) if name.startswith("/")), None)
        if call.path is not None:
            return call.path
        member = None if caller is None or call.within is None else caller + call.within
        if member and not any(f"{member}/".startswith(f"{path}/") for path in self._nameless):
            return member
        # It is a copy, as `nnx.merge` and every transformation make. Its weights tell of what.
        for weight, source in zip(call.weights, sources, strict=True):
            for end in (weight, weight.removesuffix("/value")):
                path = source.removesuffix(end)
                if path != source and type(self.modules.get(path, call.module)) is type(
                    call.module
                ):
                    return path
        if member:
            return member
        path = self.path([*around, type(call.module).__name__])
        self._nameless[path] += 1
        if (count := self._nameless[path] - 1) > 0:
            self._nameless[path := f"{path}_{count}"] += 1
        return path
