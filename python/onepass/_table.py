"""The table of operators, as src/schema/table.h declares and explains it."""

from typing import Any, Literal, NamedTuple

from onepass import _core

Kind = Literal[
    "tensor", "bool", "int", "float", "str", "shape", "mask", "dtype", "activation", "quant_type"
]
Role = Literal["broadcast", "same_shape", "per_row", "per_channel", "lengths", "weights", "keys"]


class Parameter(NamedTuple):
    """An input or an option."""

    name: str
    kind: Kind
    default: Any
    required: bool
    nullable: bool
    role: Role


class Output(NamedTuple):
    name: str
    switched_by: str
    mask_index: int | None
    follows: str

    def is_on(self, given: dict[str, Any]) -> bool:
        """For callers that cannot ask the core, as tracers cannot. `given` has every argument."""
        if not self.switched_by:
            return True
        switch = given[self.switched_by]
        if self.mask_index is None:
            return bool(switch)
        if switch:
            return bool(switch[self.mask_index])
        return not self.follows or given[self.follows] is not None


class Operator(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    outputs: tuple[Output, ...]
    independent: Literal["nothing", "samples", "rows"]
    resized_axes: int
    takes_out: bool
    omits_outputs: bool

    @property
    def inputs(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.kind == "tensor"]

    @property
    def options(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.kind != "tensor"]


OPERATORS = {
    name: Operator(name, tuple(map(Parameter._make, ins)), tuple(map(Output._make, outs)), *rest)
    for name, ins, outs, *rest in _core.operators
}

OUTPUTS: dict[str, list[str]] = dict(_core.layers) | {
    name: [output.name for output in operator.outputs] for name, operator in OPERATORS.items()
}
"""The outputs, in order, of each operator and of each layer with packed weights."""
