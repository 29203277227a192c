"""Gated activations."""

from onepass import _core
from onepass._typing import Array, Out


def gated_activation(
    x: Array,
    bias: Array | None = None,
    *,
    activation: str,
    gate: str = "first",
    up: Array | None = None,
    up_bias: Array | None = None,
    out: Out | None = None,
) -> Array:
    """Activates one half of `x + bias` and multiplies it by the other half.

    `activation` is "gelu_tanh", "gelu", "silu", "relu", "sigmoid" or "quick_gelu", and `gate`
    ("first" or "second") is the half that it applies to. With `up`, computes
    `activation(x + bias) * (up + up_bias)` instead.
    """
    return _core.gated_activation(x, bias, activation, gate, up, up_bias, out)


def bias_gate_gelu(x: Array, bias: Array | None = None, *, out: Out | None = None) -> Array:
    """Computes `gated_activation` with the tanh form of GELU on the first half."""
    return _core.bias_gate_gelu(x, bias, out)
