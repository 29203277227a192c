"""What follows from a module's operations: that it is an activation, a norm, or some formula."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from onepass._patterns import Term
from onepass._patterns.activations import activations
from onepass._patterns.norms import flaw_of, norms
from onepass._patterns.terms import Mismatch, bare
from onepass.torch._modules.mixin import UnfitError
from onepass.torch._tracing.families import Guarded, family_of
from onepass.torch._tracing.terms import terms_of, value_of
from onepass.torch._tracing.trace import Forward, Trace, outline, trace

Shape = Sequence[int]
Tracer = Callable[[Forward | None], Trace]


class _Verdict(Guarded):
    def __init__(self, own: Trace, conclude: Callable[[], Hashable]) -> None:
        super().__init__(own)
        self.conclusion: Hashable = None
        self.reason = ""
        try:
            self.conclusion = conclude()
        except Mismatch as mismatch:
            self.reason = str(mismatch)


def _concluded(
    module: nn.Module, shapes: Sequence[Shape], conclude: Callable[..., Hashable], *given: Hashable
) -> Any:
    """`conclude(tracer, *given)`, for arguments of any such shapes. Raises UnfitError."""
    modules = list(module.modules())
    args = [torch.zeros((), dtype=torch.float32, device="cpu").expand(shape) for shape in shapes]
    family = family_of((conclude, given, outline(modules, ())))
    verdict = next((known for known, *_ in family.matches(modules, args, {})), None)
    if verdict is None:
        tracer = functools.cache(
            lambda forward: trace(modules, (), args, {}, forward, any_width=True)
        )
        family.add(verdict := _Verdict(tracer(None), lambda: conclude(tracer, *given)))
    if verdict.reason:
        raise UnfitError(verdict.reason)
    return verdict.conclusion


def _result(found: Trace) -> tuple[Term, dict[fx.Node, Term]]:
    _, terms = terms_of(found)
    if not found.structure.is_leaf() or not isinstance(found.results[0], fx.Node):
        raise Mismatch("it returns more than a tensor")
    return terms[found.results[0]], terms


def _for_every_size(found: Trace) -> tuple[Term, Term]:
    """Its result and its argument."""
    result, terms = _result(found)
    if found.branches:
        raise Mismatch(f"its code depends on whether {found.branches[0]}")
    assert found.rows is not None
    return result, terms[found.rows]


def _activation(tracer: Tracer, forward: Forward | None) -> str:
    result, x = _for_every_size(tracer(forward))
    for name, argument in activations(result):
        if bare(argument) is x:
            return name
    raise Mismatch("no kernel has its operations")


def activation_of(module: nn.Module, forward: Forward | None = None) -> str:
    """The activation that a module, or a function of it, computes. It must be a `shell`."""
    names = {_concluded(module, [shape], _activation, forward) for shape in ((2, 3, 8), (1, 1, 8))}
    if len(names) > 1:
        raise UnfitError("its code depends on whether it has one row")
    return str(names.pop())


def _rms_norm(tracer: Tracer) -> tuple[float, float]:
    result, x = _for_every_size(found := tracer(None))
    for norm in norms(result):
        is_scaled = norm.gamma is not None and norm.gamma.source.target == found.kept[0]
        is_plain = norm.kind == "rms_norm" and norm.beta is None and not flaw_of(norm)
        if is_scaled and is_plain and bare(norm.x) is x:
            return norm.epsilon, norm.gamma_offset
    raise Mismatch("its operations are not those of an RMSNorm")


def check_rms_norm(
    module: nn.Module, shapes: Sequence[Shape], epsilon: float, offset: float
) -> None:
    """For a `shell` whose one tensor is its gamma."""
    if _concluded(module, shapes, _rms_norm) != (epsilon, offset):
        raise UnfitError("its epsilon or its offset differs from the kernel's")


def _numbered(term: Term, terms: dict[fx.Node, Term], numbers: dict[object, int]) -> int:
    """Equal for two terms that are the same operations of the same inputs, casts aside."""

    def operand(given: object) -> object:
        if isinstance(given, fx.Node) and isinstance(value_of(given), torch.Tensor | list | tuple):
            return number(terms[given])
        return str(value_of(given) if isinstance(given, fx.Node) else given)

    @functools.cache
    def number(term: Term) -> int:
        term, node = bare(term), bare(term).source
        form: object
        if term.number is not None:
            form = term.number
        elif term.op in ("mul", "div") and term.args[1].number == 1:
            return number(term.args[0])
        elif term.op:
            args = [*map(number, term.args)]
            attrs = [(name, isinstance(v, Term) or repr(v)) for name, v in term.attrs.items()]
            form = (
                term.op,
                term.shape,
                *attrs,
                *(sorted(args) if term.op in ("add", "mul") else args),
            )
        elif node.op == "get_attr":
            form = object()
        else:
            leaves, structure = pytree.tree_flatten((node.args, dict(node.kwargs)))
            form = node.target, str(structure), *map(operand, leaves)
        return numbers.setdefault(form, len(numbers))

    return number(term)


def _is_one_of(tracer: Tracer, *formulas: Forward) -> None:
    numbers: dict[object, int] = {}
    own = tracer(None)
    wanted = _numbered(*_result(own), numbers)
    for formula in formulas:
        if _numbered(*_result(other := tracer(formula)), numbers) == wanted:
            for branch in (each for each in own.branches if each not in other.branches):
                raise Mismatch(f"its code depends on whether {branch}")
            return
    raise Mismatch("its operations differ from the kernel's")


def check_formula(module: nn.Module, shapes: Sequence[Shape], *formulas: Forward) -> None:
    """That a `shell` does what one of these functions of it and its arguments does."""
    _concluded(module, shapes, _is_one_of, *formulas)
