"""GroupNorm, with a scale and a shift for each channel and an activation after it."""

from collections.abc import Iterator
from typing import Any

from onepass._patterns.activations import activations
from onepass._patterns.fusion import Fusion
from onepass._patterns.norms import split_offset
from onepass._patterns.terms import FLOATS, Term, bare, either, operand


def _is_per_channel(term: Term, x: Term) -> bool:
    """Whether it broadcasts to x as `[N, C, 1, ...]`, where N may be 1 or left out."""
    if term.shape is None or x.shape is None or term.dtype not in FLOATS or len(x.shape) < 3:
        return False
    tail = (x.shape[1], *[1] * (len(x.shape) - 2))
    batch = term.shape[: -len(tail)]
    fits = batch in ((), (1,)) or (batch == x.shape[:1] and batch != (None,))
    return isinstance(x.shape[1], int) and term.shape[-len(tail) :] == tail and fits


def _scaled(term: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    for inner, gamma in either(term, "mul"):
        core = bare(inner)
        plain = core.op == "group_norm" and len(core.args) == 1
        if plain and _is_per_channel(gamma, core.args[0]):
            vector, offset = split_offset(gamma)
            yield core, core.attrs | {"gamma": vector, "gamma_offset": offset}
    if bare(term).op == "group_norm":
        yield bare(term), bare(term).attrs


def _shifted(term: Term) -> Iterator[tuple[Term, dict[str, Any]]]:
    for inner, beta in either(term, "add"):
        for core, found in _scaled(inner):
            if found["beta"] is None and _is_per_channel(beta, core.args[0]):
                yield core, found | {"beta": beta}
    yield from _scaled(term)


def group_fusions(root: Term) -> Iterator[Fusion]:
    """gamma and beta are `[C]`, or broadcast to x."""
    activated = [(name, y) for name, y in activations(root) if name != "sigmoid"]
    for name, y in (*activated, (None, root)):
        for core, found in _shifted(y):
            options = {"gamma_offset": 0.0, "activation": name} | found
            terms = {key: options.pop(key) for key in ("gamma", "beta")}
            inputs = {key: term and operand(term) for key, term in terms.items()}
            rank = len(core.args[0].shape or ())
            flaw = "" if 2 <= rank <= 5 else "its input does not have a known rank of 2 to 5"
            if not 0 <= found["epsilon"] < 1e30:
                flaw = f"its epsilon is {found['epsilon']:g}"
            for x in dict.fromkeys((operand(core.args[0]), core.args[0])):
                if x.dtype == root.dtype:
                    yield Fusion("group_norm", {"x": x} | inputs, options, {root: "y"}, core, flaw)
