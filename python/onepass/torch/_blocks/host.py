"""Writes the part of a trace that stays in PyTorch: whatever is not computed from hidden states."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from onepass._patterns import Term
from onepass._patterns.attention import Mask
from onepass._patterns.lowering import Masks, Operand, terms_in
from onepass._patterns.terms import Mismatch
from onepass.torch._padding import THREAD
from onepass.torch._tracing.inputs import expression
from onepass.torch._tracing.source import Source
from onepass.torch._tracing.terms import is_in_place, operation, value_of
from onepass.torch._tracing.trace import Trace

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# No guard fixes a tensor's strides, and a trace drops the `contiguous()` of one that already is.
_NEED_STRIDES = "as_strided", "as_strided_copy", "as_strided_scatter", "view_as_complex"
_FOR_ANY_STRIDES: dict[object, object] = {
    torch.ops.aten.view.default: torch.reshape,
    torch.ops.aten._unsafe_view.default: torch.reshape,
    torch.ops.aten.view_as.default: Tensor.reshape_as,
}


def _as_scores(mask: Tensor, is_seen: bool, hidden: float) -> Tensor:
    """The layers of a stack share the result, for as long as the mask is not written."""
    known = {} if THREAD.scope is None else THREAD.scope.snapshot(mask).derived
    if (is_seen, hidden) not in known:
        scores = mask.new_zeros(mask.shape, dtype=torch.float32)
        known[is_seen, hidden] = scores.masked_fill_(~mask if is_seen else mask, hidden)
    return known[is_seen, hidden]


class Host:
    """Gives the expression for a value, and writes the lines that it needs, once."""

    def __init__(
        self, trace: Trace, terms: Mapping[fx.Node, Term], source: Source, *, tokens_first: bool
    ) -> None:
        self._trace, self._terms, self._source = trace, terms, source
        self._tokens_first = tokens_first
        self._names: dict[fx.Node, str] = {}
        self._stages: dict[fx.Node, int] = {}
        self._results: dict[fx.Node, int] = {}
        self._symbols: dict[str, int] = {}
        self._forbidden: set[fx.Node] = set()
        self._recalled = {
            node: f"{layer}.{name}"
            for layer, pair in trace.recalled.items()
            for node, name in zip(pair, ("keys", "values"), strict=True)
        }

    def forbid(self, nodes: Iterable[fx.Node]) -> None:
        """These keys and values will not exist as tensors."""
        self._forbidden.update(nodes)

    def note_update(self, node: fx.Node, stage: int) -> None:
        """Its results can be had from this stage on."""
        update = self._trace.updates[node]
        self._results.update(dict.fromkeys(update.results, stage))
        self._symbols.update(dict.fromkeys(update.sizes.keys() - self._trace.foreseen, stage))
        self._stages = dict(self._results)

    def stage(self, given: fx.Node | Operand) -> int:
        if not isinstance(given, fx.Node):
            return max(self.stage(term.source) for term in terms_in(given))
        if given not in self._stages:
            if isinstance(value := value_of(given), _SYMBOLIC):
                found = [self._symbols.get(str(s), 0) for s in value.node.expr.free_symbols]
            else:
                is_hidden = self._terms[given].is_hidden
                found = [] if is_hidden else [*map(self.stage, given.all_input_nodes)]
            self._stages[given] = max(found, default=0)
        return self._stages[given]

    def value(self, given: Any, known: Mapping[fx.Node, str] = {}) -> str:
        """Of an argument of a node. `known` has the hidden tensors that it may need."""
        if isinstance(given, fx.Node):
            if given not in known and given not in self._names:
                self._names[given] = self._computed(given)
            return known.get(given) or self._names[given]
        if isinstance(given, list | tuple) and not isinstance(given, torch.Size):
            items = "".join(f"{self.value(each, known)}, " for each in given)
            return f"[{items}]" if isinstance(given, list) else f"({items})"
        if isinstance(given, dict):
            items = ", ".join(f"{self.value(k)}: {self.value(v, known)}" for k, v in given.items())
            return f"{{{items}}}"
        return self._source.constant(given)

    def arguments(self, node: fx.Node, known: Mapping[fx.Node, str] = {}) -> str:
        given = [self.value(each, known) for each in node.args]
        if is_in_place(node):  # What it overwrites may be needed later here than in the trace.
            given[0] += ".clone()"
        return ", ".join(
            [*given, *([f"**{self.value(node.kwargs, known)}"] if node.kwargs else [])]
        )

    def _computed(self, node: fx.Node) -> str:
        source, value = self._source, value_of(node)
        if isinstance(value, _SYMBOLIC):
            return f"({expression(value)})"
        if self._terms[node].is_hidden:  # Only its shape and its type are asked for.
            sizes = ", ".join(map(expression, value.shape))
            dtype = source.constant(value.dtype)
            return source.let(f"torch.empty([{sizes}], dtype={dtype}, device='cpu')")
        if node in self._forbidden:
            raise Mismatch("it does more with its keys and values than attend to them")
        if node in self._recalled:
            return source.let(self._recalled[node])
        if node.op == "placeholder":
            may_be_lazy = isinstance(value, Tensor) and value.is_floating_point()
            may_be_lazy &= node.target not in self._trace.kept and node not in self._results
            return source.let(f"computed({node.target})") if may_be_lazy else str(node.target)
        if node.op == "get_attr":
            return source.constant(operator.attrgetter(str(node.target))(self._trace.module))
        if operation(node) in _NEED_STRIDES:
            raise Mismatch(f"its {operation(node)} depends on a tensor's strides")
        target = _FOR_ANY_STRIDES.get(node.target, node.target)
        return source.let(f"{source.constant(target)}({self.arguments(node)})")

    def _mask(self, mask: Mask, *, is_alone: bool) -> str:
        given = self.operand(mask.term)
        if mask.kind == "added":
            return given
        if is_alone and mask.hidden_score == -torch.inf:
            return given if mask.kind == "seen" else f"~{given}"
        hidden = self._source.constant(mask.hidden_score)
        return f"{self._source.constant(_as_scores)}({given}, {mask.kind == 'seen'}, {hidden})"

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, Masks):
            is_alone = len(operand.parts) == 1
            return " + ".join(self._mask(mask, is_alone=is_alone) for mask in operand.parts)
        if isinstance(operand, Term):
            return self.value(operand.source)
        assert self._trace.rows is not None
        sizes = value_of(self._trace.rows).shape
        tokens, batch = (0, 1) if self._tokens_first else (1, 0)
        leading = [sizes[place] if place in operand.leading else 1 for place in (batch, tokens)]
        shape = [*map(expression, (*leading, operand.width))]
        is_shaped = shape == [*map(expression, value_of(operand.term.source).shape)]
        name = self.value(operand.term.source)
        return name if is_shaped else f"{name}.reshape({', '.join(shape)})"
