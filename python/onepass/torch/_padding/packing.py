"""Moves the real tokens of a padded batch into rows, and back."""

from functools import cached_property

import torch
from torch import Tensor


class Packing:
    """Where the real tokens of a batch are."""

    def __init__(self, is_real: Tensor) -> None:
        self.is_real = is_real.clone(memory_format=torch.contiguous_format)
        self.shape = is_real.shape
        self.lengths = is_real.sum(1)
        self._rows = self.is_real.view(-1).nonzero()[:, 0]
        self.is_empty = len(self._rows) == 0

    @cached_property
    def positions(self) -> Tensor:
        return self._rows % self.shape[1]

    def equals(self, other: "Packing") -> bool:
        return self is other or torch.equal(self.is_real, other.is_real)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._rows)

    def unpack(self, rows: Tensor) -> Tensor:
        """With zeros at the padding."""
        x = rows.new_zeros(*self.shape, rows.shape[1])
        x.flatten(0, 1).index_copy_(0, self._rows, rows)
        return x

    def replace(self, x: Tensor, rows: Tensor) -> Tensor:
        """A copy of x with other real tokens."""
        return x.flatten(0, 1).index_copy(0, self._rows, rows).view(x.shape)
