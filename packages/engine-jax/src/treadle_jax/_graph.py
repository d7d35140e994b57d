"""A trace as the core's plain graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.extend import core

from treadle import Graph, Node
from treadle_jax._calls import marking_calls
from treadle_jax._jaxprs import Atom, ancestors, name_of, variables
from treadle_jax._marks import jaxpr_of, marking
from treadle_jax._scopes import Place
from treadle_jax._trace import Trace
from treadle_jax._trees import Tree, field_names, subtrees

_Places = dict[core.Var, int]


def trace(function: Callable[..., Any], params: Any, /, *args: Any) -> Graph:
    """Return the graph of `function(params, *args)`, without a trainer. Nothing is computed.

    Args:
        function: The function to trace. Its results are the graph's roots.
        params: A pytree of parameters, whose paths name them in the graph.
        *args: The function's other arguments.

    Example:
        >>> graph = trace(lambda params, x: x @ params["w"], {"w": np.eye(2)}, np.ones((1, 2)))
        >>> isinstance(graph, treadle.Graph)  # treadle_graphdump.dump_graph draws it
        True
    """
    tree = Tree(params, "params", parameters=True)
    flat, structure = jax.tree.flatten((tree.leaves, args))

    def run(*flat: Any) -> Any:
        leaves, args = jax.tree.unflatten(structure, flat)
        whole = tree.whole(leaves)
        with marking(None), marking_calls(dict(subtrees(whole, "main"))):
            return function(whole, *args)

    closed = jaxpr_of(run, flat)
    traced = Trace("main", closed, {"main": tree}, field_names(args), len(tree.leaves))
    builder = _Builder(dict(subtrees(params, "main")))
    for var, name in traced.parameters.items():  # the unused ones too
        builder.parameter(name, var)
    return builder.graph([(traced, atom) for atom in closed.jaxpr.outvars])


def graph_of(roots: Sequence[tuple[Trace, Atom]], modules: Mapping[str, Any]) -> Graph:
    return _Builder(modules).graph(roots)


class _Builder:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._nodes: list[Node] = []
        self._parameters: dict[str, int] = {}  # the steps of a GAN share theirs
        self._closed: set[str] = set()
        self._scans = 0
        self._classes = {
            path: type(module).__name__
            for path, module in modules.items()
            if type(module) not in (dict, list, tuple)
        }

    def graph(self, roots: Sequence[tuple[Trace, Atom]]) -> Graph:
        found = {}
        for traced in dict.fromkeys(traced for traced, _ in roots):
            atoms = [atom for owner, atom in roots if owner is traced]
            _, needed = ancestors(traced.jaxpr, atoms)
            self._classes |= {path: type(m).__name__ for path, m in traced.scopes.modules.items()}
            places = {v: self.parameter(n, v) for v, n in traced.parameters.items() if v in needed}
            places |= {v: self._add("input", n, v) for v, n in traced.batch.items() if v in needed}
            for atom, place in zip(
                atoms, self._walk(traced, traced.jaxpr, atoms, places, [], ()), strict=True
            ):
                found[traced, id(atom)] = place
        notes = [f"Each {name} is one operation: its body is not shown." for name in self._closed]
        ends = tuple(found[traced, id(atom)] for traced, atom in roots)
        return Graph(self._nodes, ends, self._classes, tuple(sorted(notes)))

    def parameter(self, name: str, var: core.Var) -> int:
        if name not in self._parameters:
            self._parameters[name] = self._add("parameter", name, var, name.rpartition("/")[0])
        return self._parameters[name]

    def _add(
        self,
        kind: Literal["value", "parameter", "input"],
        name: str,
        atom: Any,
        scope: str = "",
        inputs: tuple[int, ...] = (),
    ) -> int:
        shape, dtype = tuple(atom.aval.shape), str(atom.aval.dtype)
        self._nodes.append(Node(kind, name, inputs, shape, dtype, scope))
        return len(self._nodes) - 1

    def _apply(self, name: str, inputs: list[int], results: list[Any], scope: str) -> list[int]:
        operation = len(self._nodes)
        self._nodes.append(Node("operation", name, tuple(inputs), scope=scope))
        return [self._add("value", "", result, scope, (operation,)) for result in results]

    def _place(self, atom: Atom, places: _Places) -> int:
        """What has no place yet is a constant, a key or a part of the state."""
        if not isinstance(atom, core.Var):
            return self._add("input", "", atom)
        if atom not in places:
            places[atom] = self._add("input", "", atom)
        return places[atom]

    def _walk(
        self,
        traced: Trace,
        jaxpr: Any,
        roots: Sequence[Atom],
        places: _Places,
        outer: list[str],
        at: Place,
    ) -> list[int]:
        eqns, needed = ancestors(jaxpr, roots)
        for eqn in eqns:
            names = outer + traced.scopes.names((*at, eqn))
            results = [var for var in eqn.outvars if var in needed]
            if eqn.primitive in (core.primitives.scan_p, core.primitives.remat_p):
                made = self._body(traced, (*at, eqn), results, places, names)
            else:
                inputs = [self._place(var, places) for var in variables(eqn.invars)]
                made = self._apply(name_of(eqn), inputs, results, traced.scopes.path(names))
                if eqn.primitive in (core.primitives.cond_p, core.primitives.while_p):
                    self._closed.add(name_of(eqn))
            places |= zip(results, made, strict=True)
        return [self._place(root, places) for root in roots]

    def _body(
        self, traced: Trace, at: Place, results: list[core.Var], places: _Places, names: list[str]
    ) -> list[int]:
        """Draw the body of a checkpoint or, once, of a scan, which slices and stacks around it."""
        eqn: Any = at[-1]
        body: Any = next(core.jaxprs_in_params(eqn.params))
        if is_scan := eqn.primitive is core.primitives.scan_p:
            self._scans += 1
            names = [*names, f"scan_{self._scans}" if self._scans > 1 else "scan"]
            self._classes[traced.scopes.path(names)] = f"scan of {eqn.params['length']} steps"
        scope, ends = traced.scopes.path(names), dict(zip(eqn.outvars, body.outvars, strict=True))
        # A carried value can reach a result only in a later step, so all are drawn.
        carried = [var for var, end in ends.items() if is_scan and var.aval.ndim == end.aval.ndim]
        roots = [ends[var] for var in (*results, *carried)]
        _, needed = ancestors(body, roots)
        inside: _Places = {}
        for given, var in zip(eqn.invars, body.invars, strict=True):
            if var in needed:
                inside[var] = self._place(given, places)
                if given.aval.ndim > var.aval.ndim:
                    [inside[var]] = self._apply("slice", [inside[var]], [var], scope)
        made = self._walk(traced, body, roots, inside, names, at)
        if not is_scan:
            return made
        last = self._apply("next step", made[len(results) :], carried, scope) if carried else []
        return [
            last[carried.index(var)]
            if var in carried
            else self._apply("stack", [place, *last], [var], scope)[0]
            for var, place in zip(results, made, strict=False)
        ]
