"""The core's plain graph, read from `grad_fn`."""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treadle import ConfigError, Graph, Node, arrays
from treadle_torch._internals import (
    differentiating,
    leaf_of,
    next_node_number,
    node_number,
    result_of,
    without_checkpoints,
)
from treadle_torch._modules import Place, named_parameters, walk
from treadle_torch._taps import argument_names, following
from treadle_torch._tensors import dtype_name

_COMPILED = "CompiledFunction"
UNDRAWN = "treadle.undrawn"  # marks the node of a copy that is Treadle's, and not the model's
Edge = tuple[Any, int]  # an autograd node, and which of its outputs


class Trace:
    """Which module was running when. Autograd numbers its nodes in the order it makes them."""

    def __init__(self, places: Sequence[Place] = ()) -> None:
        self.places = places
        self._starts = [0]
        self._spans: list[tuple[str, list[Tensor]]] = [("", [])]
        self._named: dict[int, tuple[str, Any]] = {}  # each is held, so that its id stays its own
        self.first_field = ""  # of the batch, that any module was given
        #: The parameters that a node gave gradients by a backward pass of its own, by `id`.
        self.inside: dict[Any, dict[int, Tensor]] = {}

    def name_inputs(self, batch: Any) -> None:
        self._named |= {id(array): (name, array) for name, array in arrays.fields(batch)}

    def input_name(self, tensor: Tensor) -> str:
        return self._named.get(id(tensor), ("",))[0]

    @contextmanager
    def recording(self) -> Iterator[None]:
        running, hooks, heard = [""], ExitStack(), set[int]()

        def listen(module: nn.Module) -> None:
            # A reentrant checkpoint records nothing until the backward pass reaches it.
            for parameter in nn.Module.parameters(module, recurse=False):
                if (
                    parameter.requires_grad
                    and not is_lazy(parameter)
                    and id(parameter) not in heard
                ):
                    heard.add(id(parameter))
                    hooks.enter_context(parameter.register_hook(partial(self._reached, parameter)))  # type: ignore[no-untyped-call]

        def begin(scope: str, inputs: list[Tensor]) -> None:
            self._starts.append(next_node_number())
            self._spans.append((scope, inputs))

        def enter(place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            running.append(place.path)
            given = {id(x): x for _, x in arrays.fields((args, kwargs)) if isinstance(x, Tensor)}
            fields = (self._named[key][0] for key in given if key in self._named)
            self.first_field = self.first_field or next(fields, "")
            # Autograd forgets what needs no gradient. Only in a single layer is its use known.
            weighted = list(nn.Module.parameters(place.module, recurse=False))
            layer = place.compiled or weighted or not list(place.module.children())
            begin(place.path, [x for x in given.values() if layer and not x.requires_grad])

        def leave(place: Place, output: Any) -> None:
            del running[max(1, len(running) - 1) :]
            begin(running[-1], [])
            listen(place.module)  # a lazy one has its parameters by now

        with hooks, following(self.places, enter, leave):
            for place in self.places:
                listen(place.module)
            yield

    def _reached(self, parameter: Tensor, gradient: Tensor) -> None:
        if (function := differentiating()) is not None:
            self.inside.setdefault(function, {})[id(parameter)] = parameter

    def span_of(self, function: Any) -> int:
        return bisect.bisect_right(self._starts, node_number(function)) - 1

    def scope(self, span: int) -> str:
        return self._spans[span][0]

    def inputs(self, span: int) -> list[Tensor]:
        return self._spans[span][1]


def trace(module: nn.Module, /, *args: Any, **kwargs: Any) -> Graph:
    """Return the graph of one call of a module, without a trainer.

    The module's buffers and the random state are restored afterwards.

    Args:
        module: The module to call.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Example:
        >>> import torch
        >>> graph = trace(torch.nn.Linear(4, 2), torch.ones(1, 4))
        >>> isinstance(graph, treadle.Graph)  # treadle_graphdump.dump_graph draws it
        True
    """
    roots = {"main": module}
    record = Trace(list(walk(roots)))
    record.name_inputs(
        dict(zip(argument_names(record.places[0].module, len(args)), args, strict=True)) | kwargs
    )
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers() if not is_lazy(buffer)]
    devices = {p.device for p in module.parameters() if p.is_cuda}
    try:
        with (
            torch.random.fork_rng(devices),
            torch.enable_grad(),
            without_checkpoints(),
            record.recording(),
        ):
            result = module(*args, **kwargs)
        outputs = [x for _, x in arrays.fields(result) if getattr(x, "requires_grad", False)]
        named = named_parameters(roots)
        trainable = [p for p in named.values() if p.requires_grad and not is_lazy(p)]
        return build(outputs or [result], {id(p): n for n, p in named.items()}, record, trainable)
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


def build(
    values: Sequence[Any], names: Mapping[int, str], trace: Trace, also: Sequence[Tensor] = ()
) -> Graph:
    """`names` gives each parameter's name by its `id`. `also` get a node even if unused."""
    roots = [_edge(value) for value in values]
    functions = _ancestors([function for function, _ in roots])
    takers = _takers(functions, trace)
    nodes: list[Node] = []
    index: dict[Any, int] = {}  # of an edge's value, of an operation, or of a tensor by its id

    def add(key: Any, node: Node) -> int:
        index[key] = len(nodes)
        nodes.append(node)
        return index[key]

    def leaf(tensor: Tensor) -> int:
        if id(tensor) in index:
            return index[id(tensor)]
        name, shape, dtype = names.get(id(tensor), ""), tuple(tensor.shape), tensor.dtype
        if name or isinstance(tensor, nn.Parameter):
            node = Node("parameter", name, (), shape, dtype_name(dtype), name.rpartition("/")[0])
        else:
            node = Node("input", trace.input_name(tensor), (), shape, dtype_name(dtype))
        return add(id(tensor), node)

    def value(edge: Edge) -> int:
        function, output = edge
        if (tensor := leaf_of(function)) is not None:
            return leaf(tensor)
        if edge in index:
            return index[edge]
        (shape, dtype), operation = result_of(function, output), index[function]
        scope = nodes[operation].scope
        return add(edge, Node("value", "", (operation,), shape, dtype_name(dtype), scope))

    for function in functions:
        span = trace.span_of(function)
        inputs = [leaf(x) for x in trace.inputs(span)] if takers[span] is function else []
        inputs += [value(edge) for edge in function.next_functions if edge[0] is not None]
        inputs += [leaf(p) for p in reversed(trace.inside.get(function, {}).values())]
        add(function, Node("operation", _name(function), tuple(inputs), scope=trace.scope(span)))

    found = tuple(value(edge) for edge in roots)
    entries = [number for number, node in enumerate(nodes) if node.kind == "input"]
    if entries and not any(nodes[number].name for number in entries):
        # The batch was flattened or scaled on its way to the first layer.
        nodes[entries[0]] = nodes[entries[0]]._replace(name=trace.first_field)
    for parameter in also:
        leaf(parameter)
    modules = {place.path: type(place.module).__name__ for place in trace.places}
    return Graph(nodes, found, modules, _notes(functions, trace))


def _edge(value: Any) -> Edge:
    if not isinstance(value, Tensor) or not value.requires_grad:
        raise ConfigError(
            f"this {type(value).__name__} carries no graph: it was detached, or no trainable "
            "parameter affects it. Choose a value such as the loss."
        )
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(value)
    node: Any = edge.node
    return node.next_functions[0] if UNDRAWN in node.metadata else (node, edge.output_nr)


def _ancestors(roots: list[Any]) -> list[Any]:
    """The operations behind `roots`, in the order in which they ran."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        function, expanded = stack.pop()
        if expanded:
            order.append(function)
        elif function is not None and function not in seen and leaf_of(function) is None:
            seen.add(function)
            stack.append((function, True))
            stack += [(parent, False) for parent, _ in reversed(function.next_functions)]
    # Each thread numbers its own nodes, so an operation's inputs have the last word.
    when: dict[Any, int] = {}
    for function in order:
        inputs = (when.get(parent, 0) for parent, _ in function.next_functions)
        when[function] = max([node_number(function), *inputs])
    return sorted(order, key=when.__getitem__)


def leaves(value: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `value` would give a gradient."""
    parents = (parent for each in _ancestors([value.grad_fn]) for parent, _ in each.next_functions)
    return [leaf for leaf in map(leaf_of, dict.fromkeys(parents)) if leaf is not None]


def _takers(functions: list[Any], trace: Trace) -> dict[int, Any]:
    """In each span, the operation that took the layer's inputs: the first with an empty slot."""

    def rank(function: Any) -> tuple[bool, int]:
        full = all(parent is not None for parent, _ in function.next_functions)
        return full, node_number(function)

    return {trace.span_of(each): each for each in sorted(functions, key=rank, reverse=True)}


def _name(function: Any) -> str:
    name = re.sub(r"Backward\w*$", "", function.name().rpartition("::")[2])
    if name == _COMPILED:
        return "compiled"
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()


def _notes(functions: list[Any], trace: Trace) -> tuple[str, ...]:
    notes = ["PyTorch does not record what needs no gradient, such as labels and frozen layers."]
    regions = [place.path for place in trace.places if place.compiled]
    if regions or any(function.name().startswith(_COMPILED) for function in functions):
        which = f" ({', '.join(regions)})" if regions else ""
        notes.append(f"A compiled region{which} is opaque: what happens inside is not shown.")
    if any(function in trace.inside for function in functions):
        notes.append("A reentrant checkpoint is one operation: what happens inside is not shown.")
    return tuple(notes)
