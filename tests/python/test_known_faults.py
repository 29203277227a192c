"""Small forms of faults that users of other libraries have met, each with its right value."""

import mmap

import numpy as np
import pytest

import onepass
from helpers import assert_close, assert_same_bits, f32, normal

pytestmark = pytest.mark.usefixtures("target")

Z4 = [-1.341635, -0.447212, 0.447212, 1.341635]
R34 = [0.848528, 1.131371]


def test_a_large_mean_does_not_cancel():
    assert_close(onepass.layer_norm(f32([40000, 40001, 40002, 40003])), Z4)


@pytest.mark.parametrize(("value", "count"), [(1234, 256), (1e30, 8), (0.1, 77)])
def test_a_constant_row_gives_zeros(value, count):
    y, mean, variance = onepass.layer_norm(np.full(count, value, np.float32), return_stats=True)
    assert not y.any()
    assert (mean, variance) == (np.float32(value), 0)


@pytest.mark.parametrize("norm", [onepass.layer_norm, onepass.rms_norm])
def test_squares_that_leave_float32(norm):
    assert_close(norm(f32([1e30, -1e30, 1e30, -1e30])), [1, -1, 1, -1])
    assert_close(norm(f32([1e-30, -1e-30, 1e-30, -1e-30]), epsilon=0), [1, -1, 1, -1])


def test_squares_that_overflow_float16():
    y, _ = onepass.add_rms_norm(np.full(64, 4096, np.float16), np.zeros(64, np.float16))
    assert (y == 1).all()


@pytest.mark.parametrize(("epsilon", "expected"), [(1e-5, 0.301511), (1e-6, 0.707107)])
def test_epsilon_counts(epsilon, expected):
    assert_close(onepass.rms_norm(f32([1e-3, 1e-3]), epsilon=epsilon), [expected] * 2)


def test_bfloat16_is_rounded_not_truncated():
    _, x = onepass.add_rms_norm(np.array([1], "bfloat16"), np.array([3 / 256], "bfloat16"))
    assert x[0] == 1.015625


def test_the_gamma_offset_is_added_in_float32():
    y = onepass.rms_norm(
        np.array([3, 4], "bfloat16"), np.full(2, 1 / 256, "bfloat16"), gamma_offset=1
    )
    assert_close(y[0], 0.851562)


def test_a_zero_row_and_the_lanes_of_a_tail():
    y, scale = onepass.dynamic_quant(f32([[0] * 13, [1] * 13]))
    assert y.tolist() == [[0] * 13, [127] * 13]
    assert scale.tolist() == [0, np.float32(1 / 127)]


def test_ties_go_to_even():
    y, scale = onepass.dynamic_quant(f32([0.5, 1.5, 2.5, -2.5, 127]))
    assert (y.tolist(), scale) == ([0, 2, 2, -2, 127], 1)


def test_beta_enters_the_quantized_values_only():
    result = onepass.add_rms_norm_dynamic_quant(
        f32([3, 4]), f32([0, 0]), f32([1, 1]), beta=f32([1, 0])
    )
    assert result.y1.tolist() == [127, 78]
    assert_close(result.scale1, 0.014555, 5e-7)
    assert_close(result.y3, R34)


def test_the_two_gelus():
    assert_close(onepass.bias_gate_gelu(f32([1, 1])), [0.841192])
    assert_close(onepass.gated_activation(f32([1, 1]), activation="gelu"), [0.841345])


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu"])
def test_the_exponential_does_not_overflow(activation):
    y = onepass.gated_activation(
        f32([11, -13.25, -200, 60000]), up=f32([1] * 4), activation=activation
    )
    assert y.tolist() == [11, 0, 0, 60000]


def test_a_slice_is_not_read_as_dense():
    y = onepass.rms_norm(f32([[1, 2, 9, 9], [5, 6, 9, 9]])[:, :2])
    assert_close(y, [[0.632455, 1.264911], [0.905357, 1.086429]])


@pytest.mark.parametrize("width", [7, 3420])
def test_a_misaligned_second_half(width):
    y = onepass.gated_activation(np.repeat(np.float16([[1, 2]] * 3), width, 1), activation="silu")
    assert (y == np.float16(1.462117)).all()


def test_rows_beyond_32_bit_offsets():
    x = normal((2, 100), "float16")
    pages = mmap.mmap(-1, 2**32 + 200, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    far = np.ndarray((2, 100), np.float16, pages, strides=(2**32, 2))
    far[...] = x
    assert_same_bits(onepass.layer_norm(far), onepass.layer_norm(x))


def test_no_rows():
    x = np.empty((0, 4096), np.float16)
    result = onepass.add_rms_norm_dynamic_quant(x, x, np.ones(4096, np.float16))
    assert (result.y1.shape, result.x.shape, result.scale1.shape) == ((0, 4096), (0, 4096), (0,))
    assert onepass.dequantize(result.y1, result.scale1).shape == (0, 4096)
    assert onepass.bias_gate_gelu(x).shape == (0, 2048)


def test_no_columns():
    x = np.empty((3, 0), np.float32)
    y, scale = onepass.dynamic_quant(x)
    assert scale.tolist() == [0, 0, 0]
    assert onepass.dequantize(y, scale).shape == onepass.layer_norm(x).shape == (3, 0)
    assert np.isnan(onepass.layer_norm(x, return_stats=True)[2]).all()


@pytest.mark.parametrize(
    "operator",
    [
        onepass.layer_norm,
        onepass.rms_norm,
        onepass.bias_gate_gelu,
        lambda x: onepass.add_rms_norm_dynamic_quant(x, x, x[0] * 0 + 1).y1,
    ],
)
def test_bits_do_not_follow_the_batch(operator, dtype):
    x = normal((600, 1000), dtype)
    assert_same_bits(operator(x), np.concatenate([operator(x[i : i + 255]) for i in (0, 255, 510)]))
