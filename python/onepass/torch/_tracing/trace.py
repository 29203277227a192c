"""Traces a module's own `forward`, on copies that hold no weights and have no hooks."""

import contextlib
import contextvars
import gc
import logging
import math
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from onepass.torch._modules.mixin import Fused
from onepass.torch._stored import has_our_class
from onepass.torch._tracing.inputs import SCALARS, Inputs, Observed, Update, expression
from onepass.torch._tracing.outside import Guard, Watcher, watcher_paused
from onepass.torch._tracing.source import Source, UntraceableError

_BOOKKEEPING = {*vars(nn.Module()), "forward", "__module__", "_compiled_call_impl"} - {"training"}
Forward = Callable[..., Any]
"""Takes a module, and the arguments of its `forward`."""
FAILED = "its trace raises"
_LOGGERS = "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"
_MOST_OPERATIONS = 600
"""A layer has up to 200. A loop over the tokens, as in RWKV, would be traced for minutes."""
_MOST_DIVISIONS = 4
"""Sizes with more, as Swin's windows have, take SymPy seconds for each operation."""
_LOCK = threading.Lock()
"""PyTorch's tracer keeps its state for the whole process."""
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@dataclass(eq=False)
class Trace:
    """What a module does, or why that is not known, wherever its guards hold.

    The lines of `static` read `modules`, and append the objects that they look into to `tables`.
    Those of `dynamic` read `args`, `kwargs` and the variables `kept`. Each placeholder of the graph
    is named after one of their variables, or is a result of an update.
    """

    static: Source
    kept: list[str]
    dynamic: Source
    outside: Guard
    guards: list[Any] = field(default_factory=list)
    """The conditions on sizes that are still to be checked, once an update has told its length."""
    symbols: set[str] = field(default_factory=set)
    """Those that `static` and `dynamic` define."""
    foreseen: set[str] = field(default_factory=set)
    """The lengths of updates that `dynamic` sets to what the guards will ask of them."""
    failure: str = ""
    module: fx.GraphModule | None = None
    rows: fx.Node | None = None
    """The first argument."""
    results: list[Any] = field(default_factory=list)
    structure: Any = None
    updates: dict[fx.Node, Update] = field(default_factory=dict)
    recalled: dict[str, tuple[fx.Node, ...]] = field(default_factory=dict)
    """The keys and the values of each int8 layer that it reads, by that layer's variable."""
    assignments: list[str] = field(default_factory=list)
    """Lines that make the call's other changes to its arguments."""
    branches: list[str] = field(default_factory=list)
    """Its conditions on sizes, in words, where they bound its batch or its length."""
    pinned: dict[int, int] = field(default_factory=dict)
    """By axis, the sizes of the first argument, but for the last, that it holds for exactly."""
    unguarded: int = 0
    """How many lines of `dynamic` come before its guards on sizes."""

    def give_up(self, reason: str) -> None:
        """Makes it a failure, whatever the sizes are."""
        self.failure, self.pinned = reason, {}
        del self.dynamic.lines[self.unguarded :]


def _own_class(module: nn.Module) -> type:
    return (
        module.stock_class if isinstance(module, Fused) and has_our_class(module) else type(module)
    )


def _is_int8_linear(module: nn.Module) -> bool:
    return getattr(type(module), "kind", None) in ("int8_linear", "int8_conv1d")


def attributes(module: nn.Module) -> dict[str, Any]:
    """Those that its own code has set."""
    items = vars(module).items()
    return {n: v for n, v in items if n not in _BOOKKEEPING and not n.startswith("_onepass")}


def outline(modules: Sequence[nn.Module], varying: Collection[str]) -> Hashable:
    """Modules with equal outlines may share a trace, if its static lines then hold.

    `modules` are one's `modules()`. The integer attributes `varying` are traced as symbols.
    """
    places = {module: place for place, module in enumerate(modules)}

    def shown(name: str, value: object) -> object:
        is_constant = type(value) in SCALARS and not (type(value) is int and name in varying)
        return name, type(value), repr(value) if is_constant else None

    return tuple(
        (
            _own_class(module),
            _is_int8_linear(module),
            *(shown(*item) for item in attributes(module).items()),
            *((name, places.get(child)) for name, child in module._modules.items()),  # type: ignore[arg-type]
            *((n, t is None) for n, t in (*module._parameters.items(), *module._buffers.items())),
        )
        for module in modules
    )


def _product(copy: Any, is_transposed: bool, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """All that an int8 layer computes, whatever its stock code is."""
    (x,) = *args, *kwargs.values()
    weight = copy.weight.t() if is_transposed else copy.weight
    return nn.functional.linear(x, weight, copy._parameters.get("bias"))


def _contents(copy: nn.Module) -> list[object]:
    tables = vars(copy), copy._parameters, copy._buffers, copy._modules
    return [value for table in tables for value in table.values()]


def _copies(inputs: Inputs, modules: Sequence[nn.Module], varying: Collection[str]) -> list[Any]:
    static = inputs.static
    copies: list[Any] = [object.__new__(_own_class(module)) for module in modules]
    for place, (module, copy) in enumerate(zip(modules, copies, strict=True)):
        inputs.copies[module] = static.let(f"modules[{place}]"), copy
    for module, (name, copy) in inputs.copies.items():

        def shown(table: str, key: str, value: object, name: str = name) -> object:
            if type(value) in SCALARS and not (type(value) is int and key in varying):
                return value  # It is part of the outline.
            read = static.let(f"{name}.{table}[{static.constant(key)}]")
            if type(value) is int:
                return inputs.integer(static, read, value)
            return inputs.stand_in(static, read, value)

        own = vars(copy)
        own.update(vars(nn.Module()))
        own.update({key: shown("__dict__", key, v) for key, v in attributes(module).items()})
        for table in ("_parameters", "_buffers"):
            own[table] = {key: shown(table, key, v) for key, v in vars(module)[table].items()}
        children = module._modules.items()
        own["_modules"] = OrderedDict(
            (n, c if c is None else inputs.copies[c][1]) for n, c in children
        )
        if _is_int8_linear(module):
            own["forward"] = partial(
                _product, copy, getattr(type(module), "kind", "") == "int8_conv1d"
            )
        own["_compiled_call_impl"] = getattr(copy, "forward", None)  # Past the global hooks too.
    return copies


class _Call(NamedTuple):
    modules: Sequence[nn.Module]
    varying: Collection[str]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    forward: Forward | None
    any_width: bool


class _FakeCpu(FakeTensorMode):
    """Its parent would fake CUDA too. PyTorch 2.10 then crashes, once the thread has ended."""

    avoid_device_init = False


def _divisions(x: Tensor) -> int:
    """The distinct quotients and remainders in its sizes."""
    sizes: list[Any] = [size for size in x.shape if isinstance(size, torch.SymInt)]
    return len({part for size in sizes for part in size.node._expr.atoms(sympy.Function)})


class _Unwatched(TorchFunctionMode):
    """Being watched slows Python down, and PyTorch's own code is most of a trace."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self._nodes = graph.nodes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self._nodes) > _MOST_OPERATIONS:
            raise UntraceableError(f"it has more than {_MOST_OPERATIONS} operations")
        is_theirs = str(getattr(func, "__module__", None) or "torch").startswith("torch")
        with watcher_paused() if is_theirs else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and _divisions(result) > _MOST_DIVISIONS:
                raise UntraceableError("it divides its tokens into windows or blocks")
            return result


def _record(found: Trace, inputs: Inputs, call: _Call) -> None:
    modules, varying, args, kwargs, forward, _ = call
    inputs.tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    dynamic = inputs.dynamic
    dynamic.require(f"len(args) == {len(args)} and (*kwargs,) == {dynamic.constant((*kwargs,))}")
    names = [dynamic.name() for _ in (*args, *kwargs)]
    dynamic.lines.append(f"{', '.join(names)}, = (*args, *kwargs.values())")
    copies = _copies(inputs, modules, varying)
    pairs = zip(names, (*args, *kwargs.values()), strict=True)
    values = [inputs.stand_in(dynamic, name, value) for name, value in pairs]
    found.rows = inputs.argument(values[0])
    before = [*map(_contents, copies)]
    sys.settrace(inputs.watcher.notice)
    try:
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        with _Unwatched(inputs.tracer.graph):
            run = copies[0].forward if forward is None else partial(forward, copies[0])
            result = run(*values[: len(args)], **named)
    finally:
        sys.settrace(None)
    for copy, contents in zip(copies, before, strict=True):
        if [*map(id, _contents(copy))] != [*map(id, contents)]:
            raise UntraceableError(f"its {type(copy).__name__} sets an attribute")
    leaves, found.structure = pytree.tree_flatten(result, lambda leaf: type(leaf) is Observed)
    found.results = [inputs.argument(leaf) for leaf in leaves]
    # Only what a graph returns is sure to stay in it.
    inputs.tracer.graph.call_function(torch._assert, (True, [*found.results, *inputs.updates]))


def _branches(env: ShapeEnv, inputs: Inputs) -> list[str]:
    """A width that the weights fix is no branch."""
    words = {0: "the batch", 1: "the length", len(inputs.rows) - 1: "the width"}
    sizes = {size.node._expr: a for a, size in enumerate(inputs.rows) if not isinstance(size, int)}
    names = {symbol: sympy.Symbol(words.get(a, f"axis {a}")) for symbol, a in sizes.items()}
    found = []
    for guard in dict.fromkeys(each.expr for each in env.guards):
        if len(guard.free_symbols) == 1 and guard.free_symbols <= names.keys():
            named = guard.subs(names)
            if not (isinstance(named, sympy.Eq) and named.lhs == sympy.Symbol("the width")):
                found.append(expression(named))
    return found


def _attempt(call: _Call, *, has_symbolic_integers: bool = True) -> Trace:
    env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    watcher = Watcher({_own_class(m) for m in call.modules if not _is_int8_linear(m)})
    inputs = Inputs(
        env, watcher, has_symbolic_integers=has_symbolic_integers, any_width=call.any_width
    )
    inputs.static.constants.update(math=math, torch=torch)
    found = Trace(inputs.static, inputs.kept, inputs.dynamic, watcher.guard)
    try:
        with torch.no_grad(), _FakeCpu(shape_env=env):
            found.module = proxy_tensor.make_fx(
                lambda: _record(found, inputs, call), pre_dispatch=True
            )()
    except MemoryError:
        raise
    except UntraceableError as reason:
        found.failure = str(reason)
    except Exception as error:
        # The module's own code then runs, and raises it again if it was not about a stand-in.
        if isinstance(error, TypeError) and "SymInt" in str(error) and has_symbolic_integers:
            watcher.undo()
            return _attempt(call, has_symbolic_integers=False)
        found.failure = f"{FAILED} {type(error).__name__}: {error}".splitlines()[0]
    finally:
        if watcher.undo():
            found.failure = "it changes something outside itself"
    found.updates, found.assignments = inputs.updates, inputs.assignments
    found.symbols, found.recalled = inputs.symbols, inputs.recalled
    found.branches, found.unguarded = _branches(env, inputs), len(inputs.dynamic.lines)
    sizes = {a: size.node.expr for a, size in enumerate(inputs.rows[:-1]) if type(size) is not int}
    found.pinned = {axis: int(size) for axis, size in sizes.items() if size.is_number}
    for symbol in env.replacements:
        # PyTorch may have renamed a size after an update's length, which a guard equates with it.
        other = env.replace(symbol)
        if str(symbol) in inputs.symbols and not {*map(str, other.free_symbols)} <= inputs.symbols:
            if other.is_Symbol:
                inputs.dynamic.lines.append(f"{other} = {symbol}")
                found.foreseen.add(str(other))
            else:
                found.failure = "its sizes depend on the length of its cache"
    for guard in dict.fromkeys(each.expr for each in env.guards):
        if {*map(str, guard.free_symbols)} <= inputs.symbols:
            inputs.dynamic.require(expression(guard))
        else:
            found.guards.append(guard)
    return found


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """PyTorch logs the errors of a trace as it raises them. They become its `failure` instead.

    The garbage collector waits, as the code that it runs would be taken for the module's.
    """
    was_collecting = gc.isenabled()
    thread, loggers = threading.get_ident(), [*map(logging.getLogger, _LOGGERS)]

    def is_foreign(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for logger in loggers:
        logger.addFilter(is_foreign)
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
        for logger in loggers:
            logger.removeFilter(is_foreign)


def trace(
    modules: Sequence[nn.Module],
    varying: Collection[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    forward: Forward | None = None,
    *,
    any_width: bool = False,
) -> Trace:
    """Of a call of the first of `modules`, or of `forward` in its place.

    The first argument must be a tensor. With `any_width` its last size is a symbol too.
    """
    # A new thread has none of the caller's modes, and no interrupt can leave PyTorch half patched.
    with ThreadPoolExecutor(1) as pool:

        def locked() -> Trace:
            with _LOCK, _undisturbed():
                return _attempt(_Call(modules, varying, args, kwargs, forward, any_width))

        return pool.submit(contextvars.copy_context().run, locked).result()
