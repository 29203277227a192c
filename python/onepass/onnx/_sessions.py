"""The custom-operator library."""

from pathlib import Path
from typing import Any

import onnxruntime

from onepass import _core


def library_path() -> str:
    """The file to pass to `RegisterCustomOpsLibrary`, in any language."""
    return str(Path(_core.__file__).with_name("libonepass_ort.so"))


def session_options(options: Any = None) -> Any:
    """Returns `options`, or new `onnxruntime.SessionOptions`, with the library registered."""
    options = options or onnxruntime.SessionOptions()
    options.register_custom_ops_library(library_path())
    return options
