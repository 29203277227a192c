"""The operators of the table, as `torch.ops.onepass` has them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass import _core
from onepass._table import OPERATORS, Operator, Output, Parameter
from onepass.torch._ops import autograd, formulas, gradients
from onepass.torch._ops.library import Function, inferred, register

_SCHEMA_TYPES = {
    "tensor": "Tensor", "bool": "bool", "int": "SymInt", "float": "float", "str": "str",
    "shape": "SymInt[]", "mask": "bool[]", "dtype": "ScalarType", "activation": "str",
    "quant_type": "str",
}  # fmt: skip


class Variant(NamedTuple):
    """A schema has fixed results, so a flag that leaves outputs out becomes two operators."""

    name: str
    operator: Operator
    flag: dict[str, bool]

    @property
    def parameters(self) -> list[Parameter]:
        return [each for each in self.operator.parameters if each.name not in self.flag]

    @property
    def outputs(self) -> list[Output]:
        return [each for each in self.operator.outputs if self.flag.get(each.switched_by, True)]

    def schema(self) -> str:
        parameters, arguments = self.parameters, []
        for index, each in enumerate(parameters):
            has_default = not any(later.required for later in parameters[index:])
            kind = _SCHEMA_TYPES[each.kind] + "?" * each.nullable
            arguments.append(f"{kind} {each.name}" + f"={each.default!r}" * has_default)
        return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(self.outputs))})"

    def kernel(self) -> Function:
        function, last = getattr(_core, self.operator.name), (None,) * self.operator.takes_out
        for place, each in enumerate(self.operator.parameters):
            if each.name in self.flag:
                return lambda *given: function(
                    *given[:place],
                    *self.flag.values(),
                    *given[place:],
                    *last,
                )
        return lambda *given: function(*given, *last)


def variants(operator: Operator) -> Iterator[Variant]:
    """The one with the flag's default comes first, and has the operator's own name."""
    switches = {output.switched_by for output in operator.outputs if operator.omits_outputs}
    flag = {each.name: each.default for each in operator.parameters if each.name in switches}
    yield Variant(operator.name, operator, flag)
    for name, default in flag.items():
        suffix = name.replace("return", "without" if default else "with")
        yield Variant(f"{operator.name}_{suffix}", operator, {name: not default})


def _fake_group_norm(fake: Function, x: Tensor, *rest: Any) -> Any:
    """A channels-last x gives a channels-last y."""
    results = fake(x, *rest)
    if x.dim() < 3 or x.stride(1) != 1 or x.shape[1] <= 1 or x.shape[2:].numel() <= 1:
        return results
    y = torch.empty_permuted(x.shape, (0, *range(2, x.dim()), 1), dtype=x.dtype, device=x.device)
    return (y, *results[1:]) if isinstance(results, tuple) else y


def _fake_dynamic_rnn(fake: Function, *arguments: Any) -> Any:
    """The number of units is not among the sizes of x."""
    units = arguments[2].shape[0]
    return tuple(y.new_empty(*y.shape[:2], units) if y.dim() == 3 else y for y in fake(*arguments))


def _fake_attention(fake: Function, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Nor is the head size of v."""
    return fake(q, k, v.new_empty(*v.shape[:-1], int(v.shape[-1])), *rest)


def _fake_real_tokens(fake: Function, mask: Tensor, wanted: Tensor | None) -> Any:
    """The result's axes are not the mask's first."""
    sizes = (1,) * 4 + tuple(mask.shape)
    shape = torch.broadcast_shapes((sizes[-4], sizes[-1]), () if wanted is None else wanted.shape)
    return fake(mask, wanted).new_empty(shape)


_OWN_FAKES: dict[str, Function] = {
    "group_norm": _fake_group_norm,
    "dynamic_rnn_v2": _fake_dynamic_rnn,
    "attention": _fake_attention,
    "real_tokens": _fake_real_tokens,
}


def _register(variant: Variant) -> Any:
    operator, kernel = variant.operator, variant.kernel()
    fake = inferred(kernel, fixed=range(-operator.resized_axes, 0))
    if operator.name in _OWN_FAKES:
        fake = partial(_OWN_FAKES[operator.name], fake)
    formula = getattr(formulas, operator.name, None)
    return register(
        variant.name,
        variant.schema(),
        kernel,
        formula,
        fake,
        getattr(gradients, operator.name, None),
    )


VARIANTS = {each.name: each for operator in OPERATORS.values() for each in variants(operator)}
REGISTERED = {name: _register(variant) for name, variant in VARIANTS.items()}
_EAGER = {
    name: (each.kernel(), autograd.Rule(getattr(formulas, base), getattr(gradients, base)))
    for name, each in VARIANTS.items()
    if hasattr(gradients, base := each.operator.name)
}


def can_learn(name: str) -> bool:
    return name in _EAGER


def learn(name: str, *arguments: Any) -> Any:
    """A registered operator, given all its arguments, for tensors that are `autograd.learning`."""
    if name == "group_norm":  # Its backward kernel takes the statistics.
        return learn("group_norm_with_stats", *arguments)[0]
    return autograd.Eager.apply(*arguments, _EAGER[name])
