"""The blocked layouts of Ascend devices."""

from collections.abc import Sequence

from onepass import _core
from onepass._typing import Array


def to_layout(x: Array, layout: str) -> Array:
    """Copies x into "NC1HWC0" (from `[N, C, H, W]`) or "FRACTAL_NZ" (from `[..., M, N]`).

    Elements have 1, 2 or 4 bytes. Padding is zero.
    """
    return _core.to_layout(x, layout)


def from_layout(x: Array, layout: str, shape: Sequence[int]) -> Array:
    """Undoes `to_layout`. `shape` is that of the plain tensor."""
    return _core.from_layout(x, layout, shape)
