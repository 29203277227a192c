"""What every fused module shares. Fusing puts a mixin before a module's own class."""

import contextlib
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.compiler import is_compiling
from torch.nn.modules import module as modules

from onepass._core import are_plain

_PRODUCERS = {torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d}


class UnfitError(Exception):
    """Why a module is left as it is."""


class Fused:
    """Its subclasses give a `forward` that runs the kernels, or else the stock `forward`."""

    kind: ClassVar[str]
    """Names the mixin in pickles, so it never changes."""
    does: ClassVar[str]
    """For the report."""
    stock_class: ClassVar[type]

    if TYPE_CHECKING:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """The stock class's."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        from onepass.torch._stored import reduce

        return reduce(self, protocol)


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
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def stock_type(module: Any) -> type:
    return module.stock_class if isinstance(module, Fused) else type(module)


def own_result(producer: torch.nn.Module, result: torch.Tensor) -> torch.Tensor | None:
    """A module's result if nothing else can hold it, so that it may be overwritten."""
    is_fresh = type(producer) in _PRODUCERS
    return result if is_fresh and not is_watched(producer) else None


REFUSAL = contextlib.suppress(ValueError, TypeError)
"""Around a kernel's call: what it refuses is left to the stock code, with its own errors."""
