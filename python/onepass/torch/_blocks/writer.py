"""Writes the lines that run a layer as programs, between which any cache gets its floats."""

from typing import Any

from torch import fx

from onepass import _steps
from onepass._patterns import Term
from onepass._patterns.lowering import Lowering
from onepass._patterns.terms import Mismatch
from onepass._steps import Result
from onepass.torch._blocks.host import Host
from onepass.torch._blocks.segments import Segment, segment, stages_of
from onepass.torch._tracing.inputs import expression
from onepass.torch._tracing.source import Source
from onepass.torch._tracing.terms import value_of
from onepass.torch._tracing.trace import Trace


def held_operands(lowering: Lowering, trace: Trace) -> set[int]:
    """The places of those that the module holds, such as a gamma."""
    return {
        place
        for place, operand in enumerate(lowering.operands)
        if isinstance(operand, Term) and operand.source and operand.source.target in trace.kept
    }


def return_lines(trace: Trace, source: Source, results: str) -> list[str]:
    """They end a call, given the list of its result's leaves."""
    if trace.structure.is_leaf():
        return [*trace.assignments, f"return {results}[0],"]
    is_flat = trace.structure.type is tuple and trace.structure.num_nodes == len(trace.results) + 1
    rebuild = source.constant(tuple if is_flat else trace.structure.unflatten)
    return [*trace.assignments, f"return {rebuild}({results}),"]


class Writer:
    """Raises Mismatch unless the steps can do all that the trace does with its hidden states."""

    def __init__(self, trace: Trace, terms: list[Term], by_node: dict[fx.Node, Term]) -> None:
        self.terms = by_node
        assert trace.rows is not None
        self.trace, self.source = trace, Source(trace.static)
        self.lowering = lowering = Lowering(terms, self.terms[trace.rows])
        self.host = Host(trace, self.terms, self.source, tokens_first=lowering.tokens_first)
        self.wanted: dict[fx.Node, Result] = {}
        for node in (each for update in trace.updates for each in update.all_input_nodes):
            if (term := self.terms[node]).is_hidden:
                if term.dtype not in ("float32", self.terms[trace.rows].dtype):
                    raise Mismatch(f"it caches {term.dtype}")
                self.wanted[node] = Result(*lowering.cached(term), term.dtype == "float32")
        for node in trace.results:
            if isinstance(node, fx.Node) and self.terms[node].is_hidden:
                self.wanted[node] = Result(lowering.result(self.terms[node]))
        if not any(isinstance(step, _steps.Linear | _steps.Mlp) for step, _ in lowering.steps):
            raise Mismatch("it has no linear layer to run")
        self.names: dict[fx.Node, str] = {}
        self.values: dict[int, str] = {}
        self.segments: list[Segment] = []
        self.held = held_operands(lowering, trace)
        attentions = [step for step, _ in lowering.steps if isinstance(step, _steps.Attention)]
        is_simple = len(lowering.inputs) == len(self.wanted) == 1 and not trace.updates
        is_simple &= len(value_of(trace.rows).shape) == 3 and not lowering.tokens_first
        self.is_packable = is_simple and [
            isinstance(a.k, int) or isinstance(a.v, int) for a in attentions
        ] == [False]
        """It is one program from rows to rows, whose tokens meet in one self-attention."""
        self.is_row_wise = is_simple and not attentions and len(self.held) == len(lowering.operands)

    def _stages(self) -> tuple[list[int], dict[fx.Node, int]]:
        """Of each value, and of each update."""
        lowering, host, updates = self.lowering, self.host, {}

        def of_values() -> list[int]:
            inputs = {value: host.stage(term) for value, term in lowering.inputs.items()}
            return stages_of(lowering, inputs, [*map(host.stage, lowering.operands)])

        for node in self.trace.updates:
            stages = of_values()
            updates[node] = max(
                stages[self.wanted[each].x.value] if each in self.wanted else host.stage(each)
                for each in node.all_input_nodes
            )
            host.note_update(node, updates[node] + 1)
        return of_values(), updates

    def _as_rows(self, value: int) -> str:
        """An input of the layer as `[B, S, W]`."""
        assert self.trace.rows is not None
        term, shape = self.lowering.inputs[value], value_of(self.trace.rows).shape
        text = str(self.trace.rows.target)
        text = text if self.is_packable or self.is_row_wise else f"computed({text})"
        if not term.is_hidden:
            sizes = ", ".join(map(expression, (*shape[:-1], self.lowering.widths[value])))
            text = f"{self.host.operand(term)}.expand({sizes})"
        if self.lowering.tokens_first:
            return f"{text}.transpose(0, 1)"
        return (
            text
            if len(shape) == 3
            else f"{text}.flatten(0, -2)[None]"
            if len(shape) > 1
            else f"{text}[None, None]"
        )

    def _as_given(self, name: str, node: fx.Node) -> str:
        """A result in the layout of the layer's input."""
        if self.wanted[node].heads:
            return name
        # A view could not be detached in place, as the module's own result can.
        if self.lowering.tokens_first:
            return self.source.let(f"torch.transpose_copy({name}, 0, 1)")
        shape = value_of(node).shape
        sizes = ", ".join(map(expression, shape))
        reshaped = f"torch.ops.aten._unsafe_view.default({name}, [{sizes}])"
        return name if len(shape) == 3 else self.source.let(reshaped)

    def _run(self, stages: list[int], stage: int) -> None:
        lowering, source = self.lowering, self.source
        nodes = [node for node, result in self.wanted.items() if stages[result.x.value] == stage]
        found = segment(lowering, stages, stage, [self.wanted[n] for n in nodes], self.held)
        if not found.results:
            return
        for value in found.inputs:
            if value not in self.values:
                self.values[value] = source.let(self._as_rows(value))
        operands = [source.let(self.host.operand(lowering.operands[o])) for o in found.operands]
        for step in found.steps:
            if isinstance(step, _steps.Attention) and step.causal and isinstance(step.k, int):
                # PyTorch lines up the first query and key, and we the last.
                length = f"{self.values[found.inputs[0]]}.size(1)"
                source.require(f"{operands[step.k]}.size(2) == {length}", "own_code(updated)")
        rows = "".join(f"{self.values[value]}, " for value in found.inputs)
        results = [source.name() for _ in found.results]
        call = f"run(programs[{len(self.segments)}], ({rows}), [{', '.join(operands)}], None, None)"
        if self.is_packable:
            (mask,) = (step.mask for step in found.steps if isinstance(step, _steps.Attention))
            count = len(self.held)
            parts = (f"[{', '.join(part)}]" for part in (operands[:count], operands[count:]))
            mask_name = None if mask is None else operands[mask]
            call = f"padded(layer, run, programs[0], {rows}{mask_name}, {', '.join(parts)}),"
        elif self.is_row_wise:
            call = f"by_rows(run, programs[0], {rows}[{', '.join(operands)}]),"
        source.lines.append(f"{', '.join(results)}, = {call}")
        self.segments.append(found)
        self.names |= {n: self._as_given(name, n) for n, name in zip(nodes, results, strict=False)}
        self.values |= zip(found.handed_on, results[len(nodes) :], strict=True)

    def _update(self, node: fx.Node, symbols: set[str], guards: list[Any]) -> None:
        source, update = self.source, self.trace.updates[node]
        given = self.host.arguments(node, self.names)
        pair = source.let(f"{update.cache}.update({given})")
        source.lines.append(f"updated.append(({update.cache}, {pair}))")
        source.lines.append(f"{', '.join(str(each.target) for each in update.results)} = {pair}")
        source.require(update.checks[0], "own_code(updated)")
        source.lines += [f"{symbol} = {text}" for symbol, text in update.sizes.items()]
        symbols.update(update.sizes)
        ready = [guard for guard in guards if {*map(str, guard.free_symbols)} <= symbols]
        guards[:] = [guard for guard in guards if guard not in ready]
        for condition in (*update.checks[1:], *map(expression, ready)):
            source.require(condition, "own_code(updated)")

    def lines(self) -> list[str]:
        trace, source = self.trace, self.source
        source.lines.append("updated = []")
        stages, updates = self._stages()
        symbols, guards = set(trace.symbols), list(trace.guards)
        for stage in range(max(*stages, *updates.values(), 0) + 1):
            self._run(stages, stage)
            for node in (node for node, own in updates.items() if own == stage):
                self._update(node, symbols, guards)
        if guards:
            raise Mismatch(f"it depends on {guards[0]}")
        results = self.host.value(trace.results, self.names)
        return [*source.lines, *return_lines(trace, source, results)]
