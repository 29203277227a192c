"""The custom-operator library, and the sessions that onepass opens itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import onnxruntime

from onepass import _machine

_REGISTERED: WeakSet[Any] = WeakSet()
"""ONNX Runtime refuses options that have a library twice, and does not tell which they have."""


def library_path() -> str:
    """The file to pass to `RegisterCustomOpsLibrary`, in any language."""
    return str(_machine.onnxruntime_library())


def session_options(options: Any = None) -> Any:
    """Returns `options`, or new `onnxruntime.SessionOptions`, with the library registered."""
    options = options or onnxruntime.SessionOptions()
    if options not in _REGISTERED:
        options.register_custom_ops_library(library_path())
        _REGISTERED.add(options)
    return options


class RuntimeRefusal(ValueError):
    """ONNX Runtime's reason not to load or run a model, in one line."""


@contextmanager
def refusals() -> Iterator[None]:
    """ONNX Runtime's exceptions have no common class."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise RuntimeRefusal(" ".join(str(error).split())) from error


def quiet_options(threads: int = 1) -> Any:
    options = session_options()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    return options


def open_session(path: Path, options: Any, *, folds: bool = True) -> Any:
    """Without `folds` it computes no constants, whose size nothing bounds."""
    with refusals():
        return onnxruntime.InferenceSession(
            path,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=[] if folds else ["ConstantFolding"],
            enable_fallback=False,
        )
