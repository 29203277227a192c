"""The calls that a module is likely to get. They decide what the report says, and no result."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from onepass.torch._modules.mixin import stock_type

_BATCH, _TOKENS = 3, 1021
"""Long, so that code that treats long sequences otherwise shows it."""
_CACHES = ("cache", "past_key_values", "past_key_value", "layer_past")
_TWO_ATTENTIONS = 10
"""Linear layers in a decoder that also attends to an encoder."""


class _Cache:
    def update(self) -> None:
        """A trace only records its call."""

    def get_seq_length(self, _layer: int = 0) -> int:
        return 0


def is_linear(module: nn.Module) -> bool:
    kind = getattr(type(module), "kind", None)
    return isinstance(module, nn.Linear | nn.MultiheadAttention) or kind == "int8_conv1d"


def _sizes(module: Any) -> tuple[int, int]:
    """Of a linear layer's inputs and outputs."""
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim, module.embed_dim
    return (
        (module.in_features, module.out_features)
        if isinstance(module, nn.Linear)
        else module.weight.shape
    )


def rotary_widths(model: nn.Module) -> list[int]:
    """What the model's cos and sin may have, judged by the frequencies that it holds."""
    counts = [b.numel() for name, b in model.named_buffers() if name.endswith("inv_freq")]
    return [*dict.fromkeys(factor * count for factor in (2, 1) for count in counts)]


def usual_calls(
    block: nn.Module, widths: list[int]
) -> Iterator[tuple[tuple[Tensor], dict[str, Any]]]:
    """With Transformers' conventions for its arguments, and then with fewer of them."""
    layers = [member for member in block.modules() if is_linear(member)]
    dtype = next(layers[0].parameters()).dtype

    def tensor(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.zeros((), dtype=dtype, device="cpu").expand(shape)

    stock: Any = stock_type(block)
    parameters = list(inspect.signature(stock.forward).parameters.values())[2:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = dict.fromkeys(p.name for p in named if p.default is p.empty)
    usual: dict[str, Any] = {"attention_mask": tensor(_BATCH, 1, _TOKENS, _TOKENS)}
    inputs = [*dict.fromkeys([_sizes(layers[0])[0], _sizes(layers[-1])[1]])]
    if len(layers) >= _TWO_ATTENTIONS:
        usual["encoder_hidden_states"] = tensor(_BATCH, 7, inputs[0])
    elif any(vars(member).get("is_causal") is True for member in block.modules()):
        usual |= dict.fromkeys(_CACHES, _Cache())
    sizes = [vars(member)["head_dim"] for member in block.modules() if "head_dim" in vars(member)]
    seen = set()
    for width in inputs:
        rows = (tensor(_BATCH, _TOKENS, width),)
        tables = [(tensor(1, _TOKENS, size),) * 2 for size in widths or sizes[:1]]
        for given in (*({**usual, "position_embeddings": each} for each in tables), usual, {}):
            kwargs = required | {p.name: given[p.name] for p in named if p.name in given}
            if (key := (width, *((name, id(value)) for name, value in kwargs.items()))) not in seen:
                seen.add(key)
                yield rows, kwargs
        if required:
            yield rows, dict.fromkeys(required, tensor(_BATCH, _TOKENS, _sizes(layers[-1])[1]))
