"""`forward` for the blocks that hold a fusion. Each calls its linear and convolution children.

The settings, `_onepass`, are `(activation, {name: class} of the children that are not called)`.
"""

import functools
import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor

from onepass import _core
from onepass.torch._modules.mixin import (
    Fused,
    able,
    is_fused,
    is_watched,
    own_result,
    stock_forward,
    stock_type,
    weight_of,
)
from onepass.torch._modules.norm_mixins import normalize_groups, takes_groups
from onepass.torch._ops.autograd import learning
from onepass.torch._ops.operators import learn
from onepass.torch._padding import Lazy, computed


@functools.cache
def _asks_for_its_mode(kind: type) -> bool:
    """Whether its code could act otherwise in training than in the mode that was probed."""
    members = (
        m for base in kind.__mro__ if base is not torch.nn.Module for m in vars(base).values()
    )
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return any("training" in function.__code__.co_names for function in functions)


class Block(Fused):
    _argument_names: ClassVar[tuple[str, ...]] = ("hidden_states",)
    """What its stock `forward` calls its tensors, where callers name them."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_fused(self):
            return stock_forward(self)(*args, **kwargs)
        names, tensors = self._argument_names, args
        if kwargs:
            rest = names[len(args) :]
            tensors = (*args, *map(kwargs.get, rest)) if kwargs.keys() == {*rest} else ()
        if len(tensors) == len(names) and Lazy in map(type, tensors):
            # Its kernel must run, for the same bits as with the padding.
            return Block.forward(self, *map(computed, tensors))
        if len(tensors) == len(names) and able(tensors[0]) and self._runs_alone():
            # Children are taken from `_modules`: an attribute costs as much as a short kernel.
            return self._fused(self._modules, *tensors)
        return stock_forward(self)(*args, **kwargs)

    def _runs_alone(self: Any) -> bool:
        """Whether skipping the children that the kernel replaces changes nothing."""
        children = self._modules
        for name, kind in self._onepass[1].items():
            child = children.get(name)
            if stock_type(child) is not kind or is_watched(child):
                return False
            is_idle = kind is torch.nn.Dropout and child.p == 0
            if child.training and not is_idle and _asks_for_its_mode(kind):
                return False
        return not (self.training and _asks_for_its_mode(self.stock_class))


def _gated(block: Any, activation: str, gate: Tensor, up: Tensor, out: Any) -> Any:
    """`activation` names the block's child."""
    if _core.are_plain(gate, up) and gate.shape == up.shape:
        return _core.gated_activation(gate, None, block._onepass[0], "first", up, None, out)
    if learning(gate, up) and gate.shape == up.shape:
        return learn("gated_activation", gate, None, block._onepass[0], "first", up, None)
    return getattr(block, activation)(gate) * up


class GatedMLP(Block):
    kind = "gated_mlp"
    does = "gated_activation"

    def _fused(self: Any, children: Any, x: Tensor) -> Any:
        gate_proj = children["gate_proj"]
        gate = gate_proj(x)
        gated = _gated(self, "act_fn", gate, children["up_proj"](x), own_result(gate_proj, gate))
        return children["down_proj"](gated)


class JoinedGatedMLP(Block):
    kind = "joined_gated_mlp"
    does = "gated_activation"

    def _fused(self: Any, children: Any, x: Tensor) -> Any:
        both = children["gate_up_proj"](x)
        if learning(both):
            gated = learn("gated_activation", both, None, self._onepass[0], "first", None, None)
            return children["down_proj"](gated)
        gate, up = both.chunk(2, -1)
        return children["down_proj"](_gated(self, "activation_fn", gate, up, None))


class T5GatedMLP(Block):
    kind = "t5_gated_mlp"
    does = "gated_activation"

    def _fused(self: Any, children: Any, x: Tensor) -> Any:
        wi_0, wo = children["wi_0"], children["wo"]
        gate = wi_0(x)
        gated = _gated(self, "act", gate, children["wi_1"](x), own_result(wi_0, gate))
        # In half precision, T5 keeps its last weight in float32.
        weight = weight_of(wo, "weight")
        if isinstance(weight, Tensor) and weight.dtype not in (gated.dtype, torch.int8):
            gated = gated.to(weight.dtype)
        return wo(gated)


class GEGLU(Block):
    kind = "geglu"
    does = "gated_activation"

    def _fused(self: Any, children: Any, x: Tensor) -> Any:
        both = children["proj"](x)
        if _core.are_plain(both):
            return _core.gated_activation(both, None, "gelu", "second", None, None, None)
        if learning(both):
            return learn("gated_activation", both, None, "gelu", "second", None, None)
        up, gate = both.chunk(2, -1)
        return up * self.gelu(gate)


class ResidualLayerNorm(Block):
    kind = "residual_layer_norm"
    does = "add_layer_norm"
    _argument_names = ("hidden_states", "input_tensor")

    def _fused(self: Any, children: Any, x: Tensor, residual: Tensor) -> Any:
        dense, norm = children["dense"], children["LayerNorm"]
        x = dense(x)
        arrays = x, residual, weight_of(norm, "weight"), weight_of(norm, "bias")
        shape = x.shape
        if shape == residual.shape and shape[-1:] == norm.normalized_shape:
            if _core.are_plain(*arrays):
                out = own_result(dense, x)
                return _core.add_layer_norm(*arrays, None, norm.eps, False, 0.0, None, out)
            if learning(*arrays):
                return learn("add_layer_norm_without_sum", *arrays, None, norm.eps, 0.0, None)
        return norm(x + residual)


def _activated_groups(block: Any, norm: Any, activation: Any, x: Tensor, out: Any) -> Any:
    if takes_groups(norm, x):
        return normalize_groups(norm, x, block._onepass[0], out)
    return activation(norm(x))


class ConvGroupNorm(Block):
    kind = "conv_group_norm"
    does = "group_norm with its activation"

    def _fused(self: Any, children: Any, x: Tensor) -> Any:
        x = children["conv"](x)
        return _activated_groups(
            self, children["layer_norm"], children["activation"], x, own_result(children["conv"], x)
        )


class ConvActivation(Block):
    kind = "conv_activation"
    does = "an int8 convolution with its activation"

    def _fused(self: Any, children: Any, x: Tensor) -> Any:
        present = (child for child in children.values() if child is not None)
        conv, *others = sorted(present, key=lambda child: not child._parameters)
        if len(others) != 1 or not hasattr(conv, "kernel_size"):
            return stock_forward(self)(x)
        if hasattr(conv, "_activates") and conv._activates(x) and not is_watched(conv):
            return conv._convolve(x, self._onepass[0])
        return others[0](conv(x))


class ResnetBlock(Block):
    kind = "resnet_block"
    does = "group_norm with its activation and time embedding"
    _argument_names = ("input_tensor", "temb")

    def _fused(self: Any, _: Any, x: Tensor, time: Any) -> Any:
        hidden = self.conv1(_activated_groups(self, self.norm1, self.nonlinearity, x, None))
        if self.time_emb_proj is not None:
            time = self.time_emb_proj(time if self.skip_time_act else self.nonlinearity(time))
            time = time[:, :, None, None]
        hidden = self.conv2(ResnetBlock._middle(self, hidden, time))
        total = (x if self.conv_shortcut is None else self.conv_shortcut(x)) + hidden
        return total if self.output_scale_factor == 1 else total / self.output_scale_factor

    def _middle(self: Any, x: Tensor, time: Any) -> Any:
        """The second norm, which the time embedding shifts before or modulates after."""
        norm, out, mode = self.norm2, own_result(self.conv1, x), self.time_embedding_norm
        if mode != "scale_shift" and (time is None or mode != "default"):
            return _activated_groups(self, norm, self.nonlinearity, x, out)
        if time is None:
            raise ValueError("temb must not be None when time_embedding_norm is scale_shift")
        width = x.shape[1] * (1 if mode == "default" else 2)
        if takes_groups(norm, x) and able(x, time) and time.shape == (len(x), width, 1, 1):
            vectors = {"bias": time[:, :, 0, 0]}
            if mode == "scale_shift":
                scale, shift = vectors.pop("bias").float().chunk(2, 1)
                scale = scale + 1
                vectors["gamma"] = scale if norm.weight is None else scale * norm.weight
                vectors["beta"] = shift if norm.bias is None else shift + scale * norm.bias
            return normalize_groups(norm, x, self._onepass[0], out, **vectors)
        if mode == "default":
            return self.nonlinearity(norm(x + time))
        scale, shift = time.chunk(2, 1)
        return self.nonlinearity(norm(x) * (1 + scale) + shift)
