"""Plans a model's layers for int4, from the rows that calibration has shown them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from onepass import _int4
from onepass.torch._checkpoints import is_pretrained
from onepass.torch._int8 import experts
from onepass.torch._int8.forms import Plan
from onepass.torch._int8.self_calibration import Layer, Readers


def _heads(model: nn.Module) -> set[int]:
    """The ids of the weights that give logits or are tables. Nothing averages their errors out."""
    modules = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    modules += [m.get_output_embeddings() for m in model.modules() if is_pretrained(m)]  # type: ignore[operator]
    weights = (m._parameters.get("weight") for m in modules if isinstance(m, nn.Module))
    return {id(weight) for weight in weights if weight is not None}


def _obstacle(module: nn.Module, heads: Collection[int], layer: Layer) -> str:
    if id(module._parameters.get("weight")) in heads:
        return "it is the head"
    if isinstance(module, nn.MultiheadAttention):
        return "it is PyTorch's attention"
    widths = [p.shape[-1] for p in module.parameters()] if experts.has_interface(module) else []
    return "" if all(map(_int4.takes, [len(layer.sizes), *widths])) else "its inputs are few or odd"


def plans(
    model: nn.Module,
    suited: Sequence[nn.Module],
    layers: Mapping[nn.Module, Layer],
    groups: Sequence[Readers],
    notes: Sequence[str],
) -> tuple[dict[nn.Module, Plan], dict[nn.Module, str]]:
    """With a remark on each layer. Raises ValueError if none was calibrated, now or before."""
    found: dict[nn.Module, Plan] = {}
    reasons = dict.fromkeys((m for m in suited if m in layers), "calibration did not reach it")
    heads, losses = _heads(model), {}
    for seen, members in groups:
        if not (np.isfinite(seen.maxima).all() and seen.powers.any()):
            continue
        columns = [layers[m].sizes for m in members]
        scale = _int4.smooth_scale(columns, seen.powers, is_random=seen.is_from_random_ids)
        for module in (module for module in members if module in reasons):
            found[module] = Plan(torch.from_numpy(scale))
            reasons[module] = _obstacle(module, heads, layers[module])
            if not reasons[module]:
                losses[module] = _int4.loss(members[module], seen, scale)
                found[module] = found[module]._replace(is_int4=True, rows=seen.rows)
    if not found and not any(vars(m).get("_onepass_int4") for m in model.modules()):
        raise ValueError(
            "quantize: int4 needs calibration, and none of this model's layers got any. Give a "
            "float model that takes token ids, or sample inputs as `calibration`."
            + "".join(f" {note}" for note in notes)
        )
    sizes = {m: sum(p.numel() for p in m.parameters()) for m in losses}
    for module in _int4.suffering_most(losses, sizes):
        found[module] = found[module]._replace(is_int4=False)
        reasons[module] = "int4 would cost it most"
    return found, {m: f", in int8 as {r}" if r else ", in int4" for m, r in reasons.items()}
