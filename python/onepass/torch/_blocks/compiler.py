"""Turns a trace into programs, and into one function that checks its guards and calls them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onepass._patterns.lowering import UnknownTermError
from onepass._patterns.terms import Mismatch
from onepass.torch._blocks.cache_writer import CachedSegment, CacheWriter
from onepass.torch._blocks.segments import Segment
from onepass.torch._blocks.writer import Writer
from onepass.torch._tracing.families import Guarded
from onepass.torch._tracing.terms import terms_of
from onepass.torch._tracing.trace import Trace

_LOG = logging.getLogger("onepass.torch")


class OwnCode(NamedTuple):
    """The call needs the module's own code. These caches have been updated, with these results."""

    updated: Sequence[tuple[Any, tuple[Tensor, Tensor]]] = ()


def _reason(mismatch: Mismatch) -> str:
    if isinstance(mismatch, UnknownTermError) and mismatch.term.source is not None:
        node = mismatch.term.source
        node = node.args[0] if getattr(node.target, "__name__", "") == "getitem" else node
        return f"no step has its {getattr(node.target, 'overloadpacket', node.target)}"
    return str(mismatch)


class Compiled(Guarded):
    """A trace, as programs or with the reason against them. Modules with its outline share it."""

    def __init__(self, trace: Trace, helpers: Mapping[str, object]) -> None:
        super().__init__(trace)
        self.branches, self.pinned = trace.branches, trace.pinned
        self.segments: list[Segment] = []
        self.cached: list[CachedSegment] = []
        """What takes their place where the caches are in int8."""
        self.reason, self.is_packable, self.updates = "", False, len(trace.updates)
        self.operands: list[str] = []
        """The variables among `kept` that a program reads."""
        body = ["return own_code()"]
        try:
            terms = terms_of(trace)
            writer = Writer(trace, *terms)
            body = writer.lines()
        except Mismatch as mismatch:
            self.reason = _reason(mismatch)
        else:
            self.segments, self.is_packable = writer.segments, writer.is_packable
            self.operands = [writer.host.operand(writer.lowering.operands[o]) for o in writer.held]
            if trace.recalled or any(update.layer for update in trace.updates.values()):
                try:
                    fused = CacheWriter(trace, *terms)
                    body, self.cached = [*fused.lines(), *body], fused.segments
                except Mismatch as mismatch:
                    _LOG.info("a cache stays in float, since %s", _reason(mismatch))
        trace.static.constants.update(helpers, own_code=OwnCode)
        self.call: Callable[..., tuple[Any] | None] = trace.static.function(
            "layer, run, programs, cached, kept, args, kwargs", [*self.guard_lines, *body]
        )
        """Gives the result in a tuple, or `OwnCode`, or None if a guard fails."""
