"""The mixin of a module whose int8 layers run together with what lies between them."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from onepass import _core
from onepass.torch._int8 import fusions
from onepass.torch._int8.layers import Int8
from onepass.torch._int8.operators import without_gradient
from onepass.torch._int8.program import Program
from onepass.torch._int8.tracing import trace
from onepass.torch._modules.mixin import Fused, is_fused, stock_forward, stock_type, usable
from onepass.torch._padding import Lazy, computed, map_rows
from onepass.torch._transformer import layer

_PROGRAMS = "_onepass_programs"
_CACHES = _PROGRAMS, layer.RUNNERS


class _Guarded:
    """A block's program for one kind of call. It holds while nothing that it has read is set."""

    def __init__(self, block: nn.Module, args: Any, kwargs: Any, dtype: torch.dtype) -> None:
        self.program: Program | None = None
        self.is_row_wise = False
        self.tables: list[dict[Any, Any]] = []
        members = list(block.modules())
        if any(m._onepass is None for m in members if isinstance(m, Int8)):
            self.tables = [vars(m) for m in members if isinstance(m, Int8)]
        elif (found := trace(block, args, kwargs, dtype)) is not None:
            self.program = Program(found, fusions.find(found))
            self.is_row_wise = found.structure.is_leaf() and all(
                node.op in ("input", "linear", "norm", "activation") for node in found.nodes
            )
            for m in members:
                self.tables += m._modules, m._parameters, m._forward_hooks, m._forward_pre_hooks
                self.tables += [] if m in found.called or m is block else [vars(m)]
        # The block's own attributes hold this object, so keeping their table would make a cycle.
        own = [] if self.program is None else [vars(block)]
        self.fingerprint = _core.fingerprint(own + self.tables)
        # While these live, no new object can take the address of an old one.
        self.copies = [
            v for table in own + self.tables for n, v in table.items() if n not in _CACHES
        ]
        self.floats = [p for p in block.parameters() if type(p) is nn.Parameter]
        self.matrices = [p for p in self.floats if p.dim() > 1]

    def holds_for(self, block: nn.Module) -> bool:
        tables = self.tables if self.program is None else [block.__dict__, *self.tables]
        return _core.fingerprint(tables) == self.fingerprint


def _any_needy(values: Any) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def describe(block: Any, dtype: torch.dtype) -> str:
    """What its program does in eval mode, given only the arguments that it requires."""
    stock: Any = stock_type(block)
    parameters = list(inspect.signature(stock.forward).parameters.values())[1:]
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    args = [torch.empty(0, dtype=dtype, device="cpu")] * max(len(required), 1)
    found = trace(block, args, {}, dtype, as_in_eval=True)
    return "" if found is None else fusions.find(found).summary()


class Block(Fused):
    """It keeps nothing that is stored: the stock `forward` is traced again wherever it runs."""

    kind = "int8_block"
    does = "its int8 layers together"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if not (values and is_fused(self)) or torch.compiler.is_compiling():
            return stock_forward(self)(*args, **kwargs)
        if (result := self._as_a_layer(values, kwargs)) is not None:
            return result
        if Lazy in map(type, values):
            return self._on_lazy(args, kwargs)
        if torch.is_grad_enabled():
            with torch.no_grad():
                guarded = self._guarded(values, args, kwargs)
            # A float layer that is being trained may well get its gradient, if no input needs one.
            learns = guarded and _any_needy(guarded.matrices) and not _any_needy(values)
            if guarded and guarded.program and not learns:
                sources = (*values, *guarded.floats)
                return without_gradient(partial(guarded.program, values), sources)
        elif (guarded := self._guarded(values, args, kwargs)) and guarded.program:
            return guarded.program(values)
        return stock_forward(self)(*args, **kwargs)

    def _on_lazy(self: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not layer.is_marked(self):
            like_x = [torch.empty(0, dtype=args[0].dtype, device="cpu")]
            with torch.no_grad():
                guarded = self._guarded(like_x, like_x, {})
            if guarded and guarded.is_row_wise:
                return map_rows(args[0], partial(Block.forward, self), guarded.floats)
            return stock_forward(self)(*args)
        named = {name: computed(value) for name, value in kwargs.items()}
        return Block.forward(self, *map(computed, args), **named)

    def _as_a_layer(self, values: Any, names: Any) -> Any:
        """None unless it is a transformer layer that can run this call at once."""
        choice = layer.choice_for(self, values, names)
        if choice is None or not torch.is_grad_enabled():
            return choice and choice.run(self, values)
        if choice.runner is None or choice.runner.native is None:
            return None
        call = partial(choice.run, self, values)
        return without_gradient(call, (*values, *choice.floats))

    def _guarded(self: Any, values: Any, args: Any, kwargs: Any) -> _Guarded | None:
        is_watched = modules._global_forward_hooks or modules._global_forward_pre_hooks
        if is_watched or not usable(values[0]) or torch.is_autocast_enabled("cpu"):
            return None
        programs, dtype = self.__dict__.setdefault(_PROGRAMS, {}), values[0].dtype
        kinds = [
            v.dtype if isinstance(v, torch.Tensor) else v if type(v) is bool else type(v)
            for v in values
        ]
        key = self.training, *kwargs, *kinds
        guarded: _Guarded | None = programs.get(key)
        if guarded is None or not guarded.holds_for(self):
            if guarded is not None:
                programs.clear()  # The others may hold on to weights that were replaced.
            guarded = programs[key] = _Guarded(self, args, kwargs, dtype)
        return guarded

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name not in _CACHES}
