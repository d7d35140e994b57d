import gzip
from pathlib import Path

import numpy as np
import pytest

import treadle

CONFIG = Path(__file__).parents[1] / "examples/fashion_mnist/train.toml"


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def accuracy(out, *overrides):
    trainer = treadle.load_config(CONFIG, overrides, out=out)
    trainer.run()
    return trainer.log[trainer.iteration]["test/main/accuracy"]


def test_the_example_learns_from_idx_files(tmp_path):
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        labels, images = rng.integers(0, 4, 128), rng.integers(0, 50, (128, 8, 8))
        images[np.arange(128), 2 * labels] = 255
        write_idx(tmp_path / f"{part}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte.gz", labels)
    overrides = f'experiment.data="{tmp_path}"', "experiment.batch_size=16"
    assert accuracy(tmp_path / "out", *overrides) > 0.95


def test_missing_data_is_an_error_that_says_where_to_get_it(tmp_path):
    with pytest.raises(treadle.ConfigError, match=r"train-images.*dataset-fashion-mnist"):
        accuracy(tmp_path / "out", f'experiment.data="{tmp_path}"')


@pytest.mark.long
def test_the_example_reaches_its_accuracy_on_the_real_data(tmp_path):
    assert accuracy(tmp_path) >= 0.91
