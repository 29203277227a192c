"""Which convolutions run as an int8 layer over the windows of their input. Both passes ask here."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onepass._suitability import KEPT_ROWS, Floats, Observed

_FEWEST_CHANNELS = 16
_LEAST_REUSE = 96
"""Of the multiplications for each value that is gathered or written."""


class Geometry(NamedTuple):
    """Each has a size for each axis after the channels."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    """The zeros before each axis, and then those after each."""

    def result_sizes(self, sizes: Sequence[int]) -> list[int]:
        axes = zip(sizes, self._reaches(), self.strides, self.pad_pairs(), strict=True)
        return [(size + sum(pads) - reach) // stride + 1 for size, reach, stride, pads in axes]

    def _reaches(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def pad_pairs(self) -> list[tuple[int, int]]:
        axes = len(self.kernel)
        return list(zip(self.pads[:axes], self.pads[axes:], strict=True))

    def observe(self, x: Floats, seen: Observed) -> None:
        """Adds the windows of `[B, C, ...]` to what calibration has seen, as the layer's rows."""
        axes = tuple(range(2, x.ndim))
        padded = np.pad(x, [(0, 0), (0, 0), *self.pad_pairs()])
        windows: Any = np.lib.stride_tricks.sliding_window_view(padded, self._reaches(), axes)
        steps = (slice(None, None, step) for step in (*self.strides, *self.dilations))
        windows = np.moveaxis(windows[(..., *steps)], 1, x.ndim - 1)
        pixels = windows.shape[: x.ndim - 1]
        some = np.random.default_rng(0).permutation(math.prod(pixels))[:KEPT_ROWS]
        if len(some):
            maxima = np.abs(x).max((0, *axes), initial=0).repeat(math.prod(self.kernel))
            seen.add(maxima, windows[np.unravel_index(some, pixels)].reshape(len(some), -1))


def obstacle(weight: Sequence[int], geometry: Geometry, groups: int) -> str:
    """Why a convolution whose weight has this shape stays in float, if it does."""
    outputs, channels, *kernel = weight
    inputs = math.prod(weight[1:])
    is_patch = geometry.strides == geometry.kernel and {*geometry.dilations} == {1}
    if groups != 1:
        return "it has groups, each of which is too small to gain"
    if len(kernel) > 2 or (len(kernel) == 2 and not (is_patch or kernel == [1, 1])):
        return "over images, only patch embeddings and 1x1 convolutions go into int8"
    if channels < _FEWEST_CHANNELS:
        return "it filters raw sound or pixels, whose faint detail int8 would lose"
    if inputs * outputs < _LEAST_REUSE * (inputs + outputs):
        return "it is too narrow to be faster in int8"
    return ""
