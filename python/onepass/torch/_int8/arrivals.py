"""Weights that a loader hands over one at a time, as those of Accelerate and Transformers do.

Accelerate compares a tensor's shape with the old parameter's, calls that parameter's class on it,
and puts the result straight into the module's `_parameters`.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

_ARRIVED = "_onepass_arrived"


def arrived(values: Tensor) -> nn.Parameter:
    """A parameter that its module is to take in. Others are only swapped in for a while."""
    parameter = nn.Parameter(values.detach(), requires_grad=False)
    vars(parameter)[_ARRIVED] = True
    return parameter


def has_arrived(value: object) -> bool:
    return isinstance(value, Tensor) and _ARRIVED in vars(value)


class _EitherShape(tuple[int, ...]):
    """A stock parameter's, which does not differ from that of its stored form."""

    stored: tuple[int, ...]

    def __ne__(self, other: object) -> bool:
        return other != tuple(self) and other != self.stored

    def numel(self) -> int:
        return math.prod(self)


class Awaited(nn.Parameter):
    """A parameter on the meta device, in whose place a float or an int8 tensor may come."""

    stored_shape: tuple[int, ...] = ()

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> nn.Parameter:  # type: ignore[misc]
        return super().__new__(cls, data, False) if data.is_meta else arrived(data)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        shape = _EitherShape(self.size())
        shape.stored = self.stored_shape or tuple(shape)
        return shape


def awaited(parameter: Tensor, dtype: torch.dtype, stored_shape: tuple[int, ...]) -> Tensor:
    """One that is on the meta device already stays the same object, and so stays tied."""
    if not (parameter.is_meta and parameter.dtype == dtype and isinstance(parameter, nn.Parameter)):
        parameter = nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"))
    parameter.__class__ = Awaited
    vars(parameter)["stored_shape"] = stored_shape
    return parameter.requires_grad_(False)


class Receiver(Protocol):
    def _receive(self, name: str, tensor: Tensor) -> None: ...


class Inbox(dict[str, Tensor | None]):
    """The `_parameters` of a module that waits for its weights. It also knows their scales."""

    def __init__(
        self, module: Receiver, own: Mapping[str, Tensor | None], scales: Mapping[str, Tensor]
    ) -> None:
        super().__init__(own)
        self._module, self._scales = weakref.ref(module), scales
        self.received: dict[str, Tensor] = {}

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._scales

    def __missing__(self, name: str) -> Tensor:
        return self._scales[name]

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if value is not None and has_arrived(value) and (module := self._module()):
            module._receive(name, value)
        else:
            super().__setitem__(name, value)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)
