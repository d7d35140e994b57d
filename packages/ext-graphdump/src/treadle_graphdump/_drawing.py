"""One graph, as a whole DOT text and as a picture."""

from __future__ import annotations

import functools
import gc
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle import ConfigError, Graph, TreadleError, TreadleWarning, arrays, printable
from treadle_graphdump import _dot, _renderer
from treadle_graphdump._fit import Fitter
from treadle_graphdump._flow import Flow, no_graph
from treadle_graphdump._labels import counted
from treadle_graphdump._options import Options, Rankdir, Styles, Timeout
from treadle_graphdump._outline import Box, calls
from treadle_graphdump._renderer import Renderer, RenderError
from treadle_graphdump._runs import Runs
from treadle_graphdump._scene import Scene
from treadle_graphdump._view import Detail, View, can_open, plan_to, view_of

logger = logging.getLogger("treadle")


@contextmanager
def without_collection() -> Iterator[None]:
    """A large graph is millions of objects and no garbage: collecting would double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Drawing:
    """A graph that `dump_graph` has drawn. A notebook displays its picture.

    Example:
        >>> from treadle_numpy import Linear
        >>> drawing = dump_graph(Linear(2)(np.ones((1, 3))))
        >>> drawing.dot.splitlines()[0]
        'digraph treadle {'
    """

    _flow: Flow
    _options: Options
    _unused: tuple[str, ...]  # the trainable parameters that no root depends on

    @property
    @without_collection()
    def dot(self) -> str:
        """The whole graph in the DOT language, with nothing folded."""
        scene = Scene(self._flow, self._calls, brief=False)
        detail = Detail.ALL if self._options.variables else Detail.NONE
        view = view_of(scene, plan_to(None, scene.top), detail)
        return _dot.source(view, self._options, self._caption(), picture=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the DOT file and the picture. If the picture cannot be drawn, it only warns.

        Args:
            path: The DOT file, with an SVG picture written beside it. A path that ends in `.svg`,
                `.png` or `.pdf` names the picture, with the DOT file beside it.
        """
        dot_path, picture = self._options.paths(Path(path))
        _write(dot_path, self.dot.encode())
        if picture is None:
            return
        if not _renderer.installed():
            picture.unlink(missing_ok=True)  # it would be taken for a picture of this graph
            logger.warning(
                "wrote %s, but no picture: install Graphviz, whose program dot is not on the PATH",
                printable(dot_path),
            )
            return
        try:
            _write(picture, self._render(picture.suffix[1:].lower()))
        except RenderError as error:
            picture.unlink(missing_ok=True)
            _warn(f"wrote {printable(dot_path)}, but no picture: {error}")

    def _repr_svg_(self) -> str | None:
        try:
            return self._render("svg").decode()
        except RenderError as error:
            _warn(f"no picture: {error}")
            return None

    def __repr__(self) -> str:
        return f"<Drawing of {self._totals()}>"

    @functools.cached_property
    def _calls(self) -> Box:
        return calls(self._flow)

    @functools.cached_property
    @without_collection()
    def _picture(self) -> str:
        renderer = Renderer(self._options.seconds())
        scene = Scene(self._flow, Runs(self._flow).fold(self._calls), brief=True)

        def source(view: View) -> str:
            return _dot.source(view, self._options, self._caption(view), picture=True)

        return source(Fitter(scene, self._options, lambda v: renderer.measure(source(v))).view())

    def _render(self, format: str) -> bytes:
        renderer = Renderer(self._options.seconds())
        picture = renderer.render(self._picture, format)
        # Its other remarks, on fonts and layout, are nothing that the user can fix.
        own = {str(value) for style in self._options.styles.values() for value in style.values()}
        for line in renderer.complaints:
            if own.intersection(line.replace(",", " ").split()):
                _warn(f"Graphviz ignored a value in styles: {printable(line)}")
        return picture

    def _totals(self) -> str:
        operations, weights = len(self._flow.operations), self._flow.size
        return f"{counted(operations, 'operation')} and {counted(weights, 'parameter')}"

    def _caption(self, view: View | None = None) -> list[str]:
        first = f"{self._totals()}."
        if view and (folds := _folds(view, self._options)):
            first += f" {folds} The DOT file has the whole graph."
        unused = [f"Unused parameters: {_some(self._unused, 3)}."] if self._unused else []
        return [first, *unused, *self._flow.graph.notes[:5]]


class FlowDrawing(Drawing):
    """It has the constructor, whose arguments are not public."""

    def __init__(self, flow: Flow, options: Options, unused: Iterable[str]) -> None:
        self._flow, self._options, self._unused = flow, options, tuple(dict.fromkeys(unused))


def _folds(view: View, options: Options) -> str:
    """What a view leaves out, in words."""
    forced = [box for box in view.closed if can_open(box, options.depth) or box.kind == "stretch"]
    said = []
    if any(box.kind == "module" and not can_open(box, options.depth) for box in view.closed):
        said.append(f"Folded at depth {options.depth}.")
    if forced:
        boxes = "1 box hides its" if len(forced) == 1 else f"{len(forced)} boxes hide their"
        said.append(f"Folded to fit: {boxes} operations.")
    elif options.variables and view.detail < Detail.ALL and not said:
        said.append("Folded to fit: values are written on their operations.")
    if view.has_runs:
        carried = "; a dashed arrow feeds the next" if view.carries else ""
        said.append(f"Repeats are folded into one{carried}.")
    return " ".join(said)


def _some(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + more


def _warn(message: str) -> None:
    warnings.warn(message, TreadleWarning, stacklevel=3)


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise TreadleError(f"cannot write the graph to {path}: {error}") from error


def graph_of(
    values: Sequence[Any], names: Sequence[str], ask: Callable[[list[Any]], Graph]
) -> Graph:
    """The engine's graph, or its reason for having none with the name of the value at fault."""
    try:
        return ask(list(values))
    except TreadleError as error:
        if len(values) == 1:
            raise no_graph(names[0] if names else "", error) from None
        for number, value in enumerate(values):
            graph_of([value], names[number : number + 1], ask)
        raise


def warn_of_unused(unused: Iterable[str], names: Sequence[str]) -> None:
    if distinct := list(dict.fromkeys(unused)):
        roots = " or ".join(map(printable, names)) or "the value"
        _warn(
            f"{roots} does not depend on {counted(len(distinct), 'trainable parameter')}, "
            f"which it cannot train: {_some(distinct, 10)}. If that is intended, freeze them "
            "or set warn_unused to false."
        )


@without_collection()
def dump_graph(
    value: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    picture: bool = True,
    depth: int | None = None,
    variables: bool = True,
    rankdir: Rankdir = "TB",
    styles: Styles | None = None,
    size: tuple[int, int] = (1920, 1080),
    timeout: Timeout = "20 seconds",
    warn_unused: bool = True,
) -> Drawing:
    """Draw the computation graph of a value, without a trainer.

    Args:
        value: A computed value, a list of values, or a dict that names them. It can also be a
            `treadle.Graph`, such as `treadle_torch.trace` and `treadle_jax.trace` return.
        path: If given, save the drawing there, as `Drawing.save` does.
        picture: As for `DumpGraph`.
        depth: As for `DumpGraph`.
        variables: As for `DumpGraph`.
        rankdir: As for `DumpGraph`.
        styles: As for `DumpGraph`.
        size: As for `DumpGraph`.
        timeout: As for `DumpGraph`.
        warn_unused: As for `DumpGraph`.

    Returns:
        A `Drawing`, which a notebook displays.

    Example:
        >>> from treadle_numpy import Linear
        >>> dump_graph(Linear(2)(np.ones((1, 3))).sum())
        <Drawing of 2 operations and 8 parameters>
    """
    options = Options(picture, depth, variables, rankdir, styles or {}, size, timeout)
    if callable(value) or not isinstance(path, str | os.PathLike | None):
        raise ConfigError(
            "dump_graph takes a computed value and a path. To draw a model, pass its result, or "
            "on PyTorch and JAX the engine's trace(model, ...)."
        )
    names = list(map(str, value)) if isinstance(value, Mapping) else []
    if isinstance(value, Graph):
        graph = value
    else:
        values = list(value) if isinstance(value, list | tuple) else [value]
        if isinstance(value, Mapping):
            values = list(value.values())
        if not values:
            raise ConfigError("dump_graph needs at least one value")
        graph = graph_of(values, names, arrays.graph)
    flow = Flow(graph, names)
    drawing = FlowDrawing(flow, options, flow.unused)
    if path is not None:
        drawing.save(path)
    if warn_unused:
        warn_of_unused(flow.unused, names)
    return drawing
