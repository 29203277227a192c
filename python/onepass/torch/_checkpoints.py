"""Makes a quantized model's `state_dict` whole, and stops the checkpoints that could not load.

Pickles name this module's three hooks, so they may not move.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn


def refuse_save_pretrained(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "onepass: from_pretrained cannot read int8 layers, so save_pretrained is turned off. Save "
        "model.state_dict(), and load it into a model that was quantized alike."
    )


def _saver() -> FrameType | None:
    """The call, if one is running, that writes a folder for a framework to load in float.

    A module that `quantize` was not given has no guard, and nothing else tells its parts of that.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if (name := frame.f_code.co_name) in ("save_pretrained", "save"):
            package = frame.f_globals.get("__package__") or ""
            saves = name == "save_pretrained" and not package.startswith("peft")  # Only adapters.
            saves |= package.startswith("sentence_transformers")
            if saves and isinstance(frame.f_locals.get("self"), nn.Module):
                return frame
        frame = frame.f_back
    return None


def is_for_a_float_model() -> bool:
    return _saver() is not None


def check_state_to_save() -> None:
    """Refuses a `save_pretrained` that was handed a state with int8 layers, as `Trainer` does."""
    state = frame.f_locals.get("state_dict") if (frame := _saver()) else None
    for key in state if isinstance(state, dict) else ():
        if "weight_scale" in key or "weight_ih_scale" in key:
            refuse_save_pretrained()


def _transient_buffers(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
    """Those that a stock `state_dict` leaves out, each with its key and its owner."""
    for path, module in model.named_modules():
        for name in sorted(module._non_persistent_buffers_set):
            if module._buffers.get(name) is not None:
                yield prefix + (f"{path}.{name}" if path else name), module, name


def after_saving(ties: dict[str, str], model: nn.Module, state: Any, prefix: str, _: Any) -> None:
    if is_for_a_float_model():
        return
    # safetensors refuses a tensor that has two names.
    for alias, first in ties.items():
        a, b = state.get(prefix + alias), state.get(prefix + first)
        if a is not None and b is not None and (a.data_ptr(), a.shape) == (b.data_ptr(), b.shape):
            del state[prefix + alias]
    # A model that is built on the meta device has no other source for these.
    for key, module, name in _transient_buffers(model, prefix):
        state[key] = getattr(module, name).detach().clone(memory_format=torch.contiguous_format)


def _follow_float_layers(model: nn.Module, state: Any, prefix: str) -> None:
    """A state that has int8 layers has the others in float for a reason, such as their error."""
    kinds: dict[Any, torch.dtype | None] = {}
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        if hasattr(type(module), "_return_to_float") and module._is_intact():
            first = next(iter(module._onepass_shown))
            kinds[module] = getattr(state.get(f"{path}.{first}".lstrip(".")), "dtype", None)
    for module, dtype in kinds.items() if torch.int8 in kinds.values() else ():
        if dtype is not None and dtype.is_floating_point:
            module._return_to_float()


def before_loading(
    ties: dict[str, str], model: nn.Module, state: Any, prefix: str, *rest: Any
) -> None:
    _metadata, _strict, missing, *_ = rest
    for alias, first in ties.items():
        if prefix + first in state:
            state.setdefault(prefix + alias, state[prefix + first])
    _follow_float_layers(model, state, prefix)
    for key, module, name in _transient_buffers(model, prefix):
        if key in state:
            module._buffers[name] = state.pop(key).to("cpu", getattr(module, name).dtype, copy=True)
        elif getattr(module, name).is_meta:
            missing.append(key)
