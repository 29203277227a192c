"""The entry points in src/bindings/mindspore/, and how they take an operator's options."""

from typing import Any

from onepass._table import OPERATORS

SYMBOLS = {
    "layer_norm": "OnepassLayerNorm",
    "group_norm": "OnepassGroupNorm",
    "bias_gate_gelu": "OnepassBiasGateGelu",
    "add_rms_norm_dynamic_quant": "OnepassAddRmsNormDynamicQuantV2",
}

_ACTIVATIONS = (None, "gelu_tanh", "gelu", "silu", "relu", "sigmoid", "quick_gelu")
_CANN_TYPES = {"int8": 2, "int4": 29, "hifloat8": 34, "float8_e5m2": 35, "float8_e4m3fn": 36}


def encode(operator: str, options: dict[str, Any], results: tuple[Any, ...]) -> list[float]:
    """Turns checked options and their inferred results into the kernel's numbers."""
    kinds = {option.name: option.kind for option in OPERATORS[operator].options}
    numbers: list[Any] = []
    for name, value in options.items():
        match kinds[name]:
            case "dtype":
                pass  # The kernel reads it from its output.
            case "bool":
                numbers.append(bool(value))
            case "activation":
                numbers.append(_ACTIVATIONS.index(value))
            case "mask":
                numbers += [result is not None for result in results[:4]]
            case "quant_type":
                stored = (results[0] or results[1]).dtype
                numbers.append(_CANN_TYPES.get(value if stored == "uint8" else stored, value))
            case _:
                numbers.append(value)
    return [float(number) for number in numbers]
