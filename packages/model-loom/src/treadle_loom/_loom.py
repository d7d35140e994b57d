"""The loom: a set of ops, and the engine that runs them."""

import importlib
from collections.abc import Mapping
from typing import Any, Literal

from treadle import ConfigError
from treadle_loom._executor import Executor
from treadle_loom._schedule import Schedule, nodes_of
from treadle_loom._signature import declare
from treadle_loom._types import LoomError, LoomOp, TypeShape, by_name, unknown
from treadle_loom._weaver import Weaver

_ENGINES = {"numpy": "treadle_numpy", "torch": "torch"}


class Loom:
    """Batch a model whose examples each have their own shape, such as trees.

    You record calls to the ops one node at a time, with a `Weaver`. The loom then runs all calls of
    an op at the same depth as one batched call. A loom owns no parameters, so keep the ops' modules
    and the tensors in your model.

    Args:
        ops: The `LoomOp`s, by name.
        tensors: Single differentiable values, by name. Each is an array or `(array, tag)`, and is
            read again at each run.
        batch_inputs: For each array that you will pass to `run`, the type of one row, by name.
        engine: The engine that runs the ops. It is imported at the first `run`, so making schedules
            does not need it.
        device: On PyTorch, where constants go. By default, the device of the ops' modules, or else
            of the tensors or batch inputs.

    Example:
        >>> number = TypeShape("float64", ())
        >>> loom = Loom({"add": LoomOp(lambda a, b: a + b, [number, number], [number])})
        >>> weaver = loom.weaver()
        >>> one, two = weaver.constant(1.0), weaver.constant(2.0)
        >>> weaver.run([weaver.add(one, two), weaver.add(two, two)]).data  # one batched call
        array([3., 4.])
    """

    def __init__(
        self,
        ops: Mapping[str, LoomOp],
        *,
        tensors: Mapping[str, Any] | None = None,
        batch_inputs: Mapping[str, TypeShape] | None = None,
        engine: Literal["numpy", "torch"] = "numpy",
        device: Any = None,
    ) -> None:
        if engine not in _ENGINES:
            raise ConfigError.unknown("engine", engine, _ENGINES)
        if device is not None and engine != "torch":
            raise ConfigError(f'device={device!r} needs engine="torch"')
        self._engine, self._device = engine, device
        self._ops = _named("ops", ops, LoomOp)
        if not self._ops:
            raise ConfigError('a loom needs an op, as in {"add": LoomOp(add, [x, x], [x])}')
        self._tensors, types = {}, {}
        for name, given in _named("tensors", tensors, object).items():
            tensor, tag = given if isinstance(given, tuple) and len(given) == 2 else (given, "")
            if not (hasattr(tensor, "dtype") and hasattr(tensor, "shape")):
                raise ConfigError(
                    f"tensor {name!r} must be an array or (array, tag), not {type(tensor).__name__}"
                )
            self._tensors[name], types[name] = tensor, TypeShape(tensor.dtype, tensor.shape, tag)
        for name in (*self._ops, *types):
            if name.startswith("_") or name in vars(Weaver) or (name in types and name in ops):
                raise ConfigError(
                    f"ops and tensors become attributes of the weaver, where the name {name!r} is "
                    "taken or private; choose another"
                )
        rows = _named("batch_inputs", batch_inputs, TypeShape)
        self._signature = declare(self._ops, types, rows)
        if engine == "numpy" and any(t.dtype == "bfloat16" for t in self._signature.types):
            raise ConfigError('NumPy has no bfloat16; declare another dtype, or engine="torch"')

    def weaver(self) -> Weaver:
        """Return a new `Weaver`, with an empty graph."""
        return Weaver(self)

    def run(self, schedule: Schedule, *, batch_inputs: Mapping[str, Any] | None = None) -> Any:
        """Compute a schedule's outputs.

        Args:
            schedule: A schedule, made for a loom with the same names and types.
            batch_inputs: The array for each batch input that the loom declares, by name.

        Returns:
            The outputs' values, stacked in order. With several lists of outputs, a tuple with one
            array for each list.
        """
        if not isinstance(schedule, Schedule):
            raise LoomError(
                f"Loom.run takes a Schedule, not a {type(schedule).__name__}; make one with "
                "weaver.schedule(outputs), or join several with Schedule.merge"
            )
        nodes = nodes_of(schedule)
        signature, made_for = self._signature, nodes.signature
        if made_for.text != signature.text:
            raise LoomError(
                "the schedule and the loom have different declarations: "
                f"{made_for.difference(signature)}. Make the schedule again"
            )
        batch_inputs = by_name("batch_inputs", batch_inputs)
        for name in batch_inputs:
            if name not in signature.numbers["batch input"]:
                raise LoomError(unknown("batch input", name, signature.numbers["batch input"]))
        functions = {name: op.function for name, op in self._ops.items()}
        executor = _executor(self._engine)(
            nodes, functions, self._tensors, batch_inputs, self._device
        )
        results = executor.run()
        return results[0] if len(results) == 1 else tuple(results)


def _named(what: str, given: Any, cls: type) -> dict[str, Any]:
    given = by_name(what, given, ConfigError)
    for name, value in given.items():
        if not isinstance(name, str):
            raise ConfigError(f"the names of {what} must be strings, not {name!r}")
        if not isinstance(value, cls):
            raise ConfigError(
                f"{what}[{name!r}] must be a {cls.__name__}, not a {type(value).__name__}"
            )
    return dict(given)


def _executor(engine: str) -> type[Executor]:
    try:
        module = importlib.import_module(f"treadle_loom._{engine}")
    except ModuleNotFoundError as error:
        if error.name != _ENGINES[engine]:
            raise
        raise ConfigError(
            f"the loom's engine is {engine!r}, but {error.name} is not installed: install "
            f"treadle-{engine}, or pass another `engine`"
        ) from None
    return module.EXECUTOR  # type: ignore[no-any-return]
