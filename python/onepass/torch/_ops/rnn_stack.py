"""Several recurrent layers, from weights in the order of PyTorch's `_flat_weights`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass._layers import GRU, LSTM


class Layout(NamedTuple):
    """What a flat list of weights holds."""

    kind: str
    num_layers: int
    has_biases: bool
    bidirectional: bool
    quantize: str | None

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def split(self, weights: Sequence[Any]) -> list[list[Sequence[Any]]]:
        """The weights of each direction of each layer."""
        size = 4 if self.has_biases else 2
        groups = self.num_layers * self.directions
        size += self.kind == "lstm" and len(weights) == groups * (size + 1)
        if groups < 1 or len(weights) != groups * size:
            raise ValueError(
                f"{self.kind}: weights must hold {size} tensors for each of {groups} layers and "
                f"directions, got {len(weights)}"
            )
        parts = [weights[start : start + size] for start in range(0, len(weights), size)]
        return [parts[i : i + self.directions] for i in range(0, groups, self.directions)]


def pack(weights: Sequence[Any], layout: Layout) -> list[LSTM | GRU]:
    options: Any = {
        "direction": "bidirectional" if layout.bidirectional else "forward",
        "quantize": layout.quantize,
    }
    layers: list[LSTM | GRU] = []
    for directions in layout.split(weights):
        w, r, *rest = (torch.stack(same) for same in zip(*directions, strict=True))
        if layout.kind == "gru":
            layers.append(GRU(w, r, *rest, **options))
        else:
            bias = rest.pop(0).float() + rest.pop(0) if layout.has_biases else None
            layers.append(LSTM(w, r, bias, weight_hr=rest[0] if rest else None, **options))
    return layers


def run(
    layers: Sequence[Any], x: Tensor, lengths: Any, states: Sequence[Any], batch_first: bool
) -> tuple[Tensor, ...]:
    """Returns y and the final states, which are float32. Each of `states` may be None."""
    if len(layers) == 1:
        results: tuple[Tensor, ...] = layers[0](x, lengths, *states, batch_first=batch_first)
        return results
    for state in states:
        if state is not None and (state.dim() != 3 or len(state) % len(layers)):
            raise ValueError(
                f"a state must be [layers * directions, B, H] for {len(layers)} layers, "
                f"got {list(state.shape)}"
            )
    parts = [[None] * len(layers) if s is None else s.tensor_split(len(layers)) for s in states]
    finals = []
    for layer, *initial in zip(layers, *parts, strict=True):
        x, *final = layer(x, lengths, *initial, batch_first=batch_first)
        finals.append(final)
    return (x, *(torch.cat(same) for same in zip(*finals, strict=True)))
