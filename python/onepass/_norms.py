"""The four row norms, and GroupNorm."""

from onepass import _core
from onepass._typing import Array, DTypeLike, Out


def layer_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    epsilon: float = 1e-5,
    axis: int = -1,
    return_stats: bool = False,
    gamma_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    out: Out | None = None,
) -> Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * (gamma + gamma_offset) + beta`.

    The statistics cover `axis` and all axes after it. gamma and beta broadcast to x. Returns y, or
    `(y, mean, variance)` with `return_stats`; the variance is biased and excludes epsilon.
    """
    return _core.layer_norm(x, gamma, beta, epsilon, axis, return_stats, gamma_offset, dtype, out)


def rms_norm(
    x: Array,
    gamma: Array | None = None,
    *,
    epsilon: float = 1e-6,
    axis: int = -1,
    gamma_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    out: Out | None = None,
) -> Array:
    """Computes `x / sqrt(mean(x**2) + epsilon) * (gamma + gamma_offset)`.

    The mean covers `axis` and all axes after it. gamma broadcasts to x.
    """
    return _core.rms_norm(x, gamma, epsilon, axis, gamma_offset, dtype, out)


def add_layer_norm(
    x1: Array,
    x2: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    bias: Array | None = None,
    epsilon: float = 1e-5,
    return_sum: bool = True,
    gamma_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    out: Out | None = None,
) -> Array:
    """Computes `layer_norm` over the last axis of `x = x1 + x2 + bias`, summed in float32.

    Returns `(y, x)`, or y alone without `return_sum`.
    """
    return _core.add_layer_norm(
        x1, x2, gamma, beta, bias, epsilon, return_sum, gamma_offset, dtype, out
    )


def add_rms_norm(
    x1: Array,
    x2: Array,
    gamma: Array | None = None,
    *,
    bias: Array | None = None,
    epsilon: float = 1e-6,
    return_sum: bool = True,
    gamma_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    out: Out | None = None,
) -> Array:
    """Computes `rms_norm` over the last axis of `x = x1 + x2 + bias`, summed in float32.

    Returns `(y, x)`, or y alone without `return_sum`.
    """
    return _core.add_rms_norm(x1, x2, gamma, bias, epsilon, return_sum, gamma_offset, dtype, out)


def group_norm(
    x: Array,
    num_groups: int,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    bias: Array | None = None,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: str | None = None,
    return_stats: bool = False,
    out: Out | None = None,
) -> Array:
    """Normalizes each sample's groups of channels of `x + bias`, then applies `activation`.

    x is `[N, C, *]`; gamma, beta and bias are `[C]` or `[N, C]`. A channels-last x gives a
    channels-last y. `activation` is None, "silu", "gelu", "gelu_tanh", "quick_gelu" or "relu".
    Returns y, or `(y, mean, variance)` with `return_stats`.
    """
    return _core.group_norm(
        x, num_groups, gamma, beta, bias, epsilon, gamma_offset, activation, return_stats, out
    )
