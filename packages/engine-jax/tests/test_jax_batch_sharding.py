"""What `batch_sharding` refuses. Meshes of several devices and processes are tested in tests/."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

from treadle import ConfigError
from treadle_jax import StandardUpdater
from treadle_jax._mesh import _concatenated


def test_a_partition_spec_alone_is_refused():
    with pytest.raises(ConfigError, match=r"batch_sharding must be a jax\.sharding\.NamedSharding"):
        StandardUpdater(
            lambda params, batch, key: params.sum(),
            jax.numpy.ones(2),
            optax.sgd(0.1),
            batch_sharding=PartitionSpec("data"),
        )


def test_the_processes_fields_are_joined_by_rows_or_must_be_equal():
    assert _concatenated((np.ones((2, 3)), np.zeros((1, 3))), [2, 1]).sum(1).tolist() == [3, 3, 0]
    assert _concatenated((np.array(7), np.array(7)), [2, 1]) == 7
    for parts in ((np.ones((2, 3)), np.ones((1, 4))), (np.array(7), np.array(8))):
        with pytest.raises(ConfigError, match="cannot be joined into one"):
            _concatenated(parts, [2, 1])
