"""Swaps the classes of a model's modules, and swaps them back."""

import warnings
from typing import Any

import torch
from torch import nn

from onepass._layers import check_quantize
from onepass._report import Entry, Report
from onepass.torch import _packing, _probe, _recurrent_mixins
from onepass.torch._mixin import Fused, UnfitError
from onepass.torch._recipes import Recipe, recipes
from onepass.torch._stored import fused_class, has_our_class


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")


def _check_is_stock(module: nn.Module) -> None:
    if "forward" in vars(module):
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
    module.__class__ = fused_class(recipe.kind, module.__class__)
    if recipe.settings is not None:
        module._onepass = recipe.settings


def _probed(module: nn.Module, candidates: list[Recipe]) -> Recipe:
    _check_is_stock(module)
    reasons = []
    for recipe in candidates:
        stock = _probe.shell(module, recipe.stubs)
        fused = object.__new__(type(stock))
        vars(fused).update(vars(stock))
        _swap(fused, recipe)
        try:
            _probe.compare(stock, fused, recipe.calls, int8=recipe.kind.startswith("converted"))
        except UnfitError as reason:
            reasons.append(reason)
        else:
            return recipe
    raise reasons[0]


def _decide(model: nn.Module, report: Report) -> list[tuple[str, Any, Recipe | None]]:
    """The modules to fuse. Those that are fused already have no recipe."""
    chosen: list[tuple[str, Any, Recipe | None]] = []
    scripted: set[nn.Module] = set()
    for name, module in model.named_modules():
        try:
            if isinstance(module, Fused):
                chosen.append((name, module, None))
            elif any(base.__name__ == "ScriptModule" for base in type(module).__mro__):
                if module not in scripted:
                    scripted.update(module.modules())
                    raise UnfitError("it is TorchScript, whose code is fixed")
            elif candidates := recipes(module):
                chosen.append((name, module, _probed(module, candidates)))
        except UnfitError as reason:
            report.skipped.append(Entry(name, type(module).__name__, str(reason)))
    return chosen


def fuse(model: nn.Module, quantize: str | None = None) -> Report:
    """Makes a model's norms, gated blocks and recurrent layers run on onepass, in place.

    Each module stays the same object, with its parameters and hooks. `quantize="int8"` applies to
    LSTM and GRU layers and cells. Returns what was fused, and what was skipped and why.
    """
    _check_model("fuse", model)
    check_quantize("fuse", quantize)
    report = Report()
    default_type = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            chosen = _decide(model, report)
    finally:
        torch.set_default_dtype(default_type)
    for name, module, recipe in chosen:
        if recipe is not None:
            _swap(module, recipe)
        detail = type(module).does
        if hasattr(type(module), "cell"):
            _recurrent_mixins.allow_tracing()
            if quantize and quantize != module.quantize:
                module.quantize = quantize
                _packing.forget(module.parameters())
            detail += " in int8" * bool(module.quantize)
        report.fused.append(Entry(name, type(module).__name__, detail))
    return report


def unfuse(model: nn.Module) -> None:
    """Gives every fused module of a model its stock class again."""
    _check_model("unfuse", model)
    for module in model.modules():
        if isinstance(module, Fused) and has_our_class(module):
            if hasattr(type(module), "cell"):
                vars(module).pop("quantize", None)
                _packing.forget(module.parameters())
            vars(module).pop("_onepass", None)
            module.__class__ = module.stock_class
