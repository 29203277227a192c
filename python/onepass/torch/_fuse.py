"""Swaps the classes of a model's modules, and swaps them back."""

import types
import warnings
from typing import Any

from torch import nn

from onepass._layers import check_quantize
from onepass._report import Entry, Report
from onepass.torch import _packing, _probe, _recurrent_mixins
from onepass.torch._mixin import Fused, UnfitError, pass_for_stock
from onepass.torch._recipes import Recipe, recipes
from onepass.torch._stored import fused_class, has_our_class

_PACKED_NOTE = (
    "Recurrent layers run on a packed copy of their weights. After changing less than a whole row "
    "or column through .data or NumPy, or under inference_mode, call fuse again."
)
_NO_INT8_NOTE = (
    'quantize="int8" changed nothing: it applies to LSTM and GRU, and none was fused. '
    "For linear layers, use onepass.torch.quantize."
)


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")


def _has_foreign_forward(module: nn.Module) -> bool:
    """A wrapper that is taken off again often leaves the class's own `forward` in the instance."""
    own = types.MethodType(type(module).forward, module)
    return bool(vars(module).get("forward", own) != own)


def _check_is_stock(module: nn.Module) -> None:
    if _has_foreign_forward(module):
        raise UnfitError("its forward was replaced")
    owners = [base for base in type(module).__mro__ if "forward" in vars(base)]
    # The last owner is Module itself.
    if len(owners) > 2 and not owners[0].__module__.startswith("torch."):
        raise UnfitError("it is a subclass with its own forward")
    if nn.utils.parametrize.is_parametrized(module):
        raise UnfitError("its weights are parametrized")
    if any(isinstance(p, nn.UninitializedParameter) for p in module.parameters(recurse=False)):
        raise UnfitError("its weights are not initialized yet")


def set_class(module: Any, kind: type) -> None:
    if not _has_foreign_forward(module):
        vars(module).pop("forward", None)
    vars(module).pop("__module__", None)
    module.__class__ = kind
    pass_for_stock(module)


def _swap(module: Any, recipe: Recipe) -> None:
    set_class(module, fused_class(recipe.kind, module.__class__))
    if recipe.settings is not None:
        module._onepass = recipe.settings


def _probed(module: nn.Module, candidates: list[Recipe]) -> Recipe:
    reasons = []
    for recipe in candidates:
        probed = module if recipe.stand_in is None else recipe.stand_in
        is_int8 = recipe.kind.startswith("converted")
        try:
            with _probe.probing() as random:
                stock = _probe.shell(probed, random, recipe.stubs)
                fused = _probe.bare(stock)
                _swap(fused, recipe)
                _probe.compare(stock, fused, recipe.calls, random, int8=is_int8)
        except UnfitError as reason:
            reasons.append(reason)
        else:
            return recipe
    raise reasons[0]


def _decide(model: nn.Module, report: Report) -> list[tuple[str, Any, Recipe | None]]:
    """The modules to fuse. Those that are fused already have no recipe."""
    chosen: list[tuple[str, Any, Recipe | None]] = []
    scripted: set[nn.Module] = set()
    acyclic = _probe.without_cycles(model)
    for name, module in model.named_modules():
        try:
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


def is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, Fused) and hasattr(type(module), "cell") and module.is_reversible


def fuse(model: nn.Module, quantize: str | None = None) -> Report:
    """Makes a model's norms, gated blocks and recurrent layers run on onepass, in place.

    Each module stays the same object, with its parameters and hooks. `quantize="int8"` applies to
    LSTM and GRU layers and cells, and fusing again packs their weights again. Returns what was
    fused, and what was skipped and why.
    """
    check_model("fuse", model)
    check_quantize("fuse", quantize)
    report = Report()
    with _probe.probing():
        chosen = _decide(model, report)
    recurrent = []
    for name, module, recipe in chosen:
        if recipe is not None:
            _swap(module, recipe)
        detail = type(module).does
        if is_recurrent(module):
            recurrent.append(module)
            _recurrent_mixins.allow_tracing()
            if quantize and quantize != module.quantize:
                module.quantize = quantize
            detail += " in int8" * bool(module.quantize)
        report.fused.append(Entry(name, type(module).__name__, detail))
    if weights := [weight for module in recurrent for weight in module.parameters(recurse=False)]:
        _packing.forget(weights)
        report.notes.append(_PACKED_NOTE)
    if quantize and not recurrent:
        report.notes.append(_NO_INT8_NOTE)
    return report


def restore_stock(module: Any) -> None:
    kind, stock = type(module), module.stock_class
    if nn.utils.parametrize.is_parametrized(module):
        # Parametrizing has put a class of its own on top of ours, which copies share.
        if not has_our_class(_probe.bare(module, kind.__base__)):
            return
        stock = type(kind.__name__, (stock,), dict(vars(kind)))
    elif not has_our_class(module):
        return
    if is_recurrent(module):
        vars(module).pop("quantize", None)
        _packing.forget(module.parameters(recurse=False))
    for name in [name for name in vars(module) if name.startswith("_onepass")]:
        del vars(module)[name]
    set_class(module, stock)


def unfuse(model: nn.Module) -> None:
    """Gives every fused module of a model its stock class again. int8 layers stay as they are."""
    check_model("unfuse", model)
    for module in model.modules():
        if isinstance(module, Fused) and module.is_reversible:
            restore_stock(module)


def yield_to_torch_ao(module: Any) -> None:
    """Called as torch.ao sets a module's `qconfig`. It knows modules by their exact class."""
    if module.qconfig is not None:
        if module.stock_class.__module__.startswith("torch.nn.") and module.is_reversible:
            restore_stock(module)
    elif is_recurrent(module) and not module.quantize:
        warnings.warn(
            f"torch.ao does not know a fused {type(module).__name__} by its class, and leaves it "
            'in float. Use onepass.torch.fuse(model, quantize="int8"), or unfuse the model first.',
            stacklevel=3,
        )
