"""Copies of modules on which a `forward` can be run without touching anything real."""

import dis
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from onepass.torch._modules.mixin import stock_type

SCALARS = (types.NoneType, bool, int, float, str, torch.dtype)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_OWN = set(vars(nn.Module())) - {"training"}
_CONTAINERS = (list, dict, set, deque, torch.Tensor)
_PURE_MODULES = {"torch", "math", "operator"}


class Unfollowable(BaseException):
    """The code did something that a probe cannot follow. `except Exception` does not hide it."""


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise Unfollowable


class Sealed:
    """Stands for an object that code may hand on, but not use or ask about."""

    __class__ = property(refuse)
    __getattr__ = __setattr__ = __bool__ = __eq__ = __ne__ = __hash__ = refuse
    __str__ = __format__ = refuse


def sealed(value: Any, otherwise: Callable[[Any], Any] = lambda _: Sealed()) -> Any:
    """What cannot change stays as it is, and so does a tensor that says that it is read-only."""
    if isinstance(value, (*SCALARS, *_FUNCTIONS)) or getattr(type(value), "is_read_only", False):
        return value
    if type(value) is tuple:
        return tuple(sealed(each, otherwise) for each in value)
    return otherwise(value)


class Shadows:
    """Makes copies whose tensors and mutable attributes are sealed.

    Calling a copy calls `on_call(module, copy, *args, **kwargs)`. The copies of the `hidden`
    modules show nothing at all. `seal` makes what the others show of an attribute.
    """

    def __init__(
        self,
        on_call: Callable[..., Any],
        *,
        as_in_eval: bool,
        hidden: Container[nn.Module] = (),
        seal: Callable[[Any], Any] = sealed,
    ) -> None:
        self._on_call, self._as_in_eval, self._hidden = on_call, as_in_eval, hidden
        self._seal = seal
        self.copies: dict[nn.Module, Any] = {}

    def of(self, module: Any) -> Any:
        if module is None or module in self.copies:
            return self.copies.get(module)
        copy: Any = object.__new__(stock_type(module))
        self.copies[module] = copy
        own = vars(copy)
        seal = (lambda _: Sealed()) if module in self._hidden else self._seal
        for name, value in vars(module).items():
            is_ours = name.startswith("_onepass")
            own[name] = value if name in _OWN else sealed(value) if is_ours else seal(value)
        own.pop("forward", None)
        own.update(
            training=module.training and not self._as_in_eval,
            _compiled_call_impl=partial(self._on_call, module, copy),
            _non_persistent_buffers_set=set(),
            _parameters={name: sealed(value) for name, value in module._parameters.items()},
            _buffers={name: sealed(value) for name, value in module._buffers.items()},
            _modules={name: self.of(child) for name, child in module._modules.items()},
        )
        return copy


def contents(copy: Any) -> list[int]:
    """Changes when code sets anything on a copy."""
    tables = vars(copy), copy._parameters, copy._buffers, copy._modules
    return [id(value) for table in tables for value in table.values()]


def _named_outside(forward: Any) -> list[Any] | None:
    """What its own code names outside it. None if it sets a global, or prints."""
    function = inspect.unwrap(forward)
    if not isinstance(function, types.FunctionType):
        return None
    used = [*inspect.getclosurevars(function).nonlocals.values()]
    for instruction in dis.get_instructions(function):
        if instruction.opname == "STORE_GLOBAL" or instruction.argval == "print":
            return None
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
            used.append(function.__globals__[instruction.argval])
    return used


def is_self_contained(forward: Any) -> bool:
    """Whether its own code names nothing outside it but functions, classes and PyTorch."""
    used = _named_outside(forward)
    return used is not None and all(
        value.__name__.partition(".")[0] in _PURE_MODULES
        if isinstance(value, types.ModuleType)
        else isinstance(value, (*_FUNCTIONS, type))
        for value in used
    )


@functools.cache
def keeps_nothing_outside(forward: Any) -> bool:
    """A looser test, which lets it look things up in a registry, or log a warning."""
    used = _named_outside(forward)
    return used is not None and not any(isinstance(value, _CONTAINERS) for value in used)
