"""Describes a trace's graph of ATen operators as terms."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from onepass._patterns import FLOATS, Term, ordered
from onepass._patterns.terms import Mismatch, Size
from onepass.torch._tracing.trace import Trace

_UNARY = (
    "neg", "abs", "square", "sqrt", "rsqrt", "reciprocal", "exp", "tanh", "erf", "sigmoid", "silu",
    "relu", "isnan",
)  # fmt: skip
_RESHAPES = (
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze",
    "unsqueeze",
)  # fmt: skip
_COPIES = ("clone", "contiguous", "alias", "detach", "lift_fresh_copy", "lift_fresh")
_CASTS = ("to", "_to_copy", "type_as")
_SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split", "unbind")
_HARMLESS = ("_assert_tensor_metadata", "_set_grad_enabled", "_exit_autocast")
_LIKE = ("new_zeros", "new_ones", "zeros_like", "ones_like")
"""They need only the shape and the type of their argument."""


class Layer(NamedTuple):
    """The placeholders of a linear layer."""

    weight: fx.Node
    bias: fx.Node | None
    shape: tuple[int, ...]
    is_transposed: bool


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def _number(value: Any) -> Any:
    """A size or a scalar as a Python number if it is known, and else as it is."""
    value = value_of(value) if isinstance(value, fx.Node) else value
    if isinstance(value, torch.SymInt | torch.SymFloat) and value.node.expr.is_number:
        return (int if isinstance(value, torch.SymInt) else float)(value.node.expr)
    return value


def _size(size: Any) -> Size:
    return size if isinstance(size := _number(size), int) else str(size.node.expr)


def operation(node: fx.Node) -> str:
    """The name of a node's operator, as that of its form that is not in place."""
    name = getattr(node.target, "_opname", None) or getattr(node.target, "__name__", node.op)
    return str(name).removesuffix("_")


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _arguments(node: Any) -> dict[str, Any]:
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


def _check_effects(trace: Trace, nodes: Sequence[fx.Node]) -> None:
    """That each operator only computes its result: what it overwrites is never seen again."""
    places = {node: place for place, node in enumerate(nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        name, first = operation(node), next(iter(node.all_input_nodes), None)
        aliases[node] = [node]
        if not isinstance(node.target, OpOverload):
            is_idle = name in _HARMLESS or (name == "_enter_autocast" and not node.args[2])
            is_known = node.op != "call_function" or node in trace.updates or is_idle
            if not (is_known or "val" in node.meta):
                raise Mismatch(f"it calls {name}")
            is_alias = node.target is operator.getitem
        else:
            schema = node.target._schema
            if node.target.namespace != "aten" or not (schema.returns or name in _HARMLESS):
                raise Mismatch(f"it calls {node.target}")
            if torch.Tag.nondeterministic_seeded in node.target.tags and not _is_idle(node):
                raise Mismatch(f"its {node.target} draws random numbers")
            is_alias = name in (*_CASTS, "dropout") or any(r.alias_info for r in schema.returns)
        if is_in_place(node) and first is not None:
            is_seen = any(
                alias.op != "call_function"
                or alias in trace.results
                or any(
                    places.get(user, 0) > places[node]
                    and user.target is not torch.ops.aten.sym_size.int
                    for user in alias.users
                )
                or not trace.updates.keys().isdisjoint(alias.users)
                for alias in aliases[first]
            )
            if name != "detach" and (is_seen or "out" in node.kwargs or name == "copy"):
                raise Mismatch(f"its {node.target} overwrites a tensor that is used elsewhere")
        if is_alias and first is not None:
            aliases[node] = aliases[first]
            aliases[node].append(node)


def _is_idle(node: fx.Node) -> bool:
    """For an operator that may draw random numbers."""
    given = _arguments(node)
    return given.get("train") is False or 0 in (given.get("p"), given.get("dropout_p"))


class _Reader:
    """A method with an operator's name gives its term, or None if it is not understood."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.terms: list[Term] = []
        self.by_node: dict[fx.Node, Term] = {}
        self.node: Any = None

    def new(self, op: str, args: Sequence[Any], shape: Any = None, **attrs: Any) -> Term:
        """With `shape` it is a step on the way to the present node's value."""
        terms, value = [self.term(each) for each in args], value_of(self.node)
        term = Term(op, terms, attrs, shape, source=self.node if shape is None else None)
        is_tensor = isinstance(value, Tensor)
        if is_tensor:
            term.shape = shape or tuple(map(_size, value.shape))
            term.dtype = str(value.dtype).removeprefix("torch.")
        is_data = is_tensor or isinstance(value, list | tuple)
        term.is_hidden = self.node is self.trace.rows or (
            is_data and any(t.is_hidden for t in terms)
        )
        self.terms.append(term)
        return term

    def term(self, given: Any) -> Term:
        if isinstance(given, Term):
            return given
        if isinstance(number := _number(given), int | float):
            self.terms.append(Term(number=float(number), shape=()))
            return self.terms[-1]
        return self.by_node[given]

    def read(self, node: fx.Node) -> None:
        self.node, name, found = node, operation(node), None
        if node.op == "get_attr":
            found = self.new("", [])
            constant = getattr(self.trace.module, str(node.target))
            found.number = float(constant) if constant.dim() == 0 else None
        elif node.target is operator.getitem:
            found = self.item(*node.args)
        elif isinstance(node.target, OpOverload) and isinstance(value_of(node), Tensor):
            found = self.described(name, _arguments(node))
            if found is None and name in _LIKE:
                found = self.new("", [])
        self.by_node[node] = found or self.new(
            "", [] if node in self.trace.updates else node.all_input_nodes
        )

    def described(self, name: str, given: dict[str, Any]) -> Term | None:
        x = next(iter(given.values()), None)
        if name in _COPIES or (name == "dropout" and _is_idle(self.node)):
            return self.term(x)
        if name in _CASTS:
            return self.cast(self.term(x))
        if name in _UNARY:
            return self.new(name, [x])
        if name in _RESHAPES and "dtype" not in given:
            return self.new("reshape", [x])
        if name in ("add", "sub", "mul", "div", "pow"):
            is_plain = given.get("alpha", 1) == 1 and given.get("rounding_mode") is None
            return (
                self.new(name, [x, given.get("other", given.get("exponent"))]) if is_plain else None
            )
        if name in ("full", "scalar_tensor") and value_of(self.node).dim() == 0:
            return self.constant(given.get("fill_value", x))
        method = getattr(self, f"aten_{name}", None)
        return method(*given.values()) if method else None

    def constant(self, given: Any) -> Term | None:
        dtype, term = value_of(self.node).dtype, self.new("", [])
        if isinstance(number := _number(given), int | float) and dtype.is_floating_point:
            term.number = float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))
        return term

    def cast(self, x: Term) -> Term | None:
        value, rows = value_of(self.node), self.by_node[self.trace.rows]  # type: ignore[index]
        if value.device.type != "cpu":
            return None
        if (dtype := str(value.dtype).removeprefix("torch.")) == x.dtype:
            return x
        if x.number is not None:
            return self.constant(x.number)
        # Rounding to a type that the rows do not have is an operation of its own.
        return self.new("cast", [x]) if dtype in ("float32", rows.dtype) else None

    def rank(self, x: Any) -> int:
        return len(self.term(x).shape or ())

    def is_last(self, x: Any, dim: Any) -> bool:
        return (dim if isinstance(dim, list | tuple) else [dim]) in ([-1], [self.rank(x) - 1])

    def aten_gelu(self, x: Any, approximate: str) -> Term:
        return self.new("gelu_tanh" if approximate == "tanh" else "gelu", [x])

    def aten_clamp(self, x: Any, low: Any, high: Any = None) -> Term | None:
        low, high = (-math.inf if low is None else low), (math.inf if high is None else high)
        is_constant = all(isinstance(bound, int | float) for bound in (low, high))
        return self.new("clamp", [x], low=low, high=high) if is_constant else None

    aten_clamp_min = aten_clamp

    def aten_mean(self, x: Any, dim: Any, keepdim: bool = False, dtype: Any = None) -> Term | None:
        op = operation(self.node)
        return None if dtype else self.new(op, [x], last=self.is_last(x, dim), keepdims=keepdim)

    aten_amax = aten_mean

    def norm(self, op: str, x: Any, weight: Any, bias: Any, **attrs: Any) -> Term | None:
        gamma, beta = (None if each is None else self.term(each) for each in (weight, bias))
        if not isinstance(attrs["epsilon"], float):
            return None
        return self.new(op, [x, *filter(None, (gamma, beta))], gamma=gamma, beta=beta, **attrs)

    def aten_layer_norm(
        self, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, *_: Any
    ) -> Term | None:
        return self.norm("layer_norm", x, weight, bias, epsilon=eps, last=len(shape) == 1)

    def aten_rms_norm(self, x: Any, shape: Any, weight: Any, eps: Any) -> Term | None:
        epsilon = torch.finfo(torch.float32).eps if eps is None else eps
        return self.norm("rms_norm", x, weight, None, epsilon=epsilon, last=len(shape) == 1)

    def aten_group_norm(
        self, x: Any, groups: Any, weight: Any, bias: Any, eps: Any, *_: Any
    ) -> Term | None:
        return self.norm("group_norm", x, weight, bias, epsilon=eps, num_groups=groups)

    def aten_linear(self, x: Any, weight: fx.Node, bias: fx.Node | None) -> Term | None:
        shape = tuple(map(_number, value_of(weight).shape))
        if is_transposed := operation(weight) == "t":
            weight = weight.all_input_nodes[0]
        is_held = all(each is None or each.target in self.trace.kept for each in (weight, bias))
        if not (is_held and len(shape) == 2 and self.term(x).is_hidden):
            return None
        return self.new("linear", [x], layer=Layer(weight, bias, shape, is_transposed))

    def aten_expand(self, x: Any, *_: Any) -> Term:
        return self.new("expand", [x])

    aten_expand_as = aten_broadcast_to = aten_expand

    def aten_permute(self, x: Any, dims: Sequence[int]) -> Term:
        return self.new("transpose", [x], perm=tuple(dim % self.rank(x) for dim in dims))

    def aten_transpose(self, x: Any, first: int, second: int) -> Term:
        dims = list(range(self.rank(x)))
        dims[first], dims[second] = dims[second], dims[first]
        return self.aten_permute(x, dims)

    aten_swapaxes = aten_swapdims = aten_transpose

    def aten_t(self, x: Any) -> Term | None:
        return self.aten_permute(x, (1, 0)) if self.rank(x) == 2 else None

    aten_numpy_T = aten_t

    def aten_mT(self, x: Any) -> Term:
        return self.aten_transpose(x, -2, -1)

    def aten_slice(self, x: Any, dim: int, *bounds: Any) -> Term | None:
        start, stop, step = map(_number, bounds)
        old, new = self.term(x).shape or (), tuple(map(_size, value_of(self.node).shape))
        if old == new:
            return self.term(x)
        if not all(isinstance(each, int | None) for each in (start, stop, step, old[dim])):
            return None
        part, half = slice(start, stop, step), int(old[dim] or 0) / 2
        if self.is_last(x, dim) and part.indices(int(2 * half)) in (
            (0, half, 1),
            (half, 2 * half, 1),
        ):
            return self.new("half", [x], second=part.indices(int(2 * half))[0] > 0)
        return self.new("slice", [x], axis=dim % len(old), part=part)

    def aten_narrow(self, x: Any, dim: int, start: Any, length: Any) -> Term | None:
        is_constant = isinstance(start, int) and isinstance(length, int) and start >= 0
        return self.aten_slice(x, dim, start, start + length, 1) if is_constant else None

    def aten_select(self, x: Any, dim: int, index: Any) -> Term | None:
        shape = list(self.term(x).shape or ())
        if not (self.term(x).is_hidden and isinstance(index, int)):
            return None
        shape[dim], part = 1, slice(index, index + 1 or None)
        return self.new(
            "reshape", [self.new("slice", [x], tuple(shape), axis=dim % len(shape), part=part)]
        )

    def item(self, parts: Any, index: Any) -> Term | None:
        if not isinstance(parts, fx.Node) or (name := operation(parts)) not in _SPLITS:
            return None
        given = _arguments(parts)
        x, dim = given["self"], given["dim"]
        if name == "unbind":
            return self.aten_select(x, dim, index)
        sizes = [_number(part.shape[dim]) for part in value_of(parts)]
        is_whole = (
            all(isinstance(size, int) for size in sizes)
            and sum(sizes) == (self.term(x).shape or ())[dim]
        )
        return self.aten_narrow(x, dim, sum(sizes[:index]), sizes[index]) if is_whole else None

    def aten_cat(self, parts: Sequence[Any], dim: int) -> Term:
        filled = [part for part in parts if 0 not in (self.term(part).shape or ())] or parts
        return self.new("concat", filled, axis=dim % value_of(self.node).dim())

    aten_concat = aten_concatenate = aten_cat

    def aten_stack(self, parts: Sequence[Any], dim: int) -> Term | None:
        shape = list(map(_size, value_of(self.node).shape))
        shape[dim] = 1
        if not all(self.term(part).is_hidden for part in parts):
            return None
        return self.aten_cat([self.new("reshape", [part], tuple(shape)) for part in parts], dim)

    def aten_matmul(self, a: Any, b: Any) -> Term | None:
        return self.new("matmul", [a, b]) if min(self.rank(a), self.rank(b)) > 1 else None

    aten_bmm = aten_matmul

    def aten_softmax(self, x: Any, dim: int, _dtype: Any) -> Term | None:
        is_float = str(value_of(self.node).dtype).removeprefix("torch.") in FLOATS
        return self.new("softmax", [x]) if self.is_last(x, dim) and is_float else None

    def aten_where(self, *given: Any) -> Term | None:
        return self.new("where", given) if len(given) == 3 else None

    def aten_masked_fill(self, x: Any, mask: Any, fill: Any) -> Term:
        return self.new("where", [mask, fill, x])

    def aten_scaled_dot_product_attention(self, *given: Any) -> Term | None:
        q, k, v, mask, _dropout, causal, scale, _grouped, *unknown = given
        if unknown or not isinstance(scale, float | None) or not isinstance(causal, bool):
            return None
        args = [q, k, v, *([] if mask is None else [mask])]
        return self.new("attention", args, scale=scale, causal=causal, softcap=0.0)


def terms_of(trace: Trace) -> tuple[list[Term], dict[fx.Node, Term]]:
    """Those that its results and updates need, and each node's. Raises Mismatch for an effect."""
    if trace.module is None or trace.failure:
        raise Mismatch(trace.failure)
    nodes = [
        n for n in trace.module.graph.nodes if n.op != "output" and n.target is not torch._assert
    ]
    _check_effects(trace, nodes)
    reader = _Reader(trace)
    for node in nodes:
        reader.read(node)
    for node in (*trace.results, *(n for update in trace.updates for n in update.all_input_nodes)):
        if isinstance(node, fx.Node):
            reader.by_node[node].is_output = True
    return ordered(reader.terms), reader.by_node
