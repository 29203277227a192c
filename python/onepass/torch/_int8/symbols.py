"""The values that a traced `forward` computes with, and the graph that they record."""

import dis
import functools
import operator
import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onepass._patterns import activations
from onepass.torch._int8.stand_in import StandIn
from onepass.torch._modules.probe import probing
from onepass.torch._modules.shadows import SCALARS, Sealed, Unfollowable, refuse

_ARITHMETIC = {
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), operator.add),
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__), operator.mul),
}
_ACTIVATIONS = {
    *(functional.gelu, functional.silu, functional.relu),
    *(torch.relu, Tensor.relu, torch.sigmoid, Tensor.sigmoid),
}
_PURE = {torch.clamp, Tensor.clamp, torch.tanh, Tensor.tanh}


@dataclass(eq=False)
class Node:
    """`target(*args)`, where the last arguments are the keywords `names`."""

    op: str
    """One of "input", "linear", "norm", "activation", "call", and "pure" for all else."""
    target: Any
    args: tuple[Any, ...] = ()
    """Nodes and constants."""
    names: tuple[str, ...] = ()
    activation: str | None = None
    is_tensor: bool = True
    """False for what is, or may be, anything else."""
    dtype: torch.dtype | None = None


def as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def halves(x: Tensor) -> Any:
    return x.chunk(2, -1)


class Graph(TorchFunctionMode):
    """As a mode it stops any use of PyTorch that it cannot record."""

    def __init__(self, dtype: torch.dtype, nones: Container[int] = ()) -> None:
        """`dtype` is that of the children's results. The nodes at `nones` give None."""
        super().__init__()
        self.dtype, self._nones = dtype, nones
        self.nodes: list[Node] = []

    def symbol(self, node: Node) -> Any:
        self.nodes.append(node)
        if len(self.nodes) - 1 in self._nones:
            return None
        with torch._C.DisableTorchFunction():
            symbol = Tensor._make_subclass(_Tensor, _NOTHING) if node.is_tensor else _Anything()
        vars(symbol).update(graph=self, node=node)
        return symbol

    def operand(self, value: Any) -> Any:
        if type(value) in (_Tensor, _Anything):
            return vars(value)["node"]
        if type(value) is tuple:
            return self.operand(self.record("pure", as_tuple, value, is_tensor=False))
        parts = (value.start, value.stop, value.step) if type(value) is slice else (value,)
        if not all(type(part) in SCALARS for part in parts):
            raise Unfollowable
        return value

    def record(self, op: str, target: Any, args: Any, kwargs: Any = None, **facts: Any) -> Any:
        operands = tuple(map(self.operand, (*args, *(kwargs or {}).values())))
        types = [each.dtype for each in operands if isinstance(each, Node) and each.dtype]
        with torch._C.DisableTorchFunction():
            dtype = functools.reduce(torch.promote_types, types) if types else self.dtype
        if facts.get("is_tensor", True) and dtype.is_floating_point:
            facts["dtype"] = dtype
        return self.symbol(Node(op, target, operands, tuple(kwargs or ()), **facts))

    def arithmetic(self, function: Any, a: Any, b: Any) -> Any:
        return self.record("pure", function, (a, b), is_tensor=_Tensor in (type(a), type(b)))

    def item(self, value: Any, index: Any) -> Any:
        return self.record("pure", operator.getitem, (value, index), is_tensor=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return (
                args[0].dtype
                if type(args[0]) is StandIn
                else self.operand(args[0]).dtype or refuse()
            )
        if func is functional.dropout and not (kwargs["training"] and kwargs["p"]):
            return args[0]
        if func in _ARITHMETIC and not kwargs:
            return self.arithmetic(_ARITHMETIC[func], *args)
        if func in _PURE and "out" not in kwargs:
            return self.record("pure", func, args, kwargs)
        if func in _ACTIVATIONS and len(args) == 1 and "out" not in kwargs:
            with probing():
                points = torch.tensor(activations.POINTS, device="cpu")
                name = activations.name_of(func(points, **kwargs).numpy())
            return self.record("activation", func, args, kwargs, activation=name)
        if func in (torch.chunk, Tensor.chunk) and (*args[1:], *kwargs.values()) == (2, -1):
            both = self.record("pure", halves, args[:1], is_tensor=False)
            return tuple(self.record("pure", operator.getitem, (both, half)) for half in (0, 1))
        raise Unfollowable


class _Symbol:
    graph: Graph

    def __add__(self, other: Any) -> Any:
        return self.graph.arithmetic(operator.add, self, other)

    def __radd__(self, other: Any) -> Any:
        return self.graph.arithmetic(operator.add, other, self)

    def __mul__(self, other: Any) -> Any:
        return self.graph.arithmetic(operator.mul, self, other)

    def __rmul__(self, other: Any) -> Any:
        return self.graph.arithmetic(operator.mul, other, self)

    __iadd__ = __imul__ = __setattr__ = refuse


class _Tensor(_Symbol, Tensor):
    pass


class _Anything(_Symbol, Sealed):
    """What a child returns, or an argument that is no tensor."""

    def __getitem__(self, index: Any) -> Any:
        return self.graph.item(self, index)

    def __iter__(self) -> Iterator[Any]:
        """Only unpacking tells how many items there are."""
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            raise Unfollowable
        return iter([self[index] for index in range(count)])

    __torch_function__ = classmethod(refuse)


_NOTHING = torch.empty(0, device="cpu")
