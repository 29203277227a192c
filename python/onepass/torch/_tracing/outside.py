"""What traced code reads outside its module and its arguments: globals, closures and classes.

PyTorch's trace guards none of them.
"""

import contextlib
import dis
import enum
import functools
import logging
import operator
import re
import sys
import traceback
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from onepass import _core
from onepass.torch._tracing.source import UntraceableError

_LIBRARIES = {"torch", "sympy", "mpmath", "onepass", "typing_extensions", *sys.stdlib_module_names}
_BYSTANDERS = "logging", "warnings", "importlib", "torch._logging"
"""What these call, such as a program's handlers, is no part of the traced code."""
_IMPURE = {"random", "time", "datetime", "secrets", "numpy.random"}
_CONTAINERS = (dict, list, set, deque)
_FIXED = (
    types.NoneType, int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, re.Pattern,
    logging.Logger, type(functools.cache(len)), types.GetSetDescriptorType, types.GenericAlias,
    types.MemberDescriptorType, types.UnionType, types.EllipsisType, types.WrapperDescriptorType,
    types.MethodDescriptorType,
)  # fmt: skip
_MISSING = object()


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _has_weights(value: object) -> bool:
    if isinstance(value, nn.Module):
        return bool(value._modules or value._parameters or value._buffers)
    return isinstance(value, Tensor)


def _contents(container: Any) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _is_same(now: tuple[object, ...], before: tuple[object, ...]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


@contextlib.contextmanager
def watcher_paused() -> Iterator[None]:
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)


class Guard:
    """Holds while the names and the containers that the code has read stay as they were."""

    def __init__(self) -> None:
        self.holds_weights = False
        """Whether keeping this might keep a model alive."""
        self._owners: list[Mapping[str, object] | types.CellType] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self.variables: list[tuple[ContextVar[object], object]] = []
        self.containers: list[tuple[Any, tuple[object, ...]]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._fingerprint = _core.fingerprint([])
        self._others: list[tuple[Any, tuple[object, ...]]] = []

    def add(self, owner: Mapping[str, object] | types.CellType, name: str, value: object) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(value)

    def add_container(self, container: Any) -> tuple[object, ...]:
        """Returns its contents."""
        self.containers.append((container, contents := _contents(container)))
        if type(container) is dict:
            # The code may have changed the earlier ones since they were added.
            self._dicts.append(container)
            olds = (old for each, old in self.containers if type(each) is dict)
            pairs = (zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True) for old in olds)
            self._fingerprint = _core.fingerprint([*map(dict, pairs)])
        else:
            self._others.append(self.containers[-1])
        return contents

    def holds(self) -> bool:
        if not _core.are_unchanged(self._owners, self._names, self._values):
            return False
        if _core.fingerprint(self._dicts) != self._fingerprint:
            return False
        for variable, value in self.variables:
            if variable.get(_MISSING) is not value:
                return False
        for container, before in self._others:  # noqa: SIM110 - a generator is slower
            if not _is_same(_contents(container), before):
                return False
        return True


class Watcher:
    """`notice` is for `sys.settrace`. It sees each function before that runs."""

    def __init__(self, classes: Iterable[type]) -> None:
        self.guard = Guard()
        self._codes: set[types.CodeType] = set()
        self._names = {"forward"}
        self._stored: set[str] = set()
        self._seen: dict[int, object] = {}
        self._owners: list[Any] = []
        self._functions: list[types.FunctionType] = []
        self._slots: dict[tuple[int, str], tuple[Any, object]] = {}
        for kind in classes:
            self._read(next(base for base in kind.__mro__ if "forward" in vars(base)), "forward")
            self.visit(kind)

    def notice(self, frame: types.FrameType, _event: str, _argument: object) -> None:
        if (code := frame.f_code) in self._codes:
            return
        if _is_library(frame.f_globals.get("__name__", "builtins")):
            self._codes.add(code)
            return
        callers = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
        if any(name.startswith(_BYSTANDERS) for name in callers):
            return
        self._codes.add(code)
        self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        for instruction in dis.get_instructions(code):
            action, name = instruction.opname, instruction.argval
            if action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in code.co_freevars):
                raise UntraceableError(f"{code.co_name} sets {name}")
            if action == "STORE_ATTR":
                self._stored.add(name)
            elif action == "LOAD_GLOBAL" and name in frame.f_globals:
                self._read(frame.f_globals, name)
            elif action == "LOAD_GLOBAL" and name in ("print", "open", "input"):
                raise UntraceableError(f"{code.co_name} calls {name}")
        self._follow()

    def _follow(self) -> None:
        """Takes in the attributes that the code names, and the closures of what has run."""
        count = -1
        while count != (count := len(self._seen)):
            for owner in list(self._owners):
                for name in (self._names & vars(owner).keys()) | self._stored:
                    self._read(owner, name)
            for function in [f for f in self._functions if f.__code__ in self._codes]:
                self._functions.remove(function)
                self.visit(function.__defaults__)
                for name, cell in zip(
                    function.__code__.co_freevars, function.__closure__ or (), strict=True
                ):
                    if name != "__class__" and cell != types.CellType():
                        self.guard.add(cell, "cell_contents", cell.cell_contents)
                        self.visit(cell.cell_contents)

    def _read(self, owner: Any, name: str) -> None:
        if (id(owner), name) not in self._slots:
            space = owner if isinstance(owner, dict) else vars(owner)
            self._slots[id(owner), name] = owner, (value := space.get(name, _MISSING))
            if value is not _MISSING:
                self.guard.add(space, name, value)
                self.visit(value)

    def visit(self, value: Any) -> None:
        """Notes something that the code can reach."""
        if id(value) in self._seen or isinstance(value, _FIXED) or type(value) is object:
            return
        self._seen[id(value)] = value
        cells = value.__closure__ or () if isinstance(value, types.FunctionType) else ()
        held = value, *(cell.cell_contents for cell in cells if cell != types.CellType())
        self.guard.holds_weights |= any(map(_has_weights, held))
        for part in self._parts(value):
            self.visit(part)

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, types.ModuleType):
            is_random = value.__name__ == "numpy" and "random" in self._names
            if value.__name__ in _IMPURE or is_random:
                raise UntraceableError(f"it uses the module {value.__name__}")
            if not _is_library(value.__name__):
                self._owners.append(value)
        elif isinstance(value, type):
            self._owners += [base for base in value.__mro__ if not _is_library(base.__module__)]
        elif isinstance(value, types.FunctionType):
            if not _is_library(value.__globals__.get("__name__")):
                self._functions.append(value)
            return (vars(value).get("__wrapped__"),)
        elif isinstance(value, _CONTAINERS):
            return self.guard.add_container(value)
        elif isinstance(value, ContextVar):
            self.guard.variables.append((value, value.get(_MISSING)))
            return (value.get(None),)
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, property):
            return (value.fget,)
        elif isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        elif isinstance(value, functools.cached_property):
            return (value.func,)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        elif isinstance(value, types.BuiltinFunctionType):
            return (value.__self__,)
        elif not str(type(value).__module__).startswith(("torch", "typing")):
            is_open = isinstance(value, types.SimpleNamespace | Namespace)
            is_open |= hasattr(value, "__dict__") and not _is_library(type(value).__module__)
            if not is_open:
                raise UntraceableError(f"it uses a {type(value).__name__}, which can change unseen")
            self._owners.append(value)
            return (type(value),)
        return ()

    def undo(self) -> bool:
        """Puts back whatever the code has changed, and returns whether there was anything."""
        is_changed = any(var.get(_MISSING) is not value for var, value in self.guard.variables)
        for (_, name), (owner, value) in self._slots.items():
            if not isinstance(owner, dict) and vars(owner).get(name, _MISSING) is not value:
                is_changed = True
                delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
        for container, before in self.guard.containers:
            if not _is_same(_contents(container), before):
                is_changed, half = True, len(before) // 2
                container.clear()
                if isinstance(container, dict):
                    for key, value in zip(before[:half], before[half:], strict=True):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)
        return is_changed
