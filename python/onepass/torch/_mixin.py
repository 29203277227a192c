"""What every fused module shares. Fusing puts a mixin before a module's own class."""

import functools
import types
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.compiler import is_compiling
from torch.nn.modules import module as modules

from onepass._core import are_plain

_PRODUCERS = {torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d}
IN_PROBE = "_onepass_probe"
"""The attribute of a probe's copy, which global hooks do not see."""


class UnfitError(Exception):
    """Why a module is left as it is."""


class Fused:
    """Its subclasses give a `forward` that runs the kernels, or else `stock_forward(self)`.

    A wrapper may keep that `forward` beyond `unfuse`, so it first asks `is_fused(self)`.
    """

    kind: ClassVar[str]
    """Names the mixin in pickles, so it never changes."""
    does: ClassVar[str]
    """For the report."""
    stock_class: ClassVar[type]
    is_reversible: ClassVar[bool] = True
    """False once the stock weights are gone."""

    if TYPE_CHECKING:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """The stock class's."""

    else:

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "qconfig":
                from onepass.torch._fuse import yield_to_torch_ao

                yield_to_torch_ao(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        from onepass.torch._stored import reduce

        return reduce(self, protocol)


def is_fused(module: object) -> bool:
    return isinstance(module, Fused)


def stock_forward(module: Any) -> Any:
    if isinstance(module, Fused):
        return super(Fused, module).forward  # type: ignore[misc]
    return functools.partial(type(module).forward, module)


def pass_for_stock(module: Any) -> None:
    """torch.fx does not trace into a module if its `__module__` is one of PyTorch's own."""
    if type(module).__module__ == "onepass.torch.nn":
        vars(module)["__module__"] = module.stock_class.__module__


def with_signature(forward: Any, stock: Any) -> Any:
    """A copy of a mixin's `forward` that shows the stock one's arguments to tracers."""
    parts = forward.__code__, forward.__globals__, None, forward.__defaults__, forward.__closure__
    copy: Any = types.FunctionType(*parts)
    copy.__kwdefaults__, copy.__wrapped__ = forward.__kwdefaults__, stock
    return copy


def usable(*tensors: Any) -> bool:
    """Whether the kernels can take these tensors. A compiler gets the stock code to fuse."""
    return not is_compiling() and are_plain(*tensors)


def weight_of(module: Any, name: str) -> Any:
    """A module's attribute or None, without `Module.__getattr__` where it is a parameter."""
    weight = module._parameters.get(name)
    return getattr(module, name, None) if weight is None else weight


def is_watched(module: torch.nn.Module) -> bool:
    """Whether anything but its class's code runs when it is called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or "forward" in module.__dict__
        or (
            (modules._global_forward_hooks or modules._global_forward_pre_hooks)
            and IN_PROBE not in module.__dict__
        )
    )


def stock_type(module: Any) -> type:
    return module.stock_class if isinstance(module, Fused) else type(module)


def own_result(producer: torch.nn.Module, result: torch.Tensor) -> torch.Tensor | None:
    """A module's result if nothing else can hold it, so that it may be overwritten."""
    is_fresh = type(producer) in _PRODUCERS
    return result if is_fresh and not is_watched(producer) else None
