"""What a DataLoader needs in order to be resumed, and to be shared among ranks."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

from torch.utils import data as loading

import treadle
from treadle_torch._ranks import join

_UNSHARDED = (loading.SequentialSampler, loading.RandomSampler, loading.WeightedRandomSampler)


def _samplers(data: Iterable[Any]) -> list[Any]:
    """The loader's sampler, after the batch sampler that holds it if there is one."""
    if not isinstance(data, loading.DataLoader):
        return []
    outer: Any = data.sampler if data.batch_sampler is None else data.batch_sampler
    return [outer, outer.sampler] if hasattr(outer, "sampler") else [outer]


def set_epoch(data: Iterable[Any], number: int) -> None:
    if isinstance(data, loading.DataLoader):
        for part in (*_samplers(data), data.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)


def resume(data: Iterable[Any]) -> None:
    if not isinstance(data, loading.DataLoader):
        return
    speaks = join().rank == 0
    sought = getattr(data, "next_iter_state", None)  # torchdata's StatefulDataLoader
    if sought and sought.get("_iterator_finished"):
        # Left to itself, it would open the spent pass along with the next, and draw two seeds.
        next(data._get_iterator(), None)
    elif sought and speaks and data.num_workers and not hasattr(data.dataset, "state_dict"):
        logging.getLogger("treadle").warning(
            "a StatefulDataLoader does not save its workers' random state: if the dataset draws "
            "random numbers, the resume is not exact. Give the dataset a state_dict that holds "
            "that state, or use a stock DataLoader."
        )
    if data.persistent_workers and speaks:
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


def equal_share(data: Iterable[Any]) -> tuple[int, int | None] | None:
    """For a stock loader with a DistributedSampler, what decides the size of its every batch."""
    if (
        isinstance(data, loading.DataLoader)
        and type(data.sampler) is loading.DistributedSampler
        and data.collate_fn is loading.default_collate
        and data.batch_size
    ):
        return len(data.sampler), data.batch_size
    return None


def sample_of(data: Iterable[Any]) -> list[Any] | None:
    """Ranks shuffle and augment differently, so their batches would hide that the data is one."""
    if not any(isinstance(sampler, _UNSHARDED) for sampler in _samplers(data)):
        return None
    dataset = data.dataset  # type: ignore[attr-defined]
    treadle.seed(0)
    return [dataset[0], dataset[len(dataset) - 1]]
