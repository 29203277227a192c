"""The class of a fused module, and how a pickle names it.

Pickles call `restore` by this module's name, so neither may move.
"""

import copyreg
import functools
import operator
import types
from typing import Any

_VERSION = 1
_PUBLIC_MODULE = "onepass.torch.nn"
_MIXINS: dict[str, Any] = {}
_PUBLIC: dict[tuple[str, type], type] = {}


def enroll(cls: Any) -> None:
    """Notes a new subclass of `Fused`, if it is one of our mixins or drop-in modules."""
    if cls.__module__ == _PUBLIC_MODULE and "stock_class" in vars(cls):
        _PUBLIC.setdefault((cls.kind, cls.stock_class), cls)
    elif cls.__module__.startswith("onepass.torch.") and "kind" in vars(cls):
        _MIXINS[cls.kind] = cls


def pass_for_stock(module: Any) -> None:
    """torch.fx does not trace into a module if its `__module__` is one of PyTorch's own."""
    if type(module).__module__ == _PUBLIC_MODULE:
        vars(module)["__module__"] = module.stock_class.__module__


def with_signature(forward: Any, stock: Any) -> Any:
    """A copy of a mixin's `forward` that shows the stock one's arguments to tracers."""
    parts = forward.__code__, forward.__globals__, None, forward.__defaults__, forward.__closure__
    copy: Any = types.FunctionType(*parts)
    copy.__kwdefaults__, copy.__wrapped__ = forward.__kwdefaults__, stock
    return copy


def _has_another_layout(cls: type) -> bool:
    """True below `ABC` or `Generic`. Setting `__class__` needs a first base of the same layout."""
    base = cls.__base__
    return base is not None and ("__slots__" in vars(cls) or _has_another_layout(base))


def _reduce_class(cls: Any) -> Any:
    return (operator.getitem, ([cls.stock_class], 0)) if is_our_class(cls) else cls.__qualname__


@functools.cache
def _metaclass(usual: type[type]) -> type[type]:
    """Pickle finds a class by its name, as for a class method. Ours is saved as the stock one."""
    metaclass = type(usual.__name__, (usual,), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


@functools.cache
def fused_class(kind: str, stock: Any) -> type:
    """A subclass of `stock` with the same name, which Transformers and others look at."""
    if public := _PUBLIC.get((kind, stock)):
        return public
    members = {"stock_class": stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    members["__qualname__"] = stock.__qualname__
    members["forward"] = with_signature(_MIXINS[kind].forward, stock.forward)
    bases: tuple[type, ...] = _MIXINS[kind], stock
    if _has_another_layout(stock):
        empty = type(stock.__name__, (stock,), {"__module__": stock.__module__})
        bases = empty, *_MIXINS[kind].__mro__[:-1], stock
    usual: type = type(stock)
    return _metaclass(usual)(stock.__name__, bases, members)


def mixin_named(kind: str) -> Any:
    return _MIXINS[kind]


def is_our_class(cls: Any) -> bool:
    """False for a user's subclass of a public module, which has a name and code of its own."""
    return cls is fused_class(cls.kind, cls.stock_class)


def has_our_class(module: object) -> bool:
    return is_our_class(type(module))


def restore(version: int, kind: str, stock: type) -> Any:
    """An empty module, which the pickle then fills."""
    if version != _VERSION or kind not in _MIXINS:
        raise ValueError(
            f"this module was saved by a newer onepass (format {version}, {kind!r}): upgrade it"
        )
    _MIXINS[kind]._on_unpickling()
    module: Any = object.__new__(fused_class(kind, stock))
    pass_for_stock(module)
    return module


def reduce(module: Any, default: Any) -> Any:
    """What `__reduce_ex__` returns for a fused module, given the stock class's answer."""
    if not has_our_class(module):
        return default
    return restore, (_VERSION, type(module).kind, module.stock_class), *default[2:]
