"""Puts off the layers of a step, so that they run as one native call.

Each layer's weights drive Python's own code and data out of the processor's caches. With the layers
queued, Python passes through all of them first.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from onepass import _core
from onepass.torch._padding import Lazy, Pending, Scope
from onepass.torch._padding.pending import Guard


class Queue:
    """Programs that each take the result of the one before. To a `Pending` it is the batch."""

    gives_zeros = False

    def __init__(self, scope: Scope, x: Tensor) -> None:
        self.scope, self.shape, self.dtype = scope, x.shape, x.dtype
        self.last: Pending | None = None
        """The result that the next program may take, until the queue has run."""
        self._x = x.clone()
        self._calls: list[tuple[object, Sequence[Tensor], Sequence[object]]] = []
        self._results: Sequence[Tensor] | None = None
        self._lock = threading.Lock()
        """A hook may hand a tensor to another thread."""

    def add(self, program: object, operands: Sequence[Tensor], caches: Sequence[object]) -> Tensor:
        """Nothing may write the operands. The result has the shape of the first input."""
        with self._lock:
            self.last = _Queued(self, len(self._calls))
            self._calls.append((program, operands, caches))
            return Lazy(self.last)

    def run(self) -> Sequence[Tensor]:
        """An error is raised once. Results that outlive it are NaN."""
        with self._lock:
            if self._results is None:
                calls, self._calls, self.last = self._calls, [], None
                with torch.inference_mode(self._x.is_inference()), torch.no_grad():
                    self._results = [self._x.new_full(self.shape, torch.nan)] * len(calls)
                    self._results = _core.run_programs(self._x, calls)
            return self._results


class _Queued(Pending):
    """Any operation on it runs the queue."""

    is_tracked = False
    _recipe = None

    def __init__(self, queue: Queue, place: int) -> None:
        self.batch = queue  # type: ignore[assignment]
        self._queue, self._place = queue, place
        self._value: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self._queue.shape if self._value is None else self._value.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._queue.dtype

    @property
    def requires_grad(self) -> bool:
        return self._value is not None and self._value.requires_grad

    def add_guard(self, guard: Guard) -> None:
        self.guard = guard
        guard(self.dense())

    def dense(self) -> Tensor:
        if self._value is None:
            self._value = self._queue.run()[self._place]
        return self._value

    read = dense

    def final(self) -> Tensor:
        value = self.dense()
        with torch.inference_mode(value.is_inference()):
            return value.view_as(value) if value.requires_grad else value.detach()
