"""Lets a cache that the caller brings become int8."""

from typing import TYPE_CHECKING, TypeVar

from onepass.torch._cache.passes import MARK, parts_of

if TYPE_CHECKING:
    from transformers import Cache

_Cache = TypeVar("_Cache", bound="Cache")


def quantize_cache(cache: _Cache) -> _Cache:
    """Lets a quantized model keep this cache in int8, as it does the caches that it makes itself.

    It takes a `DynamicCache`, or an `EncoderDecoderCache` of two, and returns it. What it already
    holds is rounded when the model next uses it.
    """
    from onepass.torch._cache.layers import is_dynamic

    for part in parts_of(cache):
        if not is_dynamic(part):
            raise TypeError(f"quantize_cache: needs a DynamicCache, got {type(part).__name__}")
    for part in parts_of(cache):
        vars(part)[MARK] = True
    return cache
