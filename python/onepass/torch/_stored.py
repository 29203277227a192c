"""The class of a fused module, and how a pickle names it.

Pickles call `restore` by this module's name, so neither may move.
"""

import functools
from typing import Any

from onepass.torch import _block_mixins, _norm_mixins, _recurrent_mixins, nn
from onepass.torch._int8 import blocks, layers
from onepass.torch._mixin import Fused, pass_for_stock, with_signature

_VERSION = 1
_MIXINS = {
    mixin.kind: mixin
    for module in (_norm_mixins, _block_mixins, _recurrent_mixins, layers, blocks)
    for mixin in vars(module).values()
    if isinstance(mixin, type) and issubclass(mixin, Fused) and "kind" in vars(mixin)
}
_PUBLIC = [getattr(nn, name) for name in nn.__all__]


@functools.cache
def fused_class(kind: str, stock: Any) -> type:
    """A subclass of `stock` with the same name, which Transformers and others look at."""
    for public in _PUBLIC:
        if (public.kind, public.stock_class) == (kind, stock):
            return public  # type: ignore[no-any-return]
    members = {"stock_class": stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    members["forward"] = with_signature(_MIXINS[kind].forward, stock.forward)
    return type(stock.__name__, (_MIXINS[kind], stock), members)


def has_our_class(module: Fused) -> bool:
    """False for a user's subclass of a public module, which has a name and code of its own."""
    return type(module) is fused_class(type(module).kind, module.stock_class)


def restore(version: int, kind: str, stock: type) -> Any:
    """An empty module, which the pickle then fills."""
    if version != _VERSION or kind not in _MIXINS:
        raise ValueError(
            f"this module was saved by a newer onepass (format {version}, {kind!r}): upgrade it"
        )
    if hasattr(_MIXINS[kind], "cell"):
        _recurrent_mixins.allow_tracing()
    module: Any = object.__new__(fused_class(kind, stock))
    pass_for_stock(module)
    return module


def reduce(module: Fused, protocol: Any) -> Any:
    default: Any = super(Fused, module).__reduce_ex__(max(protocol, 2))
    if not has_our_class(module):
        return default
    return restore, (_VERSION, type(module).kind, module.stock_class), *default[2:]
