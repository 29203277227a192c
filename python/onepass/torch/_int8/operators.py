"""The int8 layers as operators over a handle, for whatever needs PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import register_flop_formula

from onepass.torch._int8.weights import weights_of
from onepass.torch._ops import rnn_stack
from onepass.torch._padding import Lazy, with_guard

_LIBRARY = torch.library.Library("_onepass_int8", "DEF")
NO_GRADIENT = (
    "onepass: an int8 layer has no gradient. Train the float model and quantize it afterwards, "
    "or detach the result."
)


def _register(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def register(kernel: Callable[..., Any]) -> Any:
        name = kernel.__name__
        schema = torch.library.infer_schema(kernel, mutates_args=())
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, torch.compiler.disable(kernel), "CPU")
        torch.library.register_fake(f"_onepass_int8::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops._onepass_int8, name).default

    return register


@_register(
    lambda x, handle, outputs, dtype, first: x.new_empty(*x.shape[:-1], outputs, dtype=dtype)
)
def linear(x: Tensor, handle: Tensor, outputs: int, dtype: torch.dtype, first: int) -> Tensor:
    """That many of the layer's outputs, from `first` on."""
    layer = weights_of(handle).layer_for(range(first, first + outputs))
    return layer(x.detach(), dtype=dtype)  # type: ignore[no-any-return]


def _fake_recurrent(x: Tensor, _handle: Tensor, _states: Any, sizes: Sequence[int]) -> list[Tensor]:
    width, count, *widths = sizes
    states = [x.new_empty(count, x.shape[1], own, dtype=torch.float32) for own in widths]
    return [x.new_empty(*x.shape[:2], width), *states]


@_register(_fake_recurrent)
def recurrent(
    x: Tensor, handle: Tensor, states: Sequence[Tensor | None], sizes: Sequence[int]
) -> list[Tensor]:
    """`sizes` holds y's width, the length of the states' first axis, and their widths."""
    return list(rnn_stack.run(weights_of(handle).layers, x.detach(), None, states, False))


@_register(lambda handle, name, shape, dtype, first: handle.new_empty(shape, dtype=dtype))
def dequantized(
    handle: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype, first: int
) -> Tensor:
    """A parameter, or the rows of one from `first` on."""
    whole: Tensor = weights_of(handle).dequantized(name).to(dtype)
    return whole if len(whole) == shape[0] else whole[first : first + shape[0]].clone()


@_register(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))
def refuse(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A compiler traces the backward pass whether or not it is ever run, so only this raises."""
    raise RuntimeError(NO_GRADIENT)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.inputs = [
        [_type_of(each) for each in given] if _holds_tensors(given) else _type_of(given)
        for given in inputs
    ]


class _Type:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        each is None or isinstance(each, Tensor) for each in value
    )


def _type_of(value: Any) -> _Type | None:
    return _Type(value) if isinstance(value, Tensor) and value.requires_grad else None


def _refuse_all(ctx: Any, gradients: Any) -> Any:
    gradient = pytree.tree_leaves(gradients)[0]
    refusals = pytree.tree_map_only(_Type, lambda t: refuse(gradient, t.shape, t.dtype), ctx.inputs)
    return tuple(refusals)


def _batched_linear(_info: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return linear(x.movedim(axes[0], 0), *rest), 0


@register_flop_formula(torch.ops._onepass_int8.linear)
def _linear_flops(x: torch.Size, _handle: Any, outputs: int, *_: Any, **__: Any) -> int:
    return 2 * x.numel() * outputs


for _operator in (linear, recurrent):
    torch.library.register_autograd(_operator, _refuse_all, setup_context=_remember, lib=_LIBRARY)
torch.library.register_vmap(linear, _batched_linear, lib=_LIBRARY)


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *_sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> Any:
        raise RuntimeError(NO_GRADIENT)


class _RefusingInPlace(_Refusing):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *_sources: Tensor) -> Tensor:  # type: ignore[override]
        ctx.mark_dirty(result)
        return result


def _refusing(result: Tensor, needy: Sequence[Tensor]) -> Tensor:
    # A lazy source must be free to die, or its padding would be computed.
    sources = [x for x in needy if type(x) is not Lazy] or [torch.empty(0, requires_grad=True)]
    if type(result) is not Lazy:
        return _Refusing.apply([result], *sources)[0]  # type: ignore[no-any-return]
    return with_guard(result, torch.enable_grad()(lambda y: _RefusingInPlace.apply(y, *sources)))


def without_gradient(call: Callable[[], Any], sources: Sequence[Any]) -> Any:
    """Runs `call` as under no_grad. If a source needs a gradient, a backward pass is an error."""
    with torch.no_grad():
        result = call()
    needy = [source for source in sources if isinstance(source, Tensor) and source.requires_grad]
    if not needy:
        return result
    if isinstance(result, Tensor):
        return _refusing(result, needy)
    leaves, structure = pytree.tree_flatten(result)
    given = set(map(id, sources))
    made = [
        leaf
        for leaf in leaves
        if isinstance(leaf, Tensor) and leaf.dtype.is_floating_point and id(leaf) not in given
    ]
    marked = {id(leaf): _refusing(leaf, needy) for leaf in made}
    return pytree.tree_unflatten([marked.get(id(leaf), leaf) for leaf in leaves], structure)
