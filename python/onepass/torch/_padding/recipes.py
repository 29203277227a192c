"""Calls that are put off, and the copies that keep their operands as they were."""

from collections.abc import Callable

from torch import Tensor

from onepass import _core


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
        self.source = tensor
        self.derived: dict[object, Tensor] = {}
        """What others have computed from it."""
        values = tensor.detach() if tensor.requires_grad else tensor
        is_dense = values.is_contiguous()
        self.copy = values.clone() if is_dense else compact(values).clone().expand(values.shape)

    def is_current(self) -> bool:
        return _core.have_same_bits(self.source, self.copy)
