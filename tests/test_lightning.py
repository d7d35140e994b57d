"""LightningModules under Treadle, against Lightning's own `fit`."""

import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import ConfigError
from treadle._cli import main
from treadle_checkpoint import Checkpoint
from treadle_monitoring import Evaluator, NanGuard, Statistics, TrainingDataMonitoring
from treadle_torch.lightning import LightningUpdater

pytestmark = [
    pytest.mark.xdist_group("hugging face"),  # torchmetrics imports transformers
    pytest.mark.filterwarnings("ignore", "error::treadle.TreadleWarning"),
]
X = torch.randn(22, 3, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()


@functools.cache
def modules():
    """Lightning is slow to import, so only the process that runs these tests does so."""
    import lightning
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2))
            self.seen, self.held_out = (
                torchmetrics.Accuracy("multiclass", num_classes=2) for _ in "ab"
            )
            self.best = torchmetrics.MaxMetric()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.cross_entropy(scores := self(batch[0]), batch[1])
            self.seen(scores, batch[1])
            self.log_dict({"train_loss": loss, "accuracy": self.seen}, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.held_out.update(scores := self(batch[0]), batch[1])
            self.log("val_loss", nn.functional.cross_entropy(scores, batch[1]))
            self.log("val_accuracy", self.held_out)
            self.log("examples", float(len(scores)), reduce_fx="sum")

        def on_validation_epoch_end(self):
            self.best.update(-self.held_out.compute())
            self.log("best", self.best.compute())

        def predict_step(self, batch, batch_idx):
            return self(batch[0]).argmax(1)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.1)
            cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": cycle, "interval": "step"},
            }

    class Plateau(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5, 0.9)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            often = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}
            return [optimizer], [
                {"scheduler": plateau, "monitor": "val_loss"},
                often | {"frequency": 4},
                lr_scheduler.ExponentialLR(optimizer, 0.7),
            ]

    class Hooked(Classifier):
        """Every hook leaves a mark on the weights."""

        def setup(self, stage):
            self.net.append(nn.Linear(2, 2))
            self.scale = 1.0

        def on_fit_start(self):
            nn.init.ones_(self.net[0].bias)

        def on_train_epoch_start(self):
            self.net[2].p = 0.1 * (self.current_epoch + 1) / self.trainer.max_epochs

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.trainer.training * 0.1, batch[1]

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) * self.scale
            return None if batch_idx == 1 else {"loss": loss, "index": batch_idx}

        def on_before_optimizer_step(self, optimizer):
            self.scale += 0.01 * self.global_step + self.trainer.is_last_batch

        def configure_gradient_clipping(self, optimizer, gradient_clip_val, **options):
            self.clip_gradients(optimizer, 0.2, "value")

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            optimizer.param_groups[0]["weight_decay"] += 0.01 * epoch

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.scale += 0.01 * float(outputs.get("loss", 0)) * outputs.get("index", 0)

        def on_validation_end(self):
            self.scale *= 0.5

        def on_train_epoch_end(self):
            self.scale += float(self.trainer.callback_metrics["val_loss"])
            self.log("scale", self.scale)

        def on_save_checkpoint(self, checkpoint):
            checkpoint |= {"mark": self.global_step, "object": self.net}

        def on_load_checkpoint(self, checkpoint):
            assert checkpoint["mark"] == checkpoint["global_step"]
            assert checkpoint["object"] is self.net

    class Manual(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.critic = False, nn.Linear(2, 1)

        def training_step(self, batch, batch_idx):
            for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
                self.toggle_optimizer(optimizer)
                loss = sign * self.critic(self(batch[0])).tanh().mean() * (1 + self.global_step)
                self.manual_backward(loss)
                if sign > 0 or batch_idx % 4 == 3:
                    self.clip_gradients(optimizer, 1.0, "norm")
                    optimizer.step()
                    optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)
            self.log("train_loss", loss)
            self.lr_schedulers().step()

        def configure_optimizers(self):
            first, second = (
                torch.optim.Adam(x.parameters(), 0.05) for x in (self.net, self.critic)
            )
            decay = lr_scheduler.ExponentialLR(second, 0.9)
            return {"optimizer": first}, {"optimizer": second, "lr_scheduler": decay}

    class Closure(Classifier):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    return SimpleNamespace(**locals())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaders():
    examples = TensorDataset(X, Y)
    # With a generator of its own, it leaves the global one alone under Lightning too.
    return DataLoader(examples, 4, shuffle=True), DataLoader(
        examples, 5, generator=torch.Generator()
    )


def fit(make, data=loaders, package="lightning", accumulate=1, clip_norm=None, precision="fp32"):
    treadle.seed(0)
    module, (training, validation) = make(), data()
    trainer = __import__(package).Trainer(
        max_epochs=3,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=clip_norm,
        precision={"fp32": "32-true", "bf16": "bf16-mixed"}[precision],
        accelerator="cpu",
        logger=False,
        num_sanity_val_steps=0,
        limit_val_batches=float(validation is not None),
        **dict.fromkeys(
            ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        ),
    )
    trainer.fit(module, training, validation)
    return module, {key: value.item() for key, value in trainer.callback_metrics.items()}


def build(make, *plugins, data=loaders, **options):
    treadle.seed(0)
    module, (training, validation) = make(), data()
    streams = {} if validation is None else {"validation": validation}
    plugins = [*plugins, TrainingDataMonitoring(), *[Evaluator()] * len(streams)]
    updater = LightningUpdater(module, **options)
    return treadle.Trainer(updater, training, "3 epochs", eval_data=streams, plugins=plugins)


def weights(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


class StopAt:
    def __init__(self, iteration):
        self.iteration = iteration

    @treadle.hookimpl
    def should_stop(self, trainer):
        return "a test" if trainer.iteration == self.iteration else None


def in_pieces(make, stops, *plugins, **options):
    for stop in (*stops, None):
        trainer = build(make, Checkpoint(), StopAt(stop), *plugins, **options)
        trainer.run()
    return trainer


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Classifier", {"accumulate": 4, "clip_norm": 0.3}),
        ("Classifier", {"precision": "bf16"}),
        ("Plateau", {}),
        ("Hooked", {"accumulate": 2}),
        ("Manual", {}),
        ("Closure", {"clip_norm": 0.5}),
    ],
)
def test_a_watched_and_resumed_run_has_the_weights_and_logs_of_fit(name, options, caplog):
    make = getattr(modules(), name)
    expected, logged = fit(make, **options)
    trainer = in_pieces(make, (1, 3, 4), NanGuard(), **options)
    assert weights(trainer.updater.model) == weights(expected)
    assert "not exact" not in caplog.text
    last = trainer.log.last
    for key in ("val_loss", "val_accuracy", "examples", "best"):
        assert last[f"validation/main/{key}"] == pytest.approx(logged[key], rel=1e-5)
    for key in logged.keys() & {"train_loss_epoch", "accuracy_epoch", "scale"}:
        assert last[f"main/{key}"] == logged[key]


@pytest.mark.parametrize("name", ["BoringModel", "ManualOptimBoringModel", "DemoModel"])
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_lightnings_boring_demos_have_the_weights_of_fit(name, package):
    path = {"lightning": "lightning.pytorch"}.get(package, package)
    demos = __import__(f"{path}.demos.boring_classes", fromlist=[name])

    def data():
        examples = demos.RandomDataset(32, 6)
        own = torch.Generator()
        validates = name != "DemoModel" or None
        return DataLoader(examples, 2, True), validates and DataLoader(examples, generator=own)

    expected, _ = fit(getattr(demos, name), data, package)
    trainer = in_pieces(getattr(demos, name), [4], data=data)
    assert weights(trainer.updater.model) == weights(expected)


@pytest.mark.parametrize("name", ["transformer", "lstm"])
def test_lightnings_language_demos_have_the_weights_of_fit(name):
    from lightning.pytorch.demos import lstm, transformer

    def make():
        module = (lstm.LightningLSTM if name == "lstm" else transformer.LightningTransformer)(7)
        module.prepare_data = lambda: None  # it would download WikiText
        if name == "lstm":
            module.model = lstm.SimpleLSTM(7, 4, 4, 2)
        else:
            module.model = transformer.Transformer(7, 4, 2, 4, 1)
        return module

    def data():
        return DataLoader(TensorDataset(*torch.randint(7, (2, 6, 2))), 2), None

    expected, _ = fit(make, data)
    assert weights(in_pieces(make, [4], data=data).updater.model) == weights(expected)


def test_plugins_see_and_skip_the_modules_updates_and_predict_is_its_predict_step():
    class Skip:
        @treadle.hookimpl
        def before_update(self, trainer):
            trainer.skip_update()

    trainer = build(modules().Classifier, Skip(), Statistics(), precision="fp16")
    before = weights(module := trainer.updater.model)
    trainer.run()
    assert weights(module) == before and any("grad" in key for key in trainer.log.last)
    assert torch.equal(trainer.updater.predict([X]), module.eval()(X).argmax(1))


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"configure_callbacks": lambda self: [object()]}, "defines configure_callbacks"),
        ({"configure_sharded_model": lambda self: 0}, "defines configure_sharded_model"),
        ({"training_epoch_end": lambda self, outputs: 0}, "defines training_epoch_end"),
        ({"training_step": lambda self, dataloader_iter: 0}, "takes dataloader_iter"),
        ({"on_train_batch_start": lambda *_: -1}, "returned -1"),
        ({"on_train_start": lambda self: self.trainer.fit_loop.skip}, "trainer.fit_loop.skip is"),
        ({"validation_step": lambda self, batch: 0}, "unknown monitor 'val_loss'"),
    ],
)
def test_what_would_not_be_called_is_refused_by_name(members, said):
    members = {"on_validation_epoch_end": lambda self: self.log("other", 1.0)} | members
    with pytest.raises(ConfigError, match=said):
        build(type("Own", (modules().Plateau,), members)).run()


@pytest.mark.slow
def test_gluonts_deepar_has_the_weights_of_fit():
    from gluonts.torch.model.deepar import DeepARLightningModule

    def make():
        sizes = {"context_length": 4, "prediction_length": 2, "lags_seq": [1, 2], "freq": "D"}
        return DeepARLightningModule(sizes | {"hidden_size": 4, "cardinality": [1]}, patience=0)

    def data():
        inputs = make().model.describe_inputs(3).zeros()
        extra = {"future_target": torch.ones(3, 2), "future_observed_values": torch.ones(3, 2)}
        batches = [
            {
                k: v + torch.rand(v.shape) if v.is_floating_point() else v
                for k, v in (inputs | extra).items()
            }
            for _ in range(4)
        ]
        return [DataLoader(x, None, generator=torch.Generator()) for x in (batches, batches[:2])]

    expected, logged = fit(make, data)
    trainer = in_pieces(make, [2, 4, 7], data=data)
    assert weights(trainer.updater.model) == weights(expected)
    assert trainer.log.last["validation/main/val_loss"] == pytest.approx(logged["val_loss"])


@pytest.mark.slow
def test_pytorch_forecastings_fusion_transformer_has_the_weights_of_fit():
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    table = pd.DataFrame({"t": range(22), "y": X[:, 0].numpy(), "group": "a"})
    lengths = {"max_encoder_length": 4, "max_prediction_length": 2}
    series = TimeSeriesDataSet(
        table, "t", "y", ["group"], time_varying_unknown_reals=["y"], **lengths
    )

    def make():
        module = TemporalFusionTransformer.from_dataset(series, hidden_size=4, log_interval=-1)
        module.treadle_ignore = ["_output_class"]  # a class that it makes on first use
        return module

    def data():
        own = torch.Generator()
        return series.to_dataloader(True, 4), series.to_dataloader(False, 8, generator=own)

    expected, logged = fit(make, data)
    trainer = in_pieces(make, [2, 4, 7], data=data)
    assert weights(trainer.updater.model) == weights(expected)
    assert trainer.log.last["validation/main/val_loss"] == pytest.approx(logged["val_loss"])


def with_a_datamodule():
    import lightning

    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.batches = [(X[:12], Y[:12]), (X[12:], Y[12:])]

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch[0], batch[1]

    class Module(modules().Classifier):
        def setup(self, stage):
            self.epochs = self.trainer.max_epochs  # not known until the trainer runs

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("loader", float(dataloader_idx))

        def test_step(self, batch, batch_idx):
            self.log("largest", batch[0].max(), reduce_fx="max")

        def on_validation_epoch_end(self):
            pass

        def on_train_epoch_end(self):
            self.trainer.should_stop = self.current_epoch == self.epochs - 2

    updater = LightningUpdater(Module(), datamodule=(data := Data()))
    streams = dict.fromkeys(["near", "far", "test"], data.batches)
    return treadle.Trainer(updater, data.batches, "3 epochs", eval_data=streams)


def test_the_commands_run_a_module_with_a_datamodule_and_several_streams(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "train.toml").write_text(
        f'[experiment]\nfactory = "{__name__}:with_a_datamodule"\n[plugins.checkpoint]\n'
        '[plugins.evaluate]\nstreams = ["near", "far"]\n'
    )
    (trainer := treadle.load_config("train.toml")).run()
    assert trainer.epoch == 2
    assert main(["evaluate", "train.toml", "--json"]) == 0
    scores = {"near/main/loader": 0, "far/main/loader": 1, "test/main/largest": 2 * X.max().item()}
    assert json.loads(capsys.readouterr().out) == scores
    assert main(["predict", "train.toml", "--stream", "test", "--output", "out.csv"]) == 0
    expected = trainer.updater.model.eval()(2 * X).argmax(1).tolist()
    assert (tmp_path / "out.csv").read_text().split() == ['"output"', *map(str, expected)]
