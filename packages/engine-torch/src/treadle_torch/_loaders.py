"""What a DataLoader needs in order to be resumed, and to be shared among ranks."""

import logging
import warnings
import zlib
from collections.abc import Iterable
from typing import Any

from torch.utils import data as loading

import treadle
from treadle import arrays

_UNSHARDED = (loading.SequentialSampler, loading.RandomSampler, loading.WeightedRandomSampler)


def _samplers(data: Iterable[Any]) -> list[Any]:
    """The loader's sampler, after the batch sampler that holds it if there is one."""
    if not isinstance(data, loading.DataLoader):
        return []
    outer = data.sampler if data.batch_sampler is None else data.batch_sampler
    return [outer, outer.sampler] if hasattr(outer, "sampler") else [outer]


def set_epoch(data: Iterable[Any], number: int) -> None:
    if isinstance(data, loading.DataLoader):
        for part in (*_samplers(data), data.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)


def resume(data: Iterable[Any]) -> None:
    if not isinstance(data, loading.DataLoader):
        return
    sought = getattr(data, "next_iter_state", None)  # torchdata's StatefulDataLoader
    if sought and sought.get("_iterator_finished"):
        # Left to itself, it would open the spent pass along with the next, and draw two seeds.
        next(data._get_iterator(), None)
    elif sought and data.num_workers and not hasattr(data.dataset, "state_dict"):
        logging.getLogger("treadle").warning(
            "a StatefulDataLoader does not save its workers' random state: if the dataset draws "
            "random numbers, the resume is not exact. Give the dataset a state_dict that holds "
            "that state, or use a stock DataLoader."
        )
    if data.persistent_workers:
        warnings.warn(
            "the resume is not exact: the random state of the DataLoader's persistent workers "
            "cannot be recovered. For an exact resume, use persistent_workers=False.",
            treadle.TreadleWarning,
            stacklevel=2,
        )


def unpad(trainer: treadle.Trainer) -> None:
    """Stop evaluation's DistributedSamplers from repeating examples to make the shares equal."""
    training = {id(sampler) for sampler in _samplers(trainer.data)}
    for data in trainer.eval_data.values():
        for sampler in _samplers(data):
            if isinstance(sampler, loading.DistributedSampler) and id(sampler) not in training:
                size = sampler.total_size = min(sampler.total_size, len(sampler.dataset))  # type: ignore[arg-type]
                sampler.num_samples = len(range(sampler.rank, size, sampler.num_replicas))


def check_shares(trainer: treadle.Trainer, batch: Any) -> None:
    """At the first step: the ranks must have equally many batches, and should have other ones."""
    data, world = trainer.data, trainer.world
    lengths = world.gather(trainer.epoch_length)
    if len(set(lengths)) > 1:
        raise treadle.ConfigError(
            f"the ranks have {lengths} batches an epoch, and must take equally many steps: use a "
            "DistributedSampler or treadle.SerialIterator, or give the Trainer an epoch_length"
        )
    if isinstance(data, treadle.SerialIterator):
        return
    if any(isinstance(sampler, _UNSHARDED) for sampler in _samplers(data)):
        # Ranks shuffle and augment differently, so the batches would hide that the data is one.
        dataset = data.dataset  # type: ignore[attr-defined]
        with trainer.isolated():
            treadle.seed(0)
            batch = [dataset[0], dataset[len(dataset) - 1]]
    sums = tuple(zlib.crc32(arrays.to_host(x).tobytes()) for _, x in arrays.fields(batch))
    if len(set(world.gather(sums or repr(batch)))) == 1 and world.rank == 0:
        warnings.warn(
            f"all {world.size} ranks have the same training data, so they repeat each other's "
            "work: give the DataLoader a DistributedSampler, or use treadle.SerialIterator",
            treadle.TreadleWarning,
            stacklevel=2,
        )
