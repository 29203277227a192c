"""Gives a module another class, and gives a fused module its stock class again."""

import types
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from onepass.torch._ops import packing
from onepass.torch._stored import has_our_class, is_our_class, pass_for_stock


def has_foreign_forward(module: nn.Module) -> bool:
    """A wrapper that is taken off again often leaves the class's own `forward` in the instance."""
    own = types.MethodType(type(module).forward, module)
    return bool(vars(module).get("forward", own) != own)


def set_class(module: Any, kind: type, attributes: Mapping[str, object] | None = None) -> None:
    """With `attributes`, those replace its own. An interrupt never leaves it half changed."""
    kept = dict(vars(module) if attributes is None else attributes)
    if not has_foreign_forward(module):
        kept.pop("forward", None)
    kept.pop("__module__", None)

    def commit() -> None:
        module.__class__ = kind
        vars(module).update(kept)
        for name in vars(module).keys() - kept.keys():
            del vars(module)[name]
        pass_for_stock(module)

    try:
        commit()
    except (KeyboardInterrupt, MemoryError):
        commit()
        raise


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is a fused LSTM, GRU or cell that still has its stock weights."""
    return hasattr(type(module), "cell") and getattr(type(module), "is_reversible", False)


def restore_stock(module: Any) -> None:
    kind, stock = type(module), module.stock_class
    if nn.utils.parametrize.is_parametrized(module):
        # Parametrizing has put a class of its own on top of ours, which copies share.
        if not is_our_class(kind.__base__):
            return
        stock = type(kind.__name__, (stock,), dict(vars(kind)))
    elif not has_our_class(module):
        return
    if is_recurrent(module):
        vars(module).pop("quantize", None)
        packing.forget(module.parameters(recurse=False))
    for name in [name for name in vars(module) if name.startswith("_onepass")]:
        del vars(module)[name]
    set_class(module, stock)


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
