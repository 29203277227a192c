"""Makes a function a `torch.ops.onepass` operator, with a fake implementation and a gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _core
from onepass.torch._ops import autograd

Function = Callable[..., Any]
LIBRARY = torch.library.Library("onepass", "DEF")
_LEAN = torch.library.Library("_onepass_lean", "DEF")
"""The same operators for compiled graphs that need no gradient, at half the cost a call."""


def _each(results: Any, convert: Function) -> Any:
    return tuple(map(convert, results)) if isinstance(results, tuple) else convert(results)


def placeholder(tensor: Tensor, fixed: Sequence[int] = ()) -> _core.Placeholder:
    """A tensor's type for inference. Symbolic sizes are unknown, but for the `fixed` axes."""
    sizes = [
        int(size) if isinstance(size, int) or axis in fixed else None
        for axis, size in enumerate(tensor.shape, -tensor.dim())
    ]
    return _core.placeholder(sizes, tensor.dtype, False)


def inferred(kernel: Function, fixed: Sequence[int] = ()) -> Function:
    """A fake implementation that asks the core. Unknown sizes are the first argument's.

    `fixed` lists, from the end, the axes of the first argument that results compute with.
    """

    def fake(x: Tensor, *rest: Any) -> Any:
        def empty(result: _core.Placeholder | None) -> Tensor:
            if result is None:
                return x.new_empty(0)
            sizes = enumerate(result.shape or [])
            shape = [x.shape[axis] if size is None else size for axis, size in sizes]
            return x.new_empty(shape, dtype=getattr(torch, result.dtype))

        others = [placeholder(value) if isinstance(value, Tensor) else value for value in rest]
        return _each(kernel(placeholder(x, fixed), *others), empty)

    return fake


def no_gradient(name: str, *_: Any) -> Any:
    raise RuntimeError(f"onepass: {name} has no gradient; detach its inputs or use torch.no_grad()")


def register(
    name: str,
    schema: str,
    kernel: Function,
    formula: Function | None,
    fake: Function,
    native: Function | None = None,
) -> Any:
    """Defines an operator, and returns it. The three functions get all its arguments by position.

    The kernel's None results become empty tensors. `formula` computes the same with PyTorch;
    without one, a backward pass raises an error. `native` is as in `autograd.Rule`.
    """
    defaults = [each.default_value for each in torch._C.parse_schema(name + schema).arguments]

    def run(x: Tensor, *rest: Any) -> Any:
        results = kernel(x, *rest, *defaults[len(rest) + 1 :])
        return _each(results, lambda y: x.new_empty(0) if y is None else y)

    # The kernels take any strides, so a compiler need not copy to keep those of eager mode.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
    for library, function in ((LIBRARY, torch.compiler.disable(run)), (_LEAN, run)):
        library.define(name + schema, tags=tags)
        library.impl(name, function, "CPU")
        torch.library.register_fake(
            f"{library.ns}::{name}", lambda *args: fake(*args, *defaults[len(args) :]), lib=library
        )
    registered = getattr(torch.ops.onepass, name).default
    rule = autograd.Rule(formula or functools.partial(no_gradient, name), native)
    torch.library.register_autograd(
        registered, rule.backward, setup_context=autograd.save, lib=LIBRARY
    )
    return registered


def operator(formula: Function | None = None, *, fake: Function) -> Callable[[Function], Any]:
    """Registers a function under its name and annotations."""

    def decorate(kernel: Function) -> Any:
        schema = torch.library.infer_schema(kernel, mutates_args=())
        return register(kernel.__name__, schema, kernel, formula, fake)

    return decorate
