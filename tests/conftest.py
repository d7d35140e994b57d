import os

import pytest
import torch

collect_ignore = ["cluster"]  # they need root and servers, and run only when they are named

# Many processes here use JAX at once, and each would claim most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no CUDA GPU")
