"""`quantize`, which also readies a model for the ways of saving that it has."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from onepass._report import Report
from onepass.torch._checkpoints import is_pretrained
from onepass.torch._int8 import conversion


def quantize(
    model: nn.Module,
    *,
    weights: str = "int8",
    calibration: Iterable[Any] | Literal[False] | None = None,
    skip: Iterable[str] = (),
    skip_padding: bool | None = None,
) -> Report:
    """Puts a model's linear layers, recurrent layers and large tables in int8, for inference.

    It works in place, frees their float weights, and does all that `fuse` does. `calibration` holds
    sample inputs, each a dict of keywords or a tuple, and lowers the error further. Without it, a
    model of Transformers that takes token ids runs once on random ones, unless it is False. `skip`
    holds glob patterns over the names of modules to leave in float. Padding is skipped where
    nothing reads it. With `skip_padding=True` a result has zeros at padded positions, and with
    False they are always computed. `weights="int4"` halves most linear layers and experts again,
    at a larger error, and needs one of the two kinds of calibration.
    """
    options = conversion.Options.checked("quantize", weights, skip, skip_padding)

    def make_savable(module: nn.Module) -> None:
        if is_pretrained(module):
            from onepass.torch._int8 import pretrained

            pretrained.attach(module, options)

    return conversion.convert(model, options, calibration, make_savable)
