"""Transformers' `save_pretrained` and `from_pretrained`, through its interface for quantizers.

Pickles name this module's two classes, so they may not move.
"""

import copy
import functools
import json
import mmap
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from onepass.torch._checkpoints import METHOD, without_repeats
from onepass.torch._int8 import conversion
from onepass.torch._int8.conversion import Options
from onepass.torch._int8.matrix import page_out
from onepass.torch._int8.module import Int8
from onepass.torch._modules import scopes

VERSION = 1
_IS_SUPPORTED = int(transformers.__version__.partition(".")[0]) >= 5
_BYTES_AT_ONCE = 8 << 20
_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


@register_quantization_config(METHOD)
class OnepassConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """For `from_pretrained`, which then quantizes as it reads. The options are `quantize`'s."""

    def __init__(
        self,
        weights: str = "int8",
        *,
        skip: Iterable[str] = (),
        skip_padding: bool | None = None,
    ) -> None:
        options = Options.checked("OnepassConfig", weights, skip, skip_padding)
        self.quant_method, self.version = METHOD, VERSION
        self.weights, self.skip, self.skip_padding = options.weights, [*options.skip], skip_padding

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], **_kwargs: object) -> "OnepassConfig":
        version = config_dict.get("version", VERSION)
        if version != VERSION:
            raise ValueError(
                f"this checkpoint was saved by a newer onepass (format {version!r}): upgrade it"
            )
        return cls(**{n: v for n, v in config_dict.items() if n not in ("quant_method", "version")})


def _checksum(tensors: Iterator[tuple[str, Tensor]]) -> int:
    """Of names, shapes and values, in any order. It leaves none of a mapped file resident."""
    total = 0
    for name, tensor in tensors:
        own = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        for part in tensor.detach().reshape(-1).view(torch.uint8).split(_BYTES_AT_ONCE):
            own = zlib.crc32(part.numpy().data, own)
        total += own
    return total % 2**32


def _read(files: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 - it is no mapping
                yield name, (tensor := opened.get_tensor(name))
                page_out(tensor)


def _contents(files: Sequence[str]) -> dict[str, Any]:
    """What `get_state_dict_and_metadata` has noted, once the files have been found whole."""
    where = files[0] if files else "the state"
    try:
        with safetensors.safe_open(files[0], "pt") as opened:
            contents: dict[str, Any] = json.loads(opened.metadata()[METHOD])
        is_whole = contents["checksum"] == _checksum(_read(files))
    except safetensors.SafetensorError as error:
        raise ValueError(f"onepass: the checkpoint at {where} is damaged: {error}") from error
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"onepass: {where} was not saved from an int8 model, though its config says so. If it "
            "holds floats, remove quantization_config from config.json."
        ) from error
    if not is_whole:
        raise ValueError(
            f"onepass: the checkpoint at {where} is damaged: its tensors are not those that were "
            "saved. Copy or save it again."
        )
    return contents


def _modules_by_name(model: Any, prefix: str) -> dict[str, nn.Module]:
    """Under all the names that a checkpoint of the model, or of its base, may have for each."""
    named = dict(model.named_modules(remove_duplicate=False))
    with_prefix = {f"{prefix}.{name}": module for name, module in named.items()}
    without = {name.removeprefix(f"{prefix}."): module for name, module in named.items()}
    return with_prefix | without | named


def _narrow_type(files: Sequence[str]) -> torch.dtype | None:
    """The type of a float checkpoint's matrices, if they all have the same 16 bits."""
    kinds = set()
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            parts = map(opened.get_slice, opened.keys())
            kinds |= {
                p.get_dtype() for p in parts if len(p.get_shape()) == 2 and "F" in p.get_dtype()
            }
    return _NARROW.get(kinds.pop()) if len(kinds) == 1 else None


class _Sources(list[Tensor]):
    """The first of a loader's conversions, which notes the mapped tensors that the others read."""

    def convert(self, tensors: dict[str, Any], **_kwargs: object) -> dict[str, Any]:
        self.extend(pytree.tree_leaves(tensors))
        return tensors


class _Spill:
    """The last. It moves the experts that are stacked into a temporary file, and maps that."""

    def __init__(self) -> None:
        self.sources = _Sources()

    def convert(self, tensors: Mapping[str, Any], **_kwargs: object) -> dict[str, Any]:
        while self.sources:
            page_out(self.sources.pop())
        return {name: self._mapped(tensor) for name, tensor in tensors.items()}

    @staticmethod
    def _mapped(tensor: Any) -> Any:
        if not (isinstance(tensor, Tensor) and tensor.dim() == 3 and tensor.numel()):
            return tensor
        with tempfile.TemporaryFile() as file:
            file.write(tensor.contiguous().view(torch.uint8).numpy().data)
            file.flush()
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def _join_scopes(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """sentence-transformers builds its modules around a loaded model, and pools its result."""
    if isinstance(child, scopes.Scope) and not isinstance(parent, scopes.Scope):
        packages = {base.__module__.partition(".")[0] for base in type(parent).__mro__}
        if "sentence_transformers" in packages:
            scopes.make_scope(parent)


@functools.cache
def _watch_for_parents() -> None:
    nn.modules.module.register_module_module_registration_hook(_join_scopes)


@register_quantizer(METHOD)
class OnepassQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    _ties: Mapping[str, str] = {}
    _is_narrowed = False

    def validate_environment(
        self, *_args: object, device_map: Any = None, **_kwargs: object
    ) -> None:
        if not _IS_SUPPORTED:
            raise ValueError("onepass: from_pretrained needs Transformers 5 for int8 models")
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if others := [device for device in devices if str(device) != "cpu"]:
            raise ValueError(f"onepass: an int8 model runs on the CPU alone, got {others[0]!r}")

    def update_device_map(self, device_map: object) -> None:
        return None

    def is_serializable(self, **_kwargs: object) -> bool:
        return True

    def param_needs_quantization(self, model: nn.Module, name: str, **_kwargs: object) -> bool:
        """The loader then allows for the leading axis of an int8 weight."""
        return bool(self.pre_quantized) and isinstance(
            model.get_submodule(name.rpartition(".")[0]), Int8
        )

    def update_weight_conversions(
        self, conversions: list[Any], *_args: object, **_kwargs: object
    ) -> list[Any]:
        """A quantized checkpoint has the model's own layout."""
        if self.pre_quantized:
            return [each for each in conversions if not hasattr(each, "operations")]
        copies = copy.deepcopy(conversions)
        for each in (each for each in copies if hasattr(each, "operations")):
            spill = _Spill()
            each.operations = [spill.sources, *each.operations, spill]
        return copies

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_kwargs: object
    ) -> None:
        files = [str(file) for file in checkpoint_files or () if str(file).endswith(".safetensors")]
        if self.pre_quantized:
            contents = _contents(files)
            named = _modules_by_name(model, contents["prefix"])
            self._ties = {a: b for a, b in contents["ties"].items() if a in named and b in named}
            self._prefix = contents["prefix"]
            narrow = {*contents.get("int4", ())}
            layers = {named[name]: name for name in contents["layers"] if name in named}
            for module, name in layers.items():
                conversion.await_weights(module, is_int4=name in narrow)
                module._is_hf_initialized = True  # type: ignore[assignment]
        elif model.dtype == torch.float32 and (dtype := _narrow_type(files)):
            # The loader then maps the file, where it would have made a float32 copy of it all.
            self._is_narrowed = True
            for parameter in model.parameters():
                if parameter.dim() > 1 and parameter.dtype == torch.float32:
                    parameter.data = parameter.data.to(dtype)

    def _process_model_after_weight_loading(self, model: Any, **_kwargs: object) -> Any:
        config = self.quantization_config
        options = Options(config.weights, tuple(config.skip), config.skip_padding)
        make_savable = functools.partial(attach, options=options)
        if self.pre_quantized:
            named = _modules_by_name(model, self._prefix)
            for alias, first in self._ties.items():
                named[alias].weight = named[first].weight
            conversion.finish_loading(model, options, make_savable)
        else:
            wider = torch.float32 if self._is_narrowed else None
            report = conversion.convert(
                model, options, None, make_savable, conversion.Reading(wider)
            )
            model.onepass_report = report
            if not report.quantized:
                warnings.warn(f"onepass: {report}", stacklevel=2)
        _watch_for_parents()
        return model

    def get_state_dict_and_metadata(
        self, model: Any, *_args: object, **_kwargs: object
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return model.state_dict(), {}  # Only its adapter is saved.
        if waiting := [n for n, p in model.named_parameters() if p.is_meta]:
            raise ValueError(f"onepass: {waiting[0]} has no values yet, so nothing was saved")
        state = model.state_dict()
        named = dict(model.named_modules(remove_duplicate=False))
        left_out = {
            f"{n}.{b}".lstrip(".") for n, m in named.items() for b in m._non_persistent_buffers_set
        }
        left_out.update(model._keys_to_ignore_on_save or ())
        state = {key: t for key, t in without_repeats(state).items() if key not in left_out}
        int8: Any = {n: m for n, m in named.items() if isinstance(m, Int8) and m._is_intact()}
        layers = [
            n
            for n, m in int8.items()
            if all(f"{n}.{key}" in state for key in m._int8_layout().types())
        ]
        firsts = {id(int8[name]._parameters.get("weight")): name for name in layers}
        ties = {
            n: firsts[id(m.weight)]
            for n, m in int8.items()
            if n not in layers and hasattr(m, "weight")
        }
        contents = {"prefix": model.base_model_prefix, "layers": layers, "ties": ties}
        contents["int4"] = [name for name in layers if int8[name]._onepass_int4]
        contents["checksum"] = _checksum(iter(state.items()))
        # Not before now, since float models may have the same config object.
        model.config.quantization_config = copy.deepcopy(self.quantization_config)
        model._weight_conversions = []  # To undo them would split or permute int8 matrices.
        return state, {METHOD: json.dumps(contents)}


def attach(module: nn.Module, options: Options) -> None:
    """Lets a model of Transformers that is about to hold int8 layers be saved."""
    if _IS_SUPPORTED and isinstance(module, transformers.PreTrainedModel):
        config = OnepassConfig(
            options.weights, skip=options.skip, skip_padding=options.skip_padding
        )
        vars(module)["hf_quantizer"] = OnepassQuantizer(config)
