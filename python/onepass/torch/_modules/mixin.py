"""What every fused module shares. Fusing puts a mixin before a module's own class."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.compiler import is_compiling
from torch.nn.modules import module as modules

from onepass._core import are_plain
from onepass.torch import _stored
from onepass.torch._modules.swap import yield_to_torch_ao
from onepass.torch._ops.autograd import learning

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
                yield_to_torch_ao(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _stored.enroll(cls)

    @classmethod
    def _on_unpickling(cls) -> None:
        """Called when a pickle brings a module of this class into the process."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _stored.reduce(self, super().__reduce_ex__(max(protocol, 2)))


def is_fused(module: object) -> bool:
    return isinstance(module, Fused)


def stock_forward(module: Any) -> Any:
    if isinstance(module, Fused):
        return super(Fused, module).forward  # type: ignore[misc]
    return functools.partial(type(module).forward, module)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Asks outside the trace: inside, PyTorch 2.10 says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def usable(*tensors: Any) -> bool:
    """Whether the kernels can take these tensors. A compiler gets the stock code to fuse."""
    return not is_compiling() and are_plain(*tensors)


def able(*tensors: Any) -> bool:
    """Whether the kernels can take these tensors, with or without a gradient."""
    return usable(*tensors) or learning(*tensors)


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
    # An older PyTorch's linear layer returns a view, which could not be detached in place.
    is_fresh = type(producer) in _PRODUCERS and result._base is None
    return result if is_fresh and not is_watched(producer) else None
