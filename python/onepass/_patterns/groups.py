"""GroupNorm, with a scale and a shift for each channel and an activation after it."""

from collections.abc import Iterator
from typing import Any

from onepass._patterns.activations import activations
from onepass._patterns.fusion import Fusion
from onepass._patterns.norms import normalized, split_offset
from onepass._patterns.terms import FLOATS, Term, bare, either, operand


def _is_per_channel(term: Term, x: Term) -> bool:
    """Whether it broadcasts to x as `[N, C, 1, ...]`, where N may be 1 or left out."""
    if term.shape is None or x.shape is None or term.dtype not in FLOATS or len(x.shape) < 3:
        return False
    tail = (x.shape[1], *[1] * (len(x.shape) - 2))
    batch = term.shape[: -len(tail)]
    fits = batch in ((), (1,)) or (batch == x.shape[:1] and batch != (None,))
    return isinstance(x.shape[1], int) and term.shape[-len(tail) :] == tail and fits


def _cores(term: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    """A GroupNorm's term, and its arguments."""
    core = bare(term)
    if core.op == "group_norm":
        yield core, core.attrs | {"x": core.args[0]}
    # InstanceNorm of [N, C, L] is also written as a LayerNorm.
    for norm in normalized(core):
        shape, is_bare = norm.x.shape or (), not (norm.gamma or norm.beta or norm.flaw)
        if norm.kind == "layer_norm" and is_bare and len(shape) == 3 and isinstance(shape[1], int):
            options = {"epsilon": norm.epsilon, "num_groups": shape[1]}
            yield core, {"x": norm.x, "gamma": None, "beta": None} | options


def _scaled(term: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    for inner, gamma in either(term, "mul"):
        for core, found in _cores(inner):
            if not (found["gamma"] or found["beta"]) and _is_per_channel(gamma, found["x"]):
                vector, offset = split_offset(gamma)
                yield core, found | {"gamma": vector, "gamma_offset": offset}
    yield from _cores(term)


def _shifted(term: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    for inner, beta in either(term, "add"):
        for core, found in _scaled(inner):
            if found["beta"] is None and _is_per_channel(beta, found["x"]):
                yield core, found | {"beta": beta}
    yield from _scaled(term)


def group_fusions(root: Term) -> Iterator[Fusion]:
    """gamma and beta are `[C]`, or broadcast to x."""
    activated = [(name, y) for name, y in activations(root) if name != "sigmoid"]
    for name, y in (*activated, (None, root)):
        for core, found in _shifted(y):
            options: dict[str, Any] = {"gamma_offset": 0.0, "activation": name} | found
            terms = {key: options.pop(key) for key in ("gamma", "beta")}
            inputs = {key: term and operand(term) for key, term in terms.items()}
            source = options.pop("x")
            rank = len(source.shape or ())
            flaw = "" if 2 <= rank <= 5 else "its input does not have a known rank of 2 to 5"
            if not 0 <= found["epsilon"] < 1e30:
                flaw = f"its epsilon is {found['epsilon']:g}"
            for x in dict.fromkeys((operand(source), source)):
                if x.dtype == root.dtype:
                    yield Fusion("group_norm", {"x": x} | inputs, options, {root: "y"}, core, flaw)
