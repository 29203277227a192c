"""Bad arguments: the error names the operator, the argument and the rule; nothing is written."""

import re

import numpy as np
import pytest

import onepass
from helpers import normal

X = normal((4, 8))
VECTOR = normal(8)
QUANT = "add_rms_norm_dynamic_quant"

CASES = [
    ("layer_norm", [None], {}, TypeError, "x is required"),
    (
        "layer_norm",
        [[1.0, 2.0]],
        {},
        TypeError,
        "x must be a NumPy array, a PyTorch tensor or a DLPack producer, got list",
    ),
    (
        "layer_norm",
        [X.astype(np.float64)],
        {},
        TypeError,
        "x must have a supported element type, such as float32, got float64",
    ),
    ("layer_norm", [X.astype(">f4")], {}, TypeError, "got >f4"),
    (
        "layer_norm",
        [X.astype(np.int32)],
        {},
        TypeError,
        "x must be float32, float16 or bfloat16, got int32",
    ),
    ("layer_norm", [np.ones((), np.float32)], {}, ValueError, "x must have at least one axis"),
    (
        "layer_norm",
        [np.ones((1,) * 9, np.float32)],
        {},
        ValueError,
        "x must have at most 8 axes, got 9",
    ),
    (
        "layer_norm",
        [np.broadcast_to(X[0, 0], (2**30, 2**30))],
        {},
        ValueError,
        "x must have at most 2^56 elements",
    ),
    ("layer_norm", [X, normal(7)], {}, ValueError, "gamma must broadcast to shape [4, 8], got [7]"),
    (
        "layer_norm",
        [X, None, normal((2, 4, 8))],
        {},
        ValueError,
        "beta must broadcast to shape [4, 8], got [2, 4, 8]",
    ),
    (
        "layer_norm",
        [X],
        {"axis": 2},
        ValueError,
        "axis must be from -2 to 1 for shape [4, 8], got 2",
    ),
    ("layer_norm", [X], {"axis": 2**40}, ValueError, "axis must fit 32 bits"),
    ("layer_norm", [X], {"axis": 1.0}, TypeError, "axis must be an integer, got 1.0"),
    (
        "layer_norm",
        [X],
        {"epsilon": -1},
        ValueError,
        "epsilon must be finite and not negative, got -1",
    ),
    (
        "layer_norm",
        [X],
        {"epsilon": np.nan},
        ValueError,
        "epsilon must be finite and not negative, got nan",
    ),
    ("layer_norm", [X], {"epsilon": "small"}, TypeError, "epsilon must be a number, got 'small'"),
    (
        "rms_norm",
        [X],
        {"gamma_offset": np.inf},
        ValueError,
        "gamma_offset must be a finite float32, got inf",
    ),
    (
        "rms_norm",
        [X],
        {"dtype": "int8"},
        TypeError,
        "dtype must be float32, float16 or bfloat16, got int8",
    ),
    (
        "rms_norm",
        [X],
        {"dtype": "real"},
        TypeError,
        "dtype must be a supported element type, such as float32, got 'real'",
    ),
    (
        "rms_norm",
        [X],
        {"dtype": "float16"},
        TypeError,
        "output y must be float16 [4, 8], got float32 [4, 8]",
    ),
    ("rms_norm", [X[:3]], {}, ValueError, "output y must be float32 [3, 8], got float32 [4, 8]"),
    ("add_rms_norm", [X, None], {}, TypeError, "x2 is required"),
    ("add_layer_norm", [X, VECTOR], {}, ValueError, "x2 must have shape [4, 8], got [8]"),
    ("add_layer_norm", [X, X], {"bias": normal(4)}, ValueError, "bias must broadcast"),
    (QUANT, [X, X, None], {}, TypeError, "gamma is required"),
    (
        QUANT,
        [X, X, VECTOR],
        {"smooth_scale1": normal(9)},
        ValueError,
        "smooth_scale1 must have shape [8], got [9]",
    ),
    (
        QUANT,
        [X, X, VECTOR],
        {"smooth_scale2": VECTOR},
        ValueError,
        "smooth_scale2 needs smooth_scale1",
    ),
    (
        QUANT,
        [X, X, VECTOR],
        {"output_mask": [False, False, True, True]},
        ValueError,
        "output_mask must turn y1 or y2 on",
    ),
    (
        QUANT,
        [X, X, VECTOR],
        {"output_mask": [1, 0, 0, 0], "smooth_scale2": VECTOR},
        ValueError,
        "output_mask must turn y2 on",
    ),
    (
        QUANT,
        [X, X, VECTOR],
        {"output_mask": [True]},
        ValueError,
        "output_mask must hold four booleans, got 1",
    ),
    (QUANT, [X, X, VECTOR], {"output_mask": 5}, TypeError, "output_mask must be a sequence"),
    (
        QUANT,
        [X, X, VECTOR],
        {"dst_type": 3},
        ValueError,
        "dst_type must be one of int8, int4, float8_e4m3fn, float8_e5m2, hifloat8, got '3'",
    ),
    (
        "dynamic_quant",
        [X[:, :7]],
        {"dst_type": "int4"},
        ValueError,
        "int4 needs an even last axis, got shape [4, 7]",
    ),
    (
        "bias_gate_gelu",
        [X[:, :7]],
        {},
        ValueError,
        "the last axis of x must be even to split in two, got 7",
    ),
    ("bias_gate_gelu", [X, normal(4)], {}, ValueError, "bias must have shape [8], got [4]"),
    (
        "gated_activation",
        [X],
        {"activation": "tanh"},
        ValueError,
        "activation must be one of gelu_tanh, gelu, silu, relu, sigmoid, quick_gelu, got 'tanh'",
    ),
    (
        "gated_activation",
        [X],
        {"activation": None},
        TypeError,
        "activation must be a string, got None",
    ),
    (
        "gated_activation",
        [X],
        {"activation": "silu", "gate": "left"},
        ValueError,
        "gate must be one of first, second",
    ),
    (
        "gated_activation",
        [X],
        {"activation": "silu", "up": X[:2]},
        ValueError,
        "up must have shape [4, 8], got [2, 8]",
    ),
    (
        "gated_activation",
        [X],
        {"activation": "silu", "up_bias": VECTOR},
        ValueError,
        "up_bias needs up",
    ),
    (
        "gated_activation",
        [X],
        {"activation": "silu", "up": X, "gate": "second"},
        ValueError,
        "gate must be first",
    ),
]


def refused(operator, kind, text):
    return pytest.raises(kind, match=f"^{operator}: .*{re.escape(text)}")


@pytest.mark.parametrize(("operator", "arguments", "options", "kind", "text"), CASES)
def test_bad_arguments(operator, arguments, options, kind, text):
    out = np.full((4, 8), 7, np.float32)
    with refused(operator, kind, text):
        getattr(onepass, operator)(*arguments, **options, out=out)
    assert (out == 7).all()


def test_bad_quantized_values():
    quantized, scale = onepass.dynamic_quant(X, dst_type="int4")
    with refused(
        "dequantize", ValueError, "src_type must say whether a uint8 y holds int4 or hifloat8"
    ):
        onepass.dequantize(quantized, scale)
    with refused("dequantize", TypeError, "y must be int8 for src_type int8, got uint8"):
        onepass.dequantize(quantized, scale, src_type="int8")
    with refused("dequantize", ValueError, "scale must have shape [4], got [3]"):
        onepass.dequantize(quantized, scale[:3], src_type="int4")
    with refused("dequantize", TypeError, "y must be int8, uint8"):
        onepass.dequantize(X, scale)


def test_one_bad_output_leaves_the_others_untouched():
    y, x = np.full((2, 4, 8), 7, np.float32)
    frozen = np.broadcast_to(x, x.shape)
    for out, kind, text in [
        ((y, frozen), ValueError, "output x must be writable"),
        ((y, y), ValueError, "outputs y and x must not overlap"),
        ((y, x[:, :4]), ValueError, "output x must be float32 [4, 8]"),
        ((y, "x"), TypeError, "output x must be a NumPy array"),
        ((y,), ValueError, "out must have one entry for each of the 2 results, got 1"),
        ((y, x, x), ValueError, "out must have one entry for each of the 2 results, got 3"),
    ]:
        with refused("add_rms_norm", kind, text):
            onepass.add_rms_norm(X, X, out=out)
        assert (y == 7).all()
        assert (x == 7).all()


def test_partial_overlap_is_refused():
    buffer = normal((5, 8))
    before = buffer.copy()
    with refused("rms_norm", ValueError, "output y overlaps x"):
        onepass.rms_norm(buffer[:4], out=buffer[1:])
    with refused("rms_norm", ValueError, "output y overlaps gamma"):
        onepass.rms_norm(X, buffer[0], out=buffer[:4])
    with refused("bias_gate_gelu", ValueError, "output y overlaps x"):
        onepass.bias_gate_gelu(buffer, out=buffer[:, :4])
    assert (buffer == before).all()


def test_an_output_that_is_off_takes_no_array():
    with refused(QUANT, ValueError, "output y2 is off"):
        onepass.add_rms_norm_dynamic_quant(
            X, X, VECTOR, out=(None, np.empty((4, 8), np.int8), *[None] * 5)
        )


def test_a_result_too_large_for_memory():
    with pytest.raises(MemoryError):
        onepass.rms_norm(np.broadcast_to(X[0, 0], (2**27, 2**27)))
