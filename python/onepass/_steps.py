"""The steps of a program over rows, one row for each token. Programs are never stored.

Values are numbered: first the program's row inputs, and then each step's results in order. An
*operand* is any other tensor that a call brings, such as a gamma or a mask, and is named by its
place in the call's list of operands. So is a cache, in a list of its own.
"""

from typing import Any, NamedTuple


class Columns(NamedTuple):
    """Neighbouring columns of a value."""

    value: int
    start: int
    width: int


class Norm(NamedTuple):
    """A LayerNorm or an RMSNorm of each run of `size` columns: of the row, or of each head."""

    x: Columns
    size: int
    is_rms: bool
    epsilon: float
    gamma: int | None = None
    beta: int | None = None
    gamma_offset: float = 0.0


class Linear(NamedTuple):
    """One to four layers that read the same rows, with a result for each.

    Only a single layer has an activation, a gated `half` ("first" or "second") or a residual.
    """

    x: Columns
    layers: tuple[Any, ...]
    activation: str | None = None
    half: str | None = None
    residual: Columns | None = None


class Mlp(NamedTuple):
    """`down(activation(gate(x)) * up(x)) + residual`, with `gate` as in `QuantizedMLP`."""

    x: Columns
    up: Any
    down: Any
    activation: str
    gate: Any = None
    residual: Columns | None = None


class Activate(NamedTuple):
    """`activation(x) * up`"""

    x: Columns
    activation: str
    up: Columns | None = None


class Add(NamedTuple):
    x: Columns
    other: Columns


class Scale(NamedTuple):
    """`x * factor * vector`, where the operand has a number for each column."""

    x: Columns
    factor: float = 1.0
    vector: int | None = None


class Gather(NamedTuple):
    """The first `size` of every `stride` columns, side by side. x ends with the last such run."""

    x: Columns
    size: int
    stride: int


class Rotary(NamedTuple):
    """Turns the first `rotated` columns of each head of `size`, in pairs `(a, b)`.

    They become `(a cos - b sin, b cos + a sin)`. b is a's neighbour if `interleaved`, and else
    `rotated / 2` further on. The operands are `[B or 1, S, rotated]`, with an entry for each
    column, or `[B or 1, S, rotated / 2]`, with one for each pair.
    """

    x: Columns
    size: int
    rotated: int
    interleaved: bool
    cos: int
    sin: int


class Attention(NamedTuple):
    """As the operator. k and v are values, or operands of shape `[B, H, keys, D]`."""

    q: Columns
    k: Columns | int
    v: Columns | int
    num_heads: int
    num_kv_heads: int
    scale: float
    causal: bool = False
    softcap: float = 0.0
    mask: int | None = None
    bias: int | None = None
    quantize: bool = False
    """Only a native program heeds it."""


class CacheWrite(NamedTuple):
    """Appends to an int8 cache, and has no result. The mask tells where the padding ends."""

    k: Columns
    v: Columns
    cache: int
    num_heads: int
    mask: int | None = None


class CacheRead(NamedTuple):
    """Attention over an int8 cache: its window if a step has written it, and else all of it."""

    q: Columns
    cache: int
    num_heads: int
    num_kv_heads: int
    scale: float
    causal: bool = False
    softcap: float = 0.0
    mask: int | None = None
    bias: int | None = None


class Result(NamedTuple):
    """What a program returns, in the type of its first input unless `in_float32`.

    With `heads`, it is `[B, heads, S, D]`, as a cache takes it.
    """

    x: Columns
    heads: int = 0
    in_float32: bool = False


Step = (
    Norm
    | Linear
    | Mlp
    | Activate
    | Add
    | Scale
    | Gather
    | Rotary
    | Attention
    | CacheWrite
    | CacheRead
)
