"""Treadle's JAX engine: one jitted step with optax, on any pytree."""

from treadle_jax._graph import trace
from treadle_jax._standard import StandardUpdater
from treadle_jax._updater import JaxUpdater

__all__ = ["JaxUpdater", "StandardUpdater", "trace"]
