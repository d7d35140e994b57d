"""Models whose buffers change their form during a run, or whose mode changes their weights."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator
from treadle_schedule import AverageWeights
from treadle_torch import StandardUpdater


def trainer_of(make, budget, out, *plugins):
    torch.manual_seed(0)
    net, data = make(), [(torch.randn(4, 3), torch.randn(4, 3)) for _ in range(3)]
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.1)
    updater = StandardUpdater(net, optimizer, nn.MSELoss())
    return treadle.Trainer(updater, data, budget, eval_data={"v": data}, out=out, plugins=plugins)


def trained(*args):
    trainer = trainer_of(*args)
    trainer.run()
    return trainer


def weights(trainer):
    return {key: x.tolist() for key, x in trainer.updater.model.state_dict().items()}


def quantised():
    from torch.ao import quantization

    net = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 3))
    net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(net)


class Remembering(nn.Linear):
    def __init__(self, start=2):
        super().__init__(3, 3)
        self.register_buffer("mean", None)
        self.register_buffer("bank", torch.zeros(start, 3))
        self.register_buffer("warm_up", torch.ones(3))

    def forward(self, x):
        if self.training:
            self.mean = x.mean(0) if self.mean is None else (self.mean + x.mean(0)) / 2
            self.bank.resize_(len(self.bank) + 1, 3)[-1] = x[0]
            if not hasattr(self, "first"):
                self.register_buffer("first", x[1].clone())
            if self.warm_up is not None:
                x, self.warm_up = x + self.warm_up, None
        return super().forward(x - self.mean + self.bank.sum(0) / 9 + self.first)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
@pytest.mark.parametrize("make", [quantised, Remembering])
def test_buffers_that_change_their_form_resume_exactly(make, tmp_path):
    whole = trained(make, "6 iterations", tmp_path / "whole")
    for budget in ("2 iterations", "3 iterations", "6 iterations"):
        resumed = trained(make, budget, tmp_path / "parts", Checkpoint("1 iteration"), Evaluator())
    assert weights(resumed) == weights(whole)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
def test_observers_take_their_sizes_from_weights_alone(tmp_path):
    source, fresh = trained(quantised, "1 epoch", tmp_path), trainer_of(quantised, None, tmp_path)
    fresh.updater.load_state_dict({"model": source.updater.state_dict()["model"]})
    assert weights(fresh) == weights(source)


def test_a_grown_model_goes_back_to_an_earlier_state(tmp_path):
    trainer = trainer_of(Remembering, "1 epoch", tmp_path)
    before, state = weights(trainer), trainer.updater.state_dict()
    state["model"] = {key: x.clone() for key, x in state["model"].items()}
    trainer.run()
    trainer.updater.load_state_dict(state)
    assert weights(trainer) == before


def test_a_model_built_with_other_buffers_is_refused_and_left_alone(tmp_path):
    state = trained(Remembering, "1 epoch", tmp_path).updater.state_dict()
    other = trainer_of(lambda: Remembering(start=3), None, tmp_path)
    before = weights(other)
    with pytest.raises(treadle.ConfigError, match="model/bank was saved as"):
        other.updater.load_state_dict(state)
    assert weights(other) == before


class Folding(nn.Module):
    """In evaluation mode, the low-rank part is inside the weight, which is trained too."""

    def __init__(self):
        super().__init__()
        self.weight, self.down, self.up = (nn.Parameter(torch.randn(3, 3)) for _ in range(3))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (self.down @ self.up).detach() * (-1 if mode else 1)
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight + self.down @ self.up if self.training else self.weight)


class Caching(Folding):
    def train(self, mode=True):
        self.cached = None if mode else (self.weight + self.down @ self.up).detach()
        return nn.Module.train(self, mode)

    def forward(self, x):
        return super().forward(x) if self.training else x @ self.cached


def experiment(kind: str):
    return trainer_of(globals()[kind], "2 epochs", "run")


@pytest.mark.parametrize("make", [Folding, Caching])
def test_the_average_is_what_is_scored_and_saved(make, tmp_path, capsys):
    plain = trained(make, "2 epochs", tmp_path / "plain")
    average = AverageWeights(decay=0.8, out_name="average.npz")
    trainer = trained(make, "2 epochs", tmp_path / "run", Evaluator(), average, Checkpoint())
    assert weights(trainer) == weights(plain)
    net = make()
    net.load_state_dict(
        {k: torch.tensor(x) for k, x in np.load(trainer.out / "average.npz").items()}
    )
    score = np.mean([nn.functional.mse_loss(net(x), y).item() for x, y in trainer.data])
    assert trainer.log.last["v/main/loss"] == pytest.approx(score, rel=1e-5)

    from treadle_monitoring._commands import evaluate

    config = tmp_path / "train.toml"
    config.write_text(
        f'out = "run"\n[experiment]\nfactory = "{__name__}:experiment"\nkind = "{make.__name__}"\n'
        "[plugins.average-weights]\ndecay = 0.8\n[plugins.checkpoint]\n"
    )
    evaluate([str(config), "--json", "--out", str(trainer.out)])
    assert json.loads(capsys.readouterr().out)["v/main/loss"] == pytest.approx(score, rel=1e-5)
