"""Data from Hugging Face, torchdata, Grain and WebDataset, resumed through real checkpoints."""

import gc
import json
import shutil
import warnings

import datasets
import grain
import numpy as np
import pytest
import torch
import webdataset
from torch.utils import data as loading
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import treadle
from treadle import TreadleWarning
from treadle_checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork",
    "ignore:.*set_vital",  # inside torchdata
    "ignore:This DataLoader will create",
    "ignore:Length of IterableDataset",
    "ignore::ResourceWarning",
)
COUNT = 16


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for shard in range(2):
        numbers = range(shard * 8, shard * 8 + 8)
        lines = "".join(json.dumps({"x": number}) + "\n" for number in numbers)
        (tmp_path / f"{shard}.jsonl").write_text(lines)
        with webdataset.TarWriter(f"{shard}.tar") as tar:
            for number in numbers:
                tar.write({"__key__": str(number), "cls": number})


class Noting(treadle.Updater):
    """Notes each batch, and draws as dropout does."""

    def __init__(self):
        self.seen, self.ends = [], []

    def update(self, batch):
        values = batch["x"] if isinstance(batch, dict) else batch
        self.seen.append((np.asarray(values).ravel().tolist(), torch.rand(1).item()))

    def end_epoch(self):
        self.ends.append(len(self.seen))


def train(data, out, steps, *, replay=True, plugins=(), **options):
    treadle.seed(0)
    plugins = [*plugins, Checkpoint([], background=False, replay=replay)]
    budget = (steps, "iteration")
    trainer = treadle.Trainer(Noting(), data(), budget, out=out, plugins=plugins, **options)
    trainer.run()
    return trainer.updater


def assert_resumes(data, stops=(2, 4, 5, 7), steps=10, **options):
    """Most data here has four batches, so that it stops inside epochs and at an end."""
    reference = train(data, "whole", steps, **options)
    for stop in (*stops, steps):
        resumed = train(data, "parts", stop, **options)
    assert resumed.seen == reference.seen
    shutil.rmtree("parts"), shutil.rmtree("whole")
    return [batch for batch, _ in reference.seen]


def stream():
    return datasets.Dataset.from_dict({"x": range(COUNT)}).to_iterable_dataset(num_shards=2)


def files():
    names = ["0.jsonl", "1.jsonl"]
    return datasets.load_dataset(
        "json", data_files=names, split="train", streaming=True, cache_dir="cache"
    )


def jitter(example):
    return {"x": example["x"] + np.random.rand()}


STREAMS = {
    "plain": stream,
    "shuffled files": lambda: files().shuffle(seed=0, buffer_size=6),
    "random transform": lambda: stream().map(jitter),
    "mixed": lambda: datasets.interleave_datasets([stream(), stream()], [0.6, 0.4], seed=1).take(
        16
    ),
}
FEEDS = {
    "directly": lambda data: data.batch(4),
    "stock": lambda data: DataLoader(data, 4),
    "stateful": lambda data: StatefulDataLoader(data, 4),
}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("kind", STREAMS)
def test_a_hugging_face_stream_resumes_and_is_reshuffled(kind, feed, caplog):
    def data():
        return FEEDS[feed](STREAMS[kind]())

    seen = assert_resumes(data)
    assert_resumes(data, stops=(4, 6), epoch_length=3)
    assert kind != "shuffled files" or seen[:4] != seen[4:8]
    restores = feed != "stock" and kind in ("plain", "mixed")
    assert ("replaying" not in caplog.text) == restores


@pytest.mark.parametrize("kind", ["plain", "shuffled files", "random transform"])
def test_a_hugging_face_stream_resumes_in_workers(kind):
    assert_resumes(lambda: StatefulDataLoader(STREAMS[kind](), 4, num_workers=1), stops=(4, 5))


class Cycle:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def test_a_stateful_loader_inside_other_data_is_replayed_from_its_start():
    assert_resumes(lambda: Cycle(StatefulDataLoader(stream(), 4)))
    assert_resumes(lambda: Cycle(StatefulDataLoader(range(COUNT), 4, shuffle=True)))


def test_a_shuffle_buffer_can_be_given_up_for_a_quick_resume(caplog):
    def data():
        return StatefulDataLoader(stream().shuffle(seed=0, buffer_size=6), 2)

    train(data, "run", 2)
    with pytest.warns(TreadleWarning, match="not exact.*shuffle buffer"):
        assert len(train(data, "run", 3, replay=False).seen) == 3
    assert "replaying" not in caplog.text
    with pytest.warns(TreadleWarning, match="not exact"):  # no replay leads to where that went
        train(data, "run", 4)


class Counting(loading.Sampler):
    passes = 0

    def __len__(self):
        return COUNT

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(np.random.permutation(COUNT), self.passes).tolist())


def seeded():
    return torch.Generator().manual_seed(3)


INDICES = range(COUNT)
SAMPLERS = {
    "sequential": lambda: loading.SequentialSampler(INDICES),
    "random": lambda: loading.RandomSampler(INDICES),
    "replacing": lambda: loading.RandomSampler(INDICES, True, generator=seeded()),
    "subset": lambda: loading.SubsetRandomSampler(INDICES),
    "weighted": lambda: loading.WeightedRandomSampler(range(1, COUNT + 1), COUNT),
    "distributed": lambda: loading.DistributedSampler(INDICES, 1, 0),
    "stateful": lambda: StatefulDistributedSampler(INDICES, 1, 0),
    "own": Counting,
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_stateful_loader_resumes_with_any_sampler(kind, caplog):
    def batches():
        return loading.BatchSampler(SAMPLERS[kind](), 4, False)

    assert_resumes(lambda: StatefulDataLoader(INDICES, 4, sampler=SAMPLERS[kind]()))
    assert ("replaying" in caplog.text) == (kind == "own")
    assert_resumes(lambda: StatefulDataLoader(INDICES, batch_sampler=batches()), stops=(4, 6))
    assert_resumes(lambda: DataLoader(INDICES, 4, sampler=SAMPLERS[kind]()), stops=(4, 6))


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_stock_loaders_with_workers_resume_with_no_alarm(loader, persistent, caplog):
    def data():
        options = {"num_workers": 1, "persistent_workers": persistent}
        return loader(INDICES, 4, sampler=SAMPLERS["weighted"](), **options)

    assert_resumes(data, stops=(2, 4, 6))
    assert all(said.startswith(("resuming at", "replaying")) for said in caplog.messages)
    gc.collect()


class Augmented:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return index + torch.rand(())


def test_a_stateful_loader_whose_workers_draw_is_replayed():
    assert_resumes(lambda: StatefulDataLoader(Augmented(), 4, num_workers=1), stops=(6,))


def test_a_dataset_that_a_plugin_changes_midway_is_no_alarm():
    class Scaled(Augmented):
        scale = 1

        def __getitem__(self, index):
            return self.scale * super().__getitem__(index)

    class Curriculum:
        @treadle.hookimpl
        def after_step(self, trainer):
            trainer.data.dataset.scale += 1

    assert_resumes(lambda: DataLoader(Scaled(), 2, shuffle=True), (6,), plugins=[Curriculum()])


def test_an_endless_generator_of_a_loaders_batches_resumes_beside_dropout():
    def forever():
        loader = DataLoader(Augmented(), 4, shuffle=True)
        while True:
            yield from loader

    assert_resumes(forever, epoch_length=3)
    assert_resumes(forever)


def test_a_loader_that_is_not_in_order_is_said_to_be_inexact():
    def data():
        return DataLoader([0] * 4, num_workers=2, in_order=False)

    train(data, "run", 4)
    with pytest.warns(TreadleWarning, match="not exact.*in_order=False"):
        train(data, "run", 5)


class Guessing(loading.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(torch.randperm(COUNT))


def test_a_changed_example_in_the_last_batch_is_noticed_beside_augmentation():
    class Changed(Augmented):
        def __getitem__(self, index):
            return super().__getitem__(index) + (index == 11)

    train(lambda: DataLoader(Augmented(), 2), "run", 6)
    with pytest.warns(TreadleWarning, match="does not give the batches"):
        train(lambda: DataLoader(Changed(), 2), "run", 7)


@pytest.mark.parametrize("length", [8, 24])
def test_a_streams_length_is_an_estimate(length):
    assert_resumes(lambda: DataLoader(Guessing(length), 4), stops=(2, 3, 4, 5))
    assert train(lambda: DataLoader(Guessing(length), 4), "run", 9).ends == [4, 8]


def mapped():
    return grain.MapDataset.range(COUNT).shuffle(seed=0)


def grain_loader():
    sampler = grain.samplers.IndexSampler(COUNT, shuffle=True, num_epochs=1, seed=0)
    operations = [grain.transforms.Batch(4)]
    source = grain.sources.RangeDataSource(0, COUNT, 1)
    return grain.DataLoader(data_source=source, sampler=sampler, operations=operations)


GRAIN = {
    "dataset": lambda: mapped().batch(4),
    "filtered": lambda: mapped().filter(lambda x: x < 4),
    "iterator": lambda: iter(mapped().repeat().to_iter_dataset().batch(4)),
    "loader": grain_loader,
}


@pytest.mark.parametrize("kind", GRAIN)
def test_grain_resumes_through_its_state(kind, caplog):
    assert_resumes(GRAIN[kind])
    assert "replaying" not in caplog.text


def shards(**options):
    return webdataset.WebDataset("{0..1}.tar", shardshuffle=2, detshuffle=True, **options)


def labels(pipeline):
    return pipeline.decode().map(lambda sample: sample["cls"])


WEB = {
    "stock": lambda: DataLoader(labels(shards().compose(webdataset.detshuffle(6, 3))), 4),
    "stateful": lambda: StatefulDataLoader(labels(shards().shuffle(6, seed=1)), 4),
    "own loader": lambda: webdataset.WebLoader(labels(shards()), batch_size=4, num_workers=1),
    "cut": lambda: webdataset.WebLoader(labels(shards()), batch_size=3).with_epoch(4),
}


@pytest.fixture
def closing():
    """WebDataset leaves the shard open in which a run ends."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        yield
        gc.collect()


@pytest.mark.parametrize("kind", WEB)
def test_webdataset_resumes(kind, closing):
    assert_resumes(WEB[kind], stops=(2, 4, 6))


def test_webdatasets_shuffle_by_the_clock_is_named(closing):
    def data():
        return DataLoader(labels(shards().shuffle(6)), 4)

    train(data, "run", 4)
    with pytest.warns(TreadleWarning, match="not exact.*from the clock"):
        train(data, "run", 5)
