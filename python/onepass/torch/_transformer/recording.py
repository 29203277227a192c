"""Runs a layer's own code on a copy whose linear layers and norms return random numbers.

What each of them is given then shows all that the code does in between.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from onepass.torch._modules.mixin import stock_type
from onepass.torch._modules.norm_mixins import is_row_norm, row_norm_of
from onepass.torch._modules.probe import Random
from onepass.torch._modules.shadows import (
    SCALARS,
    Sealed,
    Shadows,
    Unfollowable,
    contents,
    keeps_nothing_outside,
    sealed,
)

_BATCH, _TOKENS, _CACHED = 2, 5, 3
_UNSEEN_IN_A_SMALL_CALL = ("clamp", "clip", "tril", "triu", "roll", "unfold", "pad")


def is_int8(module: nn.Module) -> bool:
    return getattr(type(module), "kind", None) == "int8_linear"


def is_linear(module: Any) -> bool:
    stock: Any = stock_type(module)
    return is_int8(module) or stock.forward is nn.Linear.forward


class Use(NamedTuple):
    module: Any
    given: Tensor
    result: Tensor


@dataclass
class Recording:
    """Arguments are known by their place among the positional ones and then the keywords."""

    x: Tensor
    linears: list[Use] = field(default_factory=list)
    norms: list[Use] = field(default_factory=list)
    result: Any = None
    terms: dict[int, Tensor] = field(default_factory=dict)
    """The masks and biases."""
    rotary: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    cache: int | None = None
    """The argument whose `update` was called."""
    stored: tuple[Tensor, ...] = ()
    """The keys and values that it was given, and then those that it returned."""
    update: Callable[[Sequence[Any]], Any] | None = None
    """Makes the rest of its positional arguments and its keywords from the layer's."""
    read: list[dict[str, Any]] = field(default_factory=list)
    """The attributes of the settings objects that the code looked at."""


class _Settings(Sealed):
    """Shows the constants of an object such as a model's config, and notes that they were read."""

    def __init__(self, read: list[dict[str, Any]], source: Any) -> None:
        vars(self).update(_read=read, _source=source)

    def __getattr__(self, name: str) -> Any:
        source = self._source
        if isinstance(source, Tensor | nn.Module) or not hasattr(source, "__dict__"):
            raise Unfollowable
        if not any(table is vars(source) for table in self._read):
            self._read.append(vars(source))
        return sealed(getattr(source, name))


def _shown(read: list[dict[Any, Any]], value: Any) -> Any:
    """What a copy has in place of an attribute that could change."""
    if type(value) is not dict:
        return _Settings(read, value)
    # Transformers keeps the function of its rotary embedding in a dict, as a module without state.
    read.append(value)
    is_function = {k: isinstance(v, nn.Module) and not v.state_dict() for k, v in value.items()}
    return MappingProxyType({k: v if is_function[k] else sealed(v) for k, v in value.items()})


class _Cache(Sealed):
    def __init__(self, update: Callable[..., Any]) -> None:
        vars(self)["update"] = update


class _SizeBlind(TorchFunctionMode):
    """Stops code that could act otherwise on a longer sequence, or on larger values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = pytree.tree_leaves((args, kwargs))
        if name.startswith(_UNSEEN_IN_A_SMALL_CALL) or Tensor not in map(type, leaves):
            raise Unfollowable
        for part in leaves:
            bounds = (part.start, part.stop) if type(part) is slice else ()
            sizes = args[0].shape if bounds else ()
            # Such a bound is a window, unless it is among the sizes at hand, or half of one.
            if any(
                b and abs(b) not in sizes and 2 * b not in sizes and b != _TOKENS for b in bounds
            ):
                raise Unfollowable
        return func(*args, **kwargs)


def _builder(value: Any, arguments: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """A function that makes `value` again from another call's arguments."""
    if type(value) in SCALARS:
        return lambda _: value
    for place, argument in enumerate(arguments):
        if value is argument:
            return lambda given: given[place]
    if type(value) is tuple:
        parts = [_builder(each, arguments) for each in value]
        return lambda given: [part(given) for part in parts]
    if type(value) is dict:
        named = [(name, _builder(each, arguments)) for name, each in value.items()]
        return lambda given: {name: part(given) for name, part in named}
    raise Unfollowable


def _is_rotary(value: Any) -> bool:
    is_pair = type(value) is tuple and len(value) == 2
    return is_pair and all(isinstance(each, Tensor) and each.dim() == 3 for each in value)


class _Recorder:
    def __init__(self, values: Sequence[Any], draw: Random) -> None:
        self.draw, x = draw, values[0]
        self.tokens = 1 if x.shape[1] == 1 else _TOKENS
        self.has_cache = any(hasattr(type(v), "update") and not isinstance(v, dict) for v in values)
        self.recording = Recording(draw((_BATCH, self.tokens, x.shape[2])))
        self.arguments = [self.recording.x.clone()]
        self.arguments += [self.stand_in(*each) for each in enumerate(values[1:], 1)]

    def stand_in(self, place: int, value: Any) -> Any:
        if value is None or type(value) is bool:
            return value
        if _is_rotary(value):
            pair = tuple(self.draw((_BATCH, self.tokens, each.shape[2])).tanh() for each in value)
            self.recording.rotary[place] = pair
            return tuple(map(torch.clone, pair))
        if isinstance(value, Tensor) and value.dim() == 4:
            term = self.draw(
                (_BATCH, value.shape[1], self.tokens, self.tokens + _CACHED * self.has_cache)
            )
            if value.dtype == torch.bool:
                term = term > 0
                term[..., 0] = True
            elif not value.dtype.is_floating_point:
                return Sealed()
            self.recording.terms[place] = term
            return term.clone()
        return _Cache(partial(self.update, place)) if hasattr(type(value), "update") else Sealed()

    def update(self, place: int, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        recording = self.recording
        if recording.cache is not None:
            raise Unfollowable
        with torch._C.DisableTorchFunction():
            longer = [self.draw((*t.shape[:2], self.tokens + _CACHED, t.shape[3])) for t in (k, v)]
        recording.cache, recording.stored = place, (k.clone(), v.clone(), *longer)
        recording.update = _builder((args, kwargs), self.arguments)
        return tuple(map(torch.clone, longer))

    def call(self, module: Any, copy: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (is_linear(module) or is_row_norm(module)):
            if not keeps_nothing_outside(type(copy).forward):
                raise Unfollowable
            before = contents(copy)
            result = copy.forward(*args, **kwargs)
            if contents(copy) != before:
                raise Unfollowable
            return result
        (x,) = args
        width = module.out_features if is_linear(module) else row_norm_of(module).width
        if kwargs or x.shape[:-1] != self.recording.x.shape[:-1]:
            raise Unfollowable
        with torch._C.DisableTorchFunction():
            use = Use(module, x.clone(), self.draw((*x.shape[:-1], width)))
        (self.recording.linears if is_linear(module) else self.recording.norms).append(use)
        return use.result.clone()


def record(
    layer: nn.Module, values: Sequence[Any], names: Sequence[str], draw: Random
) -> Recording | None:
    """One small call whose arguments are of the kinds of `values`. The last ones are keywords."""
    recorder = _Recorder(values, draw)
    recording, count = recorder.recording, len(values) - len(names)
    seal = partial(sealed, otherwise=partial(_shown, recording.read))
    copy = Shadows(recorder.call, as_in_eval=True, seal=seal).of(layer)
    named = dict(zip(names, recorder.arguments[count:], strict=True))
    try:
        with _SizeBlind():
            recording.result = recorder.call(layer, copy, *recorder.arguments[:count], **named)
    except MemoryError:
        raise
    except (Exception, Unfollowable):
        # The stock code then runs, and raises again any error that was not about a stand-in.
        return None
    return recording
