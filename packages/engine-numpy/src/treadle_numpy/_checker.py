"""The gradient checker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from treadle import ConfigError

from ._arrays import Array
from ._context import no_grad
from ._parameter import Parameter
from ._tape import Variable, as_array, as_variable


def check_gradients(
    function: Callable[..., Any],
    *inputs: npt.ArrayLike,
    parameters: Iterable[Parameter] | Mapping[str, Parameter] = (),
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Check a function's gradients against central finite differences.

    Every element of every float input is checked, in float64. Each call of the function gets the
    same random numbers, so dropout can be checked too. A wrong gradient raises `AssertionError`.

    Args:
        function: Takes the inputs as variables, and returns a variable or several.
        *inputs: The arrays to call it with.
        parameters: Parameters to check too, as a list or by name. They must be float64, so call
            `module.astype(np.float64)` first.
        eps: The step of the finite differences.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Example:
        >>> check_gradients(lambda x: functions.tanh(x) * x, np.linspace(-1, 1, 5))
    """
    arrays = [as_array(x) for x in inputs]
    variables = [Variable(x.astype(np.float64) if x.dtype.kind == "f" else x) for x in arrays]
    random_state = np.random.get_state(legacy=False)

    def total() -> Variable:
        np.random.set_state(random_state)
        result, mixer = function(*variables), np.random.default_rng(0)
        outputs = [
            as_variable(y) for y in (result if isinstance(result, tuple | list) else [result])
        ]
        # Unequal weights, or errors could cancel: the outputs of a softmax sum to a constant.
        parts = [(y.astype(np.float64) * mixer.uniform(0.5, 1.5, y.shape)).sum() for y in outputs]
        return sum(parts[1:], parts[0])

    checked = {f"input {i}": x for i, x in enumerate(variables) if x.requires_grad}
    named = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters)
    checked |= {f"parameter {name}": p for name, p in named if p.requires_grad}
    if not checked:
        raise ConfigError("there is nothing to check: give a float input or some parameters")
    earlier = [x.grad for x in checked.values()]
    try:
        for x in checked.values():
            x.grad = None
        total().backward()
        for name, x in checked.items():
            if x.dtype != np.float64:
                raise ConfigError(f"{name} is {x.dtype}; call module.astype(np.float64) first")
            found = np.zeros(x.shape) if x.grad is None else x.grad
            expected = _differences(total, x.data, eps)
            wrong = ~np.isclose(found, expected, rtol, atol)
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                raise AssertionError(
                    f"the gradient of {name} is wrong in {wrong.sum()} of {wrong.size} places: at "
                    f"{at}, backward gives {found[at]:.6g} and differences give {expected[at]:.6g}"
                )
    finally:
        np.random.set_state(random_state)
        for x, grad in zip(checked.values(), earlier, strict=True):
            x.grad = grad


def _differences(total: Callable[[], Variable], data: Array, eps: float) -> Array:
    slopes = np.empty(data.shape)
    with no_grad():
        for at in np.ndindex(data.shape):
            centre = data[at]
            try:
                data[at] = centre + eps
                above = float(total())
                data[at] = centre - eps
                slopes[at] = (above - float(total())) / (2 * eps)
            finally:
                data[at] = centre
    return slopes
