"""onepass for ONNX models and ONNX Runtime 1.23 and later."""

from onepass._report import Entry, Report
from onepass.onnx._fuse.fuse import fuse
from onepass.onnx._int8.quantize import quantize
from onepass.onnx._runtime.sessions import library_path, session_options

__all__ = ["Entry", "Report", "fuse", "library_path", "quantize", "session_options"]
