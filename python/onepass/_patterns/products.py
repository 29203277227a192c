"""Linear layers, with the activation, the gate, the second layer and the residual after them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onepass._patterns.activations import activations
from onepass._patterns.terms import FLOATS, Term, bare, either

_LARGEST_GROUP = 4


@dataclass(eq=False)
class Product:
    """What one call computes from the same rows. Each layer is a term whose op is "linear".

    The layers are named "up", "gate" and "down" in an MLP, "1" to "4" in a group, and else "".
    """

    layers: dict[str, Term]
    results: list[Term]
    covered: set[Term] = field(default_factory=set)
    activation: str | None = None
    half: str | None = None
    """Which half of the first layer's outputs is the gate."""
    residual: Term | None = None

    @property
    def rows(self) -> Term:
        return next(iter(self.layers.values())).args[0]


def _activated(root: Term) -> Iterator[Product]:
    """The ways to read a term as activated, or gated, results of layers."""
    for activated, other in either(root, "mul"):
        for name, argument in activations(activated, loosely=True):
            gate, up = bare(argument), bare(other)
            if gate.op == up.op == "linear" and gate is not up and gate.args == up.args:
                if gate.attrs["layer"].shape == up.attrs["layer"].shape:
                    yield Product({"up": up, "gate": gate}, [root], activation=name)
            elif gate.op == up.op == "half" and gate.args == up.args and gate.attrs != up.attrs:
                half = "second" if gate.attrs["second"] else "first"
                if (whole := bare(gate.args[0])).op == "linear":
                    yield Product({"up": whole}, [root], activation=name, half=half)
    for name, argument in activations(root, loosely=True):
        if (up := bare(argument)).op == "linear":
            yield Product({"up": up}, [root], activation=name)


def _cover(product: Product, taken: set[Term]) -> bool:
    """Notes the terms from the layers to the result. Returns whether nothing else needs them."""
    firsts = [layer for name, layer in product.layers.items() if name != "down"]
    pending = list(product.results)
    while pending:
        if (term := pending.pop()) not in product.covered and term.number is None:
            product.covered.add(term)
            pending += [] if term in firsts else term.args
    inner = product.covered - {*product.results}
    is_private = all(not t.is_output and product.covered.issuperset(t.users) for t in inner)
    return is_private and taken.isdisjoint(product.covered)


def _add_residual(product: Product, taken: set[Term]) -> None:
    (result,) = product.results
    if result.is_output or len(result.users) != 1 or (total := result.users[0]).op != "add":
        return
    (other,) = (term for term in total.args if term is not result)
    fits = result.shape is not None and None not in result.shape and other.shape == result.shape
    if fits and total not in taken and other.dtype == result.dtype:
        product.results, product.residual = [total], other
        product.covered.add(total)
        taken.add(total)


def activated_products(terms: Sequence[Term], taken: set[Term]) -> list[Product]:
    """MLPs with their residuals, and layers with an activation. Adds their terms to `taken`."""
    products = []
    for root in reversed(terms):
        if root in taken or not root.op or root.dtype not in FLOATS:
            continue
        is_mlp = root.op == "linear"
        for product in _activated(root.args[0] if is_mlp else root):
            if is_mlp:
                product.layers, product.results = product.layers | {"down": root}, [root]
            elif "gate" in product.layers:
                continue
            if _cover(product, taken):
                taken |= product.covered
                products.append(product)
                if is_mlp:
                    _add_residual(product, taken)
                else:
                    product.layers = {"": product.layers["up"]}
                break
    return products[::-1]


def activated_layers(terms: Sequence[Term], layers: Sequence[Term]) -> dict[Term, Product]:
    """For layers of another kind: each alone, or with the activation that alone reads it."""
    found = {layer: Product({"": layer}, [layer], {layer}) for layer in layers}
    for root in (term for term in terms if layers and term.op and term.dtype in FLOATS):
        for name, x in activations(root, loosely=True):
            product = Product({"": x}, [root], activation=name)
            if x in found and x.dtype == root.dtype and _cover(product, set()):
                found[x] = product
    return found


def plain_products(terms: Sequence[Term], taken: set[Term]) -> list[Product]:
    """The remaining layers: in groups where they read the same rows, or else with a residual."""
    readers: dict[Term, list[Term]] = {}
    for term in terms:
        if term.op == "linear" and term not in taken:
            readers.setdefault(term.args[0], []).append(term)
    products = []
    for layers in readers.values():
        for first in range(0, len(layers), _LARGEST_GROUP):
            group = layers[first : first + _LARGEST_GROUP]
            names = [f"{k + 1}" for k in range(len(group))] if len(group) > 1 else [""]
            products.append(Product(dict(zip(names, group, strict=True)), group, {*group}))
            if len(group) == 1:
                _add_residual(products[-1], taken)
    return products
