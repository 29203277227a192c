"""Random calls through the Python API, against the float64 reference and independent codecs."""

import en_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onepass
from helpers import FLOAT_TYPES, SEEDS, assert_same_bits, normal
from onepass import _reference as reference

pytestmark = pytest.mark.usefixtures("target")

SHAPES = st.tuples(st.lists(st.integers(1, 4), max_size=3), st.integers(1, 90)).map(
    lambda parts: (*parts[0], 2 * parts[1])
)
DST_TYPES = list(reference.LARGEST_QUANTIZED)


def decoded(quantized, dst_type):
    if dst_type == "int4":
        nibbles = np.stack([quantized << 4, quantized], -1).view(np.int8) >> 4
        return nibbles.reshape(*quantized.shape[:-1], -1)
    return (quantized.view(en_dtypes.hifloat8) if dst_type == "hifloat8" else quantized).astype(
        np.float32
    )


@given(
    SHAPES,
    FLOAT_TYPES,
    FLOAT_TYPES,
    st.sampled_from([0, 1e3]),
    st.sampled_from([0, 1]),
    st.data(),
    SEEDS,
)
def test_norms(shape, dtype, result_type, mean, offset, data, seed):
    x1, x2 = normal(shape, dtype, seed, mean), normal(shape, dtype, seed + 1)
    gamma, beta, bias = (
        normal(shape[data.draw(st.integers(0, len(shape))) :], data.draw(FLOAT_TYPES), seed + i)
        for i in (2, 3, 4)
    )
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shared = {"epsilon": 1e-3, "gamma_offset": offset}
    total = reference.float32_sum(x1, x2, bias)
    for centered, weights, plain, adding in (
        (True, (gamma, beta), onepass.layer_norm, onepass.add_layer_norm),
        (False, (gamma,), onepass.rms_norm, onepass.add_rms_norm),
    ):
        y = plain(x1, *weights, axis=axis, dtype=result_type, **shared)
        assert y.dtype == result_type
        reference.check(y, reference.norm(x1, *weights, centered=centered, axis=axis, **shared))
        y, x = adding(x1, x2, *weights, bias=bias, dtype=result_type, **shared)
        reference.check(y, reference.norm(total, *weights, centered=centered, **shared))
        assert_same_bits(x, total.astype(result_type))
        assert_same_bits(
            adding(x1, x2, *weights, bias=bias, dtype=result_type, return_sum=False, **shared), y
        )


@given(SHAPES, FLOAT_TYPES, st.sampled_from(DST_TYPES), st.booleans(), st.booleans(), SEEDS)
def test_the_fused_quantizer(shape, dtype, dst_type, adds, shifts, seed):
    x1, x2 = normal(shape, dtype, seed), normal(shape, dtype, seed + 1) if adds else None
    gamma, first, second, beta = (normal(shape[-1], dtype, seed + i) for i in (2, 3, 4, 5))
    beta = beta if shifts else None
    result = onepass.add_rms_norm_dynamic_quant(
        x1, x2, gamma, smooth_scale1=first, smooth_scale2=second, beta=beta, dst_type=dst_type
    )
    total = reference.float32_sum(x1, x2)
    y = reference.norm(total, gamma, centered=False, epsilon=1e-6)
    reference.check(result.y3, y)
    assert_same_bits(result.y4, result.y3.astype(dtype))
    assert_same_bits(result.x, total.astype(dtype))
    for quantized, scale, smooth in (
        (result.y1, result.scale1, first),
        (result.y2, result.scale2, second),
    ):
        values = decoded(quantized, dst_type)
        reference.check_quantized(values, scale, y.value, dst_type, smooth=smooth, beta=beta)
        np.testing.assert_array_equal(
            onepass.dequantize(quantized, scale, src_type=dst_type), values * scale[..., None]
        )


@given(
    SHAPES,
    FLOAT_TYPES,
    st.sampled_from(["gelu_tanh", "gelu", "silu", "relu", "sigmoid", "quick_gelu"]),
    SEEDS,
)
def test_gated_activations(shape, dtype, activation, seed):
    x, bias = normal(shape, dtype, seed), normal(shape[-1], "float32", seed + 1)
    first, second = np.split(reference.wide(x) + bias, 2, -1)
    y = onepass.gated_activation(x, bias, activation=activation)
    reference.check(y, reference.gated(first, second, activation))
    reference.check(
        onepass.gated_activation(x, bias, activation=activation, gate="second"),
        reference.gated(second, first, activation),
    )
    (gate, up), (gate_bias, up_bias) = np.split(x, 2, -1), np.split(bias, 2)
    assert_same_bits(
        onepass.gated_activation(gate, gate_bias, activation=activation, up=up, up_bias=up_bias), y
    )


@pytest.mark.parametrize(
    ("dst_type", "codec"),
    [
        ("float8_e4m3fn", "float8_e4m3fn"),
        ("float8_e5m2", "float8_e5m2"),
        ("hifloat8", en_dtypes.hifloat8),
    ],
)
def test_8_bit_floats_match_independent_codecs(dst_type, codec):
    every = np.arange(65536, dtype=np.uint16).view("bfloat16").astype(np.float32)
    x = every[np.abs(every) <= reference.LARGEST_QUANTIZED[dst_type]]
    quantized, scale = onepass.dynamic_quant(x, dst_type=dst_type)
    assert scale == 1
    np.testing.assert_array_equal(quantized.view(np.uint8), x.astype(codec).view(np.uint8))
    all_quantized = np.arange(256, dtype=np.uint8)
    decoded = onepass.dequantize(all_quantized.view(quantized.dtype), scale, src_type=dst_type)
    np.testing.assert_array_equal(decoded, all_quantized.view(codec).astype(np.float32))


@pytest.mark.parametrize(
    ("code", "name"),
    [(2, "int8"), (29, "int4"), (34, "hifloat8"), (35, "float8_e5m2"), (36, "float8_e4m3fn")],
)
def test_cann_codes_name_the_same_formats(code, name):
    x = normal((2, 8))
    assert_same_bits(
        onepass.dynamic_quant(x, dst_type=code)[0], onepass.dynamic_quant(x, dst_type=name)[0]
    )


def test_the_reference_refuses_a_wrong_result():
    x = normal((2, 64))
    with pytest.raises(AssertionError):
        reference.check(
            onepass.rms_norm(x) * np.float32(1 + 2e-5),
            reference.norm(x, centered=False, epsilon=1e-6),
        )
    quantized, scale = onepass.dynamic_quant(x)
    quantized[1, 5] ^= 1
    with pytest.raises(AssertionError):
        reference.check_quantized(quantized, scale, reference.wide(x), "int8")
