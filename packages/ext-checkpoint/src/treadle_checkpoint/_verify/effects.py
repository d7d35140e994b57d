"""What each plugin is seen to change, which tells a faulty observer from a plugin that steers."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from treadle import Trainer
from treadle_checkpoint import _elsewhere
from treadle_checkpoint._verify import prints

_GRADIENT_HOOKS = ("transform_gradients", "before_update")
_HOOKS = (
    *("before_training", "before_epoch", "before_step", *_GRADIENT_HOOKS, "after_step"),
    *("on_report", "after_epoch", "on_log", "should_stop", "after_iteration"),
)
_IGNORED = ("plugins/", "changed/plugins/", "changed/eval_data/", "changed/lost/", "changed/built/")


class Effect(NamedTuple):
    plugin: str
    #: False for a side effect of running the model, reading data or drawing random numbers.
    deliberate: bool
    what: str


class Watch:
    """Compares the trainer before and after each hook of the plugins named."""

    def __init__(self, trainer: Trainer, names: Collection[str], tell: Callable[[Effect], None]):
        self._trainer, self._tell, self._skips = trainer, tell, 0
        _elsewhere.wrap_hooks(trainer, names, _HOOKS, self._call)
        skip = trainer.skip_update

        def counted() -> None:
            self._skips += 1
            skip()

        trainer.skip_update = counted  # type: ignore[method-assign]

    def _call(self, plugin: str, hook: str, call: Callable[[], Any]) -> Any:
        before = self._look(hook)
        result = call()
        paths = prints.differing(before, self._look(hook))
        iteration = self._trainer.iteration + (hook in _HOOKS[1:5])
        # A forward pass that moves buffers may count its calls too, and so may reading the data.
        ran = any(path.startswith(("updater/model/", "data/data")) for path in paths)
        for path in paths:
            if not (ran and path.startswith("changed/")):
                deliberate, what = self._effect(hook, path)
                self._tell(Effect(plugin, deliberate, f"{what} in {hook} (iteration {iteration})"))
        return result

    def _effect(self, hook: str, path: str) -> tuple[bool, str]:
        """Whether the change is deliberate, and what it is."""
        name = re.sub(r"^(changed/)?updater/(model/|modules/|switched/)?|^[a-z]+/", "", path)
        if path == "skips":
            return True, "skips the update"
        if path.startswith("random/"):
            return False, f"draws from the random generator {name}"
        if path.startswith("data/"):
            batch = path.startswith("data/pending")
            return batch, "changes the batch" if batch else "reads the training data"
        if path.startswith("updater/model/") and name not in self._trainer.updater.frozen():
            return False, f"changes the buffer {name}"
        if path.endswith("/training") or path.startswith("updater/switched/"):
            # Before a step, that freezes a layer. After one, train() has been forgotten.
            return hook.startswith(
                "before_"
            ), f"switches the mode of {name.removesuffix('/training')}"
        return True, f"changes {name}"

    def _look(self, hook: str) -> prints.Prints:
        updater = self._trainer.updater
        methods = ["parameters", *(["gradients"] if hook in _GRADIENT_HOOKS else [])]
        found = {name: getattr(updater, name)() for name in methods if updater.implements(name)}
        found["gradients"] = {
            f"the gradient of {k}": g for k, g in found.get("gradients", {}).items()
        }
        state = prints.of_state(self._trainer, quick=True)
        state = {path: each for path, each in state.items() if not path.startswith(_IGNORED)}
        return prints.of_tree(found | {"skips": self._skips}, quick=True) | state
