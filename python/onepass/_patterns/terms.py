"""A graph in no framework's terms, and the ways that one formula can be spelled in it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

FLOATS = ("float32", "float16", "bfloat16")
LONGEST_CHAIN = 16
"""How many casts or clamps in a row are looked through, so that each look costs little."""
Size = int | str | None
"""A number, a symbol, or unknown. A symbol may be a product of others, such as "12*batch"."""


class Mismatch(Exception):
    """Why some terms are not the pattern that they resemble."""


@dataclass(eq=False, repr=False)
class Term:
    """One value. `op` is empty where no pattern looks inside it, and else one of these.

    - Element by element: `activations.FUNCTIONS`, and "round".
    - "cast", to `dtype`. "clamp", with the attributes `low` and `high`.
    - "mean" and "amax", with `last` (over the last axis alone) and `keepdims`.
    - "unsqueeze" and "squeeze", of the last axis. "half" of the last axis, with `second`.
    - "layer_norm", "rms_norm" and "group_norm" of x, with `epsilon`, with `last` or `num_groups`,
      and with `gamma` and `beta`, each None or one of `args`.
    - "linear", a layer that is to go into int8, with `layer`, whose `shape` is `[N, K]`.
    - "reshape" and "expand" of one argument, to `shape`. "transpose", with `perm`. "slice", with
      `axis` and a Python slice as `part`. "concat", with `axis`.
    - "matmul". "softmax" of the last axis. "isnan". "where", of a condition and two values.
    - "attention" of q, k and v as `[B, H, S, D]`, and perhaps of a mask that is added, or is true
      where a key is seen. It has `scale` (None for the usual), `softcap` (0 for none) and
      `causal`, by which the first query lines up with the first key.
    """

    op: str = ""
    args: list["Term"] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[Size, ...] | None = None
    dtype: str = ""
    number: float | None = None
    """Its value, if it is one constant that cannot enlarge what it broadcasts with."""
    source: Any = None
    """The front end's own object."""
    is_output: bool = False
    is_hidden: bool = False
    """Whether it is computed from the hidden states, unlike a weight, a mask or a rotary table."""
    users: list["Term"] = field(default_factory=list)
    waits_for: list["Term"] = field(default_factory=list)
    """What must come before it, besides `args`. For a fusion's result, all its inputs."""
    index: int = 0

    @property
    def width(self) -> int | None:
        """The size of the last axis, if it is a number."""
        return self.shape[-1] if self.shape and isinstance(self.shape[-1], int) else None

    @property
    def is_float_cast(self) -> bool:
        return self.op == "cast" and self.dtype in FLOATS and self.args[0].dtype in FLOATS


def ordered(terms: Iterable[Term]) -> list[Term]:
    """Keeps the terms that an output needs, and gives them their users and indices.

    Each term must come after its arguments.
    """
    live: list[Term] = []
    for index, term in reversed(list(enumerate(terms))):
        term.index = index
        if term.is_output or term.users:
            live.append(term)
            for argument in term.args:
                argument.users.append(term)
    return live[::-1]


def bare(term: Term) -> Term:
    """The value before any casts among the float types."""
    for _ in range(LONGEST_CHAIN):
        if not term.is_float_cast:
            break
        term = term.args[0]
    return term


def operand(term: Term) -> Term:
    """The value before any casts that lose nothing. The kernels widen what they read."""
    for _ in range(LONGEST_CHAIN):
        if not (term.is_float_cast and term.dtype in ("float32", term.args[0].dtype)):
            break
        term = term.args[0]
    return term


def either(term: Term, op: str) -> Iterator[tuple[Term, Term]]:
    """The two operands of an addition or a product, in both orders."""
    term = bare(term)
    if term.op == op:
        first, second = term.args
        yield from ((first, second), (second, first))


def with_number(term: Term, op: str) -> tuple[Term, float] | None:
    """Splits `x + number` or `x * number`."""
    for x, other in either(term, op):
        if (number := bare(other).number) is not None:
            return x, number
    return None


def power(term: Term) -> tuple[Term, float]:
    """Splits `base ** exponent`. Any other term is its own first power."""
    term = bare(term)
    exponent = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}.get(term.op)
    if exponent is None and term.op == "pow":
        exponent = bare(term.args[1]).number
    if term.op == "mul" and same(term.args[0], term.args[1]):
        exponent = 2.0
    if exponent == -1 or (term.op == "div" and bare(term.args[0]).number == 1):
        inverted = term.args[term.op == "div"]
        return (bare(inverted).args[0], -0.5) if bare(inverted).op == "sqrt" else (inverted, -1)
    return (term, 1.0) if exponent is None else (term.args[0], exponent)


def quotients(term: Term, exponent: float) -> Iterator[tuple[Term, Term]]:
    """Splits `x / base ** exponent`, also where it is a product with a reciprocal."""
    term = bare(term)
    if term.op == "div":
        base, found = (term.args[1], 1) if exponent == 1 else power(term.args[1])
        if found == exponent:
            yield term.args[0], base
    for x, factor in either(term, "mul"):
        base, found = power(factor)
        if found == -exponent:
            yield x, base


def same(a: Term, b: Term, depth: int = 3) -> bool:
    """Whether two terms are one value, which exporters sometimes compute twice."""
    a, b = bare(a), bare(b)
    if a is b or (a.number is not None and a.number == b.number):
        return True
    return (
        depth > 0
        and a.op == b.op != ""
        and a.attrs.get("last", True)  # Other axes are not told apart.
        and (a.attrs, a.dtype, len(a.args)) == (b.attrs, b.dtype, len(b.args))
        and all(same(x, y, depth - 1) for x, y in zip(a.args, b.args, strict=True))
    )


def is_vector(term: Term, width: int | None) -> bool:
    """Whether it is floats of shape `[width]`."""
    return width is not None and term.shape == (width,) and term.dtype in FLOATS


def are_rows(a: Term, b: Term) -> bool:
    """Whether two terms are floats whose shapes, as far as they are known, are equal."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return False
    differ = any(
        isinstance(x, int) and isinstance(y, int) and x != y
        for x, y in zip(a.shape, b.shape, strict=True)
    )
    is_wide_alike = a.shape[-1:] == b.shape[-1:] and a.shape[-1:] not in ((), (None,))
    return not differ and is_wide_alike and {a.dtype, b.dtype} <= {*FLOATS}


def biased(term: Term) -> Iterator[tuple[Term, Term | None]]:
    """Splits `x + bias` if it can; and then leaves the term whole."""
    for x, bias in either(term, "add"):
        if is_vector(bias, x.width) and x.dtype in FLOATS:
            yield operand(x), operand(bias)
            break
    yield operand(term), None
