"""onepass for PyTorch 2.10 and later.

Importing it registers `torch.ops.onepass.*` and the `torch.compile` back end "onepass".
"""

from onepass._report import Entry, Report
from onepass.torch import _backend, _dispatch, nn
from onepass.torch._cache.passes import quantize_cache
from onepass.torch._fuse.fuse import fuse, unfuse
from onepass.torch._int8.quantize import quantize
from onepass.torch._ops import sharding

__all__ = ["Entry", "Report", "fuse", "nn", "quantize", "quantize_cache", "unfuse"]

_backend.register()
_dispatch.register()
sharding.register()
