"""Whether a loader's workers would give other examples if they were started again."""

import itertools
import pickle
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data as loading

from treadle import arrays

EXAMPLES = 32


def draws(loader: loading.DataLoader[Any]) -> bool:
    """Whether some examples use random numbers, or differ when they are read twice.

    A worker reads them: a file that the dataset opened in this process would be shared by all.
    """
    stream = isinstance(loader.dataset, loading.IterableDataset)
    probe = loading.DataLoader(
        loader.dataset,
        batch_size=None,
        sampler=None if stream else [0],
        collate_fn=_Probe(loader.collate_fn, loader.batch_sampler is not None),
        num_workers=1,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
    )
    try:
        return bool(next(iter(probe), True))
    except Exception:  # as where its keys are not numbers: then nothing is known
        return True


@dataclass
class _Probe:
    collate: Any
    batched: bool

    def __call__(self, first: Any) -> bool:
        before = _random_state()
        return self._read() != self._read() or _random_state() != before

    def _read(self) -> list[Any]:
        dataset: Any = loading.get_worker_info().dataset  # type: ignore[union-attr]
        if isinstance(dataset, loading.IterableDataset):
            examples = list(itertools.islice(dataset, EXAMPLES))
        else:
            places = range(0, len(dataset), max(len(dataset) // EXAMPLES, 1))
            examples = [dataset[place] for place in places]
        return [_values(self.collate([each] if self.batched else each)) for each in examples]


def _random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), _values(torch.get_rng_state())])


def _values(batch: Any) -> Any:
    if arrays.is_array(batch):
        return arrays.to_bits(batch).array.tobytes()
    if isinstance(batch, Mapping | tuple | list):
        return [_values(x) for x in (batch.values() if isinstance(batch, Mapping) else batch)]
    return _values(vars(batch)) if hasattr(batch, "__dict__") else batch
