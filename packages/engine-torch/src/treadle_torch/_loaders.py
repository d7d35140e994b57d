"""What a DataLoader needs in order to be resumed, and to be shared among ranks."""

import inspect
import logging
import warnings
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils import data as loading

import treadle
from treadle_torch import _internals, _probe
from treadle_torch._ranks import join

_UNSHARDED = (loading.SequentialSampler, loading.RandomSampler, loading.WeightedRandomSampler)
_UNDRAWN = (loading.SequentialSampler, loading.DistributedSampler)
_WORKERS = "a StatefulDataLoader does not save its workers' random state"


def _samplers(data: Iterable[Any]) -> list[Any]:
    """The loader's sampler, after the batch sampler that holds it if there is one."""
    if not isinstance(data, loading.DataLoader):
        return []
    outer: Any = data.sampler if data.batch_sampler is None else data.batch_sampler
    return [outer, outer.sampler] if hasattr(outer, "sampler") else [outer]


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_stock(value: object) -> bool:
    return _package(value) in ("torch", "torchdata")


def _is_stream(loader: loading.DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, loading.IterableDataset)


def traits(data: Iterable[Any]) -> set[str] | None:
    if not isinstance(data, loading.DataLoader):
        return None
    samplers = _samplers(data)
    shared = any(getattr(x, "generator", None) is torch.default_generator for x in samplers)
    own_passes = not type(data).__iter__.__module__.startswith(("torch.", "torchdata."))
    found = {
        "planned": all(map(_is_stock, samplers)) and not (_is_stream(data) or shared or own_passes),
        # Each worker of a stream ends with a short batch, and a batch sampler may pack by size.
        "estimated": _is_stream(data) or not (data.batch_sampler is None or _is_stock(samplers[0])),
        "stateful": _is_stateful(data),
    }
    return {trait for trait, holds in found.items() if holds}


def _is_stateful(data: object) -> TypeGuard[loading.DataLoader[Any]]:
    theirs = any(cls.__module__.startswith("torchdata.") for cls in type(data).__mro__)
    return theirs and isinstance(data, loading.DataLoader)


def why_replay(data: Iterable[Any], inner: bool) -> str | None:
    if not _is_stateful(data):
        return None
    dataset: Any = data.dataset
    declares = hasattr(dataset, "state_dict")
    if _is_stream(data):
        if not declares:  # its iterator may, unless that is a generator
            bare = (
                inspect.isgeneratorfunction(dataset.__iter__) or _package(dataset) == "webdataset"
            )
            return "its dataset has no state_dict" if bare else None
    elif _loses_order(data, inner):
        return "a StatefulDataLoader does not save this sampler's order"
    trusted = declares and _package(dataset) != "datasets"
    if data.num_workers and not (trusted or _only_indexes(data)):
        if _probe.draws(data):
            return _WORKERS
        if not declares:
            _tell_of_probe(_WORKERS)
    return None


def _loses_order(loader: loading.DataLoader[Any], inner: bool) -> bool:
    """A sampler without a state is iterated anew, several times, and then skips indices."""
    outer, *_, sampler = _samplers(loader) * 2
    if _package(outer) == "torch":  # it skips at the first read, and no inner state is loaded
        return not (_is_stock(sampler) and isinstance(sampler, _UNDRAWN))
    if custom := [each for each in (outer, sampler) if not _is_stock(each)]:
        return not hasattr(custom[0], "state_dict")
    draws = _package(sampler) == "torch" and not isinstance(sampler, _UNDRAWN)
    return draws and (inner or loader.persistent_workers)


def _only_indexes(loader: loading.DataLoader[Any]) -> bool:
    """Whether the workers are sure to draw nothing."""

    def plain(dataset: Any) -> bool:
        if type(dataset) is loading.Subset:
            return plain(dataset.dataset)
        if type(dataset) is loading.ConcatDataset:
            return all(map(plain, dataset.datasets))
        return type(dataset) in (loading.TensorDataset, list, range, torch.Tensor, np.ndarray)

    stock = loader.collate_fn in (loading.default_collate, loading.default_convert)
    return stock and plain(loader.dataset)


def resume(data: Iterable[Any]) -> None:
    if not isinstance(data, loading.DataLoader):
        return
    drop_workers(data)
    # Left to itself, a StatefulDataLoader would open a spent pass with the next, and draw twice.
    _internals.close_spent_pass(data)
    if data.num_workers > 1 and not data.in_order and join().rank == 0:
        _warn(
            "the resume is not exact: with in_order=False, the order of a DataLoader's batches "
            "depends on its workers' speed, so some are repeated and others skipped. For an exact "
            "resume, use in_order=True."
        )


def restart_workers(data: Iterable[Any]) -> None:
    """A loader draws its workers' seed when it starts them, which a later pass does not do."""
    if not (isinstance(data, loading.DataLoader) and data.persistent_workers):
        return
    if join().rank == 0 and not _only_indexes(data):
        lost = "the state of the DataLoader's persistent workers cannot be recovered"
        # A stream may count its passes, which a worker's copy of it then does alone.
        if (_is_stream(data) and _package(data.dataset) != "datasets") or _probe.draws(data):
            _warn(
                f"the resume is not exact: {lost}. For an exact resume, use "
                "persistent_workers=False."
            )
        else:
            _tell_of_probe(lost)
    if not _internals.sought_state(data):
        iter(data)


def _tell_of_probe(lost: str) -> None:
    if join().rank == 0:
        logging.getLogger("treadle").warning(
            "%s. That matters only if the dataset draws random numbers, and a sample of its "
            "examples drew none.",
            lost,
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
                    "examples so that all ranks get equally many. Those examples count twice: "
                    "give the stream its own sampler"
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
