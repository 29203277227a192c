"""Packs the real tokens of a padded batch, and carries them from one layer to the next."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_HIDDEN = -9984.0
"""A float mask hides a key with this or less. It is -10000, as bfloat16 rounds that."""


class Packing:
    """Where the real tokens of a batch are."""

    def __init__(self, mask: Tensor, is_real: Tensor) -> None:
        self.mask, self.shape = mask, is_real.shape
        self.lengths = is_real.sum(1)
        self._rows = is_real.flatten().nonzero()[:, 0]

    @cached_property
    def positions(self) -> Tensor:
        return self._rows % self.shape[1]

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._rows)

    def unpack(self, rows: Tensor) -> Tensor:
        x = rows.new_zeros(*self.shape, rows.shape[1])
        x.flatten(0, 1).index_copy_(0, self._rows, rows)
        return x


def packing_of(mask: Tensor, x: Tensor) -> Packing | None:
    """None unless all that a `[B, 1, S, S]` mask does is to hide some keys from every query."""
    batch, length, _ = x.shape
    sequences, _, queries, keys = mask.shape
    if sequences not in (1, batch) or queries not in (1, length) or keys != length:
        return None
    if mask.stride(2) != 0 and not torch.equal(mask, mask[:, :, :1].expand_as(mask)):
        return None
    is_real = first = mask[:, 0, 0]
    if mask.dtype != torch.bool:
        is_real = first == 0
        if not (is_real | (first <= _HIDDEN)).all():
            return None
    return Packing(mask, is_real.expand(batch, length))


_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.is_floating_point),
}


class Padded(Tensor):
    """Looks like a layer's padded result, and holds the packed one. The next layer takes `rows`.

    Any other use unpacks it, once. From then on it stands for that tensor, and `rows` is None.
    """

    rows: Tensor | None
    packing: Packing
    _unpacked: Tensor

    @staticmethod
    def __new__(cls, rows: Tensor, packing: Packing) -> "Padded":  # noqa: ANN001
        shape = *packing.shape, rows.shape[1]
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=rows.dtype, device=rows.device)
        self.rows, self.packing = rows, packing
        return self  # type: ignore[no-any-return]

    def unpacked(self) -> Tensor:
        if self.rows is not None:
            self._unpacked, self.rows = self.packing.unpack(self.rows), None
        return self._unpacked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES and args[0].rows is not None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(Padded, Padded.unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)


def unpacked(value: Any) -> Any:
    return value.unpacked() if type(value) is Padded else value
