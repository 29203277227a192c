"""The parameters of an int8 module: tensors that hold its packed weights, and act as floats."""

import inspect
import traceback
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from onepass import _core
from onepass.torch._int8 import operators
from onepass.torch._int8.arrivals import arrived
from onepass.torch._int8.matrix import Matrix
from onepass.torch._int8.read_only import MESSAGE, ReadOnly
from onepass.torch._int8.weights import LinearLayout, LinearWeights, Weights

aten = torch.ops.aten
_NEED_MEMORY = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
_INDICES = torch.int64, torch.int32
_COMPARED_ROWS = 256


def _guard_views(result: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(map(_guard_views, result))
    if torch.compiler.is_compiling() or type(result) is not Tensor:
        return result
    return result.as_subclass(ReadOnly) if isinstance(result._base, StandIn) else result


class Form(NamedTuple):
    """How a stand-in shows its data."""

    name: str
    """Of the stock parameter."""
    shape: tuple[int, ...]
    """Of that parameter, or of the rows of it that are shown."""
    dtype: torch.dtype
    outputs: int = 0
    """All of the matrix's. It is 0 for a bias, and for a recurrent layer."""
    outputs_axis: int = 0
    first: int = 0
    """Its first row in that parameter, if it is a part of attention's joined projection."""
    is_flipped: bool = False
    """Whether it shows that parameter transposed."""


class StandIn(Tensor):
    """It has the stock parameter's shape and type, and is not written in place.

    A product with it runs in int8, and so does looking up its rows. Any other use dequantizes it.
    """

    is_read_only = True
    form: Form
    packed: Tensor
    """The matrix, the bias in float32, or what owns the layers of experts or of an RNN."""
    smooth_scale: Tensor
    """Only a matrix has it."""
    _matrix: Matrix | None = None
    _owners: weakref.WeakSet[Any] | tuple[()] = ()
    _successor: Tensor | None = None
    _learns = False

    @staticmethod
    def __new__(cls: Any, data: Tensor, requires_grad: bool = False) -> Any:
        """As `nn.Parameter`, which is how Accelerate makes a parameter's successor."""
        return data if isinstance(data, StandIn) else arrived(data)

    @staticmethod
    def over(form: Form, packed: Tensor, smooth_scale: Tensor | None = None) -> "StandIn":
        layout: Any = {"strides": (1, form.shape[1])} if form.is_flipped else {}
        shown = form.shape[::-1] if form.is_flipped else form.shape
        with torch.inference_mode(False):
            self: StandIn = Tensor._make_wrapper_subclass(
                StandIn, shown, dtype=form.dtype, device=packed.device, **layout
            )
        self.form, self.packed = form, packed
        if smooth_scale is not None:
            self.smooth_scale = smooth_scale
        return self

    @staticmethod
    def of(
        weights: Weights, name: str, shape: tuple[int, ...], dtype: torch.dtype, owner: nn.Module
    ) -> "StandIn":
        """A parameter. The modules that share a matrix get the same one, and so are tied."""
        form = Form(name, shape, dtype)
        if not isinstance(weights, LinearWeights):
            self = StandIn.over(form, weights.handle)
        elif weights.bias is not None and name.endswith("bias"):
            self = StandIn.over(form, weights.bias)
        else:
            matrix, axis = weights.matrix, int(weights.layout.is_transposed)
            form = form._replace(outputs=matrix.shape[0], outputs_axis=axis)
            held = (module._parameters.get(name) for module in matrix.holders)
            same: list[Any] = [
                p for p in held if type(p) is StandIn and (p._matrix, p.form) == (matrix, form)
            ]
            self = same[0] if same else StandIn.over(form, matrix.packed, matrix.smooth_scale)
            self._matrix = matrix
            matrix.holders.add(owner)
        owners = vars(self).setdefault("_owners", weakref.WeakSet())
        owners.add(owner)
        # Transformers initializes the parameters that lack the second.
        vars(self).update(_is_param=True, _is_hf_initialized=True)
        return self

    def __tensor_flatten__(self) -> tuple[list[str], Form]:
        return ["packed", "smooth_scale"][: 2 if self.form.outputs else 1], self.form

    @staticmethod
    def __tensor_unflatten__(inner: Any, form: Form, *_layout: Any) -> "StandIn":
        return StandIn.over(Form(*form), *inner.values())

    def shown_as(self, **changes: Any) -> "StandIn":
        return StandIn.over(
            self.form._replace(**changes), self.packed, vars(self).get("smooth_scale")
        )

    def matrix(self) -> Matrix:
        return self._matrix or Matrix(self.packed, self.smooth_scale, self.form.outputs)

    def fits(self, layout: LinearLayout) -> bool:
        """Whether it is a whole weight that a layer with this layout can share."""
        form = self.form
        is_alike = (form.outputs, form.outputs_axis) == (layout.outputs, layout.is_transposed)
        return is_alike and form.shape == layout.stock_shape() and not form.is_flipped

    def is_int4(self) -> bool:
        if self.form.outputs:
            return self.matrix().is_int4
        return bool(len(self.form.shape) == 3 and vars(self.packed)["weights"].layout.is_int4)

    def is_bias(self) -> bool:
        return self.form.name in ("bias", "in_proj_bias")

    def is_bias_with(self, values: Tensor) -> bool:
        """`tie_weights` gives a head the bias that it has, time and again."""
        is_alike = self.is_bias() and values.is_cpu and values.dtype == self.form.dtype
        return is_alike and torch.equal(self.floats(), values)

    def own_bias(self) -> Tensor:
        return self.packed[self.form.first : self.form.first + self.form.shape[0]]

    def rows(self, indices: Tensor) -> Tensor:
        """Of the matrix, as `[N, K]`."""
        form = self.form
        if (
            type(self.packed) is Tensor
            and type(indices) is Tensor
            and _core.are_plain(self.smooth_scale)
        ):
            return self.matrix().look_up(indices, form.dtype)
        return operators.look_up(indices, self.packed, self.smooth_scale, form.outputs, form.dtype)  # type: ignore[no-any-return]

    def floats(self) -> Tensor:
        form, values = self.form, self.packed
        if form.outputs:
            count = form.shape[form.outputs_axis]
            values = self.rows(torch.arange(form.first, form.first + count, device=values.device))
            values = values.t().contiguous() if form.outputs_axis else values
            values = values.view(form.shape).clone() if len(form.shape) > 2 else values
        elif self.is_bias():
            values = self.own_bias().to(form.dtype, copy=True)
        else:
            values = operators.owned_weight(values, form.name, form.shape, form.dtype)
        return values.t() if form.is_flipped else values

    def element_size(self) -> int:
        """What an element takes in the int8 layer, for the tools that add up a model's size."""
        return 1 if len(self.form.shape) >= 2 else 4

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.element_size() // (2 if self.is_int4() else 1)

    @property
    def requires_grad(self) -> bool:
        """Autograd never sees it. While it is set, a backward pass through its module raises."""
        return self._learns

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._learns = bool(flag)

    def requires_grad_(self, mode: bool = True, **named: bool) -> "StandIn":
        self._learns = bool(named.get("requires_grad", mode))
        return self

    def _use_count(self) -> int:
        """`swap_tensors` asks this before it changes anything. A swap would not reach the layer."""
        stack = traceback.walk_stack(inspect.currentframe())
        callers = {frame.f_globals.get("__name__") for frame, _ in stack}
        is_leaving = parametrize.__name__ in callers  # That takes it out of its module next.
        if not is_leaving and any(hasattr(module, "_is_intact") for module, _ in self._holders()):
            raise RuntimeError(MESSAGE)
        return super()._use_count()

    def _holders(self) -> list[tuple[Any, str]]:
        return [(m, name) for m in self._owners for name, p in m._parameters.items() if p is self]

    def hand_over(self, successor: Tensor) -> None:
        """A loader has replaced it in one module. Those that were tied to it follow."""
        self._successor = successor
        for module, name in self._holders():
            setattr(module, name, successor)

    def latest(self) -> Tensor:
        """Accelerate ties modules again after loading, and may do so with the old weight."""
        for module in [*self._owners]:
            module._is_intact() if hasattr(module, "_is_intact") else None
        return self if self._successor is None else self._successor

    def _take_data(self, values: Tensor) -> None:
        """`weight.data = values`: it becomes that parameter, and its modules return to float."""
        if self.is_bias_with(values):
            return
        if not (owners := self._holders()):
            raise RuntimeError(MESSAGE)
        new = nn.Parameter(
            values.floats() if isinstance(values, StandIn) else values.detach(), self._learns
        )
        for module, name in owners:
            module._replace(name, new) if hasattr(module, "_replace") else setattr(
                module, name, new
            )
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._swap_tensor_impl(self, new)
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        for module, name in owners:
            setattr(module, name, self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.form.name} of an int8 layer, shown as {self.dtype} {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.floats()

    # Having this also keeps PyTorch's Transformer layers off their path for float weights.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], StandIn):
            if func is Tensor.__setitem__:
                raise RuntimeError(MESSAGE)
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return args[0]._take_data(args[1])
            if func in _NEED_MEMORY:
                return func(ReadOnly.of(args[0].floats()), *args[1:], **kwargs)
        # PyTorch would expand the weight for rows that it cannot view as a matrix.
        if func is functional.linear and args and not args[0].is_nested:
            args = args[0].contiguous(), *args[1:]
        elif func is functional.multi_head_attention_forward:
            args = *_contiguous(*args[:3]), *args[3:]
        with torch._C.DisableTorchFunctionSubclass():
            result = _guard_views(func(*args, **kwargs))
        if func is functional.embedding and args[1].requires_grad and torch.is_grad_enabled():
            return operators.without_gradient(lambda: result, args[1:2])
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for argument, value in zip(func._schema.arguments, args, strict=False):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(v, StandIn) for v in pytree.tree_leaves(value)):
                raise RuntimeError(MESSAGE)
        if isinstance(kwargs.get("out"), StandIn):
            raise RuntimeError(MESSAGE)
        if not kwargs and (result := _without_floats(func, *args)) is not None:
            return result
        args, kwargs = pytree.tree_map_only(StandIn, StandIn.floats, (args, kwargs))
        return func(*args, **kwargs)


def learners(module: Any) -> list[Tensor]:
    """Its own stand-ins that have been told to require a gradient."""
    return [p for p in module._parameters.values() if type(p) is StandIn and p._learns]


def _contiguous(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those that were one tensor still are, which gives them one product."""
    q = query.contiguous()
    k = q if key is query else key.contiguous()
    return q, k, k if value is key else value.contiguous()


def _projections(joined: StandIn, sizes: int | list[int], axis: int = 0) -> list[StandIn] | None:
    """Attention's Q, K and V weights or biases, if that is how it is being split."""
    form = joined.form
    rows, *rest = form.shape
    is_joined = form.name.startswith("in_proj_") and not form.is_flipped and axis == 0
    counts = [sizes] * 3 if isinstance(sizes, int) else sizes
    if not is_joined or sum(counts) != rows or any(n == 0 or 3 * n % rows for n in counts):
        return None
    return [
        joined.shown_as(shape=(count, *rest), first=form.first + sum(counts[:place]))
        for place, count in enumerate(counts)
    ]


def _view(weight: StandIn, *, flips: bool) -> StandIn:
    return weight.shown_as(is_flipped=weight.form.is_flipped != flips)


def _has_outputs_along(weight: object, axis: int) -> bool:
    form = weight.form if isinstance(weight, StandIn) and weight.dim() == 2 else None
    return bool(form and form.outputs and form.outputs_axis ^ form.is_flipped == axis)


def _product(x: Any, weight: Any, bias: Any, outputs_axis: int) -> Tensor | None:
    """x times a weight that has its outputs along this axis, if that is the layer's own product."""
    if isinstance(x, StandIn) or not _has_outputs_along(weight, outputs_axis):
        return None
    form = weight.form
    count = form.shape[form.outputs_axis]
    if x.dtype != form.dtype:
        return None
    is_joined = isinstance(bias, StandIn) and bias.is_bias() and bias.form.shape == (count,)
    joined = bias.own_bias() if is_joined else None
    dtype = x.dtype if is_joined or bias is None else torch.float32
    if type(weight.packed) is Tensor and _core.are_plain(x):
        # For a few rows, the dispatcher would take longer than the product.
        y = weight.matrix().multiply(x, joined, range(form.first, form.first + count), dtype)
    else:
        arrays = weight.packed, weight.smooth_scale, joined
        y = operators.linear(x, *arrays, form.outputs, form.first, count, dtype)
    return y if is_joined or bias is None else (y + bias).to(x.dtype)  # type: ignore[no-any-return]


def _rows(table: object, indices: object, *, wraps: bool = False) -> Tensor | None:
    """With `wraps`, a negative index counts from the end."""
    is_table = isinstance(table, StandIn) and _has_outputs_along(table, 0)
    if not is_table or not isinstance(indices, Tensor) or indices.dtype not in _INDICES:
        return None
    assert isinstance(table, StandIn)
    if table.form.outputs != table.form.shape[table.form.outputs_axis]:
        return None
    return table.rows(indices + (indices < 0) * table.form.outputs if wraps else indices)


def _are_equal(a: Any, b: Any) -> bool | None:
    """Transformers compares a head with its table, which would take both whole as floats."""
    if not (isinstance(a, StandIn) and isinstance(b, StandIn) and a.form == b.form):
        return None
    if not a.form.outputs or a.form.outputs != a.form.shape[a.form.outputs_axis]:
        return None
    parts = torch.arange(a.form.outputs, device="cpu").split(_COMPARED_ROWS)
    return all(torch.equal(a.rows(part), b.rows(part)) for part in parts)


def _without_floats(func: Any, *args: Any) -> Tensor | list[StandIn] | bool | None:
    """The result of the operators that need no float weights."""
    if func is aten.equal.default:
        return _are_equal(*args)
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
    if func is aten.embedding.default:
        return _rows(*args[:2])
    if func is aten.index_select.default and args[1] == 0 and args[2].dim() == 1:
        return _rows(args[0], args[2])
    if func is aten.index.Tensor and len(args[1]) == 1:
        return _rows(args[0], args[1][0], wraps=True)
    if func is aten.linear.default:
        return _product(args[0], args[1], args[2] if len(args) > 2 else None, 0)
    if func is aten.addmm.default:
        return _product(args[1], args[2], args[0], 1)
    if func in (aten.mm.default, aten.matmul.default):
        return _product(args[0], args[1], None, 1)
    return None
