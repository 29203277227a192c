"""Gives Transformers' `save_pretrained` the tensors and the metadata of an int8 model."""

import copy
import json
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from onepass.torch._checkpoints import METHOD, arguments_of_saving, without_repeats
from onepass.torch._int8.checkpoint_files import checksum
from onepass.torch._int8.module import Int8


class _Metadata(dict[str, str]):
    """`save_pretrained` holds it until it returns, which a weak reference can tell."""


def _check_alike(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    theirs, ours = ({(key, t.dtype, t.shape) for key, t in each.items()} for each in (given, own))
    if unlike := sorted(key for key, *_ in theirs ^ ours):
        raise ValueError(
            f"onepass: the given state_dict differs from the int8 model's in {unlike[0]}, so "
            "nothing was saved. Load it with load_state_dict, and save without it."
        )


def _check_folder(state: dict[str, Tensor], arguments: Mapping[str, Any]) -> None:
    """Transformers would leave an earlier single file, and read it in place of the new shards."""
    name = ".".join(filter(None, ("model", arguments["variant"], "safetensors")))
    file, size = Path(arguments["save_directory"], name), arguments["max_shard_size"]
    if file.exists() and split_torch_state_dict_into_shards(state, max_shard_size=size).is_sharded:
        raise FileExistsError(
            f"onepass: {file} would be loaded in place of the shards, so nothing was saved. "
            "Remove it, or save to another folder."
        )


def _contents(model: Any, state: Mapping[str, Tensor]) -> dict[str, Any]:
    named = model.named_modules(remove_duplicate=False)
    int8: Any = {n: m for n, m in named if isinstance(m, Int8) and m._is_intact()}
    layers = [
        n for n, m in int8.items() if all(f"{n}.{k}" in state for k in m._int8_layout().types())
    ]
    firsts = {id(int8[name]._parameters.get("weight")): name for name in layers}
    others = {n: id(m.weight) for n, m in int8.items() if n not in layers and hasattr(m, "weight")}
    if lost := [name for name, weight in others.items() if weight not in firsts]:
        raise ValueError(
            f"onepass: the model leaves {lost[0]} out of its checkpoints, so that cannot be saved "
            "in int8. Name it in `skip`."
        )
    return {
        "prefix": model.base_model_prefix,
        "layers": layers,
        "ties": {name: firsts[weight] for name, weight in others.items()},
        "int4": [name for name in layers if int8[name]._onepass_int4],
        "checksum": checksum(iter(state.items())),
    }


def state_and_metadata(model: Any, config: object) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Transformers writes this state even where it was given another, so that is taken here."""
    arguments = arguments_of_saving(model)
    given, own = arguments.get("state_dict"), model.state_dict()
    if getattr(model, "_hf_peft_config_loaded", False):
        message = "onepass: Transformers saves only this model's adapter, and no int8 layer"
        warnings.warn(f"{message}. To save those, merge it before you quantize.", stacklevel=3)
        return own if given is None else given, {}
    if waiting := [n for n, p in model.named_parameters() if p.is_meta]:
        raise ValueError(f"onepass: {waiting[0]} has no values yet, so nothing was saved")
    if given is not None:
        _check_alike(given, own)
    named = model.named_modules(remove_duplicate=False)
    left_out = {f"{n}.{b}".lstrip(".") for n, m in named for b in m._non_persistent_buffers_set}
    left_out.update(model._keys_to_ignore_on_save or ())
    state = {key: (given or own)[key] for key in without_repeats(own) if key not in left_out}
    if arguments:
        _check_folder(state, arguments)
    metadata = _Metadata({METHOD: json.dumps(_contents(model, state))})
    if getattr(model.config, "quantization_config", None) is None:
        # Only for this call, since float models may have the same config object.
        weakref.finalize(metadata, vars(model.config).pop, "quantization_config", None)
    model.config.quantization_config = copy.deepcopy(config)
    model._weight_conversions = []  # To undo them would split or permute int8 matrices.
    return state, metadata
