"""`show`: pictures and text from a function of the user's."""

from collections.abc import Callable, Mapping

from treadle import ConfigError, Trainer, Trigger, TriggerSpec, hookimpl
from treadle_monitoring._extras import require_extra
from treadle_monitoring._images import to_png
from treadle_monitoring._keys import prefixed


class Show:
    """Log the images and text that a function of yours returns. It needs the `show` extra.

    They are saved in `<out>/media/`, and appear in TensorBoard, MLflow, W&B and `treadle report`.
    The function runs in `trainer.isolated()`, so it can run the model and draw random numbers
    without affecting training.

    Args:
        function: Takes the trainer, and returns a dict from names to values. A value is a string,
            an array of pixels, a batch of images, a Pillow image or a Matplotlib figure.
        trigger: When to call the function.
        at_start: Also call it before the first step.
        prefix: Put in front of each name.

    Attributes:
        trigger: The `trigger` option, as a `treadle.Trigger`.

    Example:
        >>> trainer = tiny_trainer(plugins=[Show(lambda trainer: {"diagonal": np.eye(8)})])
        >>> trainer.run()
        >>> trainer.log.last
        {'diagonal': {'media': 'media/diagonal-00000012.png'}}
    """

    observer = True

    def __init__(
        self,
        function: Callable[[Trainer], Mapping[str, object]],
        trigger: TriggerSpec = "1 epoch",
        *,
        at_start: bool = False,
        prefix: str | None = None,
    ) -> None:
        if not callable(function):
            raise ConfigError(f"function must be callable, and this is a {type(function).__name__}")
        self.trigger = Trigger(trigger, reads_row=False)
        self._function, self._at_start, self._prefix = function, at_start, prefix

    @hookimpl
    def setup(self, trainer: Trainer) -> None:
        require_extra(trainer, "PIL.Image", "show")

    @hookimpl
    def before_training(self, trainer: Trainer) -> None:
        if self._at_start and trainer.iteration == 0:
            self._show(trainer)

    @hookimpl
    def on_report(self, trainer: Trainer) -> None:
        if self.trigger(trainer):
            self._show(trainer)

    def _show(self, trainer: Trainer) -> None:
        # Every rank calls it, since running a sharded model takes them all.
        with trainer.isolated():
            values = self._function(trainer)
            if not (isinstance(values, Mapping) and all(isinstance(key, str) for key in values)):
                raise ConfigError(
                    'show\'s function must return a dict with names, such as {"samples": image}, '
                    f"not this {type(values).__name__}"
                )
            # Inside the block, as its end may put back the arrays that these show.
            contents = {k: v if isinstance(v, str) else to_png(k, v) for k, v in values.items()}
        for key, content in contents.items():
            suffix = "txt" if isinstance(content, str) else "png"
            trainer.log.attach(prefixed(self._prefix, key), content, suffix)
