"""PyTorch's tensors and random generators, for the core."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import treadle
from treadle_torch import _devices, _dtensors, _graph, _loaders, _search
from treadle_torch._dtensors import is_sharded, laid_like, whole
from treadle_torch._internals import awaited
from treadle_torch._tensors import as_tensor, dense, dtype_name

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "std": lambda x: x.std(correction=0),
    "min": torch.min,
    "max": torch.max,
    "norm": torch.linalg.vector_norm,
    "zeros": lambda x: x.numel() - x.count_nonzero(),
    "nonfinite": lambda x: x.numel() - x.isfinite().count_nonzero(),
}
_UNSIGNED = {1: torch.uint8, 2: torch.uint16}


def _numpy_lacks(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4 and dtype != torch.float16


def _plain(value: Tensor) -> Tensor:
    return dense(awaited(whole(value.detach() if is_sharded(value) else value)))


class TorchEngine(treadle.Engine):
    array_types = (Tensor,)
    generator_types = (torch.Generator,)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def get_random_state(self, generator: Any = None) -> Any:
        if generator is not None:
            return generator.get_state()
        states = {kind: backend.get_rng_state() for kind, backend in _devices.in_use().items()}
        return {"cpu": torch.get_rng_state(), **states}

    def set_random_state(self, state: Any, generator: Any = None) -> None:
        # Clones, because a generator misreads a view into a larger buffer, such as a file's.
        if generator is not None:
            generator.set_state(state.clone())
            return
        torch.set_rng_state(state["cpu"].clone())
        started = _devices.in_use()
        for kind in state.keys() - {"cpu"}:
            # Setting it, even to what it is, reseeds the dropout of cuDNN's recurrent layers.
            same = kind in started and torch.equal(started[kind].get_rng_state(), state[kind])
            if not same and (backend := torch.get_device_module(kind)).is_available():
                backend.set_rng_state(state[kind].clone())

    def resuming(self, data: Iterable[Any]) -> None:
        _loaders.resume(data)

    def _restart_workers(self, data: Iterable[Any]) -> None:
        _loaders.restart_workers(data)

    def _why_replay(self, data: Iterable[Any], inner: bool) -> str | None:
        return _loaders.why_replay(data, inner)

    def _loader_traits(self, data: Iterable[Any]) -> set[str] | None:
        return _loaders.traits(data)

    def sample_of(self, data: Iterable[Any]) -> Any:
        return _loaders.sample_of(data)

    def drop_workers(self, data: Iterable[Any]) -> None:
        _loaders.drop_workers(data)

    attributes = staticmethod(_search.attributes)
    checksum = staticmethod(_search.checksum)
    assign = staticmethod(_search.assign)
    placement = staticmethod(_search.placement)
    placed = staticmethod(_search.placed)

    def detach(self, value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    def copy(self, value: Tensor) -> Tensor:
        return (value.detach() if value.requires_grad else value).clone()

    def to_host(self, value: Tensor) -> NDArray[Any]:
        value = _plain(value)
        return (value.float() if _numpy_lacks(value.dtype) else value).numpy(force=True)

    def like(self, value: Any, template: Tensor) -> Tensor:
        value = as_tensor(value)
        if is_sharded(template) or value.shape == template.shape:  # a scalar says nothing of shards
            value = laid_like(value, template)
        return value.to(template.device, template.dtype)  # type: ignore[no-any-return]

    def reduce(self, value: Tensor, how: str) -> Tensor:
        if is_sharded(value):
            return _dtensors.reduced(value.detach(), how, self.reduce)
        value = dense(value)
        if value.is_floating_point():
            value = value.float() if value.dtype.itemsize < 4 else value
        elif not value.is_complex() and how in ("mean", "std", "norm"):
            value = value.float() if value.is_mps else value.double()
        return _REDUCTIONS[how](value)

    def stack(self, values: Sequence[Any]) -> Tensor:
        with torch.no_grad():
            return torch.stack(list(values))

    def to_bits(self, value: Tensor) -> tuple[NDArray[Any], str]:
        value, name = _plain(value), dtype_name(value.dtype)
        if _numpy_lacks(value.dtype):
            value = value.view(_UNSIGNED[value.dtype.itemsize])
        # Memory that NumPy has seen cannot grow again, and this may only be holding a place.
        return (value.clone() if value.numel() <= 1 else value).numpy(force=True), name

    def from_bits(self, array: NDArray[Any], dtype: str) -> Tensor:
        kind = getattr(torch, dtype, None)
        if not isinstance(kind, torch.dtype):
            raise treadle.ConfigError(f"PyTorch {torch.__version__} has no dtype {dtype!r}")
        tensor = as_tensor(np.asarray(array))
        return tensor if tensor.dtype == kind else tensor.view(kind)

    def layout(self, value: Tensor) -> dict[str, Any] | None:
        return _dtensors.layout(value) if is_sharded(value) else None

    def to_shards(self, value: Tensor) -> list[tuple[tuple[int, ...], Any]]:
        return _dtensors.parts(value) if is_sharded(value) else super().to_shards(value)

    def from_shards(
        self, read: Callable[..., Any], shape: tuple[int, ...], template: Any, layout: Any
    ) -> Tensor:
        if is_sharded(template):
            parts = _dtensors.assembled(
                lambda *box: self.from_bits(*read(*box)), shape, template, layout
            )
            return _dtensors.unowned(parts)
        return _dtensors.unowned(super().from_shards(read, shape, template, layout))

    def graph(self, values: Sequence[Any]) -> treadle.Graph:
        return _graph.build(values, {}, _graph.Trace())
