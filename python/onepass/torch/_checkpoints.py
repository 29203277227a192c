"""Makes a quantized model's `state_dict` whole, and stops the checkpoints that could not load.

Pickles name this module's three hooks, so they may not move.
"""

from functools import partial
from typing import Any, NoReturn

from torch import nn


def refuse_save_pretrained(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "onepass: from_pretrained cannot read int8 layers, so save_pretrained is turned off. Save "
        "model.state_dict(), and load it into a model that was quantized alike."
    )


def drop_ties(ties: dict[str, str], _model: nn.Module, state: Any, prefix: str, _: Any) -> None:
    """safetensors refuses a tensor that has two names."""
    for alias, first in ties.items():
        a, b = state.get(prefix + alias), state.get(prefix + first)
        if a is not None and b is not None and (a.data_ptr(), a.shape) == (b.data_ptr(), b.shape):
            del state[prefix + alias]


def restore_ties(ties: dict[str, str], _model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for alias, first in ties.items():
        if prefix + first in state:
            state.setdefault(prefix + alias, state[prefix + first])


def prepare(model: nn.Module, holders: set[nn.Module]) -> None:
    """`holders` are the modules that have an int8 layer somewhere below them."""
    for module in model.modules():
        # A model that is built on the meta device has no other source for these buffers.
        module._non_persistent_buffers_set.clear()
        if module in holders and hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = refuse_save_pretrained
    names: dict[int, str] = {}
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    ties = {n: first for n, t in tensors if (first := names.setdefault(id(t), n)) != n}
    if ties:
        model.register_state_dict_post_hook(partial(drop_ties, ties))
        model.register_load_state_dict_pre_hook(partial(restore_ties, ties))
