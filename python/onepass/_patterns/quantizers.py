"""An RMSNorm whose rows are quantized to int8, once or twice."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from onepass._patterns.fusion import Fusion
from onepass._patterns.norms import Norm, flaw_of, norms, sums
from onepass._patterns.terms import (
    LONGEST_CHAIN,
    Term,
    bare,
    either,
    is_vector,
    operand,
    quotients,
    same,
    with_number,
)

_LARGEST = 127
_MOST_SEARCHED = 100


@dataclass(frozen=True)
class _Branch:
    quantized: Term
    scale: Term
    keepdims: bool
    min_scale: float
    norm: Norm
    smooth: Term | None


def _unclipped(term: Term) -> Term:
    """The value before any clamps that no quantized value reaches."""
    term = bare(term)
    for _ in range(LONGEST_CHAIN):
        if term.op != "clamp" or min(-term.attrs["low"], term.attrs["high"]) < _LARGEST:
            break
        term = bare(term.args[0])
    return term


def _clamped_below(term: Term) -> tuple[Term, float]:
    """Splits `max(x, least)`."""
    term = bare(term)
    if term.op == "clamp" and term.attrs["high"] == math.inf and term.attrs["low"] < 1e30:
        return bare(term.args[0]), max(term.attrs["low"], 0.0)
    return term, 0.0


def _scale_of(v: Term, divisor: Term) -> tuple[Term, bool, float] | None:
    """Matches `max(abs(v), -1) / 127`. Gives its term, whether it keeps the axis, its minimum."""
    unsqueezed = bare(divisor).op == "unsqueeze"
    scale = bare(bare(divisor).args[0] if unsqueezed else divisor)
    exact, least = _clamped_below(scale)
    absmax, factor = with_number(exact, "mul") or (exact, 0.0)
    if exact.op == "div" and (number := bare(exact.args[1]).number):
        absmax, factor = exact.args[0], 1 / number
    absmax, least_absmax = _clamped_below(absmax)
    if absmax.op != "amax" or absmax.attrs != {"last": True, "keepdims": not unsqueezed}:
        return None
    magnitudes = bare(absmax.args[0])
    if abs(factor * _LARGEST - 1) > 1e-7 or magnitudes.op != "abs":
        return None
    if not same(magnitudes.args[0], v):
        return None
    return scale, not unsqueezed, max(least, least_absmax / _LARGEST)


def _branches(quantized: Term) -> list[_Branch]:
    """The ways to read the quantization that ends at a term; those with a gamma first."""
    if (
        quantized.op != "cast"
        or quantized.dtype != "int8"
        or _unclipped(quantized.args[0]).op != "round"
    ):
        return []
    found = []
    for v, divisor in quotients(_unclipped(_unclipped(quantized.args[0]).args[0]), 1):
        if not (scale := _scale_of(v, divisor)):
            continue
        smoothed = [(y, operand(s)) for y, s in either(v, "mul") if is_vector(s, v.width)]
        for y, smooth in (*smoothed, (v, None)):
            for norm in norms(y):
                vectors = all(is_vector(t, v.width) for t in (norm.gamma, norm.beta) if t)
                if norm.kind == "rms_norm" and vectors and v.width is not None:
                    found.append(_Branch(quantized, *scale, norm, smooth))
    return sorted(found, key=lambda branch: branch.norm.gamma is None)


def _partners(branch: _Branch) -> Iterator[_Branch]:
    """The other branches of the same norm."""
    seen, pending = {branch.quantized}, deque([branch.norm.scaled])
    while pending and len(seen) < _MOST_SEARCHED:
        for user in pending.popleft().users[:_MOST_SEARCHED]:
            if user.op and user not in seen:
                seen.add(user)
                if user.dtype != "int8":
                    pending.append(user)
                for other in _branches(user):
                    if (other.norm, other.min_scale) == (branch.norm, branch.min_scale):
                        yield other


def _with_casts(term: Term, depth: int = LONGEST_CHAIN) -> list[Term]:
    casts = (user for user in term.users if depth and user.is_float_cast)
    return [term, *(found for cast in casts for found in _with_casts(cast, depth - 1))]


def _fusions(*branches: _Branch) -> Iterator[Fusion]:
    norm, total = branches[0].norm, bare(branches[0].norm.x)
    options = {
        "epsilon": norm.epsilon,
        "gamma_offset": norm.gamma_offset,
        "min_scale": branches[0].min_scale,
    }
    summands = [(x1, x2) for x1, x2, bias in sums(total) if bias is None]
    for x1, x2 in (*summands, (operand(norm.x), None)):
        inputs = {"x1": x1, "x2": x2, "gamma": norm.gamma, "beta": norm.beta}
        results = {total: "x"} if x2 is not None and total.dtype == x1.dtype else {}
        for y in _with_casts(norm.scaled):
            if y.dtype in ("float32", x1.dtype):
                results[y] = "y3" if y.dtype == "float32" else "y4"
        for k, branch in enumerate(branches, 1):
            inputs[f"smooth_scale{k}"] = branch.smooth
            results[branch.quantized] = f"y{k}"
            results[branch.scale] = f"scale{k}" + " keepdims" * branch.keepdims
        quantized = branches[-1].quantized
        yield Fusion(
            "add_rms_norm_dynamic_quant", inputs, options, results, quantized, flaw_of(norm)
        )


def quantizer_fusions(root: Term) -> Iterator[Fusion]:
    """A scale's result is named "scale1 keepdims" where its term keeps the last axis.

    It is float32, whatever the term's type. gamma may be None, which stands for ones.
    """
    branches = _branches(root)
    for branch in branches:
        for partner in _partners(branch):
            if partner.scale is not branch.scale:
                yield from _fusions(partner, branch)
    for branch in branches:
        yield from _fusions(branch)
