"""Backward passes: by a kernel where one can serve, and else by PyTorch's own operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from onepass import _core

Function = Callable[..., Any]


def learning(*tensors: Any) -> bool:
    """Whether one needs a gradient, and they are otherwise as the kernels need them."""
    return not is_compiling() and _core.are_learning(*tensors)


def differentiated(formula: Function, arguments: Sequence[Any], gradients: Sequence[Any]) -> Any:
    """The gradient of each argument, or None. Any of the results' `gradients` may be None."""
    higher_order = torch.is_grad_enabled()
    given, structure = pytree.tree_flatten(tuple(arguments))
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # An alias for each argument, so that a tensor passed twice gets each share once.
        leaves = [leaf.view_as(leaf) if isinstance(leaf, Tensor) else leaf for leaf in given]
        results = formula(*pytree.tree_unflatten(leaves, structure))
        results = results if isinstance(results, tuple) else (results,)
        pairs = zip(results, gradients, strict=False)
        used = [(y, g.to(y.dtype)) for y, g in pairs if g is not None and y.requires_grad]
        wanted = [bool(used) and isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves]
        sources = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
        found = iter(
            sources
            and torch.autograd.grad(
                [y for y, _ in used],
                sources,
                [g for _, g in used],
                create_graph=higher_order,
                materialize_grads=True,
            )
        )
    return pytree.tree_unflatten([next(found) if want else None for want in wanted], structure)


def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    """Keeps the arguments, and the last two of three results: a norm's statistics."""
    leaves, ctx.structure = inputs, None
    if any(isinstance(each, list | tuple) for each in inputs):
        leaves, ctx.structure = pytree.tree_flatten(tuple(inputs))
    has_statistics = ctx.structure is None and isinstance(output, tuple) and len(output) == 3
    tensors = (leaf if isinstance(leaf, Tensor) else None for leaf in leaves)
    ctx.save_for_backward(*tensors, *(output[1:] if has_statistics else ()))
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.set_materialize_grads(False)


class Rule(NamedTuple):
    formula: Function
    native: Function | None
    """Takes the results' gradients, the statistics and the arguments. Gives None if it cannot."""

    def backward(self, ctx: Any, *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        leaves = [b if a is None else a for a, b in zip(saved, ctx.others, strict=False)]
        arguments = leaves if ctx.structure is None else ctx.structure.unflatten(leaves)
        if self.native and gradients[0] is not None and not torch.is_grad_enabled():
            found = self.native(gradients, saved[len(leaves) :], *arguments)
            if found is not None:
                return (*found, *[None] * (len(arguments) - len(found)))
        return differentiated(self.formula, arguments, gradients)


class Eager(torch.autograd.Function):
    """An operator, past the dispatcher. Its last argument is `(kernel, rule)`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        kernel, ctx.rule = arguments[-1]
        results = kernel(*arguments[:-1])
        save(ctx, arguments[:-1], results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (*ctx.rule.backward(ctx, *gradients), None)
