"""LSTM, GRU and dynamic_rnn_v2 against a float64 loop, PyTorch and ONNX Runtime."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onepass
from helpers import SEEDS, assert_close, assert_same_bits, f32, normal
from onepass import TensorSpec
from onepass.bench._case import Random
from onepass.bench._operators.recurrent import _problem
from onepass.bench._peers import PEERS, Setting, as_arrays, to_torch
from onepass.bench._recurrent import Layer

KINDS = st.sampled_from(["LSTM", "GRU"])
SHAPES = st.tuples(*(st.integers(1, most) for most in (12, 9, 70, 140, 2)))
each_layer = pytest.mark.parametrize(
    ("kind", "quantize"), [(k, q) for k in ("LSTM", "GRU") for q in (None, "int8")]
)


def packed(kind, quantize, directions=1, units=70):
    return Layer(kind, Random("float32"), 19, units, directions).ours(quantize)


def solve(problem, peer):
    arguments = [to_torch(array) for array in problem.inputs.values()]
    ours = as_arrays(problem.ours(*arguments))
    return ours, as_arrays(next(PEERS[peer].forms(Setting(problem, arguments, ours, 1)))())


@given(KINDS, SHAPES, st.booleans())
def test_agrees_with_float64_and_the_peers(kind, shape, ragged):
    problem = _problem(kind, Random("float32"), shape, ragged=ragged)
    for peer in ("eager", "onnxruntime"):
        ours, theirs = solve(problem, peer)
        problem.check(*ours)
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, 2e-5)


@given(SEEDS, st.integers(1, 20), st.booleans())
def test_projection_and_batch_first_agree_with_pytorch(seed, outputs, batch_first):
    torch.manual_seed(seed)
    module = torch.nn.LSTM(5, 21, proj_size=outputs, batch_first=batch_first).requires_grad_(False)
    w, r, w_bias, r_bias, projection = module.parameters()
    x = torch.randn(4, 3, 5)
    y, states = module.double()(x.double())
    lstm = onepass.LSTM(
        w.float(), r.float(), (w_bias + r_bias).float(), weight_hr=projection.float()
    )
    for a, b in zip(lstm(x, batch_first=batch_first), (y, *states), strict=True):
        assert_close(a, b.numpy(), 1e-5)


def test_the_gru_that_resets_first_agrees_with_onnx_runtime():
    problem = _problem("GRU", Random("float32"), (9, 4, 6, 33, 2), ragged=True)
    problem.onnx[0] = problem.onnx[0].replace("linear_before_reset=1", "linear_before_reset=0")
    w, r, bias = problem.onnx_weights.values()
    gru = onepass.GRU(
        w,
        r,
        *np.split(bias, 2, 1),
        direction="bidirectional",
        gate_order="zrn",
        linear_before_reset=False,
    )
    for a, b in zip(gru(*problem.inputs.values()), solve(problem, "onnxruntime")[1], strict=True):
        assert_close(a, b, 1e-5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("shape", [(100, 1, 128, 128, 1), (30, 8, 40, 96, 2)])
def test_int8_is_no_worse_than_pytorch(kind, shape, target):
    exact = _problem(kind, Random("float32"), shape, ragged=False)
    y = exact.ours(*exact.inputs.values())[0]
    ours, theirs = solve(_problem(kind, Random("int8"), shape, ragged=False), "eager")
    for norm in (np.linalg.norm, lambda error: np.abs(error).max()):
        assert 0 < norm(ours[0] - y) <= norm(theirs[0] - y)


@each_layer
def test_chunks_give_the_bits_of_one_call(kind, quantize, dtype, target):
    layer, x = packed(kind, quantize), normal((150, 3, 19), dtype)
    pieces, states = [], []
    for chunk in np.split(x, [1, 2, 9, 9, 140]):
        y, *states = layer(chunk, None, *states)
        pieces.append(y)
    for a, b in zip((np.concatenate(pieces), *states), layer(x), strict=True):
        assert_same_bits(a, b)


@each_layer
def test_a_sequence_ignores_its_neighbours_and_its_padding(kind, quantize, target):
    layer, x = packed(kind, quantize, 2), normal((9, 14, 19))
    lengths = [(5 * index) % 10 for index in range(7)] + [9, 3, 1, 8, 7, 2, 9]
    x[:, 7] *= 100
    x[1, 8] = np.nan
    for filler in (0, 1e30, np.nan):
        x[np.arange(9)[:, None] >= lengths] = filler
        y, *states = layer(x, lengths)
        for index, length in enumerate(lengths):
            alone, *last = layer(x[:length, index : index + 1])
            assert np.isnan(alone).any() == (index == 8)
            assert not y[length:, index].any()
            for a, b in zip((y[:length], *states), (alone, *last), strict=True):
                np.testing.assert_array_equal(a[:, index], b[:, 0])


def test_known_values(target):
    weights, start = np.full((2, 4, 1), 0.5, np.float32), np.full((2, 3, 1), 0.25, np.float32)
    lstm = onepass.LSTM(weights, weights, direction="bidirectional")
    x = np.broadcast_to(f32([1, 2, 3])[:, None, None], (3, 3, 1))
    y, h, c = lstm(x, [3, 0, 2], start, start)
    assert_close(y[:, 2].T, [[0.31320, 0.58639, 0], [0.51006, 0.50116, 0]], 1e-5)
    assert_close([h[0, 2, 0], c[1, 2, 0]], [0.58639, 0.97492], 1e-5)
    assert not y[:, 1].any()
    assert h[:, 1].tolist() == c[:, 1].tolist() == [[0.25], [0.25]]
    y, h, c = lstm(x[:0], None, start, start)
    assert y.shape == (0, 3, 2)
    assert_same_bits(c, start)


def test_denormal_weights_are_flushed(target):
    """Flushed, they cannot slow a processor down. Kept, they would give y about 1e-3."""
    weights = np.full((4, 1), 1e-40, np.float32)
    assert not onepass.LSTM(weights, weights)(np.full((3, 1, 1), 1e38, np.float32))[0].any()


def test_16_bit_and_int8_weights_stay_small():
    w = normal((1024, 256))
    full = onepass.LSTM(w, w).packed_bytes
    half = w.astype("bfloat16")
    assert onepass.LSTM(half, half).packed_bytes < 0.51 * full
    assert onepass.LSTM(w, w, quantize="int8").packed_bytes < 0.26 * full


def test_a_layer_owns_its_weights_and_can_be_shared():
    w, x = normal((512, 128)) / 20, normal((20, 2, 128))
    lstm = onepass.LSTM(w, w)
    expected = lstm(x)[0]
    w[:] = 0
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(lambda _: lstm(x)[0], range(40)):
            assert_same_bits(y, expected)
    assert copy.deepcopy(lstm) is lstm
    with pytest.raises(TypeError, match="save its weights"):
        pickle.dumps(lstm)


def test_dynamic_rnn_v2_is_the_lstm_in_other_terms():
    w, r, b, x = normal((20, 3)), normal((20, 5), seed=1), normal(20), normal((4, 2, 3), "float16")
    for order, ours in (("ijfo", "igfo"), ("ifco", "ifgo")):
        options = {"forget_bias": 1.0, "direction": "reverse", "quantize": "int8"}
        result = onepass.dynamic_rnn_v2(x, w.T, r.T, b, [4, 2], gate_order=order, **options)
        expected = onepass.LSTM(w, r, b, gate_order=ours, **options)(x, [4, 2])
        for actual, wanted in zip(result, expected, strict=False):
            assert_same_bits(actual, wanted)
        assert result[3:] == (None,) * 5
    result = onepass.dynamic_rnn_v2(x, w.T, r.T, return_gates=True)
    assert_close(result.o * result.tanhc, result.y, 2e-3)


def test_plan_and_infer():
    lstm = packed("LSTM", None, 2)
    y, h, _ = onepass.infer(lstm, TensorSpec((None, 4, None), "float16"))
    assert (y, h) == (TensorSpec((None, 4, 140), "float16"), TensorSpec((2, 4, 70), "float32"))
    onepass.set_num_threads(2)
    short, long = (onepass.plan(lstm, (steps, 4, 19), "float32") for steps in (100, 1000))
    assert short == long
    assert (long.strategy, long.tasks) == ("sequences", 2)
    assert onepass.plan(packed("GRU", None, 1, 512), (50, 1, 19), "float32").strategy == "slice_h"


def test_quantized_linear_does_not_saturate(target):
    linear = onepass.QuantizedLinear(np.full((1, 64), 127, np.float32))
    assert linear(np.full((1, 64), 127, np.int8), f32([1])).tolist() == [[1032256]]


def test_quantized_linear_takes_what_the_quantizers_give():
    x, w, bias = torch.randn(2, 5, 300), torch.randn(77, 300) / 17, torch.randn(77)
    x[0, 0], x[0, 1, 0] = 0, torch.inf
    result = onepass.QuantizedLinear(w, bias)(*onepass.dynamic_quant(x), dtype=torch.bfloat16)
    assert torch.equal(result[0, 0], bias.bfloat16())
    assert result[0, 1].isnan().all()
    assert_close(result[1].float(), (x[1] @ w.T + bias).numpy(), 0.1)


W, R, X = normal((32, 3)), normal((32, 8)), normal((5, 4, 3))
LSTM, LINEAR, QUANTIZED = onepass.LSTM(W, R), onepass.QuantizedLinear(W), np.zeros((2, 3), np.int8)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: LSTM(X, [1, 2, 6, 0]), ValueError, r"lengths\[2\] must be from 0 to the 5 steps"),
        (lambda: LSTM(X, [1, -1, 0, 0]), ValueError, r"LSTM: lengths\[1\] .* got -1"),
        (lambda: LSTM(X, [1, 2]), ValueError, r"lengths must have shape \[4\], got \[2\]"),
        (lambda: LSTM(X, f32([1] * 4)), TypeError, "lengths must hold integers, got float32"),
        (lambda: LSTM(X, [1.5] * 4), TypeError, "each entry of lengths must be an integer"),
        (lambda: LSTM(X, h0=normal((4, 1, 1))), ValueError, r"h0 must have shape \[1, 4, 8\]"),
        (lambda: LSTM(X, c0=normal((4, 8))), ValueError, r"c0 must have shape \[1, 4, 8\]"),
        (lambda: LSTM(X[0]), ValueError, r"x must have shape \[\?, \?, 3\], got \[4, 3\]"),
        (lambda: LSTM(X.astype(float)), TypeError, "LSTM: x .*float64"),
        (lambda: LSTM(None), TypeError, "x is required"),
        (lambda: onepass.LSTM(W[:30], R[:30]), ValueError, r"weight_ih must be \[4H, I\]"),
        (lambda: onepass.LSTM(W[:, :0], R), ValueError, "H and I at least 1"),
        (lambda: onepass.LSTM(W, W), ValueError, r"weight_hh must have shape \[32, 8\]"),
        (lambda: onepass.LSTM(W, R, W[0]), ValueError, r"bias must have shape \[32\]"),
        (lambda: onepass.LSTM(W, R, weight_hr=R[:2]), ValueError, r"weight_hh .* \[32, 2\]"),
        (lambda: onepass.LSTM(W, R, direction="bidirectional"), ValueError, r"\[2, \?, \?\]"),
        (lambda: onepass.LSTM(W, R, direction="up"), ValueError, "direction must be one of"),
        (lambda: onepass.LSTM(W, R, gate_order="iffo"), ValueError, "order of the letters ifgo"),
        (lambda: onepass.LSTM(W, R, quantize="int4"), ValueError, "quantize must be int8"),
        (lambda: onepass.LSTM(W, R, forget_bias=np.nan), ValueError, "forget_bias must be"),
        (lambda: onepass.GRU(W, R), ValueError, r"GRU: weight_ih must be \[3H, I\]"),
        (lambda: onepass.dynamic_rnn_v2(X, W.T, R), ValueError, r"weight_hidden must be \[H, 4H\]"),
        (lambda: onepass.dynamic_rnn_v2(X, W, R.T), ValueError, r"weight_input .* \[\?, 32\]"),
        (lambda: onepass.dynamic_rnn_v2(X, W.T, R.T, None, [9] * 4), ValueError, "seq_length"),
        (lambda: onepass.dynamic_rnn_v2(X, W.T, R.T, gate_order="ifgo"), ValueError, "ijfo or"),
        (lambda: LINEAR(X[0], X[0, :, 0]), TypeError, "y must be int8, got float32"),
        (lambda: LINEAR(QUANTIZED, f32([1])), ValueError, r"scale must have shape \[2\]"),
        (lambda: LINEAR(QUANTIZED.T, f32([1] * 3)), ValueError, r"y must have shape \[3, 3\]"),
        (lambda: onepass.QuantizedLinear(X), ValueError, "weight must have shape"),
        (lambda: onepass.LSTM(torch.ones(4, 1, requires_grad=True), R), ValueError, "gradient"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
