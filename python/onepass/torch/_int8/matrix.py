"""A packed int8 or int4 matrix in PyTorch's tensors. A table and its tied head share one."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from onepass import _core
from onepass._linear import QuantizedLinear

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_PANEL = 16
_BYTES_AT_ONCE = 2 << 20


def page_out(tensor: Tensor, *, is_part: bool = False) -> None:
    """Lets the system take back the memory of a tensor that is mapped from a file."""
    dense = tensor if tensor.is_contiguous() or tensor.dim() != 2 else tensor.t()
    if dense.is_cpu and dense.is_contiguous() and not dense.untyped_storage().resizable():
        _core.page_out(dense.data_ptr(), dense.nbytes, is_part)


def parts_of(matrix: Tensor, *, pages_out: bool) -> Iterator[slice]:
    """Its rows, a few megabytes at a time. With `pages_out`, no more of its file stays resident."""
    step = _PANEL * max(_BYTES_AT_ONCE // (_PANEL * matrix[0].nbytes), 1)
    for first in range(0, len(matrix), step):
        yield (part := slice(first, first + step))
        if pages_out and matrix.is_contiguous():
            page_out(matrix[part], is_part=True)
    if pages_out:
        page_out(matrix)


def in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Not OpenMP's threads, which a server that forks after loading could not use again."""
    if (threads := min(torch.get_num_threads(), len(items))) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(threads) as pool:
        return [*pool.map(function, items)]


class Matrix:
    """`[N, K]`, smoothed and rotated. Nothing writes it once it is packed."""

    def __init__(self, packed: Tensor, smooth_scale: Tensor, outputs: int) -> None:
        self.packed, self.smooth_scale = packed, smooth_scale
        self.shape = outputs, len(smooth_scale)
        self.holders: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._stored: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        """While these live, all its holders are saved as the same tensors."""

    @staticmethod
    def pack(
        weight: Tensor, scale: Tensor | None, smooth_scale: Tensor, *, is_int4: bool = False
    ) -> "Matrix":
        """Of floats, or of integers with their scales."""
        shape = len(weight), len(smooth_scale)
        with torch.inference_mode(False), torch.no_grad():
            packed = torch.from_numpy(_core.new_matrix(shape, "int4" if is_int4 else "int8"))
            smooth_scale = smooth_scale.clone()

        def write(part: slice) -> None:
            scales = None if scale is None else scale[part]
            _core.write_matrix(packed, shape, part.start, weight[part], scales, smooth_scale)
            if weight.is_contiguous():
                page_out(weight[part], is_part=True)

        in_threads(write, [*parts_of(weight, pages_out=False)])
        page_out(weight)
        return Matrix(packed, smooth_scale, len(weight))

    @staticmethod
    def restore(weight: Tensor, scale: Tensor, smooth_scale: Tensor) -> "Matrix":
        return Matrix.pack(weight, scale, smooth_scale, is_int4=weight.dtype == torch.uint8)

    @property
    def is_int4(self) -> bool:
        return _core.is_int4(self.layer()._packed)

    def layer(self, bias: Tensor | None = None, rows: range | None = None) -> QuantizedLinear:
        """It reads the matrix where that lies. `rows` must start at a multiple of 16."""
        first, count = (rows.start, len(rows)) if rows else (0, self.shape[0])
        layer = object.__new__(QuantizedLinear)
        layer._packed = _core.view_matrix(
            self.packed, self.shape, first, count, self.smooth_scale, bias
        )
        layer._rotate = True
        return layer

    def multiply(self, x: Tensor, bias: Tensor | None, rows: range, dtype: torch.dtype) -> Tensor:
        """Some of a layer's outputs, with the bits that they have among all."""
        extra = rows.start % _PANEL
        if extra and bias is not None:
            bias = torch.nn.functional.pad(bias, (extra, 0))
        y: Tensor = self.layer(bias, range(rows.start - extra, rows.stop))(x, dtype=dtype)
        return y[..., extra:].contiguous() if extra else y

    def look_up(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        try:
            rows = _core.look_up(self.layer()._packed, indices.reshape(-1), dtype)
        except ValueError as error:
            raise IndexError(str(error)) from None  # as PyTorch's
        # A view could not be detached in place.
        return torch.ops.aten._unsafe_view.default(rows, (*indices.shape, self.shape[1]))  # type: ignore[no-any-return]

    def stored(self) -> dict[str, Tensor]:
        """The portable form. Its leading axis makes a float model refuse it."""
        names = "weight", "weight_scale", "smooth_scale"
        stored = {name: tensor for name in names if (tensor := self._stored.get(name)) is not None}
        if len(stored) < len(names):
            arrays = self.layer().int4_weights() if self.is_int4 else self.layer().int8_weights()
            arrays["weight"] = arrays["weight"][None]
            self._stored.update(stored := {name: torch.from_numpy(arrays[name]) for name in names})
        return stored
