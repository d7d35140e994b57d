"""`treadle predict`: a saved run's outputs for a stream, in the data's order."""

import argparse
import copy
import logging
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, repeat, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

import treadle
from treadle import ConfigError, SerialIterator, Trainer, TreadleError, World, arrays, files
from treadle_monitoring import _commands, _outputs, _shares
from treadle_monitoring._evaluator import Evaluator, check_stream, evaluation
from treadle_monitoring._keys import warn
from treadle_monitoring._outputs import WRITERS, Columns

_STOCK_SAMPLERS = ("SequentialSampler", "RandomSampler", "DistributedSampler")


def predict(argv: Sequence[str]) -> None:
    """Write a saved run's predictions to a file."""
    parser = argparse.ArgumentParser(prog="treadle predict", description=predict.__doc__)
    _commands.add_run_arguments(parser)
    parser.add_argument(
        "--stream",
        metavar="NAME",
        help="the entry of eval_data to predict; required if there are several",
    )
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the .npz, .csv or .jsonl file to write, with one row for each example",
    )
    args = parser.parse_args(argv)
    output: Path = args.output
    if (write := WRITERS.get(output.suffix.lower())) is None or output.is_dir():
        raise ConfigError(f"--output must be an .npz, .csv or .jsonl file, not {output}")

    trainer = treadle.load_config(args.config, args.set, out=args.out)
    if output.resolve() in (trainer.log.path.resolve(), args.path and args.path.resolve()):
        raise ConfigError(
            f"--output would overwrite {output}, which is the run's own log or weights"
        )
    if args.stream is None and len(trainer.eval_data) != 1:
        there = ", ".join(trainer.eval_data) or "the Trainer has no eval_data"
        raise ConfigError(f"name a stream of eval_data with --stream: {there}")
    stream = args.stream or next(iter(trainer.eval_data))
    trainer.extend(_Predicting(stream), "treadle predict")
    with trainer.prepared():
        loaded = _commands.load_run(trainer, args)
        with evaluation(trainer), trainer.updater.evaluating(stream, predicting=True):
            batches = _Batches(trainer, stream)
            if trainer.world.rank:
                for _ in batches:
                    pass
                return
            try:
                with files.staged(output) as file:
                    write(file, batches, output.parent)
            except OSError as error:
                raise TreadleError(f"{error}: {output} was not written") from error
    logging.getLogger("treadle").info(
        "wrote the outputs of %s for %d examples to %s", loaded, batches.examples, output
    )


class _Predicting(Evaluator):
    """It declares the hooks that load a run and swap in its weights, and never evaluates."""

    def __init__(self, stream: str) -> None:
        super().__init__()
        self._stream = stream

    @treadle.hookimpl
    def setup(self, trainer: Trainer) -> None:
        check_stream(trainer, self._stream)
        trainer.require("predict")


class _Batches:
    """The outputs of all ranks, a step at a time."""

    def __init__(self, trainer: Trainer, stream: str) -> None:
        self._trainer, self._name, self.examples = trainer, f"eval_data[{stream!r}]", 0
        self._given = trainer.eval_data[stream]
        self._interleaved = _shares.is_interleaved(self._given)
        self._names: list[str] | None = None
        self._warned = False

    def __iter__(self) -> Iterator[Columns]:
        world = self._trainer.world
        data = _in_order(self._given, self._name, world)
        for mine in chain(map(self._predicted, self._in_step(data)), repeat(None)):
            batch = self._joined(world, mine) if world.size > 1 else mine and mine[1]
            if batch is None:
                break
            if list(batch) != (names := self._names or list(batch)):
                raise ConfigError(f"predict() gave {names} for one batch, and then {list(batch)}")
            self._names, self.examples = names, self.examples + len(batch[names[0]])
            yield batch
        if not self.examples:
            raise ConfigError(f"{self._name} is empty: it has no batches")

    def _in_step(self, data: Any) -> Iterator[Any]:
        """All ranks must run a sharded model, so one that has run out repeats another's batch."""
        world, updater = self._trainer.world, self._trainer.updater
        for batch in chain(data, repeat(None)) if world.sharded else data:
            if world.sharded and not all(have := world.gather(batch is not None)) and any(have):
                lent = world.gather(batch)[have.index(True)]
                if batch is None:
                    updater.predict(lent)
            yield batch

    def _predicted(self, batch: Any) -> tuple[int, Columns] | None:
        if batch is None:
            return None
        trainer = self._trainer
        mark = _shares.checksum(batch) if trainer.world.size > 1 and not self._interleaved else 0
        outputs = _outputs.columns(trainer.updater.predict(batch))
        lengths = {name: len(column) for name, column in outputs.items()}
        if len(set(lengths.values())) != 1:
            raise ConfigError(f"predict() must give each example one row, and gave {lengths}")
        rows, examples = max(lengths.values()), arrays.length(batch)
        if rows != examples and any(arrays.fields(batch)):
            message = f"predict() gave {rows} rows for a batch of {examples} examples"
            if trainer.world.size > 1 and self._interleaved:
                raise ConfigError(
                    f"{message}, so the ranks' rows cannot be ordered: use one process"
                )
            if not self._warned:
                warn(f"{message}, so the file's rows do not match the examples")
            self._warned = True
        return mark, outputs

    def _joined(self, world: World, mine: tuple[int, Columns] | None) -> Columns | None:
        ranks = _shares.gather(world, mine)
        if not (parts := [each[1] for each in ranks if each]):
            return None
        if self._interleaved:
            return {name: _interleave([part[name] for part in parts]) for name in parts[0]}
        if len({each and each[0] for each in ranks}) > 1:
            raise ConfigError(
                f"the ranks read different batches of {self._name}, and Treadle cannot tell their "
                "order: use a SerialIterator or a DistributedSampler, or one process"
            )
        return parts[0]  # type: ignore[no-any-return]


def _interleave(columns: list[Any]) -> Any:
    rows = [each[i] for i in range(len(columns[0])) for each in columns if i < len(each)]
    alike = all(isinstance(c, np.ndarray) and c.shape[1:] == columns[0].shape[1:] for c in columns)
    return np.stack(rows) if alike else rows


def _in_order(data: Any, name: str, world: World) -> Any:
    """The same data, with no example shuffled, dropped or repeated."""
    if isinstance(data, SerialIterator):
        data = copy.copy(data)
        data.shuffle = data.drop_last = False
        return data
    if not ((shared := _shares.is_interleaved(data)) or _reorders(data)):
        return data
    stock = type(data).__name__ == "DataLoader" and type(data.sampler).__name__ in _STOCK_SAMPLERS
    if not stock or (data.batch_size is None and data.batch_sampler is not None):
        raise ConfigError(
            f"{name} reorders, drops or splits examples in a way of its own, so the rows would not "
            "match the dataset. Use a DataLoader without that sampler, or a SerialIterator."
        )
    first, step = (world.data_rank, world.data_size) if shared else (0, 1)
    kept = ("batch_size", "collate_fn", "num_workers", "worker_init_fn", "pin_memory")
    share = range(first, len(data.dataset), step)
    return type(data)(data.dataset, sampler=share, **{k: getattr(data, k) for k in kept})


def _reorders(data: Any) -> bool:
    """Whether a loader may give anything but each of its dataset's examples in turn."""
    sampler, batches = (getattr(data, key, None) for key in ("sampler", "batch_sampler"))
    shuffles = type(sampler).__name__.endswith("RandomSampler")
    if shuffles or getattr(data, "drop_last", False) or not getattr(data, "in_order", True):
        return True
    if not (isinstance(sampler, Iterable) and isinstance(getattr(data, "dataset", None), Sized)):
        return False
    indices = chain.from_iterable(map(np.ravel, sampler if batches is None else batches))
    pairs = zip_longest(indices, range(len(data.dataset)), fillvalue=-1)
    # An IterableDataset has its own order, and every index is None.
    return next((index is not None for index, due in pairs if index != due), False)
