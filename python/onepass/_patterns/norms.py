"""LayerNorm and RMSNorm, with the addition before them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onepass._patterns.fusion import Fusion
from onepass._patterns.terms import (
    FLOATS,
    Term,
    are_rows,
    bare,
    biased,
    either,
    operand,
    power,
    quotients,
    same,
    with_number,
)

_OTHER_AXIS = "it does not normalize the last axis alone"


@dataclass(frozen=True)
class Norm:
    """A norm of x. `scaled` is its value before beta."""

    kind: str
    core: Term
    scaled: Term
    x: Term
    epsilon: float
    gamma: Term | None = None
    gamma_offset: float = 0.0
    beta: Term | None = None
    flaw: str = ""


def _mean_flaw(mean: Term) -> str:
    if not mean.attrs["last"]:
        return _OTHER_AXIS
    return "" if mean.attrs["keepdims"] else "a mean drops its axis, and so broadcasts otherwise"


def normalized(term: Term) -> Iterator[Norm]:
    """A norm as one node, or spelled out up to its division."""
    term = bare(term)
    if term.op in ("layer_norm", "rms_norm"):
        gamma, beta = (term.attrs[name] and operand(term.attrs[name]) for name in ("gamma", "beta"))
        flaw = "" if term.attrs["last"] else _OTHER_AXIS
        yield Norm(term.op, term, term, term.args[0], term.attrs["epsilon"], gamma, 0, beta, flaw)
    for x, radicand in quotients(term, 0.5):
        mean, epsilon = with_number(radicand, "add") or (radicand, 0.0)
        if (mean := bare(mean)).op != "mean":
            continue
        base, exponent = power(mean.args[0])
        if not same(base, x):
            continue
        flaw = _mean_flaw(mean) if exponent == 2 else f"its exponent is {exponent:g}, not 2"
        if bare(x).op == "sub":
            source, centre = bare(x).args[0], bare(bare(x).args[1])
            if centre.op == "mean" and same(centre.args[0], source):
                flaw = flaw or _mean_flaw(centre)
                yield Norm("layer_norm", term, term, source, epsilon, flaw=flaw)
                continue
        yield Norm("rms_norm", term, term, x, epsilon, flaw=flaw)


def _is_parameter(term: Term, x: Term) -> bool:
    """Whether it is one row for all of x, or one for each sample, and leaves x's shape alone."""
    if term.dtype not in FLOATS or term.width is None or term.width != x.width:
        return False
    assert term.shape is not None
    assert x.shape is not None
    pairs = list(zip(term.shape[::-1], x.shape[::-1], strict=False))[1:]
    return (
        len(term.shape) <= len(x.shape)
        and term.shape[-2:-1] in ((), (1,))
        and all(size == 1 or (size == whole and size is not None) for size, whole in pairs)
    )


def split_offset(gamma: Term) -> tuple[Term, float]:
    """Splits `gamma + offset`."""
    gamma, offset = with_number(gamma, "add") or (gamma, 0.0)
    return operand(gamma), offset


def _scaled(term: Term) -> Iterator[Norm]:
    for inner, gamma in either(term, "mul"):
        for norm in normalized(inner):
            if norm.gamma is None and norm.beta is None and _is_parameter(gamma, norm.x):
                vector, offset = split_offset(gamma)
                yield replace(norm, scaled=bare(term), gamma=vector, gamma_offset=offset)
    yield from normalized(term)


def norms(term: Term) -> Iterator[Norm]:
    """The norms that end at a term. An RMSNorm may have a beta here."""
    for inner, beta in either(term, "add"):
        for norm in _scaled(inner):
            if norm.beta is None and _is_parameter(beta, norm.x):
                yield replace(norm, beta=operand(beta))
    yield from _scaled(term)


def sums(term: Term) -> Iterator[tuple[Term, Term, Term | None]]:
    """Splits `x1 + x2 + bias`, in any order, and then `x1 + x2`."""
    whole, bias = next(biased(term))
    for a, b in either(whole, "add"):
        if not are_rows(a, b):
            return
        inner, inner_bias = next(biased(a))
        if bias is not None:
            yield operand(a), operand(b), bias
            return
        if inner_bias is not None:
            yield inner, operand(b), inner_bias
    if bias is None and bare(term).op == "add":
        first, second = bare(term).args
        yield operand(first), operand(second), None


def flaw_of(norm: Norm) -> str:
    """Why a norm cannot be fused in any form."""
    if not all(term.dtype in FLOATS for term in (norm.x, norm.gamma, norm.beta) if term):
        return f"it works in {norm.x.dtype or 'a type that is not known'}"
    return norm.flaw or ("" if 0 <= norm.epsilon < 1e30 else f"its epsilon is {norm.epsilon:g}")


def norm_fusions(root: Term) -> Iterator[Fusion]:
    for norm in norms(root):
        if norm.kind == "rms_norm" and norm.beta is not None:
            continue
        inputs = {"gamma": norm.gamma} | ({"beta": norm.beta} if norm.kind == "layer_norm" else {})
        options = {"epsilon": norm.epsilon, "gamma_offset": norm.gamma_offset, "dtype": root.dtype}
        flaw, total = flaw_of(norm), bare(norm.x)
        for x1, x2, bias in sums(total):
            results = {root: "y"} | ({total: "x"} if total.dtype == root.dtype else {})
            summands = {"x1": x1, "x2": x2, "bias": bias}
            yield Fusion(f"add_{norm.kind}", summands | inputs, options, results, norm.core, flaw)
        yield Fusion(
            norm.kind, {"x": operand(norm.x)} | inputs, options, {root: "y"}, norm.core, flaw
        )
