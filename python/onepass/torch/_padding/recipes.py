"""Calls that are put off, and the copies that keep their operands as they were."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Recipe:
    """A whole tensor, padding included, as a function of others. Nothing may write its value."""

    __slots__ = ("_function", "_sources", "_value")
    _value: Tensor

    def __init__(self, function: Callable[..., Tensor], *sources: "Recipe") -> None:
        self._function: Callable[..., Tensor] | None = function
        self._sources = sources

    @staticmethod
    def of(tensor: Tensor) -> "Recipe":
        """For the values that it has now."""
        copy = tensor.detach().clone()
        return Recipe(lambda: copy)

    def value(self) -> Tensor:
        """A step lets go of its sources, so a long chain holds few tensors. It does not recurse."""
        waiting = [self]
        while waiting:
            if unknown := [s for s in waiting[-1]._sources if s._function is not None]:
                waiting += unknown
            else:
                waiting.pop()._run()
        return self._value

    def _run(self) -> None:
        if self._function is not None:
            self._value = self._function(*[source._value for source in self._sources])
            self._function, self._sources = None, ()


def compact(tensor: Tensor) -> Tensor:
    """A view that has length 1 along each axis that the tensor only repeats."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


class Snapshot:
    """A copy of a tensor. It compares bytes, as tensors of `inference_mode` count no writes."""

    def __init__(self, tensor: Tensor) -> None:
        self.source, self._address = tensor, tensor.data_ptr()
        values = compact(tensor.detach())
        self._live = np.from_dlpack(values.view(_INTEGERS[values.element_size()]))
        self._is_dense = self._live.flags.c_contiguous
        self._bytes = bytearray(self._live.data)
        copy = torch.frombuffer(self._bytes, dtype=tensor.dtype) if self._bytes else values
        self.copy = copy.view(values.shape).expand(tensor.shape)

    def is_current(self) -> bool:
        live = self._live.data if self._is_dense else self._live.tobytes()
        return self._bytes == live and self.source.data_ptr() == self._address  # type: ignore[comparison-overlap]
