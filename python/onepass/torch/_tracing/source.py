"""Straight-line Python functions, written line by line. A guard costs least as plain code."""

import itertools
from collections.abc import Callable
from typing import Any


class UntraceableError(BaseException):
    """The code does what a trace cannot stand for. `except Exception` does not hide it."""


class Source:
    """Lines over shared constants. Whatever a user has named or made enters only as a constant."""

    def __init__(self, parent: "Source | None" = None) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, object] = parent.constants if parent else {}
        self._numbers: itertools.count[int] = parent._numbers if parent else itertools.count()

    def name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def constant(self, value: object) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        self.constants[name := self.name("c")] = value
        return name

    def let(self, expression: str) -> str:
        self.lines.append(f"{(name := self.name())} = {expression}")
        return name

    def require(self, condition: str, otherwise: str = "None") -> None:
        self.lines.append(f"if not ({condition}): return {otherwise}")

    def attempted(self) -> list[str]:
        """The lines, where to miss an attribute or an item is to fail a guard."""
        indented = [f"    {line}" for line in self.lines or ["pass"]]
        return ["try:", *indented, "except (AttributeError, LookupError): return None"]

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        namespace: dict[str, Any] = dict(self.constants)
        text = "\n    ".join([f"def traced({parameters}):", *lines])
        exec(compile(text, "<onepass trace>", "exec"), namespace)
        return namespace.pop("traced")  # type: ignore[no-any-return]
