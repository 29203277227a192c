"""An activation times another value, with the biases before them."""

import itertools
from collections.abc import Iterator

from onepass._patterns.activations import activations
from onepass._patterns.fusion import Fusion
from onepass._patterns.terms import Term, are_rows, bare, biased, either, operand, same


def _operands(gate: Term, up: Term) -> Iterator[tuple[dict[str, Term | None], str]]:
    """The inputs, and which half is the gate."""
    a, b = bare(gate), bare(up)
    if a.op == b.op == "half" and a.args[0] is b.args[0] and a.attrs != b.attrs:
        for x, bias in biased(a.args[0]):
            yield {"x": x, "bias": bias}, "second" if a.attrs["second"] else "first"
    for (x, bias), (other, up_bias) in itertools.product(biased(gate), biased(up)):
        yield {"x": x, "bias": bias, "up": other, "up_bias": up_bias}, "first"


def gate_fusions(root: Term) -> Iterator[Fusion]:
    for activated, up in either(root, "mul"):
        if not are_rows(activated, up):
            continue
        for name, gate in activations(activated):
            if same(gate, up):
                continue
            for inputs, half in _operands(gate, operand(up)):
                x = inputs["x"]
                # The result has x's type. A wider or narrower one ends at another root.
                if x is not None and x.dtype == root.dtype:
                    options = {"activation": name, "gate": half}
                    yield Fusion("gated_activation", inputs, options, {root: "y"}, bare(root))
