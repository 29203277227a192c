"""Keeps what was learned from traces, for all the modules and calls that their guards admit."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import nn

from onepass.torch._tracing.trace import Trace


class Guarded:
    """The guards of a trace, without its graph."""

    def __init__(self, trace: Trace) -> None:
        self.kept, self.outside = trace.kept, trace.outside
        source, kept = trace.static, f"[{', '.join(trace.kept)}]"
        self.guard_lines = [f"{kept} = kept", *trace.dynamic.attempted()]
        self.bind: Callable[..., list[Any] | None] = source.function(
            "modules, tables", [*source.attempted(), f"return {kept}"]
        )
        """Gives the values of `kept` for some modules, or None if the trace is not of them."""
        self.admits: Callable[..., bool | None] = source.function(
            "kept, args, kwargs", [*self.guard_lines, "return True"]
        )


Known = TypeVar("Known", bound=Guarded)


class Family(Generic[Known]):
    """Of the modules that have one outline. It lives as long as one of them, or is recent."""

    def __init__(self) -> None:
        self.members: tuple[Known, ...] = ()
        self.failures = 0
        """For its user to count."""

    def add(self, known: Known) -> None:
        self.members += (known,)
        if self in _RECENT:
            _RECENT.remove(self)
        if not any(member.outside.holds_weights for member in self.members):
            _RECENT.append(self)

    def matches(
        self, modules: Sequence[nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Known, list[Any], list[Any]]]:
        """Each with the values that it keeps, and with the objects that it has looked into."""
        for known in self.members:
            tables: list[Any] = []
            kept = known.bind(modules, tables) if known.outside.holds() else None
            if kept is not None and known.admits(kept, args, kwargs):
                yield known, kept, tables


_FAMILIES: weakref.WeakValueDictionary[Hashable, Family[Any]] = weakref.WeakValueDictionary()
_RECENT: deque[Family[Any]] = deque(maxlen=256)


def family_of(key: Hashable) -> Family[Any]:
    return _FAMILIES.setdefault(key, Family())
