"""The NumPy and PyTorch calls of the rotating quantizers and the int8 layers."""

import numpy as np
import pytest
import torch

import onepass

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def layer(outputs, inputs):
    weight, bias = normal(outputs, inputs) / np.float32(inputs**0.5), normal(outputs)
    smooth = onepass.smoothing_scale(inputs)
    packed = onepass.QuantizedLinear(weight, bias, smooth_scale=smooth, rotate=True)
    return packed, lambda x: x.astype(np.float64) @ weight.T + bias


def error(found, exact):
    return np.linalg.norm(np.asarray(found) - exact) / np.linalg.norm(exact)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_llama_layer_from_the_public_calls(kind):
    (q, exact_q), (gate, exact_gate), (up, exact_up) = (layer(n, 200) for n in (48, 300, 300))
    down, exact_down = layer(200, 300)
    x1, x2, gamma = normal(5, 200), normal(5, 200), normal(200)
    smooth = onepass.smoothing_scale(200)
    rows = onepass.add_rms_norm_dynamic_quant(
        kind(x1), x2, gamma, smooth_scale1=smooth, rotate=True
    )
    x = x1.astype(np.float64) + x2
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma

    first, second = onepass.QuantizedLinearGroup([q, up])(rows.y1, rows.scale1)
    assert isinstance(first, type(kind(x1)))
    assert max(error(first, exact_q(y)), error(second, exact_up(y))) < 0.02
    mlp = onepass.QuantizedMLP(up, down, activation="silu", gate=gate)
    hidden = exact_gate(y) / (1 + np.exp(-exact_gate(y))) * exact_up(y)
    assert error(mlp(rows.y1, rows.scale1, residual=rows.x), exact_down(hidden) + x) < 0.02


def test_rotation_spreads_a_loud_channel():
    x, weight = normal(16, 256) * np.float32([300] + [1] * 255), normal(32, 256)
    weight[:, 0] = 0
    smooth = onepass.smoothing_scale(256)
    rotated = onepass.QuantizedLinear(weight, smooth_scale=smooth, rotate=True)
    exact = x.astype(np.float64) @ weight.T
    assert error(rotated(x), exact) < error(onepass.QuantizedLinear(weight)(x), exact) / 2


def test_each_quantizer_is_dynamic_quant_of_its_float_operator():
    x, other, gamma = normal(4, 300), normal(4, 300), normal(300)
    options = {"smooth_scale": normal(300), "rotate": True}
    normalized = onepass.add_layer_norm(x, other, gamma, gamma)[0]
    gated = onepass.gated_activation(x, gamma, activation="gelu", up=other)
    for found, floats in (
        (onepass.add_layer_norm_dynamic_quant(x, other, gamma, gamma, **options), normalized),
        (onepass.activation_dynamic_quant(x, gamma, activation="gelu", up=other, **options), gated),
        (onepass.activation_dynamic_quant(x, activation="relu", **options), np.maximum(x, 0)),
    ):
        np.testing.assert_equal(found[:2], onepass.dynamic_quant(floats, **options))


def test_every_layer_is_rebuilt_from_its_int8_weights(tmp_path):
    x = normal(3, 2, 10)
    options = {"quantize": "int8", "direction": "reverse"}
    for packed in (
        layer(7, 10)[0],
        onepass.QuantizedLinear(normal(7, 10)),
        onepass.LSTM(normal(24, 10), normal(24, 6), gate_order="iofg", forget_bias=1, **options),
        onepass.GRU(
            normal(18, 10), normal(18, 6), normal(18), linear_before_reset=False, **options
        ),
    ):
        np.savez(tmp_path / "layer.npz", **packed.int8_weights())
        with np.load(tmp_path / "layer.npz") as file:
            stored = {name: a if a.ndim else a.item() for name, a in file.items()}
        np.testing.assert_equal(type(packed)(**stored)(x), packed(x))


def test_infer_and_plan_take_the_new_layers():
    up, down = layer(20, 10)[0], layer(6, 10)[0]
    mlp = onepass.QuantizedMLP(up, down, activation="gelu", gate="second")
    rows = onepass.TensorSpec((None, 10), "bfloat16")
    assert onepass.infer(mlp, rows) == ((None, 6), "bfloat16")
    assert onepass.infer(onepass.QuantizedLinearGroup([up]), rows) == (((None, 20), "bfloat16"),)
    assert onepass.plan(mlp, (1, 10), "int8").tasks == onepass.plan(up, (1, 10), "float32").tasks


QUANTIZED, FLOATS = np.ones((4, 4), np.int8), np.ones((4, 4), np.float32)
LINEAR = onepass.QuantizedLinear(FLOATS)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: onepass.QuantizedLinear(QUANTIZED), TypeError, "or come with weight_scale"),
        (lambda: onepass.QuantizedLinear(FLOATS, weight_scale=FLOATS[0]), TypeError, "an int8"),
        (
            lambda: onepass.QuantizedLinear(QUANTIZED, weight_scale=FLOATS),
            ValueError,
            r"shape \[4\]",
        ),
        (lambda: LINEAR(QUANTIZED), TypeError, "scale is required"),
        (lambda: LINEAR(FLOATS, gate="first"), ValueError, "activation must be"),
        (lambda: LINEAR(FLOATS, residual=FLOATS[0]), ValueError, "residual must have shape"),
        (lambda: LINEAR(torch.ones(4, requires_grad=True)), ValueError, "requires a gradient"),
        (lambda: onepass.QuantizedLinearGroup([FLOATS]), TypeError, "must be a QuantizedLinear"),
        (lambda: onepass.QuantizedMLP(LINEAR, LINEAR, activation="tanh"), ValueError, "one of"),
        (
            lambda: onepass.LSTM(QUANTIZED, FLOATS[:, :1], weight_ih_scale=FLOATS[0]),
            TypeError,
            "all be int8",
        ),
        (lambda: onepass.smoothing_scale(3, FLOATS[0], FLOATS[0]), ValueError, r"shape \[3\]"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.usefixtures("target")
def test_int4_is_rounded_well_and_builds_again_from_either_form():
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((2, 70, 256), np.float32)
    smooth = onepass.smoothing_scale(256)
    layer = onepass.QuantizedLinear(weight, smooth_scale=smooth, rotate=True, weights="int4")
    expected = x.astype(np.float64) @ weight.T
    assert np.linalg.norm(layer(x) - expected) < 0.1 * np.linalg.norm(expected)
    stored = layer.int4_weights()
    assert (stored["weight"].dtype, stored["weight"].shape) == (np.uint8, (70, 128))
    for keywords in (stored, layer.int8_weights()):
        assert np.array_equal(onepass.QuantizedLinear(**keywords)(x), layer(x))
    with pytest.raises(ValueError, match="weights must be one of int8, int4, got 'int2'"):
        onepass.QuantizedLinear(weight, weights="int2")
