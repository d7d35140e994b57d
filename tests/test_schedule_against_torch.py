"""The values are those of PyTorch's own schedulers and averaging."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as theirs
from torch.optim import swa_utils

import treadle
from treadle_monitoring import Evaluator
from treadle_schedule import AverageWeights, Schedule
from treadle_torch import StandardUpdater

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)
BATCHES = list(zip(X.split(4), Y.split(4), strict=True))
STEPS = 40
mse = nn.functional.mse_loss


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    return model, torch.optim.SGD(model.parameters(), 0.05)


def trainer_of(model, optimizer, out, *plugins, **options):
    updater = StandardUpdater(model, optimizer, mse, **options)
    budget, held_out = (STEPS, "iteration"), {"validation": [(X, Y)]}
    return treadle.Trainer(updater, BATCHES, budget, out=out, eval_data=held_out, plugins=plugins)


def rates_used(optimizer):
    rates = []
    optimizer.register_step_pre_hook(
        lambda *_: rates.append([group["lr"] for group in optimizer.param_groups])
    )
    return rates


def warmed(make):
    return lambda o: theirs.SequentialLR(o, [theirs.LinearLR(o, 0.2, 1, 8), make(o)], [8])


WARM = {"warmup": "2 epochs", "warmup_from": 0.01}
PAIRS = [
    ("constant", WARM, lambda o: theirs.LinearLR(o, 0.2, 1, 8)),
    ("linear", {"end": 0.005, "over": "30 steps"}, lambda o: theirs.LinearLR(o, 1, 0.1, 30)),
    ("cosine", {"end": 0.001}, lambda o: theirs.CosineAnnealingLR(o, STEPS, 0.001)),
    ("cosine", WARM, warmed(lambda o: theirs.CosineAnnealingLR(o, STEPS - 8))),
    ("polynomial", {"power": 2.5, "over": "7 epochs"}, lambda o: theirs.PolynomialLR(o, 28, 2.5)),
    ("exponential", {"factor": 0.9**4}, lambda o: theirs.ExponentialLR(o, 0.9)),
    ("exponential", {"factor": 0.9**4} | WARM, warmed(lambda o: theirs.ExponentialLR(o, 0.9))),
    ("step", {"every": "3 epochs"}, lambda o: theirs.StepLR(o, 12)),
    (
        "milestones",
        {"milestones": ["5 steps", "4 epochs", "16 steps"], "factor": 0.5},
        lambda o: theirs.MultiStepLR(o, [5, 16, 16], 0.5),
    ),
    (
        "inverse",
        {"every": "2 epochs", "warmup": "2 epochs", "power": 0.5},
        lambda o: theirs.LambdaLR(o, lambda t: t / 8 if t < 8 else (8 / t) ** 0.5),
    ),
    (lambda t: 0.01 * (t.iteration % 5), {}, lambda o: theirs.LambdaLR(o, lambda t: t % 5 / 5)),
]


@pytest.mark.parametrize(("kind", "options", "make"), PAIRS)
def test_a_schedule_gives_the_rates_of_pytorchs(tmp_path, kind, options, make):
    model, optimizer = parts()
    ours = rates_used(optimizer)
    trainer_of(model, optimizer, tmp_path, Schedule(kind, **options)).run()

    _, optimizer = parts()
    expected, scheduler = rates_used(optimizer), make(optimizer)
    for _ in range(STEPS):
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(ours, expected, rtol=1e-12, atol=1e-16)


def test_parameter_groups_keep_their_proportions_through_a_warm_up_from_zero(tmp_path):
    model, _ = parts()
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "lr": 0.01}]
    rates = rates_used(optimizer := torch.optim.SGD(groups, 0.04))
    trainer_of(model, optimizer, tmp_path, Schedule("constant", warmup="2 steps")).run()
    np.testing.assert_allclose(rates[:4], [[0, 0], [0.02, 0.005], [0.04, 0.01], [0.04, 0.01]])


@pytest.mark.parametrize("seed", range(12))
def test_a_plateau_drops_when_pytorchs_does(tmp_path, seed):
    random = np.random.default_rng(seed)
    mode, scores = ("min", "max")[seed % 2], np.exp(random.normal(0, 0.1, STEPS).cumsum())
    scores[random.integers(STEPS)] = np.nan
    patience = seed % 4  # PyTorch's drops one row after its patience has run out
    shared = {"cooldown": seed % 3, "factor": 0.5, "threshold": seed / 200}

    class Scores:
        @treadle.hookimpl
        def on_report(self, trainer):
            trainer.log.record({"score": scores[trainer.iteration - 1]})

    model, optimizer = parts()
    ours, schedule = (
        rates_used(optimizer),
        Schedule("plateau", end=1e-4, patience=patience + 1, **{mode: "score"} | shared),
    )
    trainer_of(model, optimizer, tmp_path, schedule, Scores()).run()

    _, optimizer = parts()
    expected = rates_used(optimizer)
    scheduler = theirs.ReduceLROnPlateau(optimizer, mode, min_lr=1e-4, patience=patience, **shared)
    for score in scores:
        optimizer.step()
        scheduler.step(score)
    assert ours == expected and ours[-1] < ours[0]


def test_a_rate_that_a_pytorch_scheduler_drives_is_refused_before_training(tmp_path):
    model, optimizer = parts()
    options = {"scheduler": theirs.StepLR(optimizer, 5), "scheduler_step": "iteration"}
    trainer = trainer_of(model, optimizer, tmp_path, Schedule("cosine"), **options)
    with pytest.raises(treadle.ConfigError, match=r"driven by .* StepLR"), trainer.prepared():
        pass
    other = Schedule("linear", "weight_decay", end=0.1, over="1 epoch")
    trainer_of(model, optimizer, tmp_path, other, **options).run()
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize(
    ("options", "function"),
    [({"decay": 0.9}, swa_utils.get_ema_multi_avg_fn(0.9)), ({"kind": "equal"}, None)],
)
def test_the_average_is_averaged_models(tmp_path, options, function):
    average = AverageWeights(out_name="average.npz", **options)
    (trainer := trainer_of(*parts(), tmp_path, average, Evaluator())).run()

    model, optimizer = parts()
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=function).eval()
    for step in range(STEPS):
        x, y = BATCHES[step % 4]
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
        averaged.update_parameters(model)

    exported, _ = parts()
    with np.load(tmp_path / "average.npz") as file:
        exported.load_state_dict({name: torch.from_numpy(array) for name, array in file.items()})
    torch.testing.assert_close(exported.state_dict(), averaged.module.state_dict())
    score = trainer.log.last["validation/main/loss"]
    assert score == pytest.approx(mse(averaged(X), Y).item(), 1e-4)
    assert score != pytest.approx(mse(model.eval()(X), Y).item(), 1e-2)
