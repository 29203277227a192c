"""The values behind a lazy tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from onepass.torch._padding.packing import Packing
from onepass.torch._padding.recipes import Recipe, compact
from onepass.torch._padding.scope import Batch

Guard = Callable[[Tensor], object]
"""Marks a new tensor in place, so that a backward pass through it raises an error."""


class Pending:
    """A tensor whose real elements are known, and whose padded ones may not be yet.

    It starts as packed rows or as a dense tensor. The padding is later written into the dense one
    in place, so views of it are ordinary views.
    """

    rows: Tensor | None = None
    """The real tokens, until the dense tensor is made."""
    base: "Pending | None" = None
    """The owner of the memory, if this is a view."""
    guard: Guard | None = None
    is_blank = False
    """Whether the dense tensor has zeros at the padding."""
    is_tracked = True
    """False once a change in place may have moved the padding."""
    _real: Tensor | None = None

    def __init__(
        self, batch: Batch, packing: Packing, values: Tensor, recipe: Recipe | None
    ) -> None:
        """Without a recipe, the values are right at the padding too."""
        self.batch, self.packing, self._values, self._recipe = batch, packing, values, recipe

    @property
    def shape(self) -> torch.Size:
        if self.rows is None:
            return self._values.shape
        return self.packing.shape + self.rows.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad if self.rows is None else self.guard is not None

    @property
    def recipe(self) -> Recipe | None:
        """None once the padding is there."""
        return None if self.base and self.base._recipe is None else self._recipe

    @property
    def is_batch(self) -> bool:
        """Whether it is `[B, S, W]`, with its tokens where its packing has them."""
        return self._real is None and self.is_tracked

    @property
    def real(self) -> Tensor:
        """True at its real elements. It is a view of the packing's `is_real`, of its own shape."""
        if self._real is None:
            return self.packing.is_real[:, :, None].expand(self.shape)
        return self._real

    def derive(self, values: Tensor, real: Tensor, recipe: Recipe | None) -> "Pending":
        """For the result of an operation on the dense tensor."""
        result = Pending(self.batch, self.packing, values, recipe)
        usual = (*self.packing.is_real.stride(), 0)
        if real.shape[:-1] != self.packing.shape or real.stride() != usual:
            result._real = real
        if values.untyped_storage() is self._values.untyped_storage():
            result.base = self.base or self
        if values.requires_grad:
            result.guard = self.guard
        return result

    def add_guard(self, guard: Guard) -> None:
        self.guard = guard
        if self.rows is None:
            self._values = self._values.detach()
            guard(self._values)

    def dense(self) -> Tensor:
        """Its padding may hold anything."""
        with self.batch.lock:
            if self.rows is not None:
                with torch.inference_mode(self.rows.is_inference()):
                    self._values = self.packing.unpack(self.rows)
                if self.guard:
                    self.guard(self._values)
                self.rows, self.is_blank = None, True
        return self._values

    def blanked(self) -> Tensor:
        """With zeros at the padding."""
        values = self.dense()
        if (self.base or self).is_blank:
            return values
        return values.clone().masked_fill_(~compact(self.real), 0)

    def read(self) -> Tensor:
        """With right values everywhere."""
        self.batch.note_read()
        owner = self.base or self
        with self.batch.lock:
            if owner._recipe is not None:
                values = owner.dense()
                with (
                    torch.inference_mode(values.is_inference()),
                    torch.no_grad(),
                    torch.autocast("cpu", enabled=False),
                ):
                    # Autograd does not count a write through `data`, and needs none of these.
                    data = values.data
                    torch.where(compact(owner.real), data, owner._recipe.value(), out=data)
                owner._recipe, owner.is_blank = None, False
        return self._values

    def final(self) -> Tensor:
        """What a caller gets: a tensor object of its own."""
        gives_zeros = self.batch.gives_zeros and self.is_tracked
        with torch.inference_mode(self._values.is_inference()):
            values = self.blanked() if gives_zeros else self.read()
            return values.view_as(values) if values.requires_grad else values.detach()
