"""to_layout and from_layout, against padding and transposing in NumPy."""

import numpy as np
import pytest
import torch

import onepass
from helpers import assert_same_bits

TYPES = ["int8", "uint8", "bool", "float8_e5m2", "float16", "bfloat16", "int16", "float32", "int32"]


def numbered(shape, dtype):
    return (np.arange(np.prod(shape)) % 100 + 1).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_nc1hwc0(dtype):
    x = numbered((2, 37, 3, 5), dtype)
    width = 32 // x.itemsize
    padded = np.pad(x, [(0, 0), (0, -37 % width), (0, 0), (0, 0)])
    y = onepass.to_layout(x, "NC1HWC0")
    assert_same_bits(y, padded.reshape(2, -1, width, 3, 5).transpose(0, 1, 3, 4, 2))
    assert_same_bits(onepass.from_layout(y, "NC1HWC0", x.shape), x)


@pytest.mark.parametrize("dtype", TYPES)
def test_fractal_nz(dtype):
    x = numbered((3, 18, 37), dtype)
    width = 32 // x.itemsize
    padded = np.pad(x, [(0, 0), (0, 14), (0, -37 % width)])
    y = onepass.to_layout(x, "FRACTAL_NZ")
    assert_same_bits(y, padded.reshape(3, 2, 16, -1, width).transpose(0, 3, 1, 2, 4))
    assert_same_bits(onepass.from_layout(y, "FRACTAL_NZ", x.shape), x)


def test_tensors():
    x = torch.randn(20, 30).bfloat16()
    assert torch.equal(
        onepass.from_layout(onepass.to_layout(x, "FRACTAL_NZ"), "FRACTAL_NZ", x.shape), x
    )


def test_bad_arguments():
    x = numbered((4, 4), "float32")
    with pytest.raises(
        ValueError, match="to_layout: layout must be one of NC1HWC0, FRACTAL_NZ, got 'NHWC'"
    ):
        onepass.to_layout(x, "NHWC")
    with pytest.raises(ValueError, match=r"x must be \[N, C, H, W\] for NC1HWC0, got \[4, 4\]"):
        onepass.to_layout(x, "NC1HWC0")
    with pytest.raises(TypeError, match="x must have elements of 1, 2 or 4 bytes, got int64"):
        onepass.to_layout(x.astype(np.int64), "FRACTAL_NZ")
    y = onepass.to_layout(x, "FRACTAL_NZ")
    with pytest.raises(ValueError, match=r"from_layout: x must have shape \[1, 2, 16, 8\]"):
        onepass.from_layout(y, "FRACTAL_NZ", (17, 4))
    with pytest.raises(ValueError, match="shape must not hold a negative size"):
        onepass.from_layout(y, "FRACTAL_NZ", (-1, 4))
    with pytest.raises(TypeError, match="shape must be a sequence of sizes, got 4"):
        onepass.from_layout(y, "FRACTAL_NZ", 4)
