"""scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak): 1,797 8×8 images."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Split = tuple[NDArray[np.float32], NDArray[np.int64]]


def load() -> tuple[Split, Split]:
    """Training and validation images with their labels. The held-out fifth is always the same."""
    images, labels = load_digits(return_X_y=True)
    x, y = (images / 16).astype(np.float32), labels.astype(np.int64)
    validation, train = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 5])
    return (x[train], y[train]), (x[validation], y[validation])
