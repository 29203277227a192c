"""Attention over packed or batched sequences."""

from collections.abc import Sequence

from onepass import _core
from onepass._typing import Array, Out


def attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array | Sequence[int] | None = None,
    bias: Array | None = None,
    positions: Array | Sequence[int] | None = None,
    *,
    num_heads: int,
    num_kv_heads: int = 0,
    scale: float | None = None,
    causal: bool = False,
    out: Out | None = None,
) -> Array:
    """Computes `softmax(q @ k.T * scale + bias) @ v` for each sequence and head.

    q, k and v are packed, as `[T, H * D]` with `lengths` that add up to T, or batched, as
    `[B, S, H * D]` or `[B, S, H, D]`. k and v have `num_kv_heads` heads, where 0 means
    `num_heads`. `scale` is `D ** -0.5` by default. `bias` broadcasts to `[B, H, queries, keys]`,
    and `positions` gives each packed token's index in its last two axes. With `causal`, a query
    sees the keys up to its own, and the last query lines up with the last key.
    """
    arrays = q, k, v, lengths, bias, positions
    return _core.attention(*arrays, num_heads, num_kv_heads, scale, causal, out)
