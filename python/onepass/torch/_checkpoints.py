"""Makes a quantized model's `state_dict` whole, and stops the checkpoints that could not load.

Pickles name this module's three hooks, so they may not move.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from onepass.torch._int8.stand_in import StandIn


def refuse_save_pretrained(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "onepass: from_pretrained cannot read int8 layers, so save_pretrained is turned off. Save "
        "model.state_dict(), and load it into a model that was quantized alike."
    )


def _transient_buffers(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
    """Those that a stock `state_dict` leaves out, each with its key and its owner."""
    for path, module in model.named_modules():
        for name in sorted(module._non_persistent_buffers_set):
            if module._buffers.get(name) is not None:
                yield prefix + (f"{path}.{name}" if path else name), module, name


def after_saving(ties: dict[str, str], model: nn.Module, state: Any, prefix: str, _: Any) -> None:
    # safetensors refuses a tensor that has two names.
    for alias, first in ties.items():
        a, b = state.get(prefix + alias), state.get(prefix + first)
        if a is not None and b is not None and (a.data_ptr(), a.shape) == (b.data_ptr(), b.shape):
            del state[prefix + alias]
    # A model that is built on the meta device has no other source for these.
    for key, module, name in _transient_buffers(model, prefix):
        state[key] = getattr(module, name).detach().clone(memory_format=torch.contiguous_format)


def before_loading(
    ties: dict[str, str], model: nn.Module, state: Any, prefix: str, *rest: Any
) -> None:
    _metadata, _strict, missing, *_ = rest
    for alias, first in ties.items():
        if prefix + first in state:
            state.setdefault(prefix + alias, state[prefix + first])
    for key, module, name in _transient_buffers(model, prefix):
        if key in state:
            module._buffers[name] = state.pop(key).to("cpu", getattr(module, name).dtype, copy=True)
        elif getattr(module, name).is_meta:
            missing.append(key)


def _tensors(module: nn.Module, prefix: str, above: set[nn.Module]) -> Iterator[tuple[str, Any]]:
    """Every parameter and buffer under each of its names, but for those round a cycle."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None and child is not module and child not in above:
            yield from _tensors(child, f"{prefix}{name}.", above | {module})


def prepare(model: nn.Module, holders: Iterable[nn.Module]) -> None:
    """`holders` are the modules that have an int8 layer somewhere below them."""
    for module in holders:
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = refuse_save_pretrained
    names: dict[int, str] = {}
    ties = {
        name: first
        for name, tensor in _tensors(model, "", set())
        if not isinstance(tensor, StandIn) and (first := names.setdefault(id(tensor), name)) != name
    }
    model.register_state_dict_post_hook(partial(after_saving, ties))
    model.register_load_state_dict_pre_hook(partial(before_loading, ties))
