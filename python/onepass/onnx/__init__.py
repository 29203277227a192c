"""onepass for ONNX models and ONNX Runtime 1.23 and later."""

import importlib
from typing import TYPE_CHECKING

from onepass._report import Entry, Report
from onepass.onnx._runtime.sessions import library_path, session_options

__all__ = ["Entry", "Report", "fuse", "library_path", "quantize", "session_options"]

if TYPE_CHECKING:
    from onepass.onnx._fuse.fuse import fuse
    from onepass.onnx._int8.quantize import quantize
else:
    # The passes take a second to import, and a server does not need them.
    _PASSES = {"fuse": "._fuse.fuse", "quantize": "._int8.quantize"}

    def __getattr__(name: str) -> object:
        if name not in _PASSES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_PASSES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
