"""Describes a graph from torch.compile as terms."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from onepass._patterns import Term, ordered

_UNARY = (
    "neg", "abs", "square", "sqrt", "rsqrt", "reciprocal", "exp", "tanh", "erf", "sigmoid", "round",
)  # fmt: skip
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "char")
# The parameters that are understood. A call that passes any other is left alone.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_UNARY, ("input",)),
    **dict.fromkeys(("add", "iadd", "sub", "mul", "div", "truediv", "pow"), ("input", "other")),
    **dict.fromkeys(("silu", "relu"), ("input", "inplace")),
    **dict.fromkeys(("mean", "amax", "max"), ("input", "dim", "keepdim")),
    **dict.fromkeys(("clamp", "clip"), ("input", "min", "max")),
    **dict.fromkeys(("squeeze", "unsqueeze"), ("input", "dim")),
    **dict.fromkeys(("chunk", "split"), ("input", "sections", "dim")),
    "gelu": ("input", "approximate"),
    "clamp_min": ("input", "min"),
    "getitem": ("input", "index"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
    "group_norm": ("input", "num_groups", "weight", "bias", "eps"),
}
_FUNCTIONS = {
    getattr(namespace, name): name
    for name in _PARAMETERS
    for namespace in (torch, functional, operator)
    if hasattr(namespace, name)
}
_PRODUCTS = (functional.linear, functional.conv2d, torch.matmul, operator.matmul)


def example(node: Any) -> Any:
    """The fake tensor that stands for a node's value."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _call(node: Any) -> tuple[str, dict[str, Any]]:
    """A node's name and its arguments by name, or nothing if it is not understood."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return "", {}
    name = str(node.target) if node.op == "call_method" else _FUNCTIONS.get(node.target, "")
    if name in _CASTS:
        return name, {"input": node.args[0]}
    known = _PARAMETERS.get(name, ())
    given = dict(zip(known, node.args, strict=False)) | dict(node.kwargs)
    is_known = len(node.args) <= len(known) and given.keys() <= {*known} and "input" in given
    return (name, given) if is_known else ("", {})


def write_out_of_place(graph: fx.Graph) -> None:
    """Undoes `+=` and `inplace=True` on a new tensor that nothing else sees."""
    for node in graph.nodes:
        name, given = _call(node)
        x = given.get("input")
        if not isinstance(x, fx.Node) or list(x.users) != [node]:
            continue
        if x.target not in _PRODUCTS and _call(x)[0] != "group_norm":
            continue
        other = example(given.get("other"))
        is_alike = not isinstance(other, torch.Tensor) or other.dtype == example(x).dtype
        if given.get("inplace"):
            node.args, node.kwargs = (x,), {}
        elif name == "iadd" and is_alike and example(x).is_contiguous():
            node.target = operator.add


def _is_last(dim: Any, rank: int) -> bool:
    axes = list(dim) if isinstance(dim, tuple | list) else [dim]
    return len(axes) == 1 and isinstance(axes[0], int) and axes[0] in (-1, rank - 1)


def _indexed(given: dict[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    """The op, the source and the attributes of `input[index]`."""
    index, (name, outer) = given["index"], _call(given["input"])
    x = example(outer.get("input"))
    if name == "max" and index == 0 and "dim" in outer:
        keepdims = bool(outer.get("keepdim"))
        return (
            "amax",
            outer["input"],
            {"last": _is_last(outer["dim"], x.dim()), "keepdims": keepdims},
        )
    if (
        name in ("chunk", "split")
        and isinstance(index, int)
        and _is_last(outer.get("dim", 0), x.dim())
    ):
        parts = example(given["input"])
        if len(parts) == 2 and str(parts[0].shape) == str(parts[1].shape):
            return "half", outer["input"], {"second": index % 2 == 1}
    x = example(given["input"])
    if not isinstance(x, torch.Tensor) or not isinstance(index, tuple) or not index:
        return "", None, {}
    *front, last = index
    rest = x.dim() - (last is not None)
    if front == [Ellipsis] or front == [slice(None)] * rest:
        if last is None:
            return "unsqueeze", given["input"], {}
        if isinstance(last, slice) and x.dim():
            width, bounds = x.shape[-1], (last.start, last.stop, last.step)
            is_static = all(isinstance(size, int | None) for size in (width, *bounds))
            halves = ((0, width / 2, 1), (width / 2, width, 1)) if is_static else ()
            if halves and (found := last.indices(width)) in halves:
                return "half", given["input"], {"second": found[0] > 0}
    return "", None, {}


def _describe(node: fx.Node, value: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """The op, the arguments and the attributes. An empty op stands for an opaque node."""
    name, given = _call(node)
    if name == "getitem":
        op, source, attrs = _indexed(given)
        return op, [source], attrs
    x = given.get("input")
    rank = example(x).dim() if isinstance(example(x), torch.Tensor) else 0
    if name == "iadd" or given.get("inplace"):
        return "", [], {}
    if name in _CASTS and rank and example(x).device == value.device:
        return "cast", [x], {}
    if name in (*_UNARY, "silu", "relu"):
        return name, [x], {}
    if name == "gelu":
        return "gelu_tanh" if given.get("approximate") == "tanh" else "gelu", [x], {}
    if "other" in given:
        return name.removeprefix("true"), [x, given["other"]], {}
    if name in ("mean", "amax") and "dim" in given:
        return (
            name,
            [x],
            {"last": _is_last(given["dim"], rank), "keepdims": bool(given.get("keepdim"))},
        )
    if name in ("squeeze", "unsqueeze") and _is_last(given.get("dim"), max(rank, value.dim())):
        return name, [x], {}
    if name in ("clamp", "clip", "clamp_min"):
        low, high = given.get("min"), given.get("max")
        attrs = {
            "low": -math.inf if low is None else low,
            "high": math.inf if high is None else high,
        }
        return "clamp" * all(isinstance(b, int | float) for b in attrs.values()), [x], attrs
    if name.endswith("_norm"):
        return _describe_norm(name, given)
    return "", [], {}


def _describe_norm(name: str, given: dict[str, Any]) -> tuple[str, list[Any], dict[str, Any]]:
    default = torch.finfo(torch.float32).eps if name == "rms_norm" else 1e-5
    epsilon = default if given.get("eps") is None else given["eps"]
    attrs = {"epsilon": epsilon, "gamma": given.get("weight"), "beta": given.get("bias")}
    if name == "group_norm":
        attrs["num_groups"] = given["num_groups"]
        is_known = isinstance(given["num_groups"], int)
    else:
        is_known = isinstance(given["normalized_shape"], tuple | list)
        attrs["last"] = is_known and len(given["normalized_shape"]) == 1
    arguments = [given["input"], *filter(None, (attrs["gamma"], attrs["beta"]))]
    return name * (is_known and isinstance(epsilon, float)), arguments, attrs


def _terms(graph: fx.Graph) -> Iterator[Term]:
    terms: dict[fx.Node, Term] = {}
    for node in graph.nodes:
        value = example(node)
        is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
        op, arguments, attrs = _describe(node, value) if is_tensor else ("", [], {})
        if not op or not all(isinstance(a, fx.Node | int | float) for a in arguments):
            op, arguments, attrs = "", node.all_input_nodes, {}
        args = [terms[a] if isinstance(a, fx.Node) else Term(number=float(a)) for a in arguments]
        yield from (term for term in args if term.source is None)
        attrs = {key: terms[v] if isinstance(v, fx.Node) else v for key, v in attrs.items()}
        # A node that nothing uses is there for its effect.
        is_root = not node.users and node.op != "placeholder" and _call(node)[0] != "getitem"
        terms[node] = term = Term(op, args, attrs, source=node, is_output=is_root)
        if is_tensor:
            term.shape = tuple(int(s) if s.isdecimal() else s for s in map(str, value.shape))
            term.dtype = str(value.dtype).removeprefix("torch.")
        yield term


def terms_of(graph: fx.Graph) -> list[Term]:
    return ordered(_terms(graph))
