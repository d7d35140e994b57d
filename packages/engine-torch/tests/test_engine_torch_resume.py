import random
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torch_parts import Restore, Seen, assert_same, batches, examples, network, standard, train
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import treadle
from treadle_torch import StandardUpdater, TorchUpdater

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital",  # torchdata's own use of PyTorch
    "ignore:This DataLoader will create",
    "ignore:.*fork",
    "ignore:The epoch parameter",  # older SequentialLR's own use of its parts
)


class Examples:
    treadle_ignore = ("reads",)

    def __init__(self, augment=True):
        (self.x, self.y), self.augment, self.reads = examples(11), augment, 0
        self.own = np.random.default_rng(3)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.reads += 1
        if not self.augment:
            return self.x[index], self.y[index]
        noise = torch.rand(4) + random.random() + np.random.rand() + self.own.random()
        return self.x[index] + noise, self.y[index]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        x, y = examples(11)
        return ((x[i] + torch.rand(4), y[i]) for i in torch.randperm(11))


def seeded():
    return torch.Generator().manual_seed(5)


def sharded(sampler, loader):
    dataset = Examples()
    return loader(dataset, 2, sampler=sampler(dataset, 2, 0))


LOADERS = {
    "shuffled": lambda: DataLoader(Examples(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Examples(), 4, shuffle=True, generator=seeded()),
    "workers": lambda: DataLoader(Examples(), 4, shuffle=True, num_workers=2),
    "workers, own generator": lambda: DataLoader(
        Examples(), 4, shuffle=True, num_workers=1, generator=seeded()
    ),
    "weighted": lambda: DataLoader(Examples(), 4, sampler=WeightedRandomSampler([1] * 11, 11)),
    "sharded": lambda: sharded(DistributedSampler, DataLoader),
    "stream": lambda: DataLoader(Stream(), 4),
    "stateful": lambda: StatefulDataLoader(Examples(), 4, shuffle=True),
    "stateful, own generator": lambda: StatefulDataLoader(
        Examples(), 4, shuffle=True, generator=seeded()
    ),
    "stateful, workers": lambda: StatefulDataLoader(
        Examples(augment=False), 4, shuffle=True, num_workers=1
    ),
    "stateful, sharded": lambda: sharded(StatefulDistributedSampler, StatefulDataLoader),
}


def run(loader, *plugins, seed=0):
    updater = standard(network(noisy=True))
    treadle.seed(seed)
    return train(updater, loader(), "3 epochs", *plugins)


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_resumes_exactly_inside_an_epoch_and_at_its_end(name):
    seen = Seen()
    reference = run(LOADERS[name], seen)
    assert reference.iteration == 9
    for step in (2, 3, 4) if "workers" in name else range(1, 9):
        resumed = run(LOADERS[name], Restore(seen.states[step]), seed=1)
        assert_same(resumed.updater, reference.updater)


def test_a_stateful_loader_is_sought_and_a_stock_one_says_that_it_replays(caplog):
    for name, reads in (("stateful", 33 - 19), ("shuffled", 33 - 11)):
        seen = Seen()
        run(LOADERS[name], seen)
        assert run(LOADERS[name], Restore(seen.states[5])).data.dataset.reads == reads
        assert ("replaying" in caplog.text) == (name == "shuffled")


def test_a_stateful_loader_says_that_its_workers_random_state_is_not_saved(caplog):
    seen = Seen()
    run(LOADERS["stateful, workers"], seen)
    run(LOADERS["stateful, workers"], Restore(seen.states[8]))
    assert "does not save its workers' random state" in caplog.text


def test_persistent_workers_draw_a_warning_on_resuming():
    def loader():
        return DataLoader(Examples(), 4, num_workers=1, persistent_workers=True)

    seen = Seen()
    run(loader, seen)
    with pytest.warns(treadle.TreadleWarning, match="persistent workers"):
        run(loader, Restore(seen.states[6]))


def test_a_distributed_sampler_gets_its_epoch():
    assert run(LOADERS["sharded"]).data.sampler.epoch == 2


@pytest.mark.parametrize("unit", ["iteration", "epoch"])
def test_optimizer_scheduler_and_scaler_resume(unit):
    def run(*plugins):
        model = network(noisy=True)
        optimizer = AdamW(model.parameters(), 0.05)
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 6])]
        updater = StandardUpdater(
            model,
            optimizer,
            lambda output, y: 8 * F.cross_entropy(output, y),
            precision="fp16",
            accumulate=2,
            scheduler=lr_scheduler.SequentialLR(optimizer, parts, [2]),
            scheduler_step=unit,
        )
        return train(updater, batches(3), "4 epochs", *plugins).updater

    seen = Seen()
    reference = run(seen)
    assert seen.states[16]["updater"]["optimizers"]["main"]["scaler"]["scale"] < 2**16
    for step in (1, 4, 4, 7, 12):  # twice, as loading must leave the saved state alone
        assert_same(run(Restore(seen.states[step])), reference)


def test_lazy_layers_resume():
    def run(*plugins):
        torch.manual_seed(0)
        updater = standard(nn.Sequential(nn.LazyLinear(3)))
        assert updater.state_dict()["model"] == updater.parameters() == {}
        return train(updater, None, "1 epoch", *plugins).updater

    seen = Seen()
    reference = run(seen)
    assert_same(run(Restore(seen.states[2])), reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.append(nn.Linear(3, 3)), "model/3.weight is not in the saved state"),
        (lambda m: m[:2], "model/2.weight was saved, and is now gone"),
        (
            lambda m: m[:2].append(nn.Linear(8, 5)),
            "model/2.weight was saved as float32 (3, 8), and is now float32 (5, 8)",
        ),
    ],
)
def test_a_changed_model_is_named_before_anything_is_loaded(change, message):
    state, model = train(standard()).updater.state_dict(), change(network())
    with pytest.raises(treadle.ConfigError, match=re.escape(message)):
        standard(model).load_state_dict(state)
    assert_same(model[0], network()[0])


def test_a_changed_optimizer_is_named_and_the_weights_alone_still_load():
    state, model = train(standard()).updater.state_dict(), network()
    for optimizer, message in (
        (AdamW(model.parameters()), "its class was SGD, and is now AdamW"),
        (SGD(model[0].parameters()), "main/2/weight was in group 0, and is now left out"),
    ):
        with pytest.raises(treadle.ConfigError, match=message):
            StandardUpdater(model, optimizer).load_state_dict(state)
    StandardUpdater(model, optimizer).load_state_dict({"model": state["model"]})
    assert_same(model, state)


def test_another_dtype_is_a_change_to_a_run_but_not_to_weights_to_start_from():
    state, updater = train(standard()).updater.state_dict(), standard(network().double())
    with pytest.raises(treadle.ConfigError, match=r"saved as float32 .* is now float64"):
        updater.load_state_dict(state)
    updater.load_state_dict({"model": state["model"]})
    assert_same(updater.model.float(), state)


def test_frozen_names_only_what_never_trained():
    model = network(noisy=True)
    model[0].requires_grad_(False)
    updater = train(standard(model)).updater
    model[4].requires_grad_(False)
    assert updater.frozen() == ["0.weight", "0.bias"]
    assert list(updater.parameters()) == ["main/1/weight", "main/1/bias"]


def test_tied_weights_are_one_parameter_under_two_keys():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    updater = standard(model)
    assert list(updater.parameters()) == ["main/0/weight"]
    assert list(updater.state_dict()["model"]) == ["0.weight", "1.weight"]


class Thaw:
    """Unfreezes the first layer after an epoch, and lets the rate decay."""

    def __init__(self, add_group):
        self.add_group = add_group

    @treadle.hookimpl
    def before_epoch(self, trainer):
        if trainer.epoch == 1:
            model = trainer.updater.model
            model[0].requires_grad_(True)
            model[1].eval()
            if self.add_group:
                group = {"params": model[0].parameters(), "lr": 0.01}
                trainer.updater.optimizer.add_param_group(group)

    @treadle.hookimpl
    def before_step(self, trainer):
        trainer.updater.set_hyperparameter("lr", 0.1 / (1 + trainer.iteration))


def thawing(add_group):
    model = network(noisy=True)
    model[0].requires_grad_(False)
    optimizer = AdamW(model[int(add_group) :].parameters())
    return StandardUpdater(model, optimizer, F.cross_entropy), batches(8), Thaw(add_group)


def channels_last():
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten()
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer = AdamW(model.parameters(), fused=True)
    return StandardUpdater(model, optimizer, F.cross_entropy), batches(8)


def narrower_state():
    model = network().double()
    data = [(x.double(), y) for x, y in batches(8)]
    return StandardUpdater(model, torch.optim.NAdam(model.parameters()), F.cross_entropy), data


def sparse():
    model = nn.Embedding(3, 3, sparse=True)
    model.register_buffer("neighbours", torch.eye(3).to_sparse())
    return standard(model), [(y, y) for _, y in batches(8)]


class EveryOther(TorchUpdater):
    def __init__(self):
        self.model = network()
        super().__init__({"main": self.model}, {"main": AdamW(self.model.parameters())})

    def update(self, batch):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        (self.step if self.trainer.iteration % 2 else self.backward)("main", loss)


def as_from_a_file(tree):
    if isinstance(tree, torch.Tensor):
        return tree.to_dense().contiguous()
    return {k: as_from_a_file(v) for k, v in tree.items()} if isinstance(tree, dict) else tree


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: thawing(False), id="unfrozen"),
        pytest.param(lambda: thawing(True), id="group added"),
        pytest.param(lambda: (EveryOther(), batches(8)), id="gradients held"),
        *(channels_last, narrower_state, sparse),
    ],
)
def test_what_pytorchs_own_state_leaves_out_resumes_exactly(build):
    def run(plugin):
        torch.manual_seed(0)
        updater, data, *plugins = build()
        train(updater, data, "3 epochs", plugin, *plugins)
        return as_from_a_file(updater.state_dict())

    reference = run(seen := Seen())
    for state in seen.states.values():
        assert_same(run(Restore(as_from_a_file(state))), reference)


def test_a_resume_takes_an_edited_hyperparameter_unless_the_run_had_changed_it():
    def build(x):
        groups = [{"params": (model := network())[0].parameters(), "lr": x / 2}]
        groups += [{"params": model[2].parameters()}]
        optimizer = AdamW(groups, x, betas=(x, x), weight_decay=x, foreach=x > 0.1)
        return StandardUpdater(model, optimizer, F.cross_entropy)

    earlier = train(build(0.1)).updater
    earlier.set_hyperparameter("beta2", 0.9)
    for x in (0.2, 0.4):
        (later := build(x)).load_state_dict(earlier.state_dict())
        groups, earlier = later.optimizer.param_groups, later
        found = [(g["lr"], g["betas"], g["weight_decay"], g["foreach"]) for g in groups]
        assert found == [(x / 2, (x, 0.9), x, True), (x, (x, 0.9), x, True)]


def test_a_momentum_that_was_never_kept_comes_back_as_saved():
    def build(momentum):
        optimizer = torch.optim.RMSprop((model := network()).parameters(), momentum=momentum)
        return StandardUpdater(model, optimizer, F.cross_entropy)

    (later := build(0.9)).load_state_dict(train(build(0)).updater.state_dict())
    assert train(later).updater.hyperparameters()["momentum"] == 0


@pytest.mark.parametrize("edit", [(0.1, 20), (0.2, 20), (0.1, 40)])
@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer, lr, steps: lr_scheduler.StepLR(optimizer, steps // 5),
        lambda optimizer, lr, steps: lr_scheduler.CosineAnnealingLR(optimizer, steps, 0.01),
        lambda optimizer, lr, steps: lr_scheduler.OneCycleLR(optimizer, lr, steps),
    ],
)
def test_an_edited_scheduler_goes_on_as_if_the_run_had_begun_with_it(make, edit, caplog):
    def build(lr, steps):
        optimizer = AdamW((model := network()).parameters(), lr)
        options = {"scheduler": make(optimizer, lr, steps), "scheduler_step": "iteration"}
        return StandardUpdater(model, optimizer, F.cross_entropy, **options)

    saved, resumed = train(build(0.1, 20)).updater, build(*edit)
    saved.set_hyperparameter("weight_decay", 0.5)
    resumed.load_state_dict(saved.state_dict())
    expected = train(build(*edit), None, "2 epochs").updater.hyperparameters()
    assert train(resumed).updater.hyperparameters() == expected | {"weight_decay": 0.5}
    assert ("as if the run had begun with the new settings" in caplog.text) == (edit != (0.1, 20))


def test_an_edited_cycle_that_has_just_come_round_has_its_first_momentum():
    def build(up):
        optimizer = SGD((model := network()).parameters(), momentum=0.9)
        cycle = lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, up)
        return StandardUpdater(model, optimizer, F.cross_entropy, scheduler=cycle)

    saved = train(build(2), None, "6 iterations").updater
    (resumed := build(3)).load_state_dict(saved.state_dict())
    assert resumed.hyperparameters() == build(3).hyperparameters()


def test_an_edited_rate_keeps_a_plateaus_cuts():
    def build(lr):
        optimizer = SGD((model := network()).parameters(), lr)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return StandardUpdater(model, optimizer, scheduler=plateau, scheduler_metric="x"), plateau

    (saved, plateau), (resumed, _) = build(1.0), build(0.5)
    for score in (1, 2):
        plateau.step(score)
    resumed.load_state_dict(saved.state_dict())
    assert resumed.hyperparameters()["lr"] == 0.25


def test_a_scheduler_of_another_class_is_refused():
    def make(kind):
        optimizer = SGD((model := network()).parameters())
        return StandardUpdater(
            model, optimizer, scheduler=kind(optimizer, 1), scheduler_step="epoch"
        )

    with pytest.raises(treadle.ConfigError, match="was StepLR, and is now ExponentialLR"):
        make(lr_scheduler.ExponentialLR).load_state_dict(make(lr_scheduler.StepLR).state_dict())


def test_weights_to_start_from_may_hold_tied_ones_under_one_name():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    standard(model).load_state_dict({"model": {"0.weight": torch.ones(3, 2)}})
    assert model[1].weight.equal(torch.ones(3, 2))
