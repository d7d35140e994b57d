"""`plot`: the log's curves as a picture."""

import math
import warnings
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal, Self

from treadle import ConfigError, Trainer, Trigger, TriggerSpec, hookimpl, printable
from treadle.files import staged
from treadle_monitoring._curves import Curve, Curves, legend, panels
from treadle_monitoring._extras import require_extra
from treadle_monitoring._keys import POSITION, Globs, Keys, warn, warn_at_end

_PANELS, _MAX_PANELS = 9, 60


class Plot:
    """Draw the log's curves in an image file while the run trains. It needs the `plot` extra.

    The training and validation curves of one quantity share a chart.

    Args:
        keys: Globs of the keys to draw. By default, up to nine quantities, starting with the
            model's own reports.
        trigger: When to redraw. The file is also drawn at the end of the run and after an error.
        out_name: The file's name in the run's folder. It ends in `.png` or `.svg`.
        x: What the horizontal axis shows.
        log_scale: Globs of the keys that get a logarithmic axis.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> tiny_trainer(plugins=[TrainingDataMonitoring(), Plot(log_scale="*loss")]).run()
        >>> Path("result/curves.png").exists()
        True
    """

    observer = True

    def __init__(
        self,
        keys: Globs | None = None,
        trigger: TriggerSpec = "30 seconds",
        *,
        out_name: str = "curves.png",
        x: Literal["iteration", "epoch", "elapsed"] = "iteration",
        log_scale: Globs | None = None,
    ) -> None:
        name = PurePath(out_name)
        if name.suffix.lower() not in (".png", ".svg") or name.is_absolute() or ".." in name.parts:
            raise ConfigError(f"out_name must be a .png or .svg file inside out, not {out_name!r}")
        if x not in POSITION:
            raise ConfigError.unknown("x", x, POSITION)
        self.trigger, self._keys, self._name, self._x = Trigger(trigger), Keys(keys), name, x
        self._log_scale = Keys(log_scale) if log_scale else None
        self._curves, self._stale = Curves(self._keys, x), False

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        require_extra(trainer, "matplotlib.figure", "plot")
        for name, other in trainer.plugins.items():
            if isinstance(other, Plot) and other is not self and self._shares_its_file(other):
                raise ConfigError(f"the plugin {name!r} draws {self._name} too: set out_name")

    def _shares_its_file(self, other: Self) -> bool:
        return self._name == other._name

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        self._curves = Curves(self._keys, self._x)
        if trainer.world.rank == 0:
            for row in trainer.log:
                self._add(trainer, row)

    @hookimpl
    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if trainer.world.rank == 0:
            self._keys.check(trainer.log.last)
            self._add(trainer, row)

    def _add(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if self._x == "epoch" and trainer.epoch_length:  # a row holds only whole epochs
            steps = math.ceil(trainer.epoch_length / trainer.updater.batches_per_step)
            row = {**row, "epoch": row["epoch"] + row["iteration"] % steps / steps}
        self._curves.add(row)
        self._stale = True

    @hookimpl
    def after_iteration(self, trainer: Trainer) -> None:
        if self.trigger(trainer):
            self._draw(trainer)

    @hookimpl
    def after_training(self, trainer: Trainer) -> None:
        self._draw(trainer)
        globs = [*self._keys.wanted, *(self._log_scale.wanted if self._log_scale else ())]
        warn_at_end(trainer, self, globs)

    @hookimpl
    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        if isinstance(error, Exception):  # the curves may show why; an interrupt shouldn't wait
            self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        if not (self._stale and self._curves.curves):
            return
        self._stale = False
        path = trainer.out / self._name
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a box is drawn in its place
            figure = self._figure()
            try:
                with staged(path) as file:
                    figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
            except OSError as error:
                self._stale = True  # so it is tried again
                warn(f"cannot write {path}: {error.strerror}. Training continues.")

    def _figure(self) -> Any:
        from matplotlib.figure import Figure  # not pyplot, whose state is the user's
        from matplotlib.ticker import MaxNLocator

        curves = self._curves.curves
        every = list(panels(self._keys.choose(curves)).items())
        shown = every[: _MAX_PANELS if self._keys.wanted else _PANELS]
        columns = 2 if len(shown) == 4 else min(len(shown), 3)
        rows = math.ceil(len(shown) / columns)
        figure = Figure(figsize=(4.4 * columns, 3.1 * rows), layout="constrained")
        colours: dict[str, int] = {}
        for number, (quantity, keys) in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, number)
            named = {legend(k, p, quantity): c for k in keys for p, c in curves[k].items()}
            lines = [
                _line(axes, curve, f"C{colours.setdefault(name, len(colours)) % 10}")
                for name, curve in named.items()
            ]
            if list(named) != ["training"]:
                box = axes.legend(lines, map(printable, named), frameon=False, fontsize=9)
                for text in box.get_texts():
                    text.set_parse_math(False)
            size = 11 if len(quantity) < 42 else 8
            axes.set_title(printable(quantity), parse_math=False, loc="left", fontsize=size)
            axes.set_xlabel("seconds" if self._x == "elapsed" else self._x)
            whole = self._x == "iteration"
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole, steps=[1, 2, 5, 10]))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            wanted = self._log_scale and any(key in self._log_scale for key in keys)
            if wanted and axes.dataLim.y1 > 0:
                axes.set_yscale("log", nonpositive="mask")
        if len(every) > len(shown):
            note = f"{len(every) - len(shown)} more quantities are in the log; `keys` picks them"
            figure.supxlabel(note, fontsize=9, color="grey")
        return figure


def _line(axes: Any, curve: Curve, colour: str) -> Any:
    xs, ys = zip(*curve.points(), strict=True)
    ys = tuple(y if abs(y) < 1e300 else math.nan for y in ys)  # an axis that long overflows
    if broken := curve.breaks():  # crosses along the top
        where = axes.get_xaxis_transform()
        axes.plot(broken, [1] * len(broken), "x", color=colour, transform=where, clip_on=False)
    marker = "." if len(xs) <= 50 else ""
    width = 1.5 if len(xs) < 300 else 0.8
    return axes.plot(xs, ys, color=colour, marker=marker, linewidth=width)[0]
