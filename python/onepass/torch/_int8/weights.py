"""The int8 weights of one module, and their stored form.

The names and shapes of that form are a stored format: add, never change. Every int8 matrix has
three axes, so a float model refuses it even with `strict=False`, and never takes it for floats.
"""

import secrets
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass._layers import GRU, LSTM
from onepass._linear import QuantizedLinear
from onepass.torch._ops import rnn_stack

Stored = dict[str, Tensor]
Types = dict[str, tuple[torch.dtype, tuple[int, ...]]]

_alive: weakref.WeakValueDictionary[int, "Weights"] = weakref.WeakValueDictionary()


class Weights:
    """Packed layers, which never change."""

    def __init__(self, *layers: Any) -> None:
        self.layers = layers
        self.key = secrets.randbits(63)
        _alive[self.key] = self

    def handle(self) -> Tensor:
        """What a compiled graph knows them by. It keeps them alive."""
        with torch.inference_mode(False):
            handle: Any = torch.tensor(self.key, device="cpu")
        handle.weights = self
        return handle  # type: ignore[no-any-return]

    def stored(self) -> Stored:
        raise NotImplementedError

    def dequantized(self, name: str) -> Tensor:
        """One parameter of the stock module, in float32."""
        raise NotImplementedError


def weights_of(handle: Tensor) -> Any:
    weights = _alive.get(int(handle))
    if weights is None:
        raise RuntimeError("onepass: this graph uses int8 weights that are not in this process")
    return weights


def _tensors(layer: Any) -> Stored:
    arrays = layer.int8_weights().items()
    return {name: torch.from_numpy(a) for name, a in arrays if hasattr(a, "shape")}


class LinearLayout(NamedTuple):
    outputs: int
    inputs: int
    has_bias: bool
    is_transposed: bool
    """The stock weight is `[inputs, outputs]`."""
    prefix: str = ""
    """Goes before each name, in the module and in the stored form."""

    def types(self) -> Types:
        types: Types = {
            "weight": (torch.int8, (1, self.outputs, self.inputs)),
            "weight_scale": (torch.float32, (self.outputs,)),
            "smooth_scale": (torch.float32, (self.inputs,)),
        }
        types |= {"bias": types["weight_scale"]} if self.has_bias else {}
        return {self.prefix + name: each for name, each in types.items()}

    def _unprefixed(self, tensors: Mapping[str, Tensor]) -> Stored:
        return {name.removeprefix(self.prefix): tensor for name, tensor in tensors.items()}

    def quantize(self, floats: Mapping[str, Tensor], smooth_scale: Tensor) -> Weights:
        floats = self._unprefixed(floats)
        weight = floats["weight"].t() if self.is_transposed else floats["weight"]
        return LinearWeights(self, weight, floats.get("bias"), None, smooth_scale)

    def restore(self, stored: Stored) -> Weights:
        stored = self._unprefixed(stored)
        vectors = stored.get("bias"), stored["weight_scale"], stored["smooth_scale"]
        return LinearWeights(self, stored["weight"][0], *vectors)


class LinearWeights(Weights):
    def __init__(
        self, layout: LinearLayout, weight: Tensor, bias: Any, scale: Any, smooth: Tensor
    ) -> None:
        self.layout, self.smooth_scale = layout, smooth.clone()
        self.bias: Tensor = smooth.new_zeros(layout.outputs)
        if bias is not None:
            self.bias.copy_(bias)
        self.layer = QuantizedLinear(
            weight, bias, weight_scale=scale, smooth_scale=smooth, rotate=True
        )
        self._parts = {range(layout.outputs): self.layer}
        super().__init__(self.layer)

    def layer_for(self, outputs: range) -> QuantizedLinear:
        """A layer with some of its outputs, and their bits. It is copied at its first use."""
        if outputs not in self._parts:
            arrays = self.layer.int8_weights()
            for name in arrays.keys() & {"weight", "weight_scale", "bias"}:
                arrays[name] = arrays[name][outputs.start : outputs.stop]
            self._parts[outputs] = QuantizedLinear(**arrays)
        return self._parts[outputs]

    def stored(self) -> Stored:
        stored = _tensors(self.layer)
        stored["weight"] = stored["weight"][None]
        return {self.layout.prefix + name: tensor for name, tensor in stored.items()}

    def dequantized(self, name: str) -> Tensor:
        if name.endswith("bias"):
            return self.bias.clone()
        weight = torch.from_numpy(self.layer.dequantized_weight())
        return weight.t().contiguous() if self.layout.is_transposed else weight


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

    def quantize(self, floats: Mapping[str, Tensor], _smooth_scale: object) -> Weights:
        flat = [floats[name] for name in self.shapes]
        return RecurrentWeights(self, *rnn_stack.pack(flat, self.stack))

    def restore(self, stored: Stored) -> Weights:
        make: Any = LSTM if self.stack.kind == "lstm" else GRU
        direction = "bidirectional" if self.stack.bidirectional else "forward"
        layers = []
        for suffix, _ in self._layers():
            own = {n.removesuffix(suffix): t for n, t in stored.items() if n.endswith(suffix)}
            layers.append(make(**own, direction=direction))
        return RecurrentWeights(self, *layers)


class RecurrentWeights(Weights):
    def __init__(self, layout: RecurrentLayout, *layers: Any) -> None:
        self.layout = layout
        super().__init__(*layers)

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


Layout = LinearLayout | RecurrentLayout
