"""The mixin of the modules around layers that skip padding. No lazy tensor leaves the outermost."""

import functools
import inspect
from collections.abc import Callable, Collection

from torch import nn
from torch.compiler import is_compiling

from onepass._report import Entry, Report
from onepass.torch._cache.passes import run_in_pass
from onepass.torch._modules.mixin import Fused, is_fused, stock_forward, stock_type
from onepass.torch._modules.swap import set_class
from onepass.torch._padding import OPTION, run_in_scope
from onepass.torch._stored import fused_class, has_our_class

_METHODS = "encode", "predict", "generate"
"""Besides `forward`. They pool, score or decode what the model returns, and drop the rest."""
_PROCESSORS = "_get_logits_processor"
_MIXIN_NAMES = "kind", "does", "stock_class", "is_reversible"
_NOTES = {
    None: "Padding is skipped where nothing reads it, as under a classifier or masked pooling. It "
    "is computed if a result holds it, unless you pass skip_padding=True and take zeros there.",
    True: "Results have zeros at padded positions, because of skip_padding=True.",
}


def _run(module: nn.Module, method: str, call: "functools.partial[object]") -> object:
    given = *call.args, *call.keywords.values()
    return run_in_scope(module, method, functools.partial(run_in_pass, method, given, call))


def _scoped(name: str, stock: type) -> Callable[..., object]:
    @functools.wraps(getattr(stock, name))
    def method(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        call = functools.partial(getattr(stock, name), self, *args, **kwargs)
        return call() if is_compiling() else _run(self, name, call)

    return method


def _quickened(stock: type) -> Callable[..., object]:
    @functools.wraps(getattr(stock, _PROCESSORS))
    def method(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        from onepass.torch._modules import logits

        found = getattr(stock, _PROCESSORS)(self, *args, **kwargs)
        return found if is_compiling() else logits.quickened(found)

    return method


def _methods(stock: type) -> list[str]:
    return [n for n in _METHODS if inspect.isfunction(inspect.getattr_static(stock, n, None))]


class Scope(Fused):
    kind = "scope"
    does = "ends the skipping of padding"

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "stock_class" in vars(cls):
            for name in _methods(cls.stock_class):
                setattr(cls, name, _scoped(name, cls.stock_class))
            if hasattr(cls, _PROCESSORS):
                setattr(cls, _PROCESSORS, _quickened(cls.stock_class))

    def forward(self: nn.Module, /, *args: object, **kwargs: object) -> object:  # type: ignore[misc]
        if is_compiling() or not is_fused(self):
            return stock_forward(self)(*args, **kwargs)
        call = functools.partial(stock_forward(self), *args, **kwargs)
        return _run(self, "forward", call)


def _obstacle(module: nn.Module) -> str | None:
    """Why a mixin cannot go before its class."""
    stock = stock_type(module)
    if isinstance(module, Fused) and not has_our_class(module):
        return "it is a subclass of a onepass module"
    if nn.utils.parametrize.is_parametrized(module):
        return "its weights are parametrized"
    if any(getattr(stock, n) is not getattr(object, n) for n in ("__reduce__", "__reduce_ex__")):
        return "it has its own way of pickling"
    for name in _MIXIN_NAMES:
        if hasattr(stock, name) or name in {
            *module._modules,
            *module._parameters,
            *module._buffers,
        }:
            return f"it has its own {name}"
    return None


def allow_skipping(
    model: nn.Module, layers: Collection[nn.Module], option: bool | None, report: Report
) -> None:
    """Gives layers their `skip_padding`, and makes a scope of each module around them."""
    # A scope also lets a model that generates have its cache in int8.
    if option is not False or any(hasattr(module, "generate") for module in model.modules()):
        make_scopes(model, layers, report, skip=layers)
    if layers and option is not False:
        report.notes.append(_NOTES[option])
    # Last, since a layer without scopes would write zeros for the model's own code to read.
    for layer in layers:
        vars(layer)[OPTION] = option


def make_scopes(
    model: nn.Module, layers: Collection[nn.Module], report: Report, skip: Collection[nn.Module]
) -> None:
    """Of the modules around these layers, but for those to skip."""
    for name, module in model.named_modules():
        stock = stock_type(module)
        is_called = getattr(stock, "forward", None) is not nn.Module.forward or _methods(stock)
        if module in skip or not is_called or not any(m in layers for m in module.modules()):
            continue
        if reason := make_scope(module):
            detail = f"padding is not skipped through it, since {reason}"
            report.skipped.append(Entry(name, stock.__name__, detail))
        else:
            report.fused = [entry for entry in report.fused if entry.name != name]


def make_scope(module: nn.Module) -> str | None:
    """Returns the reason against it, if there is one."""
    if reason := _obstacle(module):
        return reason
    try:
        scope = fused_class(Scope.kind, stock_type(module))
    except MemoryError:
        raise
    except Exception as error:  # Its `__init_subclass__` may raise anything.
        return f"its class takes no subclass ({error})"
    set_class(module, scope)
    return None


def check_option(caller: str, option: object) -> None:
    if option is not None and type(option) is not bool:
        raise TypeError(f"{caller}: skip_padding must be None, True or False, got {option!r}")
