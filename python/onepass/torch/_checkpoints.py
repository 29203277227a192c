"""Makes a quantized model's `state_dict` whole, and stops the checkpoints that could not load.

Pickles name this module's three hooks, so they may not move.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

METHOD = "onepass"
"""Our `quant_method` in Transformers."""
SHARED = "_onepass_shared"
"""The attribute of a tensor that tied modules load. It holds their matrix, once there is one."""
UNSET = "_onepass_unset"
"""The attribute that names a module's transient buffers that have never had their values."""
_SCALES = "weight_scale", "smooth_scale"


def package_names(module: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(module).__mro__}


def is_pretrained(module: object) -> bool:
    """Whether it is one of Transformers' models. This does not import Transformers."""
    return any(
        (base.__module__, base.__name__) == ("transformers.modeling_utils", "PreTrainedModel")
        for base in type(module).__mro__
    )


def pretrained_around(model: nn.Module, module: nn.Module) -> Any:
    """The innermost of Transformers' models that holds a module, and so initializes it, or None."""
    owners = [m for m in model.modules() if is_pretrained(m) and module in m.modules()]
    return owners[-1] if owners else None


def is_savable(module: object) -> bool:
    """Whether its `save_pretrained` keeps int8 layers as they are."""
    config = getattr(vars(module).get("hf_quantizer"), "quantization_config", None)
    return getattr(config, "quant_method", None) == METHOD


def refuse_save_pretrained(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "onepass: from_pretrained could not read this model's int8 layers, so save_pretrained is "
        "turned off. It works once `quantize` has been given a whole model of Transformers 5. Save "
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
            if saves and isinstance(module := frame.f_locals.get("self"), nn.Module):
                return None if is_savable(module) else frame
        frame = frame.f_back
    return None


def arguments_of_saving(model: nn.Module) -> dict[str, Any]:
    """Those of its running `save_pretrained`, which hands none of them to a quantizer."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "save_pretrained" and frame.f_locals.get("self") is model:
            names = "save_directory", "state_dict", "max_shard_size", "variant"
            return {name: frame.f_locals[name] for name in names}
        frame = frame.f_back
    return {}


def is_for_a_float_model() -> bool:
    return _saver() is not None


def is_copied_by_peft() -> bool:
    """Whether the running `deepcopy` makes one of an adapter's `modules_to_save`."""
    frame, is_copying = inspect.currentframe(), False
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if is_copying and name != "copy":
            return bool(name == "peft.utils.other")
        frame, is_copying = frame.f_back, name == "copy"
    return False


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


def _tensors(module: nn.Module, prefix: str, above: set[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Every parameter and buffer under each of its names, but for those round a cycle."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None and child is not module and child not in above:
            yield from _tensors(child, f"{prefix}{name}.", above | {module})


def ties_of(model: nn.Module) -> dict[str, str]:
    """Each later name of a tensor, with its first."""
    names: dict[int, str] = {}
    pairs = ((name, names.setdefault(id(t), name)) for name, t in _tensors(model, "", set()))
    return {name: first for name, first in pairs if name != first}


def _place_of(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def without_repeats(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor under its first name alone. safetensors refuses one that has two."""
    firsts: dict[object, str] = {}
    return {
        key: tensor
        for key, tensor in state.items()
        if not tensor.numel() or firsts.setdefault(_place_of(tensor), key) == key
    }


def _with_scales(ties: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """An int8 weight brings two more entries."""
    for alias, first in ties.items():
        yield alias, first
        if alias.endswith("weight") and first.endswith("weight"):
            yield from ((alias[:-6] + name, first[:-6] + name) for name in _SCALES)


def after_saving(ties: dict[str, str], model: nn.Module, state: Any, prefix: str, _: Any) -> None:
    """`ties` are the float model's. After loading by assignment, those only share memory."""
    if is_for_a_float_model():
        return
    for alias, first in _with_scales(ties | ties_of(model)):
        a, b = state.get(prefix + alias), state.get(prefix + first)
        if a is not None and b is not None and (a is b or _place_of(a) == _place_of(b)):
            del state[prefix + alias]
    # A model that is built on the meta device may have no other source for these.
    for key, module, name in _transient_buffers(model, prefix):
        state[key] = getattr(module, name).detach().clone(memory_format=torch.contiguous_format)


def _follow_float_layers(model: nn.Module, state: Any, prefix: str) -> None:
    """A state that has int8 layers has the others in float for a reason, such as their error."""
    kinds: dict[Any, torch.dtype | None] = {}
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        if hasattr(type(module), "_return_to_float") and module._is_intact():
            first = next(iter(module._onepass_shown))
            kinds[module] = getattr(state.get(f"{path}.{first}".lstrip(".")), "dtype", None)
    for module, dtype in kinds.items() if {torch.int8, torch.uint8} & {*kinds.values()} else ():
        if dtype is not None and dtype.is_floating_point:
            module._return_to_float()


def _follow_ties(model: nn.Module, ties: Mapping[str, str], state: Any, prefix: str) -> None:
    """A tensor that the state has under one of its names goes to all of them."""
    present = dict(_tensors(model, prefix, set()))
    groups: dict[str, list[str]] = {}
    for alias, first in ties.items():
        groups.setdefault(first, [prefix + first]).append(prefix + alias)
    for names in groups.values():
        # `set_model_state_dict` fills the gaps of a state with the model's own parameters.
        news = [name for name in names if name in state and state[name] is not present.get(name)]
        if not news:
            continue
        for name in {*names} - {*news}:
            state.pop(name, None)
        given = state[source := news[0]]
        followers = [n for n in names if n not in state or _place_of(state[n]) == _place_of(given)]
        for alias, first in _with_scales(dict.fromkeys(followers, source)):
            if first in state:
                state.setdefault(alias, state[first])
        shared = given.detach()
        vars(shared)[SHARED] = []
        state.update(dict.fromkeys(followers, shared))


def _from_config(model: nn.Module, module: nn.Module, name: str) -> Tensor | None:
    """A buffer that Transformers can compute, as it does a rotary embedding's frequencies."""
    owner, old = pretrained_around(model, module), module._buffers[name]
    if (
        owner is None
        or old is None
        or not old.is_floating_point()
        or any(True for _ in module.parameters())
    ):
        return None
    twin = copy.copy(module)
    vars(twin)["_buffers"] = {
        own: b
        if b is None or not b.is_floating_point()
        else torch.full_like(b, torch.nan, device="cpu")
        for own, b in module._buffers.items()
    }
    owner._init_weights(twin)
    found = twin._buffers[name]
    return None if found is None or found.isnan().any() else found


def before_loading(
    ties: dict[str, str], model: nn.Module, state: Any, prefix: str, *rest: Any
) -> None:
    """`ties` are those that the model had in float. `to_empty` undoes them."""
    _metadata, _strict, missing, *_ = rest
    now = ties_of(model)
    undone = {a: b for a, b in ties.items() if a not in now and b not in now}
    _follow_ties(model, undone | now, state, prefix)
    _follow_float_layers(model, state, prefix)
    for key, module, name in _transient_buffers(model, prefix):
        stored, unset = state.pop(key, None), vars(module).get(UNSET, set())
        # One that has its values got them from the model's config, which may not be the state's.
        if name not in unset and not getattr(module, name).is_meta:
            continue
        if (values := _from_config(model, module, name)) is None and stored is not None:
            values = stored.to("cpu", getattr(module, name).dtype, copy=True)
        if values is None:
            missing.append(key)
        else:
            module._buffers[name] = values
            unset.discard(name)
