"""JAX's arrays and seed, as the core sees them."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import treadle
from treadle_jax import _global
from treadle_jax._global import is_global

_KEY = "key:"  # a typed key's "dtype" in a file: this, and its generator's name
#: The values last reported, by id. No step is donated them.
lasting: dict[int, jax.Array] = {}

_REDUCTIONS: dict[str, Callable[[jax.Array], Any]] = {
    "sum": jnp.sum,
    "mean": jnp.mean,
    "std": jnp.std,
    "min": jnp.min,
    "max": jnp.max,
    "norm": lambda x: jnp.linalg.norm(x.ravel()),
    "zeros": lambda x: jnp.sum(x == 0),
    "nonfinite": lambda x: jnp.sum(~jnp.isfinite(x)),
}


def is_key(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(value, jax.Array) and not isinstance(dtype, np.dtype)


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least single precision."""
    return x.astype(jnp.float32 if x.dtype.itemsize < 4 else jnp.promote_types(x.dtype, "float32"))


@functools.partial(jax.jit, static_argnums=1)
def _reduce(x: jax.Array, how: str) -> Any:
    return _REDUCTIONS[how](widened(x))


def _numpy_lacks(dtype: np.dtype[Any]) -> bool:
    """bfloat16 and the other types that JAX adds to NumPy."""
    return dtype.isbuiltin == 2


class JaxEngine(treadle.Engine):
    array_types = (jax.Array,)
    #: JAX has no global generator. This is what an updater without a `key` makes one from.
    last_seed: int | None = None

    def seed(self, seed: int) -> None:
        JaxEngine.last_seed = seed

    def get_random_state(self, generator: Any = None) -> Any:
        return {"seed": JaxEngine.last_seed}

    def set_random_state(self, state: Any, generator: Any = None) -> None:
        JaxEngine.last_seed = state["seed"]

    def checksum(self, value: Any) -> None:
        """JAX's arrays never change."""

    def placement(self, value: Any) -> Any:
        return True

    def placed(self, value: Any, placement: Any) -> Any:
        if is_global(value):  # it was read onto its devices
            return value
        return (
            self.like(self.to_host(value), value)
            if is_key(value)
            else jnp.array(self.to_bits(value)[0].view(value.dtype))
        )

    def copy(self, value: Any) -> Any:
        # JAX's arrays never change, but a step deletes those that it was donated. A monitor
        # copies every reported value, which would cost half as much as a small step.
        return value if id(value) in lasting else value.copy()

    def to_host(self, value: Any) -> NDArray[Any]:
        array = _global.gathered(_bits(value))
        return array.astype(np.float32) if _numpy_lacks(array.dtype) else array

    def like(self, value: Any, template: Any) -> Any:
        if is_global(value) and (is_global(template) or value.shape != template.shape):
            value = value if is_key(value) else value.astype(template.dtype)
            fits = is_global(template) and value.shape == template.shape
            return jax.device_put(value, template.sharding) if fits else value
        if is_global(template):
            host = self.to_host(value) if isinstance(value, jax.Array) else np.asarray(value)
            if is_key(template):
                return _wrapped(_global.spread(host, _bits(template).sharding), template)
            fits = host.shape == template.shape
            sharding = _global.sharding_for(template, None if fits else {"mesh": None})
            return _global.spread(host.astype(template.dtype, copy=False), sharding)
        value = _global.gathered(value) if is_global(value) and not is_key(value) else value
        traced = isinstance(value, jax.core.Tracer)
        if not traced and getattr(value, "committed", False) and not template.committed:
            # It would keep its own device, and only by way of the host is it freed from that.
            with jax.ensure_compile_time_eval():  # a jitted function may close over a key
                host = self.to_host(value)
            value = _wrapped(host, value) if is_key(value) else host
        if is_key(template):
            value = value if is_key(value) else _wrapped(value, template)
        elif traced or (isinstance(value, jax.Array) and _on_cpu(value) == _on_cpu(template)):
            value = value.astype(template.dtype)
        else:  # a copy, since on the CPU JAX may adopt the memory that it is given
            value = np.array(value, template.dtype)
        return jax.device_put(value, template.sharding if template.committed else None)

    def reduce(self, value: Any, how: str) -> Any:
        if is_global(value):
            return _reduce(value, how).addressable_data(0)
        # On the CPU, NumPy reads the same memory, and compiles nothing for each new shape.
        return super().reduce(value, how) if _on_cpu(value) else _reduce(value, how)

    def stack(self, values: Sequence[Any]) -> Any:
        if _on_cpu(values[0]) and not is_global(values[0]):
            # Spares compiling a program for each number of values.
            return jax.device_put(np.array([np.asarray(value) for value in values]))
        return jnp.stack(values)

    def to_bits(self, value: Any) -> tuple[NDArray[Any], str]:
        if is_key(value):
            return self.to_host(value), f"{_KEY}{jax.random.key_impl(value)}"
        array = _global.gathered(value)
        name = array.dtype.name
        return array.view(f"u{array.itemsize}") if _numpy_lacks(array.dtype) else array, name

    def from_bits(self, array: NDArray[Any], dtype: str) -> Any:
        if dtype.startswith(_KEY):
            return jax.random.wrap_key_data(jnp.array(array), impl=dtype.removeprefix(_KEY))
        # A GPU may have no room for a whole checkpoint beside the state that it is to replace.
        with jax.default_device(_host()):
            return jax.device_put(array.view(jnp.dtype(dtype)))

    def layout(self, value: Any) -> dict[str, Any] | None:
        # One process can read all of an array on its own devices, as if it were not sharded.
        return _global.layout(value) if is_global(value) else None

    def to_shards(self, value: Any) -> list[tuple[tuple[int, ...], Any]]:
        return _global.parts(value) if is_global(value) else super().to_shards(value)

    def from_shards(
        self, read: Callable[..., Any], shape: tuple[int, ...], template: Any, layout: Any
    ) -> Any:
        if not is_global(template):
            return super().from_shards(read, shape, template, layout)
        dtypes = []

        def part(*box: tuple[int, ...]) -> NDArray[Any]:
            array, dtype = read(*box)
            dtypes.append(dtype)
            return array if dtype.startswith(_KEY) else array.view(jnp.dtype(dtype))  # type: ignore[no-any-return]

        made = _global.assembled(part, shape, _global.sharding_for(template, layout))
        impl = dtypes[0].removeprefix(_KEY)
        return made if impl == dtypes[0] else jax.random.wrap_key_data(made, impl=impl)

    def graph(self, values: Sequence[Any]) -> treadle.Graph:
        raise treadle.ConfigError(
            "a JAX array carries no graph: get one from treadle_jax.trace(function, params, x), "
            "which dump_graph takes too"
        )


def replicated(leaf: jax.Array, sharding: Any) -> jax.Array:
    """A copy of one of this process's own arrays on every device of a mesh."""
    copies = _global.spread(np.asarray(_bits(leaf)), sharding)
    return _wrapped(copies, leaf) if is_key(leaf) else copies


def _bits(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


def _wrapped(data: Any, key: jax.Array) -> Any:
    """A key of the same generator as `key`, from a copy of its bits."""
    return jax.random.wrap_key_data(jnp.array(data), impl=jax.random.key_impl(key))


def _host() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None


def _on_cpu(value: jax.Array) -> bool:
    return not is_key(value) and all(device.platform == "cpu" for device in value.devices())


def make_key(key: Any) -> jax.Array:
    """A typed key from a key of either kind, a seed, or None for the run's seed."""
    if key is None:
        key = secrets.randbits(32) if JaxEngine.last_seed is None else JaxEngine.last_seed
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return jax.random.key(key)
    if getattr(key, "shape", None) == (2,) and key.dtype == np.uint32:
        key = jax.random.wrap_key_data(jnp.array(key))
    if not is_key(key) or key.shape:
        raise treadle.ConfigError(f"key must be a seed or one key from jax.random.key, not {key!r}")
    return key.copy()  # type: ignore[no-any-return]
