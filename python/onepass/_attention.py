"""Attention over packed or batched sequences, and what goes with it."""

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
    mask: Array | None = None,
    softcap: float = 0.0,
    quantize: bool = False,
    out: Out | None = None,
) -> Array:
    """Computes `softmax(q @ k.T * scale + bias + mask) @ v` for each sequence and head.

    q, k and v are packed, as `[T, H * D]` with `lengths` that add up to T, or batched, as
    `[B, S, H * D]` or `[B, S, H, D]`. k and v have `num_kv_heads` heads, where 0 means
    `num_heads`. `scale` is `D ** -0.5` by default. `bias` broadcasts to `[B, H, queries, keys]`,
    and `positions` gives each packed token's index in its last two axes. With `causal`, a query
    sees the keys up to its own, and the last query lines up with the last key.

    `mask` is shaped as `bias` is. It holds bools, where true keeps a key, or floats, where -9984 or
    less hides a key from a query that sees some other. Unless `softcap` is 0, scores become
    `softcap * tanh(scores / softcap)` before the bias and the mask. `quantize` allows both products
    in 16-bit integers, for the sequences and processors where that is faster.
    """
    arrays = q, k, v, lengths, bias, positions
    options = num_heads, num_kv_heads, scale, causal, mask, softcap, quantize
    return _core.attention(*arrays, *options, out)


def real_tokens(mask: Array, wanted: Array | None = None, *, out: Out | None = None) -> Array:
    """Returns bool `[B, S]`: the tokens whose keys some query needs under a self-attention mask.

    `mask` is as `attention` takes it, and `wanted`, bool `[B, S]`, adds tokens. The result has a
    size of 1 where both broadcast. The other tokens can be dropped without changing what
    `attention` gives for these.
    """
    return _core.real_tokens(mask, wanted, out)


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | Sequence[int] | None = None,
    lengths: Array | Sequence[int] | None = None,
    *,
    num_heads: int,
    interleaved: bool = False,
    rotated: int = 0,
    out: Out | None = None,
) -> Array:
    """Turns pairs `(a, b)` of each head's columns into `(a cos - b sin, b cos + a sin)`.

    x is packed or batched, as in `attention`. The first `rotated` columns of a head turn, where 0
    means all. b is a's neighbour if `interleaved`, and else `rotated / 2` further on. cos and sin
    are `[B, S, rotated]`, with an entry for each column, or `[B, S, rotated / 2]`, with one for
    each pair; B and S may broadcast. `positions` gives each packed token's index along S.
    """
    return _core.rotary(x, cos, sin, positions, lengths, num_heads, interleaved, rotated, out)
