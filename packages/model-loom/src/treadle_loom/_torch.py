"""The executor for PyTorch."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from treadle_loom._executor import Executor, Write
from treadle_loom._plan import Read
from treadle_loom._types import Array


class TorchExecutor(Executor):
    engine = "torch"
    array_types = (Tensor,)
    array_name = "a torch.Tensor"

    def run(self) -> Sequence[Any]:
        if self.device is None:
            self.device = self._device_in_use()
        return super().run()

    def _device_in_use(self) -> torch.device:
        owners = (getattr(f, "__self__", f) for f in self.functions.values())
        weights = (p for m in owners if isinstance(m, torch.nn.Module) for p in m.parameters())
        for value in chain(weights, self.tensors.values(), self.batch_inputs.values()):
            if isinstance(value, Tensor):
                return value.device
        return torch.empty(0).device

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def from_host(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def take(self, array: Tensor, rows: Array) -> Tensor:
        return array.index_select(0, torch.from_numpy(rows).to(array.device))

    def exchange(self, writes: list[Write], values: list[Any], reads: list[Read]) -> Sequence[Any]:
        if torch.is_grad_enabled():
            self.tracked.update(
                [w.type for w, x in zip(writes, values, strict=True) if x.requires_grad]
            )
        if not self.tracked:
            return self.move(writes, values, reads)
        gathered: list[Tensor]
        self.token, *gathered = LoomExchange.apply(self, writes, reads, self.token, *values)  # type: ignore[no-untyped-call]
        return gathered

    def move(self, writes: list[Write], values: Sequence[Tensor], reads: list[Any]) -> list[Tensor]:
        pools = self.pools
        for (t, rows), value in zip(writes, values, strict=True):
            if t not in pools:
                pools[t] = torch.empty(self.shapes[t], dtype=value.dtype, device=self.device)
            pools[t][rows] = value
        return [pools[read.type].index_select(0, read.rows) for read in reads]


class LoomExchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        run: TorchExecutor,
        writes: list[Write],
        reads: list[Read],
        token: Tensor | None,
        *values: Tensor,
    ) -> tuple[Tensor, ...]:
        gathered = run.move(writes, values, reads)
        # Not `run` itself, which would keep the pools alive, and the token in a cycle.
        ctx.step = run.gradients, run.shapes, writes, reads
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[x for x, read in zip(gathered, reads, strict=True) if read.type not in run.tracked]
        )
        return torch.empty(0, device=run.device), *gathered

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, *grads: Tensor | None) -> tuple[Any, ...]:
        pools, shapes, writes, reads = ctx.step
        if token is None:
            pools.clear()
            token = torch.empty(0, device=reads[0].rows.device)
        for read, grad in zip(reads, grads, strict=True):
            if grad is not None:
                if read.type not in pools:
                    pools[read.type] = grad.new_zeros(shapes[read.type])
                _add_rows(pools[read.type], read, grad)
        has_earlier, *needs = ctx.needs_input_grad[3:]
        results = [
            pools[t][rows] if needed and t in pools else None
            for (t, rows), needed in zip(writes, needs, strict=True)
        ]
        if torch.is_grad_enabled():  # a second derivative must not see the pool's later changes
            results = [None if grad is None else grad.clone() for grad in results]
        if not has_earlier:
            pools.clear()
        return None, None, None, token if has_earlier else None, *results


def _add_rows(pool: Tensor, read: Any, grad: Tensor) -> None:
    if grad.untyped_storage().data_ptr() == pool.untyped_storage().data_ptr():
        grad = grad.clone()  # the op passed its gradient straight on
    pool.index_add_(0, read.rows, grad)


EXECUTOR = TorchExecutor
