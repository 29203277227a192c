"""The binding of programs. tests/cpp holds their arithmetic to float64."""

import numpy as np
import pytest

import onepass
from onepass import _core
from onepass._steps import (
    Activate,
    Add,
    Attention,
    Columns,
    Gather,
    Linear,
    Mlp,
    Norm,
    Result,
    Rotary,
    Scale,
)

WIDTH = 32
X = Columns(0, 0, WIDTH)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def layer(outputs, inputs=WIDTH):
    return onepass.QuantizedLinear(normal(outputs, inputs) / 6, rotate=True)


def value(number, width=WIDTH):
    return Columns(number, 0, width)


def run(steps, results, x, operands=(), lengths=None, positions=None):
    program = _core.pack_program([WIDTH], steps, results)
    return _core.run_program(program, [x], operands, lengths, positions)


@pytest.mark.parametrize("gate", [None, "first", "second", "layer"])
def test_an_mlp_after_a_norm_has_the_bits_of_the_operators(gate):
    up, down = layer(48), layer(WIDTH, 24 if gate in ("first", "second") else 48)
    gate = onepass.QuantizedLinear(normal(48, WIDTH) / 3, rotate=True) if gate == "layer" else gate
    x, gamma, beta = normal(2, 5, WIDTH), normal(WIDTH), normal(1, WIDTH)
    steps = [
        Norm(X, WIDTH, False, 0.1, gamma=1, beta=0, gamma_offset=1.0),
        Mlp(value(1), up, down, "quick_gelu", gate, residual=X),
    ]
    (y,) = run(steps, [Result(value(2))], x, [beta, gamma])
    rows = onepass.layer_norm(x, gamma, beta, epsilon=0.1, gamma_offset=1.0)
    mlp = onepass.QuantizedMLP(up, down, activation="quick_gelu", gate=gate)
    np.testing.assert_array_equal(y, mlp(rows, residual=x))


def test_attention_on_packed_rows_has_the_bits_of_the_operators():
    q, kv = layer(WIDTH), layer(24)
    x, cos, sin, bias = normal(7, WIDTH), normal(2, 6, 4), normal(1, 6, 4), normal(4, 6, 6)
    sin, mask = np.repeat(sin, 2, axis=0), normal(2, 1, 6, 6) > -1
    lengths, positions = np.array([3, 4]), np.array([0, 2, 3, 1, 2, 3, 5])
    steps = [
        Linear(X, (q, kv)),
        Rotary(value(1), 8, 4, True, cos=0, sin=1),
        Attention(value(3), value(2, 16), Columns(2, 16, 8), 4, 2, 0.3, True, 5.0, mask=2, bias=3),
    ]
    (y,) = run(steps, [Result(value(4, 16))], x, [cos, sin, mask, bias], lengths, positions)
    turned = onepass.rotary(
        q(x), cos, sin, positions, lengths, num_heads=4, interleaved=True, rotated=4
    )
    keys, values = np.split(kv(x), [16], axis=1)
    options = {"num_heads": 4, "num_kv_heads": 2, "scale": 0.3, "causal": True, "softcap": 5.0}
    expected = onepass.attention(
        turned, keys, values, lengths, bias, positions, mask=mask, **options
    )
    np.testing.assert_array_equal(y, expected)


def test_results_go_to_a_cache_and_come_back_as_operands():
    x = normal(3, 2, WIDTH, dtype=np.float16).swapaxes(0, 1)
    steps = [Gather(Columns(0, 4, 24), 8, 16), Scale(value(1, 16), 2.0, vector=0)]
    results = [Result(value(2, 16), heads=2), Result(value(1, 16), heads=2, in_float32=True)]
    k, v = run(steps, results, x, [np.full(16, 0.25, np.float32)])
    heads = np.stack([x[..., 4:12], x[..., 20:28]], axis=1)
    assert (k.dtype, v.dtype) == (np.float16, np.float32)
    np.testing.assert_array_equal(k, heads / 2)
    np.testing.assert_array_equal(v, heads)
    (y,) = run([Attention(X, 0, 1, 4, 2, 0.3)], [Result(value(1))], x, [k, v])
    expected = onepass.attention(
        x, k.swapaxes(1, 2), v.swapaxes(1, 2), num_heads=4, num_kv_heads=2, scale=0.3
    )
    np.testing.assert_array_equal(y, expected)


def test_a_call_may_have_many_operands_and_results():
    x, vectors = normal(3, WIDTH), list(normal(30, WIDTH))
    steps = [Scale(X, vector=index) for index in range(30)]
    steps += [Activate(X, "relu", up=value(1)), Add(value(31), X)]
    *scaled, _, last = run(steps, [Result(value(index)) for index in range(1, 33)], x, vectors)
    np.testing.assert_array_equal(scaled, [x * vector for vector in vectors])
    np.testing.assert_array_equal(last, np.maximum(x, 0) * scaled[0] + x)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (X, TypeError, "must be one of the steps, got Columns"),
        (Add(X, 0), TypeError, "a field value is required, got int"),
        (Linear(X, (None,)), TypeError, "each layer must be a QuantizedLinear, got NoneType"),
        (Norm(X, 1.5, False, 0.1), TypeError, "size must be an integer, got 1.5"),
        (Activate(X, "tanh"), ValueError, "activation"),
        (Add(X, value(1)), ValueError, "other must be one of the 1 values so far"),
    ],
)
def test_a_bad_step_is_named(step, error, message):
    with pytest.raises(error, match=rf"program: steps\[0\]: {message}"):
        _core.pack_program([WIDTH], [step], [Result(X)])


def test_bad_results_and_tensors_are_named():
    with pytest.raises(ValueError, match=r"results\[0\]: heads must divide the 32 columns"):
        _core.pack_program([WIDTH], [], [Result(X, heads=3)])
    with pytest.raises(ValueError, match=r"results\[0\] has heads, so rows must be batched"):
        run([], [Result(X, heads=2)], normal(3, WIDTH))
    with pytest.raises(TypeError, match=r"operands\[1\] must be a NumPy array"):
        run([], [Result(X)], normal(3, WIDTH), [None, "gamma"])
    with pytest.raises(TypeError, match="needs what pack_program returned"):
        _core.run_program(None, [], [], None, None)
