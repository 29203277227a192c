"""The tensor that stands for a result whose padding may not have been computed."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from onepass.torch._padding.operations import Arguments, Call, Function, without_padding
from onepass.torch._padding.pending import Guard, Pending

_Value = TypeVar("_Value")
_CPU = torch.device("cpu")


class Lazy(Tensor):
    """It has no memory. PyTorch's functions get the tensors of its `Pending` in its place."""

    pending: Pending

    @staticmethod
    def __new__(cls: type["Lazy"], pending: Pending) -> "Lazy":
        self = Tensor._make_wrapper_subclass(cls, pending.shape, dtype=pending.dtype, device=_CPU)
        self.pending = pending
        # Code that goes round PyTorch's functions then gets an error, and not a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(self)
        if pending.guard:
            self._mark(pending.guard)
        pending.batch.scope.watch(self)
        return self

    # Every layer asks for these.
    shape = property(lambda self: self.pending.shape)
    is_cpu = True
    dtype = property(lambda self: self.pending.dtype)
    requires_grad = property(
        lambda self: self.pending.requires_grad, lambda self, flag: self.requires_grad_(flag)
    )

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """For callers in C++, such as TorchScript."""
        return Arguments(args, kwargs or {}).mapped(computed).give_to(func)

    def _mark(self, guard: Guard) -> None:
        """For the callers in C++, which see this tensor and not what is behind it."""
        with torch._C.DisableTorchFunctionSubclass():
            guard(self)

    def _final_value(self) -> Tensor:
        return self.pending.final()

    def _become(self, value: Tensor) -> None:
        """As `torch.utils.swap_tensors`, which refuses a tensor that has a weak reference."""
        with torch._C.DisableTorchFunctionSubclass():
            if self._use_count() > 1:
                return  # Autograd has saved this very tensor, so it has to stay a wrapper.
            torch._C._swap_tensor_impl(self, value)
        self.__class__ = Tensor  # type: ignore[assignment]
        del self.pending


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    given: dict[Pending, Lazy] = {}

    def unwrap(value: object) -> object:
        if type(value) is not Lazy:
            return value
        given[value.pending] = value
        return value.pending

    call = Call(function, Arguments(args, kwargs).mapped(unwrap))
    if not given:
        # They are in another kind of container, so `__torch_dispatch__` has to find them.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    result = without_padding(call)
    if isinstance(result, Pending):
        return given[result] if result in given else Lazy(result)
    if type(result) is tuple:
        return tuple(Lazy(part) if isinstance(part, Pending) else part for part in result)
    if result is not None:
        return result
    layouts = [(values.shape, values.stride()) for values in [each.read() for each in given]]
    result = call.run(lambda pending: pending.dense())
    for (pending, tensor), layout in zip(given.items(), layouts, strict=True):
        values = pending.dense()
        if layout != (values.shape, values.stride()):
            pending.is_tracked = False
        if result is values:
            result = tensor
    return result


def computed(value: _Value) -> _Value:
    """A plain tensor in place of a lazy one, with right values everywhere."""
    return cast("_Value", value.pending.read()) if type(value) is Lazy else value  # type: ignore[attr-defined]


def with_guard(tensor: Lazy, guard: Guard) -> Lazy:
    """Makes a new result need a gradient, which `guard` refuses."""
    tensor.pending.add_guard(guard)
    tensor._mark(guard)
    return tensor
