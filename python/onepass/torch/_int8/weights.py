"""The int8 weights of one module, and their stored form.

The names and shapes of that form are a stored format: add, never change. Every int8 matrix has
three axes, so a float model refuses it even with `strict=False`, and never takes it for floats.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass._layers import GRU, LSTM
from onepass.torch._checkpoints import SHARED
from onepass.torch._int8.experts import ExpertsLayout, ExpertsWeights
from onepass.torch._int8.forms import Owned, Plan, Stored, Types, weight_type
from onepass.torch._int8.matrix import Matrix
from onepass.torch._ops import rnn_stack


def _tensors(layer: Any) -> Stored:
    arrays = layer.int8_weights().items()
    return {name: torch.from_numpy(a) for name, a in arrays if hasattr(a, "shape")}


class LinearLayout(NamedTuple):
    outputs: int
    inputs: int
    has_bias: bool
    is_transposed: bool
    """The stock weight is `[inputs, outputs]`."""
    is_int4: bool = False
    prefix: str = ""
    """Goes before each name, in the module and in the stored form."""
    kernel: tuple[int, ...] = ()
    """A convolution's, whose stock weight is `[outputs, channels, *kernel]`."""

    def stock_shape(self) -> tuple[int, ...]:
        if self.is_transposed:
            return self.inputs, self.outputs
        return self.outputs, self.inputs // math.prod(self.kernel), *self.kernel

    def types(self) -> Types:
        types: Types = {
            "weight": weight_type((self.outputs, self.inputs), is_int4=self.is_int4),
            "weight_scale": (torch.float32, (self.outputs,)),
            "smooth_scale": (torch.float32, (self.inputs,)),
        }
        types |= {"bias": types["weight_scale"]} if self.has_bias else {}
        return {self.prefix + name: each for name, each in types.items()}

    def _unprefixed(self, tensors: Mapping[str, Tensor]) -> Stored:
        return {name.removeprefix(self.prefix): tensor for name, tensor in tensors.items()}

    def quantize(self, floats: Mapping[str, Tensor], plan: Plan) -> "LinearWeights":
        floats = self._unprefixed(floats)
        weight = floats["weight"].t() if self.is_transposed else floats["weight"].flatten(1)
        pack = partial(Matrix.pack, weight, None, plan.smooth_scale, is_int4=plan.is_int4)
        matrix = pack() if self.is_transposed else _once(floats["weight"], pack)
        return LinearWeights(self, matrix, floats.get("bias"))

    def restore(self, stored: Stored) -> "LinearWeights":
        stored = self._unprefixed(stored)
        arrays = stored["weight"][0], stored["weight_scale"], stored["smooth_scale"]
        matrix = _once(stored["weight"], lambda: Matrix.restore(*arrays))
        return LinearWeights(self, matrix, stored.get("bias"))


def _once(weight: Tensor, pack: Callable[[], Matrix]) -> Matrix:
    """The modules that are given one tensor as `SHARED` get one matrix."""
    known: list[Matrix] = vars(weight).get(SHARED, [])
    if not known:
        known.append(pack())
    return known[0]


class LinearWeights:
    def __init__(self, layout: LinearLayout, matrix: Matrix, bias: Tensor | None = None) -> None:
        self.layout = layout._replace(is_int4=matrix.is_int4)
        self.matrix, self.smooth_scale = matrix, matrix.smooth_scale
        with torch.inference_mode(False), torch.no_grad():
            self.bias = None if bias is None else bias.detach().to(torch.float32, copy=True)
        self.layer = matrix.layer(self.bias)
        self.data = matrix.packed, matrix.smooth_scale, self.bias
        """As the operator takes them."""

    def stored(self) -> Stored:
        stored = self.matrix.stored() | ({} if self.bias is None else {"bias": self.bias.clone()})
        return {self.layout.prefix + name: tensor for name, tensor in stored.items()}


class RecurrentLayout(NamedTuple):
    stack: rnn_stack.Layout
    shapes: dict[str, tuple[int, ...]]
    """The stock parameters, in the order of `_flat_weights`."""

    def _layers(self) -> Iterator[tuple[str, list[str]]]:
        """Each layer's suffix, and the names of its forward direction's parameters."""
        for directions in self.stack.split(list(self.shapes)):
            yield directions[0][0].removeprefix("weight_ih"), list(directions[0])

    def types(self) -> Types:
        types: Types = {}
        for suffix, names in self._layers():
            for name in names:
                shape = self.stack.directions, *self.shapes[name]
                if name.startswith("weight"):
                    types[name] = torch.int8, shape
                    types[f"{name.removesuffix(suffix)}_scale{suffix}"] = torch.float32, shape[:2]
            for bias in ("bias",) if self.stack.kind == "lstm" else ("bias_ih", "bias_hh"):
                types[bias + suffix] = types[f"weight_ih_scale{suffix}"]
        return types

    def quantize(self, floats: Mapping[str, Tensor], _plan: object) -> "RecurrentWeights":
        flat = [floats[name] for name in self.shapes]
        return RecurrentWeights(self, *rnn_stack.pack(flat, self.stack))

    def restore(self, stored: Stored) -> "RecurrentWeights":
        make: Any = LSTM if self.stack.kind == "lstm" else GRU
        direction = "bidirectional" if self.stack.bidirectional else "forward"
        layers = []
        for suffix, _ in self._layers():
            own = {n.removesuffix(suffix): t for n, t in stored.items() if n.endswith(suffix)}
            layers.append(make(**own, direction=direction))
        return RecurrentWeights(self, *layers)


class RecurrentWeights(Owned):
    def __init__(self, layout: RecurrentLayout, *layers: Any) -> None:
        self.layout, self.layers = layout, layers

    def stored(self) -> Stored:
        pairs = zip(self.layout._layers(), self.layers, strict=True)
        return {n + suffix: t for (suffix, _), layer in pairs for n, t in _tensors(layer).items()}

    def dequantized(self, name: str) -> Tensor:
        """An LSTM keeps the sum of its two biases, which this gives as `bias_ih`."""
        kind, _, index = name.removesuffix("_reverse").partition("_l")
        stored, direction = _tensors(self.layers[int(index or 0)]), int(name.endswith("_reverse"))
        if kind.startswith("weight"):
            return stored[kind][direction] * stored[f"{kind}_scale"][direction, :, None]
        if "bias" in stored:
            return stored["bias"][direction] * (kind == "bias_ih")
        return stored[kind][direction]


Layout = LinearLayout | RecurrentLayout | ExpertsLayout
Weights = LinearWeights | RecurrentWeights | ExpertsWeights
