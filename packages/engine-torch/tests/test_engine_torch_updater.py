import pickle
import re
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch_parts import OnGradients, Seen, assert_same, batches, examples, network, standard, train

import treadle
from treadle import ConfigError
from treadle_torch import StandardUpdater, TorchUpdater


def by_hand(model, data, clip_norm=None, half=None):
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=half is torch.float16)
    for x, y in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", half, enabled=half is not None):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize(
    ("precision", "half"), [("fp32", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_a_step_is_the_hand_written_one_bit_for_bit(precision, half, clip_norm):
    updater = standard(network(noisy=True), precision=precision, clip_norm=clip_norm)
    train(updater)
    assert_same(updater, by_hand(network(noisy=True), batches(), clip_norm, half))


class Wrapped(nn.Module):
    def __init__(self, result=lambda loss: loss):
        super().__init__()
        self.net, self.result = network(), result

    def forward(self, x, labels):
        return self.result(F.cross_entropy(self.net(x), labels))


Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("with_loss", "shape"),
    [
        (False, lambda x, y: [x, y]),
        (False, lambda x, y: {"labels": y, "x": x}),
        (True, lambda x, y: {"label": y, "image": x}),
        (True, Pair),
        (True, lambda x, y: (x.numpy(), y.numpy())),
    ],
)
def test_batches_may_be_tuples_dicts_or_numpy_arrays(with_loss, shape):
    model = Wrapped()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    arguments = (model.net, optimizer, F.cross_entropy) if with_loss else (model, optimizer)
    train(StandardUpdater(*arguments), [shape(*batch) for batch in batches()], "2 epochs")
    assert_same(model.net, by_hand(network(), batches() * 2))


def test_a_mappings_loss_is_minimised_and_its_scalars_are_reported():
    model = Wrapped(lambda loss: {"loss": loss, "double": 2 * loss, "logits": torch.ones(2)})
    seen = Seen()
    train(StandardUpdater(model, SGD(model.parameters(), 0.1, 0.9)), None, "1 epoch", seen)
    assert_same(model.net, by_hand(network(), batches()))
    first = seen.reports[0]
    assert set(first) == {"main/loss", "main/double"}
    assert first["main/double"] == (2 * first["main/loss"].value, 4)


def test_a_batch_of_no_weight_reports_none_of_a_mappings_scalars():
    model, seen = Wrapped(lambda loss: {"loss": loss, "accuracy": loss * torch.nan}), Seen()
    updater = StandardUpdater(model, SGD(model.parameters()), weight=lambda batch: 0)
    train(updater, None, "1 iteration", seen)
    assert seen.reports == [{}]


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(size=st.integers(1, 6), count=st.integers(2, 4), per_token=st.booleans())
def test_accumulating_equals_one_large_batch(size, count, per_token):
    def run(size, count):
        x, y = examples()
        if per_token:  # some batches have no token that counts, and so a loss of NaN
            y = y.masked_fill(torch.arange(23) % 4 > 1, -100)
        weight = (lambda batch: (batch[1] >= 0).sum()) if per_token else None
        updater, seen = standard(accumulate=count, weight=weight), Seen()
        train(updater, treadle.SerialIterator((x, y), size), "2 epochs", seen)
        return updater, [tuple(map(float, each.get("main/loss", (0, 0)))) for each in seen.reports]

    (small, small_losses), (large, large_losses) = run(size, count), run(size * count, 1)
    assert_same(small, large, 1e-5)
    np.testing.assert_allclose(small_losses, large_losses, atol=1e-5)


def test_evaluation_has_no_gradients_and_puts_each_mode_back():
    model, during = network(noisy=True), []
    model[1].eval()
    model[2].register_forward_hook(lambda m, x, y: during.append((m.training, y.requires_grad)))
    trainer = treadle.Trainer(standard(model), batches())
    with trainer.prepared(), trainer.isolated():
        reports = trainer.observe(batches()[0], "validation")
    assert during == [(False, False)]
    assert list(reports) == ["validation/main/loss"]
    assert [m.training for m in model.modules()] == [True, True, False, True, True, True]


def test_a_model_left_in_eval_mode_draws_a_notice(caplog):
    standard(network(noisy=True).eval())
    assert "model.train()" in caplog.text


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("iteration", [1, 0.5, 0.25, 0.125]), ("epoch", [1, 1, 0.5, 0.5])],
)
def test_the_scheduler_steps_by_iteration_or_epoch(unit, expected):
    model, rates = network(), []
    optimizer = SGD(model.parameters(), 1.0)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    updater = StandardUpdater(
        model, optimizer, F.cross_entropy, scheduler=scheduler, scheduler_step=unit
    )
    note = OnGradients(lambda trainer: rates.append(updater.hyperparameters()["lr"]))
    train(updater, batches(12), "2 epochs", note)
    assert rates == expected
    with pytest.raises(ConfigError, match="driven by the updater's ExponentialLR"):
        updater.set_hyperparameter("lr", 0.1)


def test_when_a_scheduler_steps_must_be_said_unless_its_class_settles_it():
    optimizer = SGD((model := network()).parameters())
    with pytest.raises(ConfigError, match="say when the StepLR steps"):
        StandardUpdater(model, optimizer, scheduler=lr_scheduler.StepLR(optimizer, 2))
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    train(StandardUpdater(model, optimizer, F.cross_entropy, scheduler=cycle))
    assert cycle.last_epoch == 6


def test_a_plateau_scheduler_follows_the_log():
    class Score:
        @treadle.hookimpl
        def after_epoch(self, trainer):
            trainer.log.record({"score": [3, 2, 2, 1][trainer.epoch - 1]})

    def run(**options):
        model = network()
        optimizer = SGD(model.parameters(), 1.0)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        updater = StandardUpdater(model, optimizer, F.cross_entropy, scheduler=plateau, **options)
        return train(updater, batches(12), "4 epochs", Score()).updater.hyperparameters()["lr"]

    assert run(scheduler_metric="score") == 0.5
    with pytest.raises(ConfigError, match="Did you mean 'score'"):
        run(scheduler_metric="scor")
    with pytest.raises(ConfigError, match="scheduler_metric="):
        run()


def test_parameter_groups_keep_their_proportions():
    model = network()
    groups = [
        {"params": model[0].parameters(), "lr": 1.0},
        {"params": model[2].parameters(), "lr": 0.25, "weight_decay": 0.5},
    ]
    updater = StandardUpdater(model, Adam(groups), F.cross_entropy)
    for name, value in [("lr", 0.0), ("lr", 2.0), ("weight_decay", 0.1), ("beta1", 0.5)]:
        updater.set_hyperparameter(name, value)
        assert updater.hyperparameters()[name] == value
    found = [(g["lr"], g["weight_decay"], g["betas"]) for g in updater.optimizer.param_groups]
    assert found == [(2.0, 0, (0.5, 0.999)), (0.5, 0.1, (0.5, 0.999))]


def test_hooks_see_unscaled_gradients_and_no_overflow():
    def first_gradients(precision):
        model, seen = network(), []
        updater = StandardUpdater(
            model,
            SGD(model.parameters(), 0.0),
            lambda output, y: 8 * F.cross_entropy(output, y),
            precision=precision,
        )
        note = OnGradients(lambda _: seen.append(updater.gradients()["main/2/weight"].clone()))
        train(updater, batches()[:1], "8 epochs", note)
        return seen

    half, full = first_gradients("fp16"), first_gradients("fp32")
    assert 0 < len(half) < len(full) == 8
    torch.testing.assert_close(half[0], full[0], atol=0.02, rtol=0)


def test_a_skipped_update_leaves_weights_and_optimizer_alone():
    updater = standard()
    train(updater, None, "1 epoch", OnGradients(treadle.Trainer.skip_update))
    assert_same(updater, network())
    assert not updater.optimizer.state


def test_a_losss_own_parameters_train_and_are_saved_apart():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = nn.Parameter(torch.ones(()))

        def forward(self, output, y):
            return F.cross_entropy(output * self.heat, y)

    model, loss = network(), Tempered()
    updater = StandardUpdater(model, SGD([*model.parameters(), loss.heat], 0.1), loss)
    state = train(updater).updater.state_dict()
    assert list(state["model"]) == list(model.state_dict())
    assert state["loss"]["heat"] == updater.parameters()["loss/heat"] != 1


class Adversaries(TorchUpdater):
    def __init__(self):
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 1)
        modules = {"a": self.a, "b": self.b}
        super().__init__(modules, {name: SGD(m.parameters(), 0.1) for name, m in modules.items()})

    def update(self, batch):
        self.step("a", self.b(self.a(batch[0])).mean())
        self.step("b", -self.b(self.a(batch[0])).mean())


def test_a_custom_step_shows_each_optimizers_gradients_in_turn():
    updater, seen = Adversaries(), []
    train(
        updater,
        batches()[:1],
        "1 epoch",
        OnGradients(lambda _: seen.append([*updater.gradients()])),
    )
    assert seen == [["a/weight", "a/bias"], ["b/weight", "b/bias"]]
    assert list(updater.state_dict()["model"]) == ["a.weight", "a.bias", "b.weight", "b.bias"]
    updater.set_hyperparameter("b/lr", 0.5)
    assert [updater.hyperparameters()[key] for key in ("a/lr", "b/lr")] == [0.1, 0.5]


def test_one_optimizers_backward_pass_stays_out_of_anothers_sum():
    updater, x = Adversaries(), examples()[0]
    before = updater.b.bias.item()
    for _ in range(2):
        updater.backward("b", updater.b(x).mean())
        updater.backward("a", 100 * updater.b(updater.a(x)).mean())
    assert updater.step("b")
    assert updater.b.bias.item() == pytest.approx(before - 0.1 * 2)


class ByFunction(TorchUpdater):
    def __init__(self, **options):
        self.net, self.stepped = network(), []
        optimizer = SGD(self.net.parameters(), 0.1, momentum=0.9)
        super().__init__({"main": self.net}, {"main": optimizer}, **options)

    def update(self, batch):
        self.stepped.append(self.step("main", lambda b: F.cross_entropy(self.net(b[0]), b[1])))


def test_a_custom_step_accumulates_a_function_as_the_standard_one_does():
    x, y = examples()
    data = treadle.SerialIterator((x.numpy(), y.masked_fill(torch.arange(23) < 9, -100)), 4)
    options = {"accumulate": 2, "weight": lambda batch: (batch[1] >= 0).sum(), "precision": "bf16"}
    custom = train(ByFunction(**options), data).updater
    assert custom.stepped == [False, True, True]
    assert_same(custom, train(standard(**options), data).updater)
    with pytest.raises(ConfigError, match="only inside update"):
        custom.step("main", len)


def test_a_rank_whose_first_batch_weighs_nothing_can_unscale():
    class Beside(treadle.World):
        size = 2

        def gather(self, value):
            return [value, value]

        def sum(self, array):
            return array + (len(array) > 2)  # gradients of 1, with the weight 1

    updater = ByFunction(precision="fp16", weight=lambda batch: 0)
    trainer = treadle.Trainer(updater, treadle.SerialIterator(examples(), 4), "1 iteration")
    trainer.world = Beside()
    trainer.run()
    assert updater.stepped == [True]


def test_an_fp16_run_goes_on_after_an_error_in_a_gradient_hook():
    hook = OnGradients(lambda _: 1 / 0)
    trainer = treadle.Trainer(standard(precision="fp16"), batches(), "1 epoch", plugins=[hook])
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    hook.function = id
    trainer.run()
    assert trainer.iteration == 6


@pytest.mark.parametrize("name", ["model", "optimizer", "optimizers", "device"])
def test_a_part_cannot_be_swapped_unnoticed(name):
    with pytest.raises(AttributeError, match=name):
        setattr(standard(), name, None)


def test_a_trainer_pickles_and_goes_on():
    trainer = train(standard(network(noisy=True)), None, "4 iterations")
    twin = pickle.loads(pickle.dumps(trainer))
    for each in (trainer, twin):
        each.budget = "2 epochs"
        each.run()
    assert_same(trainer.updater, twin.updater)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: None, "the loss from the model must be a scalar tensor, and is None"),
        (lambda loss: (loss, loss), "is a tuple"),
        (lambda loss: loss.item(), "is a float"),
        (lambda loss: loss.expand(4), "must be a scalar, and has the shape (4,)"),
        (lambda loss: {"logits": loss}, "returned ['logits'] and no 'loss'"),
        (lambda loss: loss.detach(), "it was detached"),
        (lambda loss: torch.ones((), requires_grad=True), "none of the optimizer's parameters"),
    ],
)
def test_a_wrong_loss_is_named_at_the_first_step(result, message):
    model = Wrapped(result)
    with pytest.raises(ConfigError, match=re.escape(message)):
        train(StandardUpdater(model, SGD(model.parameters(), 0.1)), None, "1 iteration")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": SGD(network().parameters())}, "other parameters than the model: 4 of its 4"),
        ({"optimizer": SGD}, "an optimizer must be an instance"),
        ({"optimizer": torch.optim.LBFGS(network().parameters())}, "LBFGS needs a closure"),
        ({"model": len}, "must be an instance of torch.nn.Module"),
        ({"loss": nn.CrossEntropyLoss}, "loss must be a function or a callable instance"),
        ({"device": "cuda:99"}, "the device cuda:99 is not available"),
        ({"device": "gpu"}, "not 'gpu'"),
        ({"precision": "bf15"}, "Did you mean 'bf16'"),
        ({"accumulate": 0}, "whole number of batches"),
        ({"clip_norm": -1}, "clip_norm is a number above 0"),
        ({"weight": lambda batch: batch[1]}, "weight(batch) must give one number"),
        ({"scheduler": lr_scheduler.StepLR(SGD(network().parameters()), 1)}, "same optimizer"),
        ({"scheduler_step": "epochs"}, "Did you mean 'epoch'"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    model = network()
    sound = {"model": model, "optimizer": SGD(model.parameters()), "loss": F.cross_entropy}
    with pytest.raises(ConfigError, match=re.escape(message)):
        train(StandardUpdater(**sound | options))


def test_a_batch_without_a_target_is_named():
    with pytest.raises(ConfigError, match=r"has the keys \['a', 'b'\]"):
        train(standard(), [dict(zip("ab", batch, strict=True)) for batch in batches()])
