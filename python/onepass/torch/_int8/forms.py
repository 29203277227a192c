"""What the kinds of quantized weights have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from onepass._suitability import Floats

Stored = dict[str, Tensor]
Types = dict[str, tuple[torch.dtype, tuple[int, ...]]]
INTEGERS = torch.int8, torch.uint8
"""Those of a stored weight in int8, and in int4."""


class Plan(NamedTuple):
    """How a layer is to be quantized."""

    smooth_scale: Tensor
    is_int4: bool = False
    rows: Floats | None = None
    """Some of its inputs, on which experts calibrate their second layers."""


def weight_type(shape: tuple[int, ...], *, is_int4: bool) -> tuple[torch.dtype, tuple[int, ...]]:
    """That of a stored weight. Its leading axis makes a float model refuse it."""
    *outer, inputs = shape
    return (torch.uint8, (1, *outer, inputs // 2)) if is_int4 else (torch.int8, (1, *shape))


class Owned:
    """Weights that pack several matrices, and so are no single tensor."""

    @property
    def handle(self) -> Tensor:
        """An empty tensor that owns them, for operators."""
        with torch.inference_mode(False):
            handle = torch.empty(0, device="cpu")
        vars(handle)["weights"] = self
        return handle
