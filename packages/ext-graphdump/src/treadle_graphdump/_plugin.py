"""The `dump-graph` plugin."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from treadle import (
    ConfigError,
    Report,
    Trainer,
    TreadleError,
    TreadleWarning,
    Trigger,
    TriggerSpec,
    hookimpl,
    using_config,
)
from treadle_graphdump._drawing import FlowDrawing, graph_of, warn_of_unused, without_collection
from treadle_graphdump._flow import Flow
from treadle_graphdump._options import Options, Rankdir, Styles, Timeout


class DumpGraph:
    """Draw the model's computation graph after the first iteration.

    It writes the whole graph as a DOT file, and a picture that is folded to fit on one screen. The
    picture needs Graphviz's `dot` program.

    Args:
        root: The reported key whose graph to draw, such as `"main/loss"`, or a list of keys.
        out_name: The DOT file's name in the run's folder. An SVG picture is written beside it. A
            name that ends in `.svg`, `.png` or `.pdf` names the picture instead.
        picture: Whether to draw the picture. If false, only the DOT file is written.
        depth: Draw each module this many levels below `main` as one box. At 1, `main/encoder` is
            one box.
        variables: Whether to draw parameters and intermediate values. If false, only operations,
            inputs and roots are drawn.
        rankdir: The graph's direction: `"TB"` (top to bottom), `"BT"`, `"LR"` or `"RL"`.
        styles: Graphviz attributes for each kind of node, added to the defaults. In a config:
            `{ parameter = { fillcolor = "gold" } }`.
        size: The picture's largest width and height, in CSS pixels. Raise it to see more detail. A
            PNG file has 1.5 times as many pixels each way.
        timeout: How long `dot` may take for the trial layouts, and again for the final picture.
        warn_unused: Whether to warn about trainable parameters that no root depends on.
        trigger: Which steps to draw. By default, only the first. Each drawing replaces the last.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> tiny_trainer(plugins=[DumpGraph("main/loss", picture=False)]).run()
        >>> Path("result/cg.dot").exists()
        True
    """

    observer = True

    def __init__(
        self,
        root: str | Sequence[str],
        out_name: str = "cg.dot",
        *,
        picture: bool = True,
        depth: int | None = None,
        variables: bool = True,
        rankdir: Rankdir = "TB",
        styles: Styles | None = None,
        size: tuple[int, int] = (1920, 1080),
        timeout: Timeout = "20 seconds",
        warn_unused: bool = True,
        trigger: TriggerSpec | None = None,
    ) -> None:
        roots = list(root) if isinstance(root, list | tuple) else [root]
        if not roots or not all(isinstance(key, str) and key for key in roots):
            raise ConfigError(
                f'root must be a reported key, such as "main/loss", or a list of them, not {root!r}'
            )
        self._roots = list(dict.fromkeys(map(str, roots)))
        self._options = Options(picture, depth, variables, rankdir, styles or {}, size, timeout)
        self._out_name = Path(out_name)
        if self._out_name.is_absolute() or ".." in self._out_name.parts:
            raise ConfigError(
                f'out_name must be a file inside out, such as "cg.dot", not {out_name!r}'
            )
        self._files = set(self._options.paths(self._out_name)) - {None}
        self._warn_unused = warn_unused
        self.trigger = Trigger(trigger or {"at": "1 iteration"}, reads_row=False)
        self._keeping, self._due = ExitStack(), False

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        trainer.require("graph")
        for name, other in trainer.plugins.items():
            if other is not self and isinstance(other, DumpGraph) and self._shares_a_file(other):
                raise ConfigError(
                    f"{trainer.name_of(self)!r} and {name!r} would write the same file: give one "
                    f"an out_name other than {str(self._out_name)!r}"
                )

    def _shares_a_file(self, other: Self) -> bool:
        return bool(self._files & other._files)

    @hookimpl
    def before_step(self, trainer: Trainer) -> None:
        self._due = self.trigger.ahead(trainer)
        if self._due:  # on every rank, so that all take the same path through a step
            self._keeping.enter_context(using_config("keep_graph_on_report", True))

    @hookimpl
    def on_report(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        if self._due:
            self._keeping.close()
            if trainer.world.rank == 0:
                self._dump(trainer, observation)

    @hookimpl
    def finalize(self) -> None:
        self._keeping.close()

    @without_collection()
    def _dump(self, trainer: Trainer, observation: Mapping[str, Report]) -> None:
        for key in self._roots:
            if key not in observation:
                error = ConfigError.unknown("root", key, observation)
                raise ConfigError(f"the first step did not report the graph's root: {error}")
        updater, values = trainer.updater, [observation[key].value for key in self._roots]
        graph = graph_of(values, self._roots, lambda v: updater.graph(v if v[1:] else v[0]))
        flow = Flow(graph, self._roots)
        trainable = [
            *(updater.parameters() if updater.implements("parameters") else ()),
            *flow.unused,
        ]
        used = {node.name for node in flow.parameters}
        unused = [name for name in trainable if name not in used]
        try:
            FlowDrawing(flow, self._options, unused).save(trainer.out / self._out_name)
        except TreadleError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            warnings.warn(f"{error}. Training continues.", TreadleWarning, stacklevel=1)
        if self._warn_unused:
            warn_of_unused(unused, self._roots)
