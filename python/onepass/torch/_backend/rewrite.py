"""Fuses what crosses module borders in a graph from torch.compile."""

import logging
import math
import operator
from typing import Any

import torch
from torch import fx

from onepass._patterns import Fusion, Term, find
from onepass._table import OPERATORS
from onepass.torch._backend.graph import example, terms_of, write_out_of_place
from onepass.torch._ops.operators import can_learn, variants

_log = logging.getLogger("onepass.torch")

FEWEST_ELEMENTS = {
    "add_layer_norm": 1 << 20,
    "add_rms_norm": 1 << 20,
    "add_rms_norm_dynamic_quant": 1 << 18,
    "group_norm": 1 << 16,
    "gated_activation": 1 << 17,
}
"""Below these, calling an operator costs more than its kernel saves on inductor's."""

_IN_PLACE = {
    operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow,
    operator.ifloordiv, operator.imod, operator.imatmul, operator.iand, operator.ior, operator.ixor,
}  # fmt: skip


def _may_write(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return False
    name = str(getattr(node.target, "__name__", node.target)).split(".")[0]
    schema = getattr(node.target, "_schema", None)
    return bool(
        node.target in _IN_PLACE
        or name.endswith("_")
        or node.kwargs.get("inplace")
        or "out" in node.kwargs
        or (schema is not None and schema.is_mutable)
        or isinstance(node.target, torch._ops.HigherOrderOperator | torch._ops.OpOverloadPacket)
        or not node.users
        # An activation or a dropout with `inplace` by position.
        or (node.args[-1:] == (True,) and example(node) is example(node.args[0]))
    )


def _hint(size: Any) -> int:
    """A size in the call being compiled, without a guard on it."""
    return size if isinstance(size, int) else size.node.hint or 0


def _place(fusion: Fusion) -> fx.Node:
    """The node that the operator goes before: as late as its results allow."""
    first: Term = min(fusion.results, key=lambda term: term.index)
    node: fx.Node = first.source
    return node


def _veto(fusion: Fusion) -> str:
    inputs = {name: example(term.source) for name, term in fusion.inputs.items() if term}
    results = [example(term.source) for term in fusion.results]
    x = next(iter(inputs.values()))
    is_lone = fusion.operator == "group_norm" and fusion.options["activation"] is None
    if fusion.operator not in FEWEST_ELEMENTS or is_lone:
        return "inductor does a lone norm well"
    if not all(t.is_cpu and t.dim() <= 8 for t in inputs.values()):
        return "it is not on the CPU"
    if any(type(t).__name__ != "FakeTensor" for t in inputs.values()):
        return "it has a tensor subclass"
    if any(t.requires_grad for t in results) and not can_learn(fusion.operator):
        return "it has no gradient"
    fewest = FEWEST_ELEMENTS[fusion.operator]
    if fusion.operator == "gated_activation" and "gelu" not in fusion.options["activation"]:
        fewest *= 16  # Inductor's loop for the cheaper activations is nearly as fast.
    if math.prod(map(_hint, example(fusion.core.source).shape)) < fewest:
        return "it is too small to repay a call"
    if any(str(inputs[name].shape) != str(x.shape) for name in ("x2", "up") if name in inputs):
        return "its operands broadcast"
    if fusion.operator == "group_norm":
        if any(t.dim() > 1 for t in list(inputs.values())[1:]):
            return "its parameters broadcast"
        both = x, results[0]
        if not any(all(t.movedim(1, axis).is_contiguous() for t in both) for axis in (1, -1)):
            return "its result would have other strides"
    elif not all(t.is_contiguous() for t in results):
        return "its result would have other strides"
    return _veto_order(fusion)


def _veto_order(fusion: Fusion) -> str:
    if not all(term.source < _place(fusion) for term in fusion.operands):
        return "an input comes after its first result"
    nodes = [term.source for term in fusion.between() if term.source is not None]
    node, last = nodes[0], nodes[-1]
    while (node := node.next) < last:
        if _may_write(node) and node.target != operator.getitem:
            return "a tensor is changed in place on the way"
    return ""


def _rewrite(graph: fx.Graph, fusion: Fusion, current: dict[fx.Node, fx.Node]) -> None:
    """`current` maps the nodes that earlier fusions replaced."""
    given: dict[str, Any] = dict(fusion.options)
    given |= {k: t and current.get(t.source, t.source) for k, t in fusion.inputs.items()}
    names = {name.split()[0] for name in fusion.results.values()}
    # The variant with the fewest outputs that has all those in use.
    table_entry = OPERATORS[fusion.operator]
    enough = [v for v in variants(table_entry) if names <= {output.name for output in v.outputs}]
    learns = any(example(term.source).requires_grad for term in fusion.results)
    # The backward pass of group_norm takes the statistics.
    choose = max if learns and fusion.operator == "group_norm" else min
    variant = choose(enough, key=lambda each: len(each.outputs))
    order = [output.name for output in variant.outputs]
    if "dtype" in given:
        given["dtype"] = getattr(torch, given["dtype"])
    with graph.inserting_before(_place(fusion)):
        if fusion.operator == "add_rms_norm_dynamic_quant":
            given["output_mask"] = [name in names for name in order[:4]]
            if given["gamma"] is None:
                width = fusion.operands[0].width
                given["gamma"] = graph.call_function(torch.ones, (width,), {"device": "cpu"})
        registered = getattr(
            torch.ops.onepass if learns else torch.ops._onepass_lean, variant.name
        ).default
        arguments = [given.get(a.name, a.default_value) for a in registered._schema.arguments]
        call = graph.call_function(registered, tuple(arguments))
        for term, name in fusion.results.items():
            new = call
            if len(order) > 1:
                new = graph.call_function(operator.getitem, (call, order.index(name.split()[0])))
            if name.endswith("keepdims"):
                new = graph.call_method("unsqueeze", (new, -1))
            if name.startswith("scale") and term.dtype != "float32":
                new = graph.call_method("to", (new, getattr(torch, term.dtype)))
            term.source.replace_all_uses_with(new)
            current[term.source] = new


def fuse_graph(module: fx.GraphModule) -> list[str]:
    """Rewrites a graph in place, and returns the operators that it put in."""
    write_out_of_place(module.graph)
    fusions, misses = find(terms_of(module.graph), _veto)
    for fusion, reason in misses:
        _log.info("left %s at %s: %s", fusion.operator, fusion.core.source.name, reason)
    current: dict[fx.Node, fx.Node] = {}
    for fusion in fusions:
        _log.info("fused %s at %s", fusion.operator, fusion.core.source.name)
        _rewrite(module.graph, fusion, current)
    covered = {term.source for fusion in fusions for term in fusion.covered}
    for node in reversed(module.graph.nodes):
        if node in covered and not node.users:
            module.graph.erase_node(node)
    module.graph.lint()
    module.recompile()
    return [fusion.operator for fusion in fusions]
