"""Where the core sends a call that needs PyTorch's dispatcher, as for a gradient or a tracer."""

import importlib
from collections.abc import Callable
from typing import Any

HANDLERS: dict[str, Callable[..., Any]] = {}
"""Importing `onepass.torch` adds one for each operator."""


def handler(operator: str) -> Callable[..., Any]:
    if operator not in HANDLERS:
        importlib.import_module("onepass.torch")
    return HANDLERS[operator]
