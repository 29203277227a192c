"""Leaves the layers that int8 would ruin in float, and finds the others' `smooth_scale`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from onepass import _suitability
from onepass._quantizers import smoothing_scale
from onepass._report import Entry, Report
from onepass._suitability import Floats, Survey
from onepass.torch._int8 import calibration, convolutions, experts, int4, self_calibration
from onepass.torch._int8.forms import Plan
from onepass.torch._int8.matrix import in_threads, page_out
from onepass.torch._modules import probe

Chosen = list[tuple[str, Any, str]]
"""Modules with their names and mixins."""


class Product(NamedTuple):
    """What a layer multiplies its input by."""

    weight: Tensor
    """`[N, K]`"""
    bias: Tensor | None
    is_recurrent: bool

    def survey(self) -> Survey:
        return _suitability.survey(self.weight, self.bias, is_recurrent=self.is_recurrent)

    def measure(self, rows: Floats, scale: Floats | None) -> _suitability.Measurement:
        some = _suitability.measured_outputs(len(self.weight))
        bias = None if self.bias is None else self.bias[some].float().numpy()
        return _suitability.measure(self.weight[some].float().numpy(), bias, rows, scale)


def _product(kind: str, floats: Mapping[str, Tensor]) -> Product | None:
    """`floats` are a module's parameters by name. On the meta device they tell nothing."""
    if kind == "int8_table" or any(tensor.is_meta for tensor in floats.values()):
        return None
    if kind == "int8_experts":
        return Product(floats[experts.UP].flatten(0, 1), None, is_recurrent=False)
    floats = {name.removeprefix("in_proj_"): tensor for name, tensor in floats.items()}
    for suffix in ("_ih_l0", "_ih", ""):
        if (weight := floats.get(f"weight{suffix}")) is not None:
            matrix = weight.t() if kind == "int8_conv1d" else weight.flatten(1)
            return Product(matrix, floats.get(f"bias{suffix}"), is_recurrent=bool(suffix))
    return None


def obstacle(kind: str, floats: Mapping[str, Tensor]) -> str:
    """Why a layer with these parameters must stay in float, if it must."""
    return product.survey().obstacle if (product := _product(kind, floats)) else ""


def scale_alone(kind: str, floats: Mapping[str, Tensor]) -> Tensor:
    """The `smooth_scale` of a table, or of a linear layer whose neighbours are not known."""
    if (product := _product(kind, floats)) is None:
        return torch.from_numpy(smoothing_scale(floats["weight"].shape[1]))
    return torch.from_numpy(_suitability.shared_scale([product.survey().sizes]))


def _own_product(module: nn.Module, kind: str) -> Product | None:
    return _product(kind, {n: p.detach() for n, p in module.named_parameters(recurse=False)})


def _without_data(chosen: Chosen, sizes: Mapping[nn.Module, Floats]) -> dict[nn.Module, Floats]:
    """Layers that read the same rows, as Q, K and V do, are neighbours in one module."""
    families: dict[tuple[str, int], list[nn.Module]] = {}
    for name, module, _ in chosen:
        if module in sizes:
            families.setdefault((name.rpartition(".")[0], len(sizes[module])), []).append(module)
    scales: dict[nn.Module, Floats] = {}
    for family in families.values():
        found = _suitability.neighbours_scales([sizes[module] for module in family])
        scales.update(zip(family, found, strict=True))
    return scales


def _with_data(
    observer: calibration.Observer, sizes: Mapping[nn.Module, Floats]
) -> dict[nn.Module, Floats]:
    scales: dict[nn.Module, Floats] = {}
    for layer in observer.seen:
        if layer in sizes and layer not in scales:
            group = [member for member in observer.groups[layer] if member in sizes]
            seen = [observer.seen[member] for member in group if member in observer.seen]
            scale = _suitability.calibrated_scale([sizes[member] for member in group], seen)
            scales.update(dict.fromkeys(group, scale))
    return scales


def _readers(
    observer: calibration.Observer, layers: Mapping[nn.Module, self_calibration.Layer]
) -> list[self_calibration.Readers]:
    found, taken = [], set[nn.Module]()
    for layer, seen in observer.seen.items():
        if layer in layers and layer not in taken:
            taken.update(group := [member for member in observer.groups[layer] if member in layers])
            found.append(self_calibration.Readers(seen, {m: layers[m].samples() for m in group}))
    return found


def screen(
    model: nn.Module,
    chosen: Chosen,
    samples: Iterable[object] | Literal[False] | None,
    report: Report,
    *,
    pages_out: bool,
    dtype: torch.dtype | None,
    in_int4: bool,
) -> tuple[Chosen, dict[nn.Module, Plan], dict[nn.Module, str]]:
    """Returns the layers that int8 suits, the plans of the linear ones, and remarks for the report.

    `dtype` is the model's, where its tables do not have that yet.
    """
    products = {m: found for _, m, kind in chosen if (found := _own_product(m, kind))}

    def survey(product: Product) -> Survey:
        found = product.survey()
        if pages_out:
            page_out(product.weight)
        return found

    # A thread has a whole layer resident.
    each = map if pages_out else in_threads
    with probe.probing():
        surveys = dict(zip(products, each(survey, [*products.values()]), strict=True))
    reasons = {module: found.obstacle for module, found in surveys.items() if found.obstacle}
    names = {m: name for name, m, _ in chosen if m in products and m not in reasons}
    sizes = {m: surveys[m].sizes for m in names if not products[m].is_recurrent}
    scales = _without_data(chosen, sizes)
    linear = [module for module in sizes if not isinstance(module, convolutions.KINDS)]
    layers = {m: self_calibration.Layer(products[m].weight, sizes[m], scales[m]) for m in linear}
    groups: list[self_calibration.Readers] = []
    if samples is None:
        groups = self_calibration.observe(model, layers, report.notes, dtype=dtype, in_int4=in_int4)
        scales |= {} if in_int4 else self_calibration.better_scales(groups, layers, report.notes)
    elif samples is not False:
        if any(weight.is_meta for _, module, _ in chosen for weight in module.parameters()):
            raise ValueError(
                "quantize: calibration needs real weights, not those of the meta device"
            )
        observer = calibration.observe(model, samples, names)
        scales |= _with_data(observer, sizes)
        for module, seen in observer.seen.items():
            error, reasons[module] = products[module].measure(seen.rows, scales.get(module))
            if not reasons[module]:
                report.errors[names[module]] = error
        groups = _readers(observer, layers) if in_int4 else []
        if unreached := [name for module, name in names.items() if module not in observer.seen]:
            report.notes.append(
                f"Calibration did not reach {len(unreached)} layers, such as {unreached[0]}. "
                "They were quantized without it."
            )
    report.left_in_float += [
        Entry(name, type(module).__name__, reasons[module])
        for name, module, _ in chosen
        if reasons.get(module)
    ]
    suited = [entry for entry in chosen if not reasons.get(entry[1])]
    plans = {module: Plan(torch.from_numpy(scale)) for module, scale in scales.items()}
    if not in_int4:
        return suited, plans, {}
    narrow, remarks = int4.plans(model, [m for _, m, _ in suited], layers, groups, report.notes)
    return suited, plans | narrow, remarks
