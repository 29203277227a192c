"""The operations that provably do not read the padding.

Each runs on the dense tensor, with the shapes and strides that it would have had anyway, so the
real elements have the same bits whether or not the padding was computed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from onepass.torch._padding.pending import Pending
from onepass.torch._padding.recipes import Recipe, compact

Function = Callable[..., object]


def _mapped(change: Callable[[object], object], value: object) -> object:
    """PyTorch's arguments nest only in tuples and lists. This is quicker than pytree."""
    if type(value) is tuple or type(value) is list:
        return type(value)([_mapped(change, each) for each in value])
    return change(value)


class Arguments(NamedTuple):
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def mapped(self, change: Callable[[object], object]) -> "Arguments":
        named = {name: _mapped(change, value) for name, value in self.kwargs.items()}
        return Arguments([_mapped(change, value) for value in self.args], named)

    def give_to(self, function: Function) -> object:
        return function(*self.args, **self.kwargs)


class Call:
    """A call of one of PyTorch's functions, with a `Pending` for each lazy argument."""

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self.function, self._arguments = function, arguments
        self.args, self.kwargs = arguments
        leaves: list[object] = []
        arguments.mapped(leaves.append)
        self.pendings = [leaf for leaf in leaves if isinstance(leaf, Pending)]
        self.others = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    @property
    def subject(self) -> Pending | None:
        """The first argument, if it alone is lazy."""
        is_first = self.args and self.args[0] is self.pendings[0]
        return self.pendings[0] if is_first and len(self.pendings) == 1 else None

    def argument(self, place: int, name: str, default: object = None) -> object:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def run(
        self,
        on_lazy: Callable[[Pending], Tensor],
        on_other: Callable[[Tensor], Tensor] | None = None,
        function: Function | None = None,
    ) -> object:
        def change(leaf: object) -> object:
            if isinstance(leaf, Pending):
                return on_lazy(leaf)
            return on_other(leaf) if on_other and isinstance(leaf, Tensor) else leaf

        return self._arguments.mapped(change).give_to(function or self.function)

    def recipe(self, part: int | None = None) -> Recipe | None:
        """For its result, or for one of several. None if the arguments have their padding."""
        if all(pending.recipe is None for pending in self.pendings):
            return None
        function, gap = self.function, object()
        kept = self._arguments.mapped(lambda x: gap if isinstance(x, Pending) else _kept(x))

        def again(*values: Tensor) -> Tensor:
            rest = iter(values)
            result = kept.mapped(lambda x: next(rest) if x is gap else x).give_to(function)
            return result if part is None else result[part]  # type: ignore[index, return-value]

        return Recipe(again, *(p.recipe or Recipe.of(p.dense()) for p in self.pendings))


def _kept(leaf: object) -> object:
    """A weight is too large to copy, and does not change within a call."""
    is_weight = isinstance(leaf, nn.Parameter) or getattr(leaf, "is_read_only", False)
    return leaf.detach().clone() if isinstance(leaf, Tensor) and not is_weight else leaf


Rule = Callable[[Call], object]
"""Gives the result, with a `Pending` for each part that stays lazy. None means: read."""
RULES: dict[Function, Rule] = {}


def _rule(names: str, attributes: str = "") -> Callable[[Rule], Rule]:
    """For the methods and functions with these names."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            spellings = (getattr(owner, name, None) for owner in (Tensor, torch, functional))
            RULES.update({each: rule for each in spellings if callable(each)})
        RULES.update({getattr(Tensor, name).__get__: rule for name in attributes.split()})
        return rule

    return register


def _is_uniform(real: Tensor, axes: Iterable[int]) -> bool:
    """Whether these axes run within a token."""
    return all(real.stride(axis) == 0 or real.shape[axis] == 1 for axis in axes)


def _covers(pending: Pending, ignored: Tensor) -> bool:
    """Whether `ignored` is true at all of its padding."""
    return bool((compact(pending.real) | compact(ignored)).all())


def _stays_lazy(call: Call, real: Callable[[Tensor], Tensor]) -> Pending | None:
    """For an operation within tokens. `real` gives what broadcasts to a result's real elements."""
    operands: list[Pending | Tensor] = [*call.pendings, *call.others]
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        return None  # Autograd would save padding that is not there yet.
    first, result = call.pendings[0], call.run(Pending.dense)
    if result is first.dense():
        return first
    if type(result) is not Tensor or not result.is_cpu:
        return None
    return first.derive(result, real(result).expand(result.shape), call.recipe())


@_rule(
    "size dim numel __len__ is_floating_point is_complex element_size get_device",
    "ndim device layout is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse is_quantized",
)
def _metadata(call: Call) -> object:
    return call.run(lambda p: torch.empty((), dtype=p.dtype, device="cpu").expand(p.shape))


@_rule(
    "stride is_contiguous is_inference new_zeros new_ones new_full new_empty "
    "zeros_like ones_like full_like empty_like expand_as view_as reshape_as"
)
def _layout(call: Call) -> object:
    """The first argument of `expand_as` and the like gives values, and the second a shape."""
    takes_values = call.function in (Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)
    return None if takes_values and call.args[0] is call.pendings[0] else call.run(Pending.dense)


@_rule(
    "add sub mul div true_divide neg abs pow square sqrt rsqrt exp log log1p clamp clip tanh "
    "sigmoid relu gelu silu mish elu leaky_relu softplus erf isnan isinf isfinite nan_to_num clone "
    "__add__ __radd__ __sub__ __rsub__ __truediv__ __rtruediv__ __neg__ __pow__"
)
def _elementwise(call: Call) -> Pending | None:
    first, *others = call.pendings
    for other in others:
        ours, theirs = torch.broadcast_tensors(compact(first.real), compact(other.real))
        if other.batch is not first.batch or not torch.equal(ours, theirs):
            return None
    return _stays_lazy(call, lambda _: first.real)


@_rule("to type_as float half bfloat16 double cpu contiguous")
def _conversion(call: Call) -> object:
    """One that changes nothing, as models have between their layers, leaves the rows packed."""
    x = call.pendings[0]
    if not call.args or call.args[0] is not x:
        return call.run(Pending.dense)
    if x.rows is not None:
        empty = x.rows.new_empty(0, 0, 0)
        if call.run(lambda p: empty if p is x else empty.to(p.dtype)) is empty:
            return x
    return _elementwise(call)


@_rule("dropout")
def _dropout(call: Call) -> Pending | None:
    is_on = call.argument(2, "training", True) and call.argument(1, "p", 0.5)
    return None if is_on else call.subject


@_rule("mul multiply __mul__ __rmul__")
def _product(call: Call) -> object:
    x, factors = call.pendings[0], call.others
    if len(factors) == 1 and not _learns(factors[0]) and _covers(x, compact(factors[0]) == 0):
        return call.run(Pending.blanked)
    return _elementwise(call)


def _learns(factor: Tensor) -> bool:
    """Its gradient would read the padding even where it is zero."""
    return factor.requires_grad and torch.is_grad_enabled()


@_rule("masked_fill")
def _masked_fill(call: Call) -> object:
    x, mask = call.subject, call.argument(1, "mask")
    if x and isinstance(mask, Tensor) and mask.dtype == torch.bool and _covers(x, mask):
        return call.run(Pending.dense)
    return _elementwise(call)


@_rule("where")
def _where(call: Call) -> object:
    if len(call.args) != 3:
        return None
    condition, chosen, other = call.args
    if call.function is Tensor.where:
        condition, chosen = chosen, condition
    if isinstance(condition, Tensor) and condition.dtype == torch.bool:
        unused = (chosen, ~compact(condition)), (other, condition)
        if all(_covers(x, where) for x, where in unused if isinstance(x, Pending)):
            return call.run(Pending.dense)
    return _elementwise(call)


@_rule("linear layer_norm rms_norm")
def _last_axis(call: Call) -> Pending | None:
    x, shape = call.subject, call.argument(1, "normalized_shape")
    axes = range(-len(shape), 0) if isinstance(shape, Sequence) else (-1,)
    if x is None or not _is_uniform(x.real, axes):
        return None
    real = x.real[..., :1]
    return _stays_lazy(call, lambda y: real if y.dim() == real.dim() else real[..., 0])


@_rule("sum mean amax amin argmax softmax log_softmax norm normalize")
def _along_axes(call: Call) -> Pending | None:
    takes_order = call.function in (Tensor.norm, torch.norm, functional.normalize)
    x, given = call.subject, call.argument(2 if takes_order else 1, "dim")
    axes = [given] if isinstance(given, int) else given
    if x is None or not isinstance(axes, list | tuple) or not axes:
        return None
    real = x.real
    if not (all(type(axis) is int for axis in axes) and real.numel() and _is_uniform(real, axes)):
        return None
    for axis in axes:
        real = real.narrow(axis, 0, 1)
    return _stays_lazy(call, lambda y: real if y.dim() == real.dim() else real.squeeze(axes))


@_rule("matmul bmm mm einsum __matmul__ __rmatmul__")
def _contraction(call: Call) -> object:
    x, factors = call.pendings[0], call.others
    if len(call.pendings) > 1 or len(factors) != 1 or _learns(factors[0]):
        return None
    is_left = call.subject and call.function is not Tensor.__rmatmul__
    if is_left and factors[0].dim() <= 2 <= len(x.shape) and (result := _last_axis(call)):
        return result
    # This counts the terms in which padding meets a factor that is not zero.
    terms = call.run(lambda p: (~p.real).float(), lambda factor: (factor != 0).float())
    return call.run(Pending.blanked) if isinstance(terms, Tensor) and not terms.any() else None


@_rule(
    "__getitem__ select narrow gather index_select masked_select take_along_dim unbind split chunk "
    "squeeze unsqueeze transpose permute movedim view reshape flatten unflatten expand detach",
    "mT data",
)
def _selection(call: Call) -> object:
    """The same selection from the marks of the real elements shows what this one takes."""
    x = call.subject
    if x is None or isinstance(call.argument(1, "dtype"), torch.dtype):
        return None
    result = call.run(Pending.dense)
    if result is x.dense():
        return x
    alike = Tensor.reshape if call.function is Tensor.view else None
    marks = call.run(attrgetter("real"), function=alike)
    if isinstance(result, Tensor) and isinstance(marks, Tensor):
        return _selected(call, x, result, marks, None)
    if isinstance(result, tuple) and isinstance(marks, tuple):
        pairs = enumerate(zip(result, marks, strict=True))
        parts = tuple(_selected(call, x, *pair, part) for part, pair in pairs)
        return None if any(part is None for part in parts) else parts
    return None


@_rule("repeat_interleave")
def _repeated(call: Call) -> Pending | None:
    """`generate` repeats an encoder's result for its beams."""
    x, repeats = call.subject, call.argument(1, "repeats")
    if x is None or not x.is_batch or type(repeats) is not int or call.argument(2, "dim") != 0:
        return None
    return _stays_lazy(call, lambda _: x.real[..., :1].repeat_interleave(repeats, 0))


def _selected(
    call: Call, x: Pending, values: Tensor, real: Tensor, part: int | None
) -> Tensor | Pending | None:
    """Whole sequences stay lazy. Padding that is picked out of one is being read."""
    if compact(real).all():
        return values
    length = x.packing.shape[1]
    is_view = real.untyped_storage() is x.packing.is_real.untyped_storage()
    axes = zip(real.stride(), real.shape, strict=True)
    if is_view and length > 1 and any(stride == 1 and size % length == 0 for stride, size in axes):
        return x.derive(values, real, call.recipe(part))
    return None


def without_padding(call: Call) -> object:
    """The call's result, or None if it may read the padding."""
    rule = RULES.get(call.function)
    if rule is None or call.kwargs.get("inplace") or call.kwargs.get("out") is not None:
        return None
    if not all(pending.is_tracked for pending in call.pendings):
        return None
    if any(x.layout != torch.strided or x.is_nested or not x.is_cpu for x in call.others):
        return None
    return None if torch.is_autocast_enabled("cpu") and rule is not _metadata else rule(call)
