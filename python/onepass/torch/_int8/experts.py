"""The experts of a layer, which Transformers stores in two tensors with an axis for the experts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass import _core, _int4, _suitability
from onepass._linear import QuantizedMLP
from onepass.torch._int8.forms import Owned, Plan, Stored, Types, weight_type
from onepass.torch._int8.matrix import Matrix
from onepass.torch._modules import probe
from onepass.torch._modules.mixin import UnfitError, stock_type
from onepass.torch._tracing import proofs

UP, DOWN = NAMES = "gate_up_proj", "down_proj"
ARGUMENTS = "hidden_states", "top_k_index", "top_k_weights"
_INTERFACE = "transformers.integrations.moe"
_STOCK_IMPLEMENTATIONS = "auto", "grouped_mm", "batched_mm"
_USUAL = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
_SUFFIXES = {"weight": "", "weight_scale": "_scale", "smooth_scale": "_smooth_scale"}


def has_interface(module: nn.Module) -> bool:
    """Whether its `forward` is Transformers' own, which runs any implementation of experts."""
    forward = getattr(stock_type(module), "forward", None)
    return bool(getattr(forward, "__globals__", {}).get("__name__") == _INTERFACE)


def is_usual(module: Any) -> bool:
    """Whether Transformers would now run it as the weighted sum of gated MLPs."""
    own, stock = vars(module), stock_type(module)
    gate = getattr(stock, "_apply_gate", None)
    is_listed = stock.__module__.startswith("transformers.")  # Its "eager" code is one of those.
    implementation = module.config._experts_implementation
    return (
        all(own.get(name, usual) == usual for name, usual in _USUAL.items())
        and not own.get("has_post_expert_norm")
        and "_apply_gate" not in own
        and getattr(gate, "__module__", None) == _INTERFACE
        and (
            implementation in _STOCK_IMPLEMENTATIONS
            or (is_listed and implementation in ("eager", None))
        )
    )


def _activate(holder: Any, x: Tensor) -> Any:
    return holder.function(x)


def activation_of(module: Any) -> str:
    """Raises UnfitError if no kernel has it."""
    holder: Any = nn.Module()
    holder.function = module.act_fn
    with probe.probing() as random:
        try:
            return proofs.activation_of(probe.shell(holder, random), _activate)
        except UnfitError as reason:
            raise UnfitError(f"no kernel has its activation: {reason}") from reason


class ExpertsLayout(NamedTuple):
    experts: int
    width: int
    hidden: int
    activation: str
    is_int4: bool

    def types(self) -> Types:
        types: Types = {}
        shapes = (2 * self.hidden, self.width), (self.width, self.hidden)
        for name, (outputs, inputs) in zip(NAMES, shapes, strict=True):
            types[name] = weight_type((self.experts, outputs, inputs), is_int4=self.is_int4)
            types[f"{name}_scale"] = torch.float32, (self.experts, outputs)
            types[f"{name}_smooth_scale"] = torch.float32, (self.experts, inputs)
        return types

    def _second(self, first: Matrix, weight: Tensor, plan: Plan) -> Matrix:
        sizes = [_suitability.survey(weight, None).sizes]
        if plan.rows is None:
            scale = _suitability.shared_scale(sizes)
        else:
            rows = first.layer()(plan.rows, activation=self.activation, gate="first")
            scale = _int4.smooth_scale(sizes, _suitability.channel_powers(rows))
        return Matrix.pack(weight, None, torch.from_numpy(scale), is_int4=plan.is_int4)

    def quantize(self, floats: Mapping[str, Tensor], plan: Plan) -> "ExpertsWeights":
        ups = [Matrix.pack(w, None, plan.smooth_scale, is_int4=plan.is_int4) for w in floats[UP]]
        downs = [self._second(*pair, plan) for pair in zip(ups, floats[DOWN], strict=True)]
        return ExpertsWeights(self._replace(is_int4=plan.is_int4), {UP: ups, DOWN: downs})

    def restore(self, stored: Stored) -> "ExpertsWeights":
        def matrices(name: str) -> list[Matrix]:
            weights, *scales = (stored[name + suffix] for suffix in _SUFFIXES.values())
            return [Matrix.restore(*each) for each in zip(weights[0], *scales, strict=True)]

        layout = self._replace(is_int4=stored[UP].dtype == torch.uint8)
        return ExpertsWeights(layout, {name: matrices(name) for name in NAMES})


class ExpertsWeights(Owned):
    def __init__(self, layout: ExpertsLayout, matrices: Mapping[str, list[Matrix]]) -> None:
        self.layout, self._matrices = layout, matrices
        self.native = _core.pack_experts(
            [
                QuantizedMLP(
                    up.layer(), down.layer(), activation=layout.activation, gate="first"
                )._packed
                for up, down in zip(matrices[UP], matrices[DOWN], strict=True)
            ]
        )

    def stored(self) -> Stored:
        stored: Stored = {}
        for name, matrices in self._matrices.items():
            parts = [matrix.stored() for matrix in matrices]
            for key, suffix in _SUFFIXES.items():
                stored[name + suffix] = torch.stack([p[key] for p in parts], int(key == "weight"))
        return stored

    def dequantized(self, name: str) -> Tensor:
        layers = (matrix.layer() for matrix in self._matrices[name])
        return torch.stack([torch.from_numpy(layer.dequantized_weight()) for layer in layers])
