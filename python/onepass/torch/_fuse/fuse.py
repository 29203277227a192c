"""Fuses and unfuses the modules of a whole model."""

from typing import Any

from torch import nn

from onepass import _core
from onepass._layers import check_quantize
from onepass._report import Entry, Report
from onepass._suitability import survey
from onepass.torch._blocks.mixins import SkipsPadding, Traced
from onepass.torch._blocks.selection import find_blocks, mark
from onepass.torch._fuse.recipes import Recipe, prove, recipes
from onepass.torch._modules import probe, recurrent_mixins, scopes
from onepass.torch._modules.mixin import Fused, UnfitError
from onepass.torch._modules.swap import has_foreign_forward, is_recurrent, restore_stock, set_class
from onepass.torch._ops import packing
from onepass.torch._stored import fused_class

_NO_ENCODER_NOTE = "skip_padding changed nothing: no module is a layer of self-attention."
_NO_INT8_NOTE = (
    'quantize="int8" changed nothing: it applies to LSTM and GRU, and none was fused. '
    "For linear layers, use onepass.torch.quantize."
)


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")


def _check_is_stock(module: nn.Module) -> None:
    if has_foreign_forward(module):
        raise UnfitError("its forward was replaced")
    owners = [base for base in type(module).__mro__ if "forward" in vars(base)]
    # The last owner is Module itself.
    if len(owners) > 2 and not owners[0].__module__.startswith("torch."):
        raise UnfitError("it is a subclass with its own forward")
    if nn.utils.parametrize.is_parametrized(module):
        raise UnfitError("its weights are parametrized")
    if any(isinstance(p, nn.UninitializedParameter) for p in module.parameters(recurse=False)):
        raise UnfitError("its weights are not initialized yet")


def _swap(module: Any, recipe: Recipe) -> None:
    settings = {} if recipe.settings is None else {"_onepass": recipe.settings}
    set_class(module, fused_class(recipe.kind, module.__class__), vars(module) | settings)


def _probed(module: nn.Module, candidates: list[Recipe]) -> Recipe:
    reasons = []
    for recipe in candidates:
        probed = module if recipe.stand_in is None else recipe.stand_in
        is_int8 = recipe.kind.startswith("converted")
        try:
            with probe.probing() as random:
                stock = probe.shell(probed, random, recipe.stubs)
                fused = probe.bare(stock)
                _swap(fused, recipe)
                if recipe.has_kernel:
                    probe.compare(stock, fused, recipe.calls, random, int8=is_int8)
            prove(recipe, stock.float())
        except UnfitError as reason:
            reasons.append(reason)
        else:
            return recipe
    raise reasons[0]


def _int8_obstacle(module: nn.Module) -> str:
    """Why a recurrent module must stay in float, as far as its weights can be read."""
    suffix = "_ih_l0" if isinstance(module, nn.RNNBase) else "_ih"
    found = (getattr(module, name + suffix, None) for name in ("weight", "bias"))
    weight, bias = (tensor if tensor is None else tensor.detach() for tensor in found)
    if weight is None or not _core.are_plain(weight, bias) or not weight.numel():
        return ""
    return survey(weight, bias, is_recurrent=True).obstacle


def _decide(model: nn.Module, report: Report) -> list[tuple[str, Any, Recipe | None]]:
    """The modules to fuse. Those that are fused already have no recipe."""
    chosen: list[tuple[str, Any, Recipe | None]] = []
    scripted: set[nn.Module] = set()
    acyclic = probe.without_cycles(model)
    for name, module in model.named_modules():
        try:
            if isinstance(module, scopes.Scope):
                continue
            if isinstance(module, Fused):
                chosen.append((name, module, None))
            elif any(base.__name__ == "ScriptModule" for base in type(module).__mro__):
                if module not in scripted:
                    scripted.update(module.modules())
                    raise UnfitError("it is TorchScript, whose code is fixed")
            elif candidates := recipes(acyclic[module]):
                _check_is_stock(module)
                chosen.append((name, module, _probed(acyclic[module], candidates)))
        except UnfitError as reason:
            report.skipped.append(Entry(name, type(module).__name__, str(reason)))
    return chosen


def _skip_padding(model: nn.Module, option: bool | None, report: Report) -> None:
    layers = set()
    for block in find_blocks(model, lambda _: True):
        name, module, kind = block.name, block.module, type(block.module).__name__
        if block.is_layer and not block.reason and not isinstance(module, Fused):
            mark(block, SkipsPadding.kind)
            report.fused.append(Entry(name, kind, SkipsPadding.does))
        elif block.reason:
            report.skipped.append(Entry(name, kind, block.reason))
        if block.is_layer and isinstance(module, Traced):
            layers.add(module)
    scopes.allow_skipping(model, layers, option, report)
    if not layers:
        report.notes.append(_NO_ENCODER_NOTE)


def fuse(
    model: nn.Module, quantize: str | None = None, *, skip_padding: bool | None = False
) -> Report:
    """Makes a model's norms, gated blocks and recurrent layers run on onepass, in place.

    Each module stays the same object, with its parameters and hooks. `quantize="int8"` applies to
    LSTM and GRU layers and cells, and fusing again packs their weights again. `skip_padding` has
    the meanings that it has for `quantize`. Returns what was fused, and what was skipped and why.
    """
    check_model("fuse", model)
    check_quantize("fuse", quantize)
    scopes.check_option("fuse", skip_padding)
    report = Report()
    with probe.probing():
        chosen = _decide(model, report)
    recurrent = []
    for name, module, recipe in chosen:
        if recipe is not None:
            _swap(module, recipe)
        detail = type(module).does
        if is_recurrent(module):
            recurrent.append(module)
            recurrent_mixins.allow_tracing()
            if quantize and quantize != module.quantize:
                if reason := _int8_obstacle(module):
                    report.left_in_float.append(Entry(name, type(module).__name__, reason))
                else:
                    module.quantize = quantize
            detail += " in int8" * bool(module.quantize)
        report.fused.append(Entry(name, type(module).__name__, detail))
    packing.forget(weight for module in recurrent for weight in module.parameters(recurse=False))
    if skip_padding is not False:
        _skip_padding(model, skip_padding, report)
    if quantize and not recurrent:
        report.notes.append(_NO_INT8_NOTE)
    return report


def unfuse(model: nn.Module) -> None:
    """Gives every fused module of a model its stock class again. int8 layers stay as they are."""
    check_model("unfuse", model)
    for module in model.modules():
        if isinstance(module, Fused) and module.is_reversible:
            restore_stock(module)
