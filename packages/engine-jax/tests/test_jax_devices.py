import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from treadle import arrays
from treadle_jax import StandardUpdater

X = np.arange(12, dtype="float32").reshape(4, 3) / 10

SHARDED = """
import jax, numpy as np, optax, treadle
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from treadle_jax import StandardUpdater

def trained(place):
    params = {"w": place(np.ones((4, 2), "float32")), "b": np.zeros(2), "c": np.ones(2)}
    loss = lambda p, x, key: ((x @ p["w"] * p["c"] + p["b"]) ** 2).mean()
    updater = StandardUpdater(loss, params, optax.adam(0.1))
    for _ in range(2):
        updater.update(place(np.eye(4, dtype="float32")))
        state = updater.state_dict()
        updater.load_state_dict(state | {"model": jax.tree.map(np.array, state["model"])})
    return updater.params["w"]

rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
sharded = trained(lambda x: jax.device_put(x, rows))
assert sharded.sharding.is_equivalent_to(rows, 2) and len(sharded.devices()) == 2
np.testing.assert_allclose(sharded, trained(np.asarray), rtol=1e-5)
"""

MOVED = """
import jax, numpy as np, optax
from treadle_jax import StandardUpdater

def on(device):
    def loss(params, state, x, key):
        noise = jax.random.normal(key, x.shape) + jax.random.normal(state["key"], x.shape)
        state = {"key": jax.random.fold_in(state["key"], 1), "seen": state["seen"] + 1}
        return ((x * params["w"] + noise) ** 2).mean(), state

    # The optimizer's count and the model's state are left for JAX to place.
    params, key = jax.device_put(({"w": np.ones(3, "float32")}, jax.random.key(0)), device)
    state = {"key": jax.random.key(1), "seen": 0}
    return StandardUpdater(loss, params, optax.adam(0.1), state=state, key=key)

x = np.ones((2, 3), "float32")
for first, second in (jax.devices(), jax.devices()[::-1]):
    there, here = on(first), on(second)
    there.update(x)
    here.load_state_dict(there.state_dict())
    there.update(x), here.update(x)
    assert here.params["w"].devices() == {second} and here.state["seen"] == 2
    np.testing.assert_array_equal(here.params["w"], there.params["w"])
"""


def on_two_devices(script):
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | devices)


def test_sharded_parameters_stay_sharded_through_steps_and_loading():
    on_two_devices(SHARDED)


def test_a_state_taken_on_one_device_goes_on_on_another():
    on_two_devices(MOVED)


def test_like_takes_a_placed_key_that_a_jitted_function_closes_over():
    placed = jax.device_put(jax.random.key(1, impl="rbg"), jax.devices()[0])
    template = jax.random.key(2, impl="rbg")
    assert jax.jit(lambda: arrays.like(placed, template))() == placed


def loss(params, x, key):
    return jnp.mean((x * params["w"] + params["b"] + jax.random.normal(key, x.shape)) ** 2)


def updater_on(device, **options):
    params = jax.device_put({"w": jnp.ones(3), "b": jnp.zeros(3)}, device)
    return StandardUpdater(loss, params, optax.adam(0.1), key=0, **options)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    try:
        return jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX finds no GPU")


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 0.5}])
def test_a_run_stays_on_its_device_and_its_state_goes_on_on_the_cpu(train, device, options):
    there, here = updater_on(device, **options), updater_on(jax.devices("cpu")[0], **options)
    with jax.transfer_guard_device_to_host("disallow"):
        steps = train(there, [X] * 4)
    value = steps[-1]["main/loss"].value
    with jax.transfer_guard_device_to_host("disallow"):
        norm, stacked = arrays.reduce(value, "norm"), arrays.stack([value, value])
    assert value.devices() == {device}
    assert_allclose(stacked, [norm, norm], rtol=1e-6)
    here.load_state_dict(there.state_dict())
    for updater in (there, here):
        train(updater, [X] * 4)
    assert there.params["w"].devices() == {device}
    assert_allclose(there.params["w"], here.params["w"], rtol=1e-4)
