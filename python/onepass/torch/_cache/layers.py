"""The layers of Transformers' `DynamicCache` that hold their keys and values in int8.

A stock layer gets one of these classes when a program first writes it, and its own class again when
anything else does.
"""

import copy
import weakref
from collections.abc import Callable
from typing import ClassVar, NamedTuple, SupportsIndex

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from onepass import _core
from onepass.torch._cache.passes import MARK, is_models_own
from onepass.torch._cache.queue import Queue

_LEAST_LIKENESS = 0.9
"""Between the keys of two layers that are the same but for their rounding."""
_PADDING_END = "_onepass_padding_end"
"""The attribute of a stock layer that has zeros for skipped padding. Pickles hold it."""


class KeyProfile(NamedTuple):
    """What a layer's keys are like on made-up rows."""

    balance: Tensor
    """`[heads, size]`, as the native cache takes it."""
    sample: Tensor
    """One row's keys, of length 1, by which a cache knows its model."""


class Int8Layer(DynamicLayer):  # type: ignore[misc]
    """Its tokens are all written, unless a `Queue` is waiting."""

    stock: ClassVar[type[DynamicLayer]] = DynamicLayer
    dtype: torch.dtype
    cumulative_length: int
    native: _core.KeyValueCache
    profile: KeyProfile
    sequences: int
    queue: Queue | None = None
    _shown: tuple[Tensor, Tensor] | None = None
    """What `keys` and `values` have handed out. Their holder may write them."""
    _kept_length: int | None = None
    """Before the pass that is running."""

    def _read(self) -> tuple[Tensor, Tensor]:
        return self.native.read(torch.empty(0, dtype=self.dtype, device="cpu"))

    def _finish(self) -> None:
        queue, self.queue = self.queue, None
        if queue is not None:
            queue.run()

    def _show(self) -> tuple[Tensor, Tensor]:
        self._finish()
        if self._shown is None:
            self._shown = self._read()
        return self._shown

    def is_unchanged(self) -> bool:
        """If its floats have been written, it becomes a stock layer that has them."""
        if self._shown is not None:
            if not all(map(_core.have_same_bits, self._shown, self._read())):
                self._to_float()
                return False
            self._shown = None
        return True

    def can_be_recalled(self) -> bool:
        """For a step that only reads it. Floats that are still held may yet be written."""
        held = [weakref.ref(floats.untyped_storage()) for floats in self._shown or ()]
        if not self.is_unchanged():
            return False
        alive = [storage() for storage in held]
        if any(storage is not None for storage in alive):
            self._shown = self._read()
            for floats, storage in zip(self._shown, alive, strict=True):
                if storage is not None:
                    floats.set_(storage, 0, floats.shape, floats.stride())
        return True

    def _settled(self) -> bool:
        self._finish()
        return self.is_unchanged()

    def _stock_twin(self, keys: Tensor, values: Tensor) -> DynamicLayer:
        twin: DynamicLayer = object.__new__(self.stock)
        ours = "native", "profile", "sequences", "queue", "_shown", "_kept_length"
        ours += () if twin.is_sliding else ("cumulative_length",)  # type: ignore[assignment]
        own = {name: value for name, value in vars(self).items() if name not in ours}
        vars(twin).update(own, keys=keys, values=values)
        if padding_end := self.native.padding_end:
            vars(twin)[_PADDING_END] = padding_end
        return twin

    def _to_float(self, floats: tuple[Tensor, Tensor] | None = None) -> DynamicLayer:
        twin = self._stock_twin(*(floats or self._show()))
        self.__class__, self.__dict__ = type(twin), vars(twin)
        return self

    def _empty(self, length: int) -> tuple[Tensor, Tensor]:
        """Floats that take no memory, for the stock code to work out its lengths on."""
        nothing = torch.zeros((), dtype=self.dtype, device="cpu").expand(1, 1, length, 1)
        return nothing, nothing

    @property
    def keys(self) -> Tensor:
        return self._show()[0]

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._to_float().keys = keys

    @property
    def values(self) -> Tensor:
        return self._show()[1]

    @values.setter
    def values(self, values: Tensor) -> None:
        self._to_float().values = values

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of its keys and of its values."""
        heads, size = self.profile.balance.shape
        return self.sequences, heads, self.cumulative_length - self.native.first, size

    @property
    def nbytes(self) -> int:
        """The memory of its blocks, of which it may share some with its copies."""
        self._finish()
        return self.native.nbytes

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(self, *args: object, **kwargs: object) -> object:
        return self._to_float().update(*args, **kwargs)

    def reset(self) -> None:
        self._finish()
        vars(self._to_float(self._empty(0))).pop(_PADDING_END, None)
        self.__dict__.update(keys=None, values=None, is_initialized=False)
        self.__dict__.update({"cumulative_length": 0} if "cumulative_length" in vars(self) else {})

    def crop(self, *args: int, **kwargs: int) -> None:
        """What its argument means has changed between the releases of Transformers."""
        if not self._settled():
            return self.crop(*args, **kwargs)
        twin = self._stock_twin(*self._empty(self.shape[2]))
        twin.crop(*args, **kwargs)
        self.native.crop(twin.get_seq_length())
        self.native.forget()
        self.cumulative_length = self.native.length
        return None

    def _select(self, indices: Tensor) -> None:
        self.native.select(indices)
        self.sequences = len(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx) if self._settled() else self.reorder_cache(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(self.sequences)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.sequences).repeat_interleave(repeats))

    def __copy__(self) -> object:
        if not self._settled():
            return copy.deepcopy(self)
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), native=self.native.copy(), _kept_length=None)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return self.__copy__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A pickle holds floats, and so needs no onepass."""
        self._finish()
        return copy.copy, (self._stock_twin(*(self._shown or self._read())),)

    def note_written(self, tokens: int) -> bool:
        """Returns whether this is its first change since `keep`."""
        is_first = self._kept_length is None
        if is_first:
            self._kept_length = self.cumulative_length
        self.cumulative_length += tokens
        return is_first

    def keep(self) -> None:
        self.queue = self._kept_length = None

    def take_back(self) -> None:
        if self._kept_length is not None:
            self.native.crop(self._kept_length)
            self.cumulative_length = self._kept_length
        self.queue = self._kept_length = self._shown = None
        if self.cumulative_length == 0:
            self.reset()


class Int8SlidingLayer(Int8Layer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    stock = DynamicSlidingWindowLayer

    def keep(self) -> None:
        super().keep()
        if not getattr(self, "record_past", False):
            self.native.forget()
            self._shown = None


_INT8 = {kind.stock: kind for kind in (Int8Layer, Int8SlidingLayer)}


def is_dynamic(cache: object) -> bool:
    return type(cache) is DynamicCache


def keys_after(cache: DynamicCache, index: int, added: int) -> int | None:
    """How many keys an update will return, or None for a layer of another kind."""
    if index >= len(cache.layers):
        return added if cache.layer_class_to_replicate is DynamicLayer else None
    layer = cache.layers[index]
    kind: type = type(layer)
    if kind is Int8Layer or kind is DynamicLayer:
        return int(layer.get_seq_length() + added)
    if kind is Int8SlidingLayer or kind is DynamicSlidingWindowLayer:
        return int(min(layer.cumulative_length, layer.sliding_window - 1) + added)
    return None


def _to_int8(layer: DynamicLayer, profile: KeyProfile, sequences: int, dtype: torch.dtype) -> None:
    length, window = layer.get_seq_length(), getattr(layer, "sliding_window", 0)
    sequences = len(layer.keys) if length else sequences
    forgotten = length - layer.keys.shape[2] if length else 0
    native = _core.new_cache(sequences, *profile.balance.shape, window, profile.balance, forgotten)
    own = {name: value for name, value in vars(layer).items() if name not in ("keys", "values")}
    padding_end = own.pop(_PADDING_END, 0)
    if length:
        native.append(layer.keys.detach(), layer.values.detach(), padding_end)
    own.update(native=native, profile=profile, sequences=sequences, cumulative_length=length)
    own.update(dtype=dtype, device=torch.device("cpu"), is_initialized=True)
    layer.__class__, layer.__dict__ = _INT8[type(layer)], own


def _check_owner(layer: Int8Layer, index: int, profile: KeyProfile) -> None:
    theirs, ours = layer.profile.balance.shape, profile.balance.shape
    if theirs != ours:
        detail = f"has {theirs[0]} heads of size {theirs[1]}, not {ours[0]} of size {ours[1]}"
    elif layer.profile.sample @ profile.sample < _LEAST_LIKENESS:
        detail = "was written by other weights"
    else:
        layer.profile = profile
        return
    raise ValueError(f"onepass: the cache belongs to another model: its layer {index} {detail}")


def for_writing(
    cache: DynamicCache,
    index: int,
    profile: Callable[[], KeyProfile],
    sequences: int,
    dtype: torch.dtype,
) -> Int8Layer | None:
    """The layer of a cache whose `keys_after` is known, or None if it is to stay in float."""
    attributes, layers = cache.__dict__, cache.layers
    if "update" in attributes or cache.offloading:
        return None
    if MARK not in attributes:
        if cache.get_seq_length(index) or not is_models_own(cache):
            return None
        attributes[MARK] = True
    while len(layers) <= index:
        layers.append(DynamicLayer())
    layer = layers[index]
    if "update" in layer.__dict__:
        return None
    if isinstance(layer, Int8Layer) and not layer.cumulative_length:
        layer.reset()
    if not (isinstance(layer, Int8Layer) and layer.is_unchanged()):
        _to_int8(layer, profile(), sequences, dtype)
    assert isinstance(layer, Int8Layer)
    if layer.profile is not profile():
        _check_owner(layer, index, profile())
    if layer.sequences != sequences:
        raise ValueError(
            f"onepass: the cache belongs to another batch: it has {layer.sequences} sequences, "
            f"and the call has {sequences}"
        )
    return layer
