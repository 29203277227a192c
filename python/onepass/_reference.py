"""The operators in float64 NumPy, and the error bounds of docs/numerics.md.

The benchmark checks results with these before it times them, and the tests use them too. Nothing
here calls the native library.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

LARGEST_QUANTIZED = {
    "int8": 127,
    "int4": 7,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "hifloat8": 32768,
}


class Expected(NamedTuple):
    """Exact values, and the error allowed beyond one unit in the last place."""

    value: Values
    slack: Values | float = 0.0


def wide(array: Any, default: float = 0.0) -> Values:
    """Converts to float64. None gives `default`."""
    return np.asarray(default if array is None else array, np.float64)


def ulp(value: Values, dtype: Any) -> Values:
    """One unit in the last place. Denormals of float32's range may be flushed."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    exponent = np.floor(np.log2(np.maximum(np.abs(value), float(info.smallest_normal))))
    return wide(np.maximum(np.exp2(exponent - info.nmant), 2.0**-126))


def require(good: Values, what: str, actual: Values, exact: Values) -> None:
    """Raises AssertionError at the first element that is not good."""
    if not np.all(good):
        index = tuple(int(i) for i in np.argwhere(~np.asarray(good))[0])
        raise AssertionError(f"{what}{list(index)} is {actual[index]}, expected {exact[index]}")


def check(actual: Values, expected: Expected, what: str = "y") -> None:
    """Holds every element to its bound."""
    exact = np.asarray(expected.value)
    if actual.shape != exact.shape:
        raise AssertionError(f"{what} has shape {actual.shape}, expected {exact.shape}")
    got = wide(actual)
    with np.errstate(all="ignore"):
        good = np.abs(got - exact) <= ulp(exact, actual.dtype) + expected.slack
        good |= (got == wide(exact.astype(actual.dtype))) | (np.isnan(got) & np.isnan(exact))
    require(good, what, got, exact)


def float32_sum(*terms: Values | None) -> Values:
    """A norm's input: the terms added from left to right in float32."""
    first, *rest = (term.astype(np.float32) for term in terms if term is not None)
    return sum(rest, first)


def norm(
    x: Values,
    gamma: Values | None = None,
    beta: Values | None = None,
    *,
    centered: bool,
    epsilon: float,
    axis: int = -1,
    gamma_offset: float = 0.0,
) -> Expected:
    """layer_norm if `centered`, else rms_norm."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    x = wide(x)
    if centered:
        x = x - x.mean(axes, keepdims=True)
    return affine(
        x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon),
        wide(gamma, 1) + gamma_offset,
        wide(beta),
    )


def affine(normalized: Values, gamma: Values, beta: Values) -> Expected:
    """A norm's output and its bound."""
    return Expected(
        normalized * gamma + beta, 4e-6 * (np.abs(gamma) * (1 + np.abs(normalized)) + np.abs(beta))
    )


def sigmoid(x: Values) -> Values:
    """The logistic function."""
    return wide(np.exp(-np.logaddexp(0, -x)))


def activate(x: Values, activation: str) -> Values:
    """An activation, by its name in the API."""
    if activation == "relu":
        return np.maximum(x, 0)
    if activation == "sigmoid":
        return sigmoid(x)
    if activation == "gelu":
        factor = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
    elif activation == "gelu_tanh":
        factor = sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    elif activation == "quick_gelu":
        factor = sigmoid(1.702 * x)
    else:
        factor = sigmoid(x)
    return wide(x * factor)


def group_norm(
    x: Values,
    groups: int,
    gamma: Values | None = None,
    beta: Values | None = None,
    *,
    bias: Values | None = None,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: str | None = None,
) -> Expected:
    """group_norm. An activation passes the norm's bound on, unchanged."""

    def spread(values: Values) -> Values:
        return values.reshape(values.shape + (1,) * (x.ndim - 2))

    total = float32_sum(x, None if bias is None else spread(bias))
    unit = norm(total.reshape(len(x), groups, -1), centered=True, epsilon=epsilon).value.reshape(
        x.shape
    )
    y = affine(unit, spread(wide(gamma, 1)) + gamma_offset, spread(wide(beta)))
    return Expected(activate(y.value, activation), y.slack) if activation else y


def gated(gate: Values, up: Values, activation: str) -> Expected:
    """activation(gate) * up, where both already hold their bias."""
    gate, up = wide(gate), wide(up)
    return Expected(
        activate(gate, activation) * up, 2e-6 * np.maximum(1, np.abs(gate)) * np.abs(up)
    )


def attention(
    q: Values, k: Values, v: Values, *, mask: Values | None = None, softcap: float = 0.0
) -> Expected:
    """attention, for `[B, S, H, D]`."""
    q, k, v = (wide(each).swapaxes(1, 2) for each in (q, k, v))
    keys = k.swapaxes(2, 3) / math.sqrt(q.shape[-1])
    scores = softcap * np.tanh(q @ keys / softcap) if softcap else q @ keys
    terms = np.where(mask, 0, -np.inf) if mask is not None and mask.dtype == bool else wide(mask)
    terms = np.broadcast_to(terms, scores.shape)
    hidden = terms <= -9984
    terms = np.where(hidden & ~hidden.all(-1, keepdims=True), -np.inf, terms)
    # A term that swallows every score does so in float32 too, and leaves equal weights.
    size = np.where(terms > -1e30, np.abs(q) @ np.abs(keys) + np.abs(terms), 0)
    scores = scores + terms
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(float).min))
    y = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1)
    slack = 1e-6 * (2 + size.max(-1, keepdims=True)) * np.abs(v).max(2, keepdims=True)
    return Expected(y.swapaxes(1, 2), slack.swapaxes(1, 2))


def _round_to(values: Values, dst_type: str) -> Values:
    """The nearest value of a quantized format, saturating."""
    limit = LARGEST_QUANTIZED[dst_type]
    values = np.clip(values, -limit, limit)
    if dst_type in ("int8", "int4"):
        return np.rint(values)
    if dst_type != "hifloat8":
        unit = ulp(values, np.dtype(dst_type))
        return np.rint(values / unit) * unit
    size = np.abs(values)
    exponent = np.floor(np.log2(np.maximum(size, 2.0**-22)))
    unit = np.exp2(exponent - 3 + np.digitize(np.abs(exponent), [4, 8, 16]))
    return wide(np.sign(values) * np.floor(size / unit + 0.5) * unit)


def check_quantized(
    quantized: Values,
    scale: Values,
    y: Values,
    dst_type: str,
    *,
    smooth: Values | None = None,
    beta: Values | None = None,
) -> None:
    """Holds one branch of finite, nonzero rows to its bounds. `quantized` is decoded."""
    limit = LARGEST_QUANTIZED[dst_type]
    v = (y + wide(beta)) * wide(smooth, 1)
    absmax = np.abs(v).max(-1, keepdims=True)
    growth = ((np.abs(y) + np.abs(wide(beta))) * np.abs(wide(smooth, 1))).max(
        -1, keepdims=True
    ) / absmax
    exact_scale = (absmax / limit)[..., 0]
    require(
        np.abs(scale - exact_scale) <= 4e-6 * growth[..., 0] * exact_scale,
        "scale",
        scale,
        exact_scale,
    )
    exact, slack, got = v * (limit / absmax), 1e-5 * limit * growth, wide(quantized)
    good = (_round_to(exact - slack, dst_type) <= got) & (got <= _round_to(exact + slack, dst_type))
    require(good, "code", got, exact)
