"""A layer that int8 would ruin is made safe or stays in float, with samples and without."""

import numpy as np
import pytest

import onepass.onnx
from helpers import normal
from onnx_helpers import model_of, relative_error, session
from unsuited_layers import SIZES, fourier_basis, mel_bank, raw_features, spectra, tones

SAMPLES = pytest.mark.parametrize("with_samples", [False, True])


def quantized(body, x, with_samples=False, change=None, **constants):
    """The results in float and in int8, and the report."""
    axes = ", ".join(["N", *map(str, x.shape[1:])])
    model = model_of(f"(float[{axes}] x) => (y)", body, **constants)
    if change is None:
        int8, report = onepass.onnx.quantize(model, calibration=[(x,)] if with_samples else None)
    else:
        int8, report = change(model)
    return *(session(each).run(None, {"x": x})[0] for each in (model, int8)), report


def reasons(report):
    return " ".join(entry.detail for entry in report.left_in_float)


@SAMPLES
@pytest.mark.parametrize(
    ("tail", "weight", "x", "reason"),
    [
        ("e = Add(s, tiny) y = Log(e)", mel_bank(), spectra(), "a Log reads"),
        ("y = Identity(s)", mel_bank(), spectra(), "one sign"),
        ("y = Mul(s, s)", fourier_basis(), tones(), "sinusoids"),
    ],
    ids=["log-mel", "mel", "fourier"],
)
def test_a_filter_bank_stays_in_float(tail, weight, x, reason, with_samples):
    body = f"s = MatMul(x, w) {tail}"
    expected, found, report = quantized(body, x, with_samples, w=weight.T, tiny=1e-6)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, expected)
    assert reason in reasons(report)


@pytest.mark.parametrize(
    ("tail", "reader"),
    [
        ("c = Clip(s, tiny) y = Log(c)", "Log"),
        ("t = Transpose(s) a = Abs(t) y = Sqrt(a)", "Sqrt"),
        ("p = Mul(s, s) e = Add(p, tiny) y = Pow(e, third)", "Pow"),
        ("y = Reciprocal(s)", "Reciprocal"),
        ("y = Div(x, s)", "Div"),
        ("y = Div(s, third)", None),
        ("r = Relu(s) e = Add(r, one) y = Log(e)", None),
        ("p = Mul(s, s) m = ReduceMean(p) r = Sqrt(m) y = Div(s, r)", None),
        ("n = Neg(s) e = Exp(n) d = Add(e, one) y = Div(x, d)", None),
    ],
)
def test_a_reader_that_needs_small_values_keeps_its_layer_in_float(tail, reader):
    constants = {"w": normal((32, 32), seed=1), "tiny": 1e-7, "third": 1 / 3, "one": 1.0}
    expected, found, report = quantized(f"s = MatMul(x, w) {tail}", normal((8, 32)), **constants)
    assert relative_error(found, expected) < (1e-5 if reader else 0.05)
    assert f"a {reader} reads" in reasons(report) if reader else report.quantized


@SAMPLES
@pytest.mark.parametrize(("width", "outputs"), [(8, 64), (8, 1), (300, 32)])
def test_raw_features_are_balanced(width, outputs, with_samples):
    x, weight = raw_features(width, outputs)
    body = "a = MatMul(x, w) b = MatMul(x, v) y = Concat<axis=1>(a, b)"
    expected, found, report = quantized(body, x, with_samples, w=weight.T, v=weight[::-1].T)
    assert relative_error(found, expected) < 0.02
    assert [entry.detail for entry in report.quantized] == ["in a QuantizedLinearGroup"] * 2
    assert len(report.errors) == 2 * with_samples
    assert all(0 < each < 0.02 for each in report.errors.values())


LSTM = "y = LSTM<hidden_size=16>(x, w, r)"


@pytest.mark.parametrize("change", [None, lambda model: onepass.onnx.fuse(model, "int8")])
def test_a_recurrent_layer_on_raw_features_stays_in_float(change):
    weights = {"w": normal((1, 64, 8)) / SIZES, "r": normal((1, 64, 16)) / 4}
    expected, found, report = quantized(LSTM, raw_features()[0][:, None], False, change, **weights)
    assert relative_error(found, expected) < 1e-4
    assert "very different sizes" in reasons(report)


@pytest.mark.parametrize("body", ["s = MatMul(x, m) y = MatMul(s, last)", LSTM])
def test_samples_show_what_the_weights_do_not(body):
    """The inputs share a large part, which the weights cancel."""
    w = normal((1, 64, 32), seed=1) / 4
    w -= w.mean(-1, keepdims=True)
    weights = {"w": w, "m": w[0].T, "r": normal((1, 64, 16)) / 4, "last": normal((64, 8))}
    expected, found, report = quantized(body, 1000 + normal((20, 1, 32)), True, **weights)
    assert relative_error(found, expected) < 0.02
    assert reasons(report) == "int8 has an error of over 0.1 on the sample inputs"
