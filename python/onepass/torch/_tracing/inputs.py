"""The stand-ins that traced code gets for its arguments and its attributes.

Each thing that the code reads becomes a line that reads it again, and a guard on what was found.
"""

import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import SymInt, Tensor, fx, nn
from torch._dynamo.source import ConstantSource
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from onepass.torch._padding import Lazy
from onepass.torch._tracing.outside import Watcher, watcher_paused
from onepass.torch._tracing.source import Source, UntraceableError

SCALARS = (types.NoneType, bool, int, float, str, torch.dtype, torch.device, torch.Size)
_FIXED = (types.FunctionType, types.BuiltinFunctionType, type, types.ModuleType, enum.Enum)
_PLAIN = (Tensor, nn.Parameter, Lazy)
_print = PythonPrinter().doprint


def expression(size: Any) -> str:
    """A symbolic number in terms of the variables that are named after its symbols."""
    return str(_print(size.node.expr if hasattr(size, "node") else size))


class Update(NamedTuple):
    """A call of a cache's `update`, which stays a call. Its results are inputs of the graph."""

    cache: str
    results: tuple[fx.Node, ...]
    checks: list[str]
    """Conditions on the results. The first is that they are tensors."""
    sizes: dict[str, str]
    """How to find the symbols that they bring."""
    layer: str | None
    """Its index, if that is a stock one of a `DynamicCache`. Its length is then known before."""


def _is_cache(value: object) -> bool:
    """Whether it may be one of the objects that `_cache.layers` knows."""
    return type(value).__module__ in ("transformers.cache_utils", "onepass.torch._cache.layers")


class Inputs:
    """`static` is what a module holds, and is read once for each module. `dynamic` is a call's."""

    def __init__(
        self, env: ShapeEnv, watcher: Watcher, *, has_symbolic_integers: bool, any_width: bool
    ) -> None:
        self.env, self.watcher = env, watcher
        self._has_symbolic_integers, self._any_width = has_symbolic_integers, any_width
        self.static = Source()
        self.dynamic = Source(self.static)
        self.copies: dict[nn.Module, tuple[str, nn.Module]] = {}
        self.kept: list[str] = []
        """The static variables that a call needs."""
        self.symbols: set[str] = set()
        """Those that are known before any update."""
        self.updates: dict[fx.Node, Update] = {}
        self.recalled: dict[str, tuple[fx.Node, ...]] = {}
        """The keys and the values of each int8 layer that the code reads, by its variable."""
        self._recalls: dict[int, tuple[str, tuple[Tensor, ...]]] = {}
        self.assignments: list[str] = []
        self.written: set[int] = set()
        self.rows: tuple[Any, ...] = ()
        """The sizes of the first argument."""
        self.key_lengths: list[SymInt] = []
        self.tracer: Any = None
        """It is set before anything is read."""

    def _track(self, value: Any, name: str) -> Any:
        proxy = self.tracer.create_proxy("placeholder", name, (), {})
        proxy_tensor.track_tensor_tree(value, proxy, constant=None, tracer=self.tracer)
        return value

    def _size(self, hint: int) -> SymInt:
        source = ConstantSource(self.static.name("size"))
        symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return self.env.create_symintnode(symbol, hint=hint, source=source)  # type: ignore[return-value]

    def _fake(self, sizes: Any, dtype: torch.dtype, name: str) -> Tensor:
        with proxy_tensor.disable_proxy_modes_tracing():
            fake = torch.empty(sizes, dtype=dtype, device="cpu")
        return self._track(fake, name)  # type: ignore[no-any-return]

    def integer(self, source: Source, name: str, value: int) -> int | SymInt:
        """One that only needs a guard if the code looks at it."""
        if not self._has_symbolic_integers:
            source.require(f"type({name}) is int and {name} == {value}")
            return value
        source.require(f"type({name}) is int")
        origin = ConstantSource(name)
        symbol = self.env.create_unspecified_symbol(value, origin, DimDynamic.DYNAMIC)
        source.lines.append(f"{symbol} = {name}")
        self.symbols.add(str(symbol))
        self.kept += [str(symbol)] if source is self.static else []
        number = self.env.create_symintnode(symbol, hint=value, source=origin)
        return self._track(number, str(symbol))  # type: ignore[no-any-return]

    def _usual_size(self, value: Any, axis: int, is_argument: bool) -> Any:
        """A constant or a known symbol, or None for a new one. Any choice is right, and guarded."""
        size, rank = value.shape[axis], len(value.shape)
        is_last = axis == rank - 1
        if size < 2 or not self.rows:
            return size if size < 2 or (is_last and not self._any_width) else None
        if rank == 4 and (axis == 1 or (is_last and not is_argument)):
            return size  # It counts heads, or the columns of one.
        leading = self.rows[:-1] if axis == 0 or rank == 2 else self.rows[-2:-1]
        known = next((each for each in leading if _hint(each) == size), None)
        is_mask = is_argument and size != _hint(self.rows[-1])
        is_batch = value.shape[0] in (1, _hint(self.rows[0]))
        is_rows = rank == 3 and (known is None or (is_batch and not is_mask))
        is_width = is_last and (is_rows or (rank == 2 and known is None))
        return size if is_width and value.dtype.is_floating_point else known

    def _tensor(self, source: Source, name: str, value: Tensor, is_argument: bool) -> Tensor:
        dtype = source.constant(value.dtype)
        if source is self.static:
            shape = source.constant(value.shape)
            is_tensor = f"isinstance({name}, {source.constant(Tensor)})"
            source.require(f"{is_tensor} and {name}.dtype is {dtype} and {name}.shape == {shape}")
            self.kept.append(name)
            return self._fake(value.shape, value.dtype, name)
        # The caller has examined the first argument, whose every attribute may be slow to read.
        if self.rows:
            plain = f"type({name}) in {source.constant(_PLAIN)} and {name}.is_cpu"
            is_plain = type(value) in _PLAIN and value.is_cpu
            source.require(f"({plain}) is {is_plain}")
            if not is_plain:
                raise UntraceableError(f"it is given a {type(value).__name__} on {value.device}")
        return self._fake(self._sizes(source, name, value, is_argument), value.dtype, name)

    def _sizes(self, source: Source, name: str, value: Any, is_argument: bool) -> list[Any]:
        """Of anything that has a shape and a type."""
        shape, dtype = source.let(f"{name}.shape"), source.constant(value.dtype)
        source.require(f"{name}.dtype is {dtype} and len({shape}) == {len(value.shape)}")
        sizes = []
        for axis in range(len(value.shape)):
            if (size := self._usual_size(value, axis, is_argument)) is None:
                size = self._size(value.shape[axis])
                source.lines.append(f"{size} = {shape}[{axis}]")
                source.require(f"{size} > 1")
                self.symbols.add(str(size))
            else:
                source.require(f"{shape}[{axis}] == {expression(size)}")
            sizes.append(size)
        self.key_lengths += sizes[3:4] if is_argument else []
        self.rows = self.rows or tuple(sizes)
        return sizes

    def recall(self, name: str, layer: Any) -> tuple[Tensor, ...]:
        """The keys and the values of an int8 layer, which are not turned into floats for this."""
        if id(layer) not in self._recalls:
            sizes = self._sizes(self.dynamic, name, layer, False)
            pair = tuple(self._fake(sizes, layer.dtype, self.dynamic.name()) for _ in range(2))
            self._recalls[id(layer)] = name, pair
            self.recalled[name] = tuple(map(self.argument, pair))
        first, pair = self._recalls[id(layer)]
        self.dynamic.require(f"{name} is {first}")
        return pair

    def stand_in(self, source: Source, name: str, value: Any, above: tuple[int, ...] = ()) -> Any:
        """For the variable `name`. `above` identifies the objects that it was read from."""
        constant = source.constant
        if type(value) is int and source is self.dynamic:
            return self.integer(source, name, value)
        if value is None or type(value) is bool or isinstance(value, _FIXED):
            source.require(f"{name} is {constant(value)}")
            self.watcher.visit(value)
            return value
        if isinstance(value, Tensor):
            return self._tensor(source, name, value, not above)
        if isinstance(value, nn.Module) and value in self.copies:
            source.require(f"{name} is {self.copies[value][0]}")
            return self.copies[value][1]
        source.require(f"type({name}) is {constant(type(value))}")
        if type(value) in SCALARS:
            source.require(f"{name} == {constant(value)}")
            return value

        def part(suffix: str, inner: object) -> Any:
            return self.stand_in(source, source.let(name + suffix), inner, above)

        if type(value) is tuple:
            source.require(f"len({name}) == {len(value)}")
            return tuple(part(f"[{place}]", each) for place, each in enumerate(value))
        if isinstance(value, types.MethodType):
            function = part(".__func__", value.__func__)
            return types.MethodType(function, part(".__self__", value.__self__))
        if isinstance(value, functools.partial):
            args, keywords = part(".args", value.args), part(".keywords", value.keywords)
            return lambda *a, **k: part(".func", value.func)(*args, *a, **{**keywords, **k})
        return Observed(self, source, name, value, (*above, id(value)))

    def update(self, cache: "Observed", k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """What Transformers' caches do is unknown but for the shapes: each result is longer."""
        _, _, name, real, _ = _state(cache)
        if not all(isinstance(each, Tensor) and each.dim() == 4 for each in (k, v)):
            raise UntraceableError("it updates a cache with more than keys and values")
        self.written.add(id(real))
        given = pytree.tree_map(self.argument, ((k, v, *args), kwargs))
        node = self.tracer.graph.call_function(Update, *given)
        with watcher_paused():
            index, length = self._known_length(
                cache, k.shape[2], (*args, kwargs.get("layer_idx"))[0]
            )
            if index is None:
                length = self._size(max(self._expected_length(real, k.shape[2], args), 2))
        names = [self.dynamic.name() for _ in (k, v)]
        kind, results = self.dynamic.constant(Tensor), []
        checks = [" and ".join(f"type({own}) is {kind}" for own in names)]
        checks += [f"{length} > 1"] if index is None else []
        for each, own in zip((k, v), names, strict=True):
            sizes = *each.shape[:2], length, each.shape[3]
            results.append(self._fake(sizes, each.dtype, own))
            checks.append(f"{own}.dtype is {self.dynamic.constant(each.dtype)}")
            checks.append(f"{own}.shape == ({', '.join(map(expression, sizes))})")
        nodes = tuple(map(self.argument, results))
        new = {str(length): f"{names[0]}.size(-2)"} if index is None else {}
        self.updates[node] = Update(name, nodes, checks, new, index)
        return tuple(results)

    def _known_length(self, cache: "Observed", added: Any, layer: Any) -> tuple[str | None, Any]:
        """An update's layer and the number of keys that it returns, if they can be told before."""
        _, source, name, real, _ = _state(cache)
        if not _is_cache(real) or not isinstance(layer, int | SymInt):
            return None, None
        from onepass.torch._cache import layers

        used = (each.node.expr.free_symbols for each in (added, layer) if type(each) is SymInt)
        if not layers.is_dynamic(real) or {str(s) for each in used for s in each} - self.symbols:
            return None, None
        source.constants.update(for_writing=layers.for_writing)
        index, hint = expression(layer), layers.keys_after(real, _hint(layer), _hint(added))
        keys = source.let(
            f"{source.constant(layers.keys_after)}({name}, {index}, {expression(added)})"
        )
        if hint is None or hint < 2:
            source.require(f"{keys} == {hint}")
            return None if hint is None else index, hint
        source.require(f"{keys} is not None and {keys} > 1")
        source.lines.append(f"{(length := self._size(hint))} = {keys}")
        self.symbols.add(str(length))
        return index, length

    def _expected_length(self, cache: Any, added: int | SymInt, args: tuple[Any, ...]) -> int:
        """Only a hint: the trace takes the branches for this length, and guards them."""
        layer = [_hint(each) for each in args[:1] if isinstance(each, int | SymInt)]
        try:
            return int(cache.get_mask_sizes(_hint(added), *layer)[0])
        except (AttributeError, LookupError, TypeError):  # It is not of Transformers 5.
            is_masked = self.key_lengths and str(added) == str(self.rows[-2])
            return _hint(self.key_lengths[0] if is_masked else added)

    def argument(self, value: Any) -> Any:
        """How the graph refers to a value that the code has made or was given."""
        if type(value) is Observed:
            return self.tracer.create_proxy("placeholder", _state(value).name, (), {}).node
        if isinstance(value, Tensor | SymInt):
            found = self.tracer.unwrap_proxy(value)
            if isinstance(found, fx.Proxy):
                return found.node
            value = found
        if type(value) not in SCALARS:
            raise UntraceableError(f"it hands on a {type(value).__name__}")
        return value


def _hint(size: int | SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint)  # type: ignore[arg-type]


class _State(NamedTuple):
    inputs: Inputs
    source: Source
    name: str
    real: Any
    above: tuple[int, ...]


def _state(observed: "Observed") -> _State:
    return object.__getattribute__(observed, "state")  # type: ignore[no-any-return]


def _readable(observed: "Observed") -> _State:
    """Reads are made before the call's writes, so none may depend on one."""
    inputs, source, name, real, above = state = _state(observed)
    if not inputs.written.isdisjoint(above):
        raise UntraceableError(f"it reads a {type(real).__name__} that it has changed")
    if source is inputs.static and (line := f"tables.append({name})") not in source.lines:
        source.lines.append(line)
    return state


def _read(observed: "Observed", template: str, get: Callable[[Any], object]) -> Any:
    inputs, source, name, real, above = _readable(observed)
    value = get(real)
    return inputs.stand_in(source, source.let(template.format(name)), value, above)


def _fact(observed: "Observed", template: str, get: Callable[[Any], object]) -> Any:
    _, source, name, real, _ = _readable(observed)
    source.require(f"{template.format(name)} == {source.constant(value := get(real))}")
    return value


def _key(observed: "Observed", key: Any) -> tuple[str, Any]:
    """Its text, and its value in this call. Static reads cannot wait for a call's symbols."""
    inputs, source, *_ = _state(observed)
    if isinstance(key, SymInt):
        known = inputs.kept if source is inputs.static else inputs.symbols
        if expression(key) in known:
            return expression(key), _hint(key)
        key = int(key)
    if type(key) not in SCALARS and not isinstance(key, type):
        raise UntraceableError(f"it looks up a {type(key).__name__}")
    return source.constant(key), key


def _refuse(observed: "Observed", *_: object) -> NoReturn:
    raise UntraceableError(f"it changes or compares a {type(_state(observed).real).__name__}")


def _get(observed: "Observed", key: Any, default: Any = None) -> Any:
    return observed[key] if key in observed else default  # noqa: SIM401


_OF_DICTS: dict[str, Callable[..., Any]] = {
    "get": _get,
    "keys": tuple,
    "values": lambda observed: [observed[key] for key in observed],
    "items": lambda observed: [(key, observed[key]) for key in observed],
}


class _Unknown:
    """A number that may be handed on, but not looked at."""

    def __eq__(self, *_: object) -> NoReturn:
        raise UntraceableError("it asks for the length of a cache that it has updated")

    __bool__ = __hash__ = __eq__


class Observed:
    """Stands for an object that could change, such as a config or a cache."""

    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "state", _State(*state))

    def __getattribute__(self, attribute: str) -> Any:
        inputs, source, _, real, _ = _state(self)
        if attribute == "__class__":
            return type(real)
        if isinstance(real, dict) and attribute in _OF_DICTS:
            return functools.partial(_OF_DICTS[attribute], self)
        if attribute == "get_seq_length" and id(real) in inputs.written:
            return lambda *_, **__: _Unknown()  # T5 asks, and has no use for the answer.
        if attribute in ("keys", "values") and _is_cache(real) and hasattr(type(real), "stock"):
            if source is not inputs.dynamic:
                raise UntraceableError("it holds a cache")
            return inputs.recall(_readable(self).name, real)[attribute == "values"]
        key = source.constant(attribute)
        if not hasattr(real, attribute):
            _fact(self, f"hasattr({{}}, {key})", lambda _: False)
            raise AttributeError(attribute)
        if isinstance(getattr(real, attribute), types.BuiltinMethodType):
            raise UntraceableError(f"it calls {attribute} of a {type(real).__name__}")
        if attribute == "update" and source is inputs.dynamic and hasattr(real, "__dict__"):
            _readable(self)
            return functools.partial(inputs.update, self)
        function = inspect.getattr_static(real, attribute, None)
        if isinstance(function, types.FunctionType) and attribute not in getattr(
            real, "__dict__", ()
        ):
            inputs.watcher.visit(function)
            return types.MethodType(function, self)
        return _read(self, f"getattr({{}}, {key})", lambda real: getattr(real, attribute))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(_state(self).real, nn.Module):
            return self.__getattribute__("__call__")(*args, **kwargs)
        if self._forward_hooks or self._forward_pre_hooks:
            raise UntraceableError("it calls a module outside it that has a hook")
        return self.forward(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        text, value = _key(self, key)
        return _read(self, f"{{}}[{text}]", lambda real: real[value])

    def __contains__(self, key: Any) -> bool:
        text, value = _key(self, key)
        return bool(_fact(self, f"({text} in {{}})", lambda real: value in real))

    def __len__(self) -> int:
        return int(_fact(self, "len({})", len))

    def __bool__(self) -> bool:
        return bool(_fact(self, "bool({})", bool))

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(_state(self).real, list | tuple | dict):
            _refuse(self)
        return iter(tuple(_read(self, "tuple({})", tuple)))

    def __setitem__(self, key: Any, value: Any) -> None:
        inputs, source, name, real, _ = _state(self)
        if source is inputs.static or type(real) is not dict or type(value) not in SCALARS:
            _refuse(self)
        inputs.assignments.append(f"{name}[{_key(self, key)[0]}] = {source.constant(value)}")
        inputs.written.add(id(real))

    __setattr__ = __delattr__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse
