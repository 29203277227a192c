"""The int8 layers as operators over their packed weights, for PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import register_flop_formula

from onepass import _core
from onepass._convolutions import Geometry
from onepass.torch._int8.matrix import Matrix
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


@_register(lambda x, *given: x.new_empty(*x.shape[:-1], given[-2], dtype=given[-1]))
def linear(
    x: Tensor, packed: Tensor, smooth_scale: Tensor, bias: Tensor | None, outputs: int, first: int,
    count: int, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`count` of the matrix's outputs, from `first` on. The bias is theirs."""
    matrix = Matrix(packed, smooth_scale, outputs)
    return matrix.multiply(x.detach(), bias, range(first, first + count), dtype)


@_register(lambda ids, _, smooth, __, dtype: smooth.new_empty(*ids.shape, len(smooth), dtype=dtype))
def look_up(
    indices: Tensor, packed: Tensor, smooth_scale: Tensor, rows: int, dtype: torch.dtype
) -> Tensor:
    return Matrix(packed, smooth_scale, rows).look_up(indices, dtype)


def _fake_convolution(x: Tensor, *given: Any) -> Tensor:
    sizes = Geometry(*map(tuple, given[4:])).result_sizes(x.shape[2:])
    return x.new_empty(x.shape[0], given[3], *sizes)


@_register(_fake_convolution)
def convolution(
    x: Tensor, packed: Tensor, smooth_scale: Tensor, bias: Tensor | None, outputs: int,
    kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int],
) -> Tensor:  # fmt: skip
    layer = Matrix(packed, smooth_scale, outputs).layer(bias)._packed
    return _core.quantized_convolution(layer, x.detach(), kernel, strides, dilations, pads, None)  # type: ignore[no-any-return]


def _owned_by(handle: Tensor) -> Any:
    if "weights" not in vars(handle):
        raise RuntimeError("onepass: this graph has lost its quantized layers; make it again")
    return vars(handle)["weights"]


def _fake_recurrent(x: Tensor, _handle: Tensor, _states: Any, sizes: Sequence[int]) -> list[Tensor]:
    width, count, *widths = sizes
    states = [x.new_empty(count, x.shape[1], own, dtype=torch.float32) for own in widths]
    return [x.new_empty(*x.shape[:2], width), *states]


@_register(_fake_recurrent)
def recurrent(
    x: Tensor, handle: Tensor, states: Sequence[Tensor | None], sizes: Sequence[int]
) -> list[Tensor]:
    """`sizes` holds y's width, the length of the states' first axis, and their widths."""
    return list(rnn_stack.run(_owned_by(handle).layers, x.detach(), None, states, False))


@_register(lambda handle, name, shape, dtype: handle.new_empty(shape, dtype=dtype))
def owned_weight(handle: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """One of the stock module's parameters."""
    return _owned_by(handle).dequantized(name).to(dtype)  # type: ignore[no-any-return]


@_register(lambda x, *_: x.new_empty(x.shape))
def experts(x: Tensor, indices: Tensor, weights: Tensor, handle: Tensor) -> Tensor:
    return _core.experts(_owned_by(handle).native, x.detach(), indices, weights.detach())  # type: ignore[no-any-return]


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


@register_flop_formula(torch.ops._onepass_int8.linear)
def _linear_flops(x: torch.Size, *given: Any, **_: Any) -> int:
    return int(2 * x.numel() * given[-2])


@register_flop_formula(torch.ops._onepass_int8.convolution)
def _convolution_flops(
    _x: object, _packed: object, inputs: torch.Size, *_: Any, **named: Any
) -> int:
    return int(2 * inputs.numel() * named["out_shape"].numel())


def _batched_convolution(_info: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    x = x.movedim(axes[0], 0)
    return convolution(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0


def _batched(operator: Any, _info: Any, axes: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return operator(x.movedim(axes[0], 0), *rest), 0


for _operator in (linear, convolution, recurrent, experts):
    torch.library.register_autograd(_operator, _refuse_all, setup_context=_remember, lib=_LIBRARY)
for _operator in (linear, look_up):
    torch.library.register_vmap(_operator, partial(_batched, _operator), lib=_LIBRARY)
torch.library.register_vmap(convolution, _batched_convolution, lib=_LIBRARY)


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
    plain = [x for x in needy if type(x) is not Lazy and not getattr(x, "is_read_only", False)]
    sources = plain or [torch.empty(0, requires_grad=True)]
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
