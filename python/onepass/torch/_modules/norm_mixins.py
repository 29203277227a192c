"""`forward` for the norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass import _core
from onepass.torch._modules.mixin import Fused, able, is_fused, stock_forward, usable, weight_of
from onepass.torch._ops.autograd import learning
from onepass.torch._ops.operators import learn
from onepass.torch._padding import Lazy, computed, map_rows


def _covers(module: Any, x: Tensor) -> bool:
    shape = module.normalized_shape
    return bool(x.shape[-1:] == shape if len(shape) == 1 else x.shape[-len(shape) :] == shape != ())


def _is_channels_last(x: Tensor) -> bool:
    """PyTorch's GroupNorm and RMSNorm keep that layout, which only images and volumes have."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.dim() in formats and x.is_contiguous(memory_format=formats[x.dim()])


def _on_lazy(forward: Callable[..., Tensor], norm: torch.nn.Module, x: Lazy) -> Tensor:
    if is_row_norm(norm):
        return map_rows(x, partial(forward, norm), norm.parameters())
    return forward(norm, computed(x))


class LayerNorm(Fused):
    kind = does = "layer_norm"

    def forward(self: Any, input: Tensor) -> Any:
        if type(input) is Lazy:
            return _on_lazy(LayerNorm.forward, self, input)
        weight, bias = weight_of(self, "weight"), weight_of(self, "bias")
        if is_fused(self) and usable(input, weight, bias) and _covers(self, input):
            axis = -len(self.normalized_shape)
            return _core.layer_norm(input, weight, bias, self.eps, axis, False, 0.0, None, None)
        if is_fused(self) and learning(input, weight, bias) and _covers(self, input):
            axis = -len(self.normalized_shape)
            return learn("layer_norm", input, weight, bias, self.eps, axis, 0.0, None)
        return stock_forward(self)(input)


def _rms_norm(x: Tensor, weight: Any, epsilon: float, axis: int, offset: float, out: Any) -> Any:
    """None for a result that needs both a gradient and a layout of its own."""
    if not (torch.is_grad_enabled() and learning(x, weight)):
        return _core.rms_norm(x, weight, epsilon, axis, offset, None, out)
    return learn("rms_norm", x, weight, epsilon, axis, offset, None) if out is None else None


class RMSNorm(Fused):
    kind = does = "rms_norm"

    def forward(self: Any, x: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x  # PyTorch says x here, and input in its other norms.
        if type(x) is Lazy:
            return _on_lazy(RMSNorm.forward, self, x)
        weight = weight_of(self, "weight")
        if is_fused(self) and able(x, weight) and _covers(self, x):
            # PyTorch's default is that of the type it computes in.
            epsilon = torch.finfo(torch.float32).eps if self.eps is None else self.eps
            axis = -len(self.normalized_shape)
            out = torch.empty_like(x) if not x.is_contiguous() and _is_channels_last(x) else None
            if (y := _rms_norm(x, weight, epsilon, axis, 0.0, out)) is not None:
                return y
        return stock_forward(self)(x)


def takes_groups(norm: Any, x: Tensor) -> bool:
    """Whether the kernel can stand in for a GroupNorm, with the same layout."""
    return (
        able(x, norm.weight, norm.bias)
        and 2 <= x.dim() <= 5
        and x.shape[1] == norm.num_channels
        and x.numel() > len(x) * norm.num_groups
    )


def normalize_groups(
    norm: Any, x: Tensor, activation: str | None = None, out: Any = None, **changes: Any
) -> Any:
    """A GroupNorm's result. `changes` replace its gamma and beta, or add a bias."""
    dense = x if x.is_contiguous() or _is_channels_last(x) else x.contiguous()
    arrays = changes.get("gamma", norm.weight), changes.get("beta", norm.bias), changes.get("bias")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *arrays)):
        return learn("group_norm", dense, norm.num_groups, *arrays, norm.eps, 0.0, activation)
    out = out if dense is x else dense
    return _core.group_norm(dense, norm.num_groups, *arrays, norm.eps, 0.0, activation, False, out)


class GroupNorm(Fused):
    kind = does = "group_norm"

    def forward(self: Any, input: Tensor) -> Any:
        input = computed(input)
        if is_fused(self) and takes_groups(self, input):
            return normalize_groups(self, input)
        return stock_forward(self)(input)


class InstanceNorm(Fused):
    kind = "instance_norm"
    does = "group_norm"

    def forward(self: Any, input: Tensor) -> Any:
        input = computed(input)
        weight, bias, channels = (
            weight_of(self, "weight"),
            weight_of(self, "bias"),
            self.num_features,
        )
        if is_fused(self) and able(input, weight, bias) and not self.track_running_stats:
            rank = self._get_no_batch_dim()
            x = input[None] if input.dim() == rank else input
            if x.dim() == rank + 1 and x.shape[1] == channels and x.numel() > len(x) * channels:
                arguments = x.contiguous(), channels, weight, bias, None, self.eps, 0.0, None
                if learning(input, weight, bias):
                    y = learn("group_norm", *arguments)
                else:
                    y = _core.group_norm(*arguments, False, None)
                return y if x is input else y[0]
        return stock_forward(self)(input)


class CustomRMSNorm(Fused):
    """Any class that computes an RMSNorm.

    Its settings are `(epsilon's name, gamma_offset)`, and then True if a result has its axes in
    the same order in memory as x.
    """

    kind = "custom_rms_norm"
    does = "rms_norm"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        weight = weight_of(self, "weight")
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is Lazy:
            return _on_lazy(CustomRMSNorm.forward, self, x)
        is_called = is_fused(self) and x is not None
        if is_called and able(x, weight) and x.shape[-1:] == weight.shape:
            name, offset, *keeps_order = self._onepass
            out = torch.empty_like(x) if keeps_order and not x.is_contiguous() else None
            if (y := _rms_norm(x, weight, getattr(self, name), -1, offset, out)) is not None:
                return y
        return stock_forward(self)(*args, **kwargs)


def is_row_norm(module: Any) -> bool:
    """Whether `fuse` has found it to be a LayerNorm or an RMSNorm over the last axis."""
    kind = type(module).kind if isinstance(module, Fused) else None
    # A subclass of our class, as a user or parametrize makes it, may compute something else.
    if kind and "stock_class" not in vars(type(module)):
        return False
    if kind in ("layer_norm", "rms_norm"):
        has_gamma = kind == "layer_norm" or module._parameters.get("weight") is not None
        return has_gamma and len(module.normalized_shape) == 1
    return kind == "custom_rms_norm" and "weight" in module._parameters
