"""Results in each mode, against float64, the plain functions and MindSpore's own operators."""

import mindspore
import numpy as np
import pytest
from mindspore import ops

import onepass
import onepass.mindspore as fused
from onepass import _reference as reference
from tensors import FLOAT_TYPES, array, assert_same_results, normal


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_against_float64(in_mode, dtype):
    def block(x, other, gamma, beta):
        return (
            fused.layer_norm(x, gamma, beta),
            fused.group_norm(x, 5, gamma, beta, activation="silu"),
            fused.bias_gate_gelu(x, beta),
            fused.add_rms_norm_dynamic_quant(x, other, gamma, beta=beta),
        )

    shapes = [(3, 70, 70), (3, 70, 70), (70,), (70,)]
    tensors = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    layer, group, gate, quantized = in_mode(block)(*tensors)
    x, other, gamma, beta = map(array, tensors)
    assert {layer.dtype, group.dtype, gate.dtype, quantized[3].dtype} == {tensors[0].dtype}

    reference.check(array(layer), reference.norm(x, gamma, beta, centered=True, epsilon=1e-5))
    reference.check(array(group), reference.group_norm(x, 5, gamma, beta, activation="silu"))
    halves = np.split(reference.float32_sum(x, beta), 2, -1)
    reference.check(array(gate), reference.gated(*halves, "gelu_tanh"))
    y1, y2, y3, y4, total, scale1, scale2 = map(array, quantized)
    exact_total = reference.float32_sum(x, other)
    y = reference.norm(exact_total, gamma, centered=False, epsilon=1e-6)
    reference.check(total, reference.Expected(exact_total))
    reference.check(y3, y)
    reference.check(y4, y)
    reference.check_quantized(y1, scale1, y.value, "int8", beta=beta)
    assert_same_results((y2, scale2), (None, None))


def test_against_mindspore():
    x, gamma, beta = normal((2, 32, 32)), normal(32, seed=1), normal(32, seed=2)
    gate, up = ops.split(x + beta, 16, -1)
    unit = x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6)
    for actual, expected in [
        (fused.layer_norm(x, gamma, beta), ops.LayerNorm(-1, -1, 1e-5)(x, gamma, beta)[0]),
        (fused.group_norm(x, 4, gamma, beta), ops.group_norm(x, 4, gamma, beta)),
        (fused.bias_gate_gelu(x, beta), ops.gelu(gate, approximate="tanh") * up),
        (fused.add_rms_norm_dynamic_quant(x, None, gamma).y3, unit * gamma),
    ]:
        np.testing.assert_allclose(array(actual), array(expected), rtol=1e-4, atol=1e-4)


def every_option(library, x, a, b, c):
    """Calls that differ only in their options, which MindSpore's caches must keep apart."""
    quantize = library.add_rms_norm_dynamic_quant
    return (
        library.layer_norm(x, return_stats=True),
        library.layer_norm(x, None, b, axis=1, epsilon=0.5, return_stats=True),
        library.layer_norm(x, a, gamma_offset=1.0, dtype="float16", return_stats=True),
        library.group_norm(x, 2, return_stats=True),
        library.group_norm(x, 4, a, bias=c, epsilon=0.5, gamma_offset=1.0, return_stats=True),
        (
            library.layer_norm(x),
            library.group_norm(x, 2, activation="gelu_tanh"),
            library.group_norm(x, 2, activation="gelu"),
            library.group_norm(x, 2, activation="relu"),
            library.bias_gate_gelu(x),
        ),
        quantize(x, x, a, smooth_scale1=b, smooth_scale2=c),
        quantize(x, None, a, smooth_scale2=c, output_mask=[False, True, False, True]),
        quantize(x, x, a, output_mask=(True, False, False, False), epsilon=0.5, min_scale=0.02),
        quantize(x, x, a, output_mask=(True, False, False, False), rotate=True),
        quantize(x, x, a, output_mask=(), gamma_offset=1.0, dst_type="int4"),
        quantize(x, x, a, dst_type=34),
        quantize(x, x, a, dst_type="float8_e4m3fn"),
        quantize(x, x, a, dst_type="float8_e5m2"),
    )


def check_every_option(run, shape):
    tensors = [normal(shape)] + [normal(8, seed=seed) for seed in (1, 2, 3)]
    expected = every_option(onepass, *map(array, tensors))
    for actual, arrays in zip(run(*tensors), expected, strict=True):
        assert_same_results(actual, arrays)


def test_options_with_changing_shapes(in_mode):
    def block(x, a, b, c):
        return every_option(fused, x, a, b, c)

    run = in_mode(block)
    for shape in [(2, 8, 8), (3, 8, 5, 8), (0, 8, 8), (2, 8, 8)]:
        check_every_option(run, shape)


def test_one_row_has_statistics_of_rank_zero(in_mode):
    def block(x):
        return fused.layer_norm(x, return_stats=True)

    x = normal(9)
    results = in_mode(block)(x)
    assert_same_results(results, onepass.layer_norm(array(x), return_stats=True))


def test_views_parameters_and_mindspore_types(in_mode):
    def block(x, gamma):
        y = fused.layer_norm(x.T[1:], gamma, dtype=mindspore.float16)
        return y, fused.add_rms_norm_dynamic_quant(y, None, gamma, dst_type=mindspore.int8)[0]

    x, gamma = normal((6, 4)), mindspore.Parameter(normal(6, seed=1), name="gamma")
    y = onepass.layer_norm(array(x).T[1:], array(gamma), dtype="float16")
    quantized = onepass.add_rms_norm_dynamic_quant(y, None, array(gamma)).y1
    assert_same_results(in_mode(block)(x, gamma), (y, quantized))
