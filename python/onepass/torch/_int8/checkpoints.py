"""Gives a quantized model the hooks of its `state_dict`, and guards its ways of saving."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from onepass.torch._checkpoints import after_saving, before_loading, refuse_save_pretrained
from onepass.torch._int8.layers import Int8
from onepass.torch._int8.stand_in import StandIn

Named = tuple[str, nn.Module, Tensor]
"""A key, the module that owns it, and its tensor."""


def _tensors(module: nn.Module, prefix: str, above: set[nn.Module]) -> Iterator[Named]:
    """Every parameter and buffer under each of its names, but for those round a cycle."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, module, tensor
    for name, child in module._modules.items():
        if child is not None and child is not module and child not in above:
            yield from _tensors(child, f"{prefix}{name}.", above | {module})


def _ties(model: nn.Module, layers: Collection[nn.Module]) -> dict[str, str]:
    """Each later name of a tensor that stays in float, with its first.

    A layer on the meta device keeps its tie too, since a state may have it in float.
    """
    names: dict[int, str] = {}
    named = list(_tensors(model, "", set()))
    ties = {
        name: first
        for name, owner, tensor in named
        if owner not in layers and not isinstance(tensor, StandIn)
        if (first := names.setdefault(id(tensor), name)) != name
    }
    return ties | {
        name: names[id(tensor)]
        for name, owner, tensor in named
        if owner in layers and tensor.is_meta and id(tensor) in names
    }


def _savers(module: nn.Module) -> list[str]:
    """Its methods that write a folder for a float model to load."""
    names = ["save_pretrained"] if hasattr(type(module), "save_pretrained") else []
    packages = {base.__module__.partition(".")[0] for base in type(module).__mro__}
    return [*names, "save"] if "sentence_transformers" in packages else names


@contextmanager
def guarded(model: nn.Module, layers: Collection[nn.Module]) -> Iterator[None]:
    """For putting these layers in int8. The guards come first, since that may be interrupted."""
    holders = [m for m in model.modules() if any(below in layers for below in m.modules())]
    try:
        for module in holders:
            vars(module).update(dict.fromkeys(_savers(module), refuse_save_pretrained))
        if layers:
            ties = _ties(model, layers)
            model.register_load_state_dict_pre_hook(partial(before_loading, ties))
            model.register_state_dict_post_hook(partial(after_saving, ties))
        yield
    except BaseException:
        for module in holders:
            if not any(isinstance(below, Int8) for below in module.modules()):
                for name in _savers(module):
                    vars(module).pop(name, None)
        raise
