"""Gives a quantized model the hooks of its `state_dict`."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn

from onepass.torch._checkpoints import after_saving, before_loading, refuse_save_pretrained
from onepass.torch._int8.stand_in import StandIn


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
