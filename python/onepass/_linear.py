"""Linear layers in int8."""

from collections.abc import Iterable
from typing import Any

from onepass import _core
from onepass._layers import Layer
from onepass._typing import Array, DTypeLike


class Product(Layer):
    """A layer that takes float rows, or int8 rows with their scales."""

    __slots__ = ()


class QuantizedLinear(Product):
    """A linear layer whose `[N, K]` weight is stored as int8, with a scale for each of the N.

    `smooth_scale` and `rotate` say how its rows are quantized, as in `dynamic_quant`, and a float
    weight is transformed to match. An int8 weight comes with `weight_scale` and is taken as it is.
    With `weights="int4"` each weight is rounded to one of 16 levels, and takes half a byte.
    """

    __slots__ = ("_rotate",)

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        weight_scale: Array | None = None,
        smooth_scale: Array | None = None,
        rotate: bool = False,
        weights: str = "int8",
    ) -> None:
        self._packed = _core.pack_linear(weight, bias, weight_scale, smooth_scale, rotate, weights)
        self._rotate = bool(rotate)

    def __call__(
        self,
        y: Array,
        scale: Array | None = None,
        *,
        activation: str | None = None,
        gate: str | None = None,
        residual: Array | None = None,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """Returns `activation(y @ weight.T + bias) + residual`, with the integer product exact.

        y is float rows, which the layer quantizes, or the int8 rows and `scale` that a quantizer
        returned. With `gate`, "first" or "second", that half of the N outputs is activated and
        multiplies the other. The result has y's type, or float32 for int8, unless `dtype` is given.
        """
        return _core.quantized_linear(self._packed, y, scale, residual, dtype, activation, gate)

    def _keywords(self, *, in_int4: bool) -> dict[str, Any]:
        names = "weight", "bias", "weight_scale", "smooth_scale"
        arrays = zip(names, _core.linear_weights(self._packed, in_int4), strict=True)
        return {name: a for name, a in arrays if a is not None} | {"rotate": self._rotate}

    def int8_weights(self) -> dict[str, Any]:
        """The keywords that build this layer again, on any CPU. The arrays are NumPy's."""
        return self._keywords(in_int4=False)

    def int4_weights(self) -> dict[str, Any]:
        """The same for a layer in int4, whose weight is then uint8 `[N, K / 2]`."""
        return self._keywords(in_int4=True) | {"weights": "int4"}

    def dequantized_weight(self) -> Array:
        """The float32 `[N, K]` weight that it stands for, with rotation and smoothing undone."""
        return _core.dequantized_weight(self._packed)


def _packed(caller: str, name: str, layer: object) -> "_core.Packed":
    if not isinstance(layer, QuantizedLinear):
        raise TypeError(f"{caller}: {name} must be a QuantizedLinear, got {type(layer).__name__}")
    return layer._packed


class QuantizedLinearGroup(Product):
    """Up to four layers that read the same rows, such as Q, K and V, as one product.

    They must have the same K, `smooth_scale` and `rotate`. Their weights are not copied.
    """

    __slots__ = ()

    def __init__(self, layers: Iterable[QuantizedLinear]) -> None:
        members = [_packed("QuantizedLinearGroup", "each layer", layer) for layer in layers]
        self._packed = _core.pack_linear_group(members)

    def __call__(
        self, y: Array, scale: Array | None = None, *, dtype: DTypeLike | None = None
    ) -> tuple[Array, ...]:
        """Quantizes the rows once, and returns what each layer would."""
        return _core.quantized_linear_group(self._packed, y, scale, dtype)


class QuantizedMLP(Product):
    """`down(activation(up(y)))` in one call. The weights are not copied.

    With a layer as `gate` it is `down(activation(gate(y)) * up(y))`. With "first" or "second",
    that half of up's outputs is the gate.
    """

    __slots__ = ()

    def __init__(
        self,
        up: QuantizedLinear,
        down: QuantizedLinear,
        *,
        activation: str,
        gate: QuantizedLinear | str | None = None,
    ) -> None:
        caller = "QuantizedMLP"
        own = gate if gate is None or isinstance(gate, str) else _packed(caller, "gate", gate)
        layers = _packed(caller, "up", up), _packed(caller, "down", down)
        self._packed = _core.pack_mlp(*layers, activation, own)

    def __call__(
        self,
        y: Array,
        scale: Array | None = None,
        *,
        residual: Array | None = None,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """Takes rows as `QuantizedLinear` does, and adds `residual` to the result."""
        return _core.quantized_mlp(self._packed, y, scale, residual, dtype)
