"""The registered operators that pack weights. The packed copy is kept from call to call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass._linear import QuantizedLinear
from onepass.torch._ops import rnn_stack, rnn_training
from onepass.torch._ops.autograd import learning
from onepass.torch._ops.library import no_gradient, operator
from onepass.torch._ops.packing import packed


def _split(kind: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    x, weights, layers, has_biases, bidirectional, batch_first, quantize, lengths, *states = (
        arguments
    )
    layout = rnn_stack.Layout(kind, layers, has_biases, bidirectional, quantize)
    return x, weights, layout, batch_first, lengths, states


def _run(kind: str, *arguments: Any) -> Any:
    x, weights, layout, batch_first, lengths, states = _split(kind, arguments)
    return rnn_stack.run(packed(rnn_stack.pack, weights, layout), x, lengths, states, batch_first)


def _fake(kind: str, *arguments: Any) -> tuple[Tensor, ...]:
    x, weights, layout, batch_first, _, states = _split(kind, arguments)
    if x.dim() != 3:
        raise ValueError(f"{kind}: x must have 3 axes, got {list(x.shape)}")
    rows, outputs = layout.split(weights)[0][0][1].shape
    leading = layout.num_layers * layout.directions, x.shape[0 if batch_first else 1]
    widths = [outputs, rows // 4][: len(states)]
    y = x.new_empty(*x.shape[:2], layout.directions * outputs)
    return (y, *(x.new_empty(*leading, width, dtype=torch.float32) for width in widths))


def _formula(kind: str, *arguments: Any) -> Any:
    x, weights, layout, batch_first, lengths, given = _split(kind, arguments)
    if layout.quantize:
        no_gradient(f"{kind} in int8")
    blanks = _fake(kind, *arguments)[1:]
    states = [b.zero_() if s is None else s.float() for s, b in zip(given, blanks, strict=True)]
    if lengths is not None or learning(x, *weights):
        x = x.transpose(0, 1) if batch_first else x
        lengths = torch.full(x.shape[1:2], len(x), device=x.device) if lengths is None else lengths
        y, *finals = rnn_training.run_padded(x, lengths, weights, layout, states)
        return y.transpose(0, 1) if batch_first else y, *finals
    options = layout.has_biases, layout.num_layers, 0.0, True, layout.bidirectional, batch_first
    floats = [weight.float() for weight in weights]
    return getattr(torch, kind)(
        x.float(), states if kind == "lstm" else states[0], floats, *options
    )


@operator(partial(_formula, "lstm"), fake=partial(_fake, "lstm"))
def lstm(
    x: Tensor, weights: Sequence[Tensor], num_layers: int = 1, has_biases: bool = True,
    bidirectional: bool = False, batch_first: bool = False, quantize: str | None = None,
    lengths: Tensor | None = None, h0: Tensor | None = None, c0: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    options = num_layers, has_biases, bidirectional, batch_first, quantize
    return _run("lstm", x, weights, *options, lengths, h0, c0)


@operator(partial(_formula, "gru"), fake=partial(_fake, "gru"))
def gru(
    x: Tensor, weights: Sequence[Tensor], num_layers: int = 1, has_biases: bool = True,
    bidirectional: bool = False, batch_first: bool = False, quantize: str | None = None,
    lengths: Tensor | None = None, h0: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    options = num_layers, has_biases, bidirectional, batch_first, quantize
    return _run("gru", x, weights, *options, lengths, h0)


def _pack_linear(weights: Sequence[Any]) -> QuantizedLinear:
    return QuantizedLinear(*weights)


def _fake_linear(y: Tensor, _scale: Tensor, weight: Tensor, _bias: Any, dtype: Any) -> Tensor:
    return y.new_empty(*y.shape[:-1], weight.shape[0], dtype=dtype or torch.float32)


@operator(fake=_fake_linear)
def quantized_linear(
    y: Tensor, scale: Tensor, weight: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return packed(_pack_linear, (weight, bias))(y, scale, dtype=dtype)


def _pack_int8(arrays: Sequence[Any]) -> QuantizedLinear:
    weight, scale, smooth, bias = arrays
    return QuantizedLinear(weight, bias, weight_scale=scale, smooth_scale=smooth, rotate=True)


def _fake_int8(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=rest[-1])


@operator(fake=_fake_int8)
def int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, smooth_scale: Tensor,
    bias: Tensor | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """What a layer of `quantize` becomes in an exported program: it rotates."""
    return packed(_pack_int8, (weight, weight_scale, smooth_scale, bias))(x, dtype=dtype)
