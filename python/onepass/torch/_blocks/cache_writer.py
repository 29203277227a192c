"""Writes the lines that run a layer as one program over int8 caches, where a call has those."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx

from onepass import _steps
from onepass._patterns import Term
from onepass._patterns.lowering import Cached, Lowering
from onepass._patterns.terms import Mismatch
from onepass._steps import Result
from onepass.torch._blocks.host import Host
from onepass.torch._blocks.segments import Segment, operands_of, segment
from onepass.torch._blocks.writer import held_operands, return_lines
from onepass.torch._tracing.inputs import expression
from onepass.torch._tracing.source import Source
from onepass.torch._tracing.terms import terms_of, value_of
from onepass.torch._tracing.trace import Trace


class CachedSegment(NamedTuple):
    segment: Segment
    weights: list[str]
    """The variables among `kept` that are its first operands."""


def _ancestors(terms: Sequence[Term], last: Iterable[Term]) -> list[Term]:
    needed = set(last)
    for term in reversed(terms):
        needed.update(term.args if term in needed else ())
    return [term for term in terms if term in needed]


def _whole(lowering: Lowering, wanted: Sequence[Result], host: Host, trace: Trace) -> CachedSegment:
    if len(lowering.inputs) > 1 or lowering.tokens_first:
        raise Mismatch("its rows are not one batch of sequences")
    held = held_operands(lowering, trace)
    found = segment(lowering, [0] * len(lowering.widths), 0, wanted, held)
    writes = [p for p, step in enumerate(found.steps) if isinstance(step, _steps.CacheWrite)]
    for step in found.steps[: max(writes, default=0)]:
        is_plain = all(place < len(held) for place in operands_of(step).values())
        if isinstance(step, _steps.Attention | _steps.CacheRead | _steps.CacheWrite) or not (
            is_plain or isinstance(step, _steps.Rotary)
        ):
            raise Mismatch("its keys do not follow from its rows and its weights alone")
    weights = [host.operand(lowering.operands[place]) for place in found.operands[: len(held)]]
    return CachedSegment(found, weights)


class CacheWriter:
    """Raises Mismatch unless nothing but attention reads what the caches hold.

    Its lines leave by `break`, before they have any effect, if a cache is to stay in float.
    """

    def __init__(self, trace: Trace, terms: list[Term], by_node: dict[fx.Node, Term]) -> None:
        assert trace.rows is not None
        if trace.guards or any(update.layer is None for update in trace.updates.values()):
            raise Mismatch("its cache is of another kind")
        self.trace, self.source, rows = trace, Source(trace.static), by_node[trace.rows]
        pairs = [*(update.results for update in trace.updates.values()), *trace.recalled.values()]
        self.host = Host(trace, by_node, self.source, tokens_first=False)
        self.host.forbid(node for pair in pairs for node in pair)
        written = [(by_node[n.args[0]], by_node[n.args[1]]) for n in trace.updates]  # type: ignore[index]
        own = [pair if pair[0].is_hidden else None for pair in written]
        own += [None] * len(trace.recalled)
        caches = {by_node[k]: Cached(p, by_node[v], own[p]) for p, (k, v) in enumerate(pairs)}
        self.lowering = Lowering(terms, rows, caches)
        hidden = [n for n in trace.results if isinstance(n, fx.Node) and by_node[n].is_hidden]
        if len(hidden) != 1 or by_node[hidden[0]].shape != rows.shape or len(rows.shape or ()) != 3:
            raise Mismatch("it returns more than rows like its input")
        self._result = hidden[0]
        wanted = [Result(self.lowering.result(by_node[self._result]))]
        self.segments = [_whole(self.lowering, wanted, self.host, trace)]
        """The layer's own, and then one for each source that it projects."""
        steps = self.segments[0].segment.steps
        reads = [step for step in steps if isinstance(step, _steps.CacheRead)]
        if sorted(step.cache for step in reads) != [*range(len(pairs))]:
            raise Mismatch("it does not attend to each of its caches once")
        self._reads = {step.cache: step for step in reads}
        self._pairs, self._is_own = pairs, [pair is not None for pair in own]

    def _source_segment(self, node: fx.Node) -> tuple[str, int]:
        """For keys and values from another argument, with that and the segment's place."""
        waiting, found = [*node.all_input_nodes[:2]], set[fx.Node]()
        while waiting:
            if (each := waiting.pop()) not in found and hasattr(value_of(each), "shape"):
                found.add(each)
                waiting += each.all_input_nodes
        given = [n for n in found if n.op == "placeholder" and n.target not in self.trace.kept]
        if len(given) != 1 or len(value_of(given[0]).shape) != 3:
            raise Mismatch("what it caches does not come from one batch of sequences")
        trace = dataclasses.replace(self.trace, rows=given[0])
        terms, by_node = terms_of(trace)
        k, v = (by_node[each] for each in node.args[:2])  # type: ignore[index]
        lowering = Lowering(_ancestors(terms, (k, v)), by_node[given[0]])
        lowering.write(k, v, 0, None)
        whole = _whole(lowering, [], Host(trace, by_node, self.source, tokens_first=False), trace)
        if len(whole.weights) != len(lowering.operands):
            raise Mismatch("what it caches depends on more than its source and its weights")
        write = whole.segment.steps.pop()
        assert isinstance(write, _steps.CacheWrite)
        whole.segment.steps.append(write._replace(mask=len(whole.weights)))
        self.segments.append(whole)
        return str(given[0].target), len(self.segments) - 1

    def lines(self) -> list[str]:
        trace, source, main = self.trace, self.source, self.segments[0]
        assert trace.rows is not None
        for place, step in self._reads.items():
            if step.causal:  # PyTorch lines up the first query and key, and we the last.
                lengths = value_of(self._pairs[place][0]).shape[2], value_of(trace.rows).shape[1]
                source.lines.append(f"if {' != '.join(map(expression, lengths))}: break")
        layers, sources = [], []
        for place, (node, update) in enumerate(trace.updates.items()):
            keys, part = value_of(update.results[0]), 0
            if not self._is_own[place]:
                name, part = self._source_segment(node)
                sources.append((place, name, part))
                # Only an empty layer can be shared out among beams.
                added = expression(value_of(node.all_input_nodes[0]).shape[2])
                source.lines.append(f"if {expression(keys.shape[2])} != {added}: break")
            given = update.cache, update.layer, f"cached[{part}].profile"
            given += expression(keys.shape[0]), source.constant(keys.dtype)  # type: ignore[assignment]
            layers.append(source.let(f"for_writing({', '.join(map(str, given))})"))
            is_unfit = "" if self._is_own[place] else f" or {layers[-1]}.is_sliding"
            source.lines.append(f"if {layers[-1]} is None{is_unfit}: break")
        source.lines += [f"if not {layer}.can_be_recalled(): break" for layer in trace.recalled]
        layers += trace.recalled
        others = [self.lowering.operands[o] for o in main.segment.operands[len(main.weights) :]]
        operands = [*main.weights, *(source.let(self.host.operand(each)) for each in others)]
        masks = {p: None if s.mask is None else operands[s.mask] for p, s in self._reads.items()}
        for place, name, part in sources:
            weights = f"[{', '.join(self.segments[part].weights)}]"
            given_source = f"cached[{part}].program, {name}, {masks[place]}, {weights}"
            source.lines.append(f"write_source(layer, {given_source}, {layers[place]})")
        written = [layer for layer, is_own in zip(layers, self._is_own, strict=True) if is_own]
        mask = next((masks[place] for place, is_own in enumerate(self._is_own) if is_own), None)
        lists = main.weights, operands[len(main.weights) :], layers, written
        arguments = ", ".join(f"[{', '.join(each)}]" for each in lists)
        y = source.let(
            f"with_caches(layer, cached[0].program, {trace.rows.target}, {mask}, {arguments})"
        )
        returns = return_lines(trace, source, self.host.value(trace.results, {self._result: y}))
        return ["while cached:", *(f"    {line}" for line in (*source.lines, *returns))]
