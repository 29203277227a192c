"""Transformers' `save_pretrained` and `from_pretrained`, through its interface for quantizers.

Pickles name this module's two classes, so they may not move.
"""

import copy
import functools
import mmap
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from onepass.torch._checkpoints import METHOD, pretrained_around
from onepass.torch._int8 import conversion, saving
from onepass.torch._int8.checkpoint_files import are_floats, contents_of, narrow_type
from onepass.torch._int8.conversion import Options
from onepass.torch._int8.matrix import page_out
from onepass.torch._int8.module import Int8
from onepass.torch._modules import probe, scopes

VERSION = 1
_IS_SUPPORTED = int(transformers.__version__.partition(".")[0]) >= 5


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


def _modules_by_name(model: Any, prefix: str) -> dict[str, nn.Module]:
    """Under all the names that a checkpoint of the model, or of its base, may have for each."""
    named = dict(model.named_modules(remove_duplicate=False))
    with_prefix = {f"{prefix}.{name}": module for name, module in named.items()}
    without = {name.removeprefix(f"{prefix}."): module for name, module in named.items()}
    return with_prefix | without | named


def _stock_twin(module: nn.Module) -> nn.Module:
    """It has parameters of its own on the meta device, for Transformers to initialize."""
    twin: nn.Module = probe.bare(module)
    vars(twin)["_parameters"] = {
        name: p if p is None else nn.Parameter(torch.empty_like(p, device="meta"))
        for name, p in module._parameters.items()
    }
    return twin


def _initialize_buffers(model: Any, twins: Mapping[nn.Module, nn.Module]) -> None:
    """The loader leaves int8 modules alone, but no file has buffers such as a table's scale."""
    for module, twin in twins.items():
        vars(twin)["_buffers"] = module._buffers
        pretrained_around(model, module)._init_weights(twin)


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
    pre_quantized: bool
    _ties: Mapping[str, str] = {}
    _is_narrowed = False
    _stays_float = False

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
        if self.pre_quantized and are_floats(files):
            self.pre_quantized, self._stays_float = False, True
            message = f"onepass: {files[0]} holds floats, though its config names onepass"
            warnings.warn(f"{message}. The model is loaded in float.", stacklevel=2)
        elif self.pre_quantized:
            contents = contents_of(files)
            named = _modules_by_name(model, contents["prefix"])
            self._ties = {a: b for a, b in contents["ties"].items() if a in named and b in named}
            self._prefix = contents["prefix"]
            narrow = {*contents.get("int4", ())}
            layers = {named[name]: name for name in contents["layers"] if name in named}
            self._stock_twins = {m: _stock_twin(m) for m in layers if m._buffers}
            for module, name in layers.items():
                conversion.await_weights(module, is_int4=name in narrow)
                module._is_hf_initialized = True  # type: ignore[assignment]
        elif model.dtype == torch.float32 and (dtype := narrow_type(files)):
            # The loader then maps the file, where it would have made a float32 copy of it all.
            self._is_narrowed = True
            for parameter in model.parameters():
                if parameter.dim() > 1 and parameter.dtype == torch.float32:
                    parameter.data = parameter.data.to(dtype)

    def _process_model_after_weight_loading(self, model: Any, **_kwargs: object) -> Any:
        if self._stays_float:
            self.remove_quantization_config(model)
            return model
        config = self.quantization_config
        options = Options(config.weights, tuple(config.skip), config.skip_padding)
        make_savable = functools.partial(attach, options=options)
        if self.pre_quantized:
            _initialize_buffers(model, self._stock_twins)
            del self._stock_twins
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
        return saving.state_and_metadata(model, self.quantization_config)


def attach(module: nn.Module, options: Options) -> None:
    """Lets a model of Transformers that is about to hold int8 layers be saved."""
    if _IS_SUPPORTED and isinstance(module, transformers.PreTrainedModel):
        config = OnepassConfig(
            options.weights, skip=options.skip, skip_padding=options.skip_padding
        )
        vars(module)["hf_quantizer"] = OnepassQuantizer(config)
