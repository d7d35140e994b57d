"""What a DataLoader needs in order to be resumed, and to be shared among ranks."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any

from torch.utils import data as loading

import treadle
from treadle_torch import _internals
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
    # Left to itself, a StatefulDataLoader would open a spent pass with the next, and draw twice.
    midway = not _internals.close_spent_pass(data) and _internals.sought_state(data)
    if midway and speaks and data.num_workers and not hasattr(data.dataset, "state_dict"):
        logging.getLogger("treadle").warning(
            "a StatefulDataLoader does not save its workers' random state: if the dataset draws "
            "random numbers, the resume is not exact. Give the dataset a state_dict that holds "
            "that state, or use a stock DataLoader."
        )
    if data.persistent_workers and speaks:
        _warn(
            "the resume is not exact: the random state of the DataLoader's persistent workers "
            "cannot be recovered. For an exact resume, use persistent_workers=False."
        )


def drop_workers(data: Iterable[Any]) -> None:
    if isinstance(data, loading.DataLoader) and data.persistent_workers:
        _internals.drop_workers(data)


def unpad(trainer: treadle.Trainer) -> bool:
    """Stop evaluation's DistributedSamplers from repeating examples to make the shares equal.

    One that training uses too must go on doing so. That draws a warning, and gives True.
    """
    training, warned = {id(sampler) for sampler in _samplers(trainer.data)}, False
    for stream, data in trainer.eval_data.items():
        for sampler in _samplers(data):
            if not (isinstance(sampler, loading.DistributedSampler) and _internals.pads(sampler)):
                continue
            if id(sampler) not in training:
                _internals.stop_padding(sampler)
            elif warned := trainer.world.rank == 0:
                _warn(
                    f"eval_data[{stream!r}] shares the training data's sampler, which repeats "
                    "examples to give all ranks as many, so they count twice: give it its own"
                )
    return warned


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


def _warn(message: str) -> None:
    warnings.warn(message, treadle.TreadleWarning, stacklevel=3)
