"""onepass for PyTorch 2.10 and later.

Importing it registers `torch.ops.onepass.*`, the `torch.compile` back end "onepass", and our
quantizer with Transformers.
"""

import importlib
from typing import TYPE_CHECKING

from onepass._report import Entry, Report
from onepass.torch import _backend, _dispatch, nn
from onepass.torch._after_import import after_import
from onepass.torch._cache.quantize import quantize_cache
from onepass.torch._fuse.fuse import fuse, unfuse
from onepass.torch._int8.quantize import quantize
from onepass.torch._ops import sharding

if TYPE_CHECKING:
    from onepass.torch._int8.pretrained import OnepassConfig

__all__ = ["Entry", "OnepassConfig", "Report", "fuse", "nn", "quantize", "quantize_cache", "unfuse"]

_backend.register()
_dispatch.register()
sharding.register()
_PRETRAINED = "onepass.torch._int8.pretrained"
after_import("transformers.quantizers", lambda: importlib.import_module(_PRETRAINED))


def __getattr__(name: str) -> object:
    """Transformers is imported only if it is used."""
    if name != "OnepassConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_PRETRAINED).OnepassConfig
