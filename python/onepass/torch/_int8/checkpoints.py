"""Gives a quantized model the hooks of its `state_dict`, and guards its ways of saving."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from onepass.torch._checkpoints import (
    UNSET,
    after_saving,
    before_loading,
    is_savable,
    package_names,
    refuse_save_pretrained,
    ties_of,
)
from onepass.torch._int8.module import Int8


def _savers(module: nn.Module) -> list[str]:
    """Its methods that would write a folder for a float model to load."""
    packages = package_names(module)
    if "sentence_transformers" in packages:
        return [] if any(map(is_savable, module.modules())) else ["save_pretrained", "save"]
    is_safe = is_savable(module) or "peft" in packages  # That saves adapters alone.
    return ["save_pretrained"] if hasattr(type(module), "save_pretrained") and not is_safe else []


@contextmanager
def guarded(
    model: nn.Module, layers: Collection[nn.Module], make_savable: Callable[[nn.Module], None]
) -> Iterator[None]:
    """For putting these layers in int8. The guards come first, since that may be interrupted."""
    holders = [
        m for m in model.modules() if any(b in layers or isinstance(b, Int8) for b in m.modules())
    ]
    try:
        for module in reversed(holders):
            make_savable(module)
            own = vars(module)
            for name in [name for name, value in own.items() if value is refuse_save_pretrained]:
                del own[name]
            own.update(dict.fromkeys(_savers(module), refuse_save_pretrained))
        if layers:
            for module in model.modules():
                transient = module._non_persistent_buffers_set & module._buffers.keys()
                if unset := {n for n in transient if getattr(module._buffers[n], "is_meta", False)}:
                    vars(module)[UNSET] = unset
            ties = ties_of(model)
            model.register_load_state_dict_pre_hook(partial(before_loading, ties))
            model.register_state_dict_post_hook(partial(after_saving, ties))
        yield
    except BaseException:
        for module in holders:
            if not any(isinstance(below, Int8) for below in module.modules()):
                for name in (*_savers(module), *["hf_quantizer"] * is_savable(module)):
                    vars(module).pop(name, None)
        raise
