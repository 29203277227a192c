"""The mixin of a transformer layer, and the choice between its runner and its own code."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from onepass import _core
from onepass.torch._modules.mixin import Fused, is_fused, stock_forward, stock_type
from onepass.torch._padding import OPTION, Lazy, computed
from onepass.torch._transformer.recording import is_int8
from onepass.torch._transformer.runner import Runner
from onepass.torch._transformer.structure import Structure, could_be_a_layer, recognize

RUNNERS = "_onepass_runners"


class _Hooks:
    """Transformers leaves hooks behind that act only while a call asks for their output."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self._foreign = False
        self._keys: set[tuple[Any, str]] = set()
        for hook in (hook for member in members for hook in member._forward_hooks.values()):
            is_theirs = inspect.isfunction(hook) and hook.__module__.startswith("transformers.")
            names = inspect.getclosurevars(hook) if is_theirs else None
            if names and "key" in names.nonlocals and "_active_collector" in names.globals:
                self._keys.add((names.globals["_active_collector"], names.nonlocals["key"]))
            else:
                self._foreign = True

    def act(self) -> bool:
        for collector, key in self._keys:
            if key in (collector.get() or ()):
                return True
        return self._foreign


def _is_plain(member: Any) -> bool:
    is_wrapped = "forward" in vars(member) or member._compiled_call_impl is not None
    has_no_weights = is_int8(member) and member._onepass is None
    return not (member._forward_pre_hooks or is_wrapped or has_no_weights)


class Choice:
    """The runner for one kind of call, if there is one. It holds while nothing it read is set."""

    def __init__(self, layer: nn.Module, values: Sequence[Any], names: Sequence[str]) -> None:
        inner = list(layer.modules())[1:]
        self.inner_hooks = _Hooks(inner)
        self.tables: list[dict[Any, Any]] = [layer._modules]
        for m in inner:
            self.tables += (
                vars(m),
                m._modules,
                m._parameters,
                m._forward_hooks,
                m._forward_pre_hooks,
            )
        self.runner: Runner | None = None
        is_eligible = all(_is_plain(m) and not m.training for m in inner) and could_be_a_layer(
            layer
        )
        if is_eligible and (found := recognize(layer, values, names)):
            runner = Runner(found[0], found[1].update, values)
            self.runner = runner if runner.is_able else None
            self.tables += found[1].read
        # The layer's own attributes hold this object, so keeping their table would make a cycle.
        self.fingerprint = _core.fingerprint([vars(layer), *self.tables])
        # While these live, no new object can take the address of an old one.
        self.copies = [v for t in (vars(layer), *self.tables) for n, v in t.items() if n != RUNNERS]
        self.floats = [p for p in layer.parameters() if type(p) is nn.Parameter]

    def run(self, layer: Any, values: Sequence[Any]) -> Any:
        """None if the layer's own code has to run."""
        if self.runner is None or self.inner_hooks.act():
            return None
        return self.runner(layer, values)


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (value.dtype, value.shape[1] == 1) if value.dim() == 4 else Tensor
    return value if type(value) is bool else type(value)


def choice_for(layer: Any, values: Sequence[Any], names: Any) -> Choice | None:
    """`values` are a call's arguments, of which the last are the keywords `names`."""
    own, x = layer.__dict__, values[0]
    if OPTION not in own or layer.training or torch.is_autocast_enabled("cpu"):
        return None
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return None
    if type(x) is not Lazy and not (type(x) is Tensor and x.is_cpu):
        return None
    if len(shape := x.shape) != 3:
        return None
    choices = own.setdefault(RUNNERS, {})
    key = x.dtype, shape[1] == 1, *names, *map(_kind, values[1:])
    choice: Choice | None = choices.get(key)
    if choice is None or _core.fingerprint([own, *choice.tables]) != choice.fingerprint:
        if choice is not None:
            choices.clear()  # The others may hold on to weights that were replaced.
        choice = choices[key] = Choice(layer, values, list(names))
    return choice


def _usual_structure(layer: Any) -> Structure | None:
    """For a call with hidden states, and with cos and sin if it has Transformers' name for them."""
    stock: Any = stock_type(layer)
    parameters = list(inspect.signature(stock.forward).parameters.values())[1:]
    width = next(m.in_features for m in layer.modules() if isinstance(m, nn.Linear))
    named: dict[str, Any] = {
        p.name: None for p in parameters[1:] if p.default is p.empty and p.kind < p.VAR_POSITIONAL
    }
    if any(p.name == "position_embeddings" for p in parameters):
        size = next((m.head_dim for m in layer.modules() if "head_dim" in vars(m)), 2)
        named["position_embeddings"] = (torch.empty(1, 2, size, device="meta"),) * 2
    x = torch.empty(1, 2, width, dtype=torch.float32, device="meta")
    found = recognize(layer, [x, *named.values()], list(named))
    return None if found is None else found[0]


def find_layers(model: nn.Module) -> Iterator[tuple[str, Any, Structure]]:
    """The outermost modules that are transformer layers. Their norms must be fused."""
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if module in inside or is_list or not could_be_a_layer(module):
            continue
        if "forward" not in vars(module) and (structure := _usual_structure(module)):
            inside.update(module.modules())
            yield name, module, structure


def is_marked(module: nn.Module) -> bool:
    return OPTION in vars(module)


class SkipsPadding(Fused):
    """A transformer layer in float. It runs its own code whenever a gradient is needed."""

    kind = "transformer_layer"
    does = "attention, on the real tokens alone"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if values and is_fused(self) and not torch.compiler.is_compiling():
            choice = choice_for(self, values, kwargs)
            if choice is not None and not _learns(values, choice):
                result = choice.run(self, values)
                if result is not None:
                    return result
            args = tuple(map(computed, args))
        return stock_forward(self)(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != RUNNERS}


def _learns(values: Sequence[Any], choice: Choice) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in (*values, *choice.floats)
    )
