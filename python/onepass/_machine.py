"""What `onepass info` and the benchmark say about this machine."""

import platform
from importlib import metadata
from pathlib import Path

from onepass import _core


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def onnxruntime_library() -> Path:
    return Path(_core.__file__).with_name("libonepass_ort.so")


def describe() -> dict[str, str]:
    """Returns facts by their labels."""
    return {
        "onepass": _core.version,
        "compiler": _core.compiler,
        "processor": _processor(),
        "target": _core.active_instruction_set(),
        "supported targets": ", ".join(_core.supported_instruction_sets()),
        "threads": str(_core.get_num_threads()),
        "caches": ", ".join(
            f"L{level} {size >> 10} KiB" for level, size in enumerate(_core.cache_sizes(), 1)
        ),
        "python": platform.python_version(),
    } | {package: _version(package) for package in ("numpy", "torch", "onnxruntime")}
