"""What an int8 module shows as its parameters, for the parents and tools that read them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from onepass import _core
from onepass.torch._int8 import operators
from onepass.torch._int8.weights import weights_of

aten = torch.ops.aten
_WRITES = {Tensor.__setitem__, Tensor.data.__set__}  # type: ignore[attr-defined]
_LEARNS = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_NEED_MEMORY = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_READ_ONLY = (
    "onepass: the weights of an int8 layer cannot be changed in place. Assign a new parameter, "
    "or change the float model and quantize it again."
)


class _ReadOnly(Tensor):
    """A part of a dequantized weight. A write to it would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_write = func in _WRITES or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first if is_write else kwargs.get("out"), _ReadOnly):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            is_view = (
                isinstance(first, _ReadOnly)
                and type(result) is Tensor
                and result.untyped_storage() is first.untyped_storage()
            )
            return result.as_subclass(_ReadOnly) if is_view else result


def _guard_views(result: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(map(_guard_views, result))
    if torch.compiler.is_compiling() or type(result) is not Tensor:
        return result
    return result.as_subclass(_ReadOnly) if isinstance(result._base, StandIn) else result


class StandIn(Tensor):
    """A read-only float tensor without memory, with the shape of the stock parameter.

    A product with a linear layer's weight runs in int8. Any other use dequantizes it.
    """

    is_read_only = True
    handle: Tensor
    part: str
    """The name of the stock parameter."""
    stock_shape: tuple[int, ...]
    is_flipped: bool
    """Whether it shows that parameter transposed."""
    outputs_axis: int | None
    """Where the stock weight of a linear layer has its outputs."""
    first: int
    """Its first row in that parameter, if it is a part of attention's joined projection."""

    @staticmethod
    def __new__(
        cls,  # noqa: ANN001
        handle: Tensor,
        part: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        outputs_axis: int | None = None,
        first: int = 0,
        is_flipped: bool = False,
    ) -> "StandIn":
        layout: Any = {"strides": (1, shape[1])} if is_flipped else {}
        shown = shape[::-1] if is_flipped else shape
        with torch.inference_mode(False):
            self: Any = Tensor._make_wrapper_subclass(
                cls, shown, dtype=dtype, device=handle.device, **layout
            )
        self.handle, self.part, self.stock_shape = handle, part, shape
        self.outputs_axis, self.first, self.is_flipped = outputs_axis, first, is_flipped
        return self  # type: ignore[no-any-return]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        with torch._C.DisableTorchFunctionSubclass():
            dtype = self.dtype
        facts = self.part, self.stock_shape, dtype, self.outputs_axis, self.first, self.is_flipped
        return ["handle"], facts

    @staticmethod
    def __tensor_unflatten__(inner: Any, facts: Any, *_layout: Any) -> "StandIn":
        return StandIn(inner["handle"], *facts)

    def floats(self) -> Tensor:
        facts = self.part, self.stock_shape, self.dtype, self.first
        values: Tensor = operators.dequantized(self.handle, *facts)
        return values.t() if self.is_flipped else values

    def element_size(self) -> int:
        """What an element takes in the int8 layer, for the tools that add up a model's size."""
        return 1 if len(self.stock_shape) == 2 else 4

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.element_size()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.part} of an int8 layer, shown as {self.dtype} {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.floats()

    # Having this also keeps PyTorch's Transformer layers off their path for float weights.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], StandIn):
            if func in _WRITES:
                raise RuntimeError(_READ_ONLY)
            if func in _LEARNS and all((*args[1:], *kwargs.values())):
                raise RuntimeError(operators.NO_GRADIENT)
            if func in _NEED_MEMORY:
                args = args[0].floats(), *args[1:]
        # PyTorch would expand the weight for rows that it cannot view as a matrix.
        if func is functional.linear and args and not args[0].is_nested:
            args = args[0].contiguous(), *args[1:]
        elif func is functional.multi_head_attention_forward:
            args = *_contiguous(*args[:3]), *args[3:]
        with torch._C.DisableTorchFunctionSubclass():
            return _guard_views(func(*args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for argument, value in zip(func._schema.arguments, args, strict=False):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(v, StandIn) for v in pytree.tree_leaves(value)):
                raise RuntimeError(_READ_ONLY)
        if isinstance(kwargs.get("out"), StandIn):
            raise RuntimeError(_READ_ONLY)
        if not kwargs and (result := _without_floats(func, *args)) is not None:
            return result
        args, kwargs = pytree.tree_map_only(StandIn, StandIn.floats, (args, kwargs))
        return func(*args, **kwargs)


def _contiguous(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those that were one tensor still are, which gives them one product."""
    q = query.contiguous()
    k = q if key is query else key.contiguous()
    return q, k, k if value is key else value.contiguous()


def _projections(joined: StandIn, sizes: int | list[int], axis: int = 0) -> list[StandIn] | None:
    """Attention's Q, K and V weights or biases, if that is how it is being split."""
    rows, *rest = joined.stock_shape
    is_joined = joined.part.startswith("in_proj_") and not joined.is_flipped and axis == 0
    counts = [sizes] * 3 if isinstance(sizes, int) else sizes
    if not is_joined or sum(counts) != rows or any(n == 0 or 3 * n % rows for n in counts):
        return None
    facts = joined.dtype, joined.outputs_axis
    return [
        StandIn(joined.handle, joined.part, (count, *rest), *facts, joined.first + sum(counts[:i]))
        for i, count in enumerate(counts)
    ]


def _view(weight: StandIn, *, flips: bool) -> StandIn:
    *facts, is_flipped = weight.__tensor_flatten__()[1]
    return StandIn(weight.handle, *facts, is_flipped != flips)  # type: ignore[call-arg]


def _product(x: Any, weight: Any, bias: Any, outputs_axis: int) -> Tensor | None:
    """x times a weight that has its outputs along this axis, if that is the layer's own product."""
    if isinstance(x, StandIn) or not isinstance(weight, StandIn) or weight.outputs_axis is None:
        return None
    if weight.outputs_axis ^ weight.is_flipped != outputs_axis or x.dtype != weight.dtype:
        return None
    handle, outputs, first = weight.handle, weight.shape[outputs_axis], weight.first
    if isinstance(bias, StandIn) and bias.handle is handle and bias.first == first:
        if type(handle) is Tensor and _core.are_plain(x):
            # For a few rows, the dispatcher would take longer than the product.
            return weights_of(handle).layer_for(range(first, first + outputs))(x)  # type: ignore[no-any-return]
        return operators.linear(x, handle, outputs, x.dtype, first)  # type: ignore[no-any-return]
    # The layer adds its own bias, which this caller has not asked for.
    y: Tensor = operators.linear(x, handle, outputs, torch.float32, first)
    y = y - operators.dequantized(handle, "bias", (outputs,), torch.float32, first)
    return (y if bias is None else y + bias).to(x.dtype)  # type: ignore[no-any-return]


def _without_floats(func: Any, *args: Any) -> Tensor | list[StandIn] | None:
    """The result of the operators that need no float weights."""
    if func in (aten.split.Tensor, aten.split_with_sizes.default, aten.split.sizes):
        return _projections(*args)
    if func is aten.chunk.default and args[1] == 3:
        return _projections(args[0], args[0].shape[0] // 3, *args[2:])
    if func in (aten.detach.default, aten.alias.default):
        return _view(args[0], flips=False)
    if func in (aten.t.default, aten.numpy_T.default) and args[0].dim() == 2:
        return _view(args[0], flips=True)
    if func in (aten.transpose.int, aten.permute.default) and args[0].dim() == 2:
        first, second = (axis % 2 for axis in pytree.tree_leaves(args[1:]))
        return _view(args[0], flips=first == 1 if func is aten.permute.default else first != second)
    if func is aten.linear.default:
        return _product(args[0], args[1], args[2] if len(args) > 2 else None, 0)
    if func is aten.addmm.default:
        return _product(args[1], args[2], args[0], 1)
    if func in (aten.mm.default, aten.matmul.default):
        return _product(args[0], args[1], None, 1)
    return None
