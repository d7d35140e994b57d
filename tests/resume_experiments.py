"""Small runs on each engine, with every kind of state that a resume must bring back."""

import random

import numpy as np

import treadle
from treadle import SerialIterator, Trainer

CONFIG = """
seed = 0
budget = "4 epochs"

[experiment]
factory = "resume_experiments:{engine}_run"

[plugins.monitor]
trigger = "3 iterations"

[plugins.evaluate]
trigger = "4 iterations"

[plugins.checkpoint]
trigger = "2 iterations"
keep = 2
save_separately = ["model"]

[plugins.best]
use = "checkpoint"
trigger = {{ min = "validation/main/loss" }}
keep = 1
"""


def configure(folder, engine):
    (folder / "train.toml").write_text(CONFIG.format(engine=engine))
    return folder / "train.toml"


def weights(trainer):
    model = trainer.updater.state_dict()["model"]
    return {key: treadle.arrays.to_bits(value).array.tobytes() for key, value in model.items()}


def rows(out):
    return [{k: v for k, v in row.items() if k != "elapsed"} for row in treadle.read_log(out)]


def examples(count):
    x = np.random.default_rng(count).normal(size=(count, 5)).astype(np.float32)
    return x, x[:, :3].argmax(1)


class Jittered:
    """Augments with Python's and NumPy's global generators, and with one of its own."""

    def __init__(self):
        self.x, self.y = examples(23)
        self.own = np.random.default_rng(5)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.own.random()
        return self.x[index] + np.float32(noise / 30), self.y[index]


def _trainer(updater, data=None):
    data = SerialIterator(Jittered(), 4, shuffle=True) if data is None else data
    return Trainer(updater, data, eval_data={"validation": SerialIterator(examples(9), 5)})


def numpy_run(hidden: int = 8):
    import treadle_numpy as nn

    layers = nn.Linear(hidden), nn.BatchNorm(), nn.functions.relu, nn.Dropout(0.3), nn.Linear(3)
    return _trainer(nn.StandardUpdater(nn.Classifier(nn.Sequential(*layers)), nn.Adam(lr=0.03)))


def torch_run(hidden: int = 8, workers: int = 2, device: str = "cpu"):
    import torch
    from torch import nn

    from treadle_torch import StandardUpdater

    model = nn.Sequential(
        nn.Linear(5, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(0.3), nn.LazyLinear(3)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 15], 0.5)
    data = torch.utils.data.DataLoader(Jittered(), 4, shuffle=True, num_workers=workers)
    options = {"device": device, "scheduler": scheduler, "scheduler_step": "iteration"}
    return _trainer(StandardUpdater(model, optimizer, nn.CrossEntropyLoss(), **options), data)


def cuda_run():
    return torch_run(device="cuda")


def jax_run(hidden: int = 8):
    import jax
    import optax

    from treadle_jax import StandardUpdater

    def loss(params, state, batch, key):
        h = jax.nn.relu(batch[0] @ params["w1"] - state["mean"])
        if treadle.config.train:
            h = h * jax.random.bernoulli(key, 0.7, h.shape)
        losses = optax.softmax_cross_entropy_with_integer_labels(h @ params["w2"], batch[1])
        return losses.mean(), {"mean": 0.9 * state["mean"] + 0.1 * h.mean(0)}

    shapes = {"w1": (5, hidden), "w2": (hidden, 3)}
    params = {name: np.random.randn(*shape).astype(np.float32) for name, shape in shapes.items()}
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, 30))
    state = {"mean": np.zeros(hidden, np.float32)}
    return _trainer(StandardUpdater(loss, params, optimizer, state=state))
