import pytest

import treadle


@pytest.fixture(autouse=True)
def seeded():
    """No test may pass or fail by the luck of a shuffle. One that starts a process seeds that."""
    treadle.seed(0)
