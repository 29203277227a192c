"""Calibrates a model that takes token ids on random ones, where more of them show a gain.

Its products run in int8 meanwhile. That is quick for any float type, and ignores the threads.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onepass import _suitability
from onepass._linear import QuantizedLinear
from onepass._report import printable
from onepass._suitability import Floats
from onepass.torch._checkpoints import is_pretrained
from onepass.torch._int8.matrix import page_out

_TOKENS = 128
_JUDGING_ROWS = 32


class Layer(NamedTuple):
    parameter: Tensor
    weight: Tensor
    """The same as `[N, K]`."""
    sizes: Floats
    """Of its columns."""
    scale: Floats
    """Its `smooth_scale` without data."""


class _Readers(NamedTuple):
    """The layers that read one tensor, each with its columns' maxima and a few of its rows."""

    maxima: Floats
    rows: Floats
    layers: dict[nn.Module, tuple[Floats, Floats]]


class _AllSeen(BaseException):
    """What is left of the model has nothing to tell, and a head's logits would be large."""


class _Watch(TorchFunctionMode):
    def __init__(
        self, layers: Mapping[nn.Module, Layer], *, pages_out: bool, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self._layers, self._pages_out, self._dtype = layers, pages_out, dtype
        self._by_weight = {id(layer.parameter): module for module, layer in layers.items()}
        self._unseen = set(self._by_weight.values())
        self._last: Tensor | None = None
        self.groups: list[_Readers] = []

    def _see(self, module: nn.Module, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        if x is not self._last:
            # The first sequence calibrates, and the second judges.
            first, second = rows.chunk(2)
            some = second[:: -(-len(second) // _JUDGING_ROWS)].clone()
            self.groups.append(_Readers(first.abs().amax(0).numpy(), some.numpy(), {}))
        self._last, weight = x, self._layers[module].weight
        largest = torch.maximum(weight.amax(0), -weight.amin(0)).float().numpy()
        some = weight[_suitability.judged_outputs(len(weight))].to(torch.float32, copy=True)
        self.groups[-1].layers[module] = largest, some.numpy()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        x = weight = bias = None
        if func is nn.functional.linear and not kwargs:
            x, weight, bias, *_ = *args, None
        elif func is torch.addmm and not kwargs:
            bias, x, weight = args
        if (module := self._by_weight.get(id(weight))) is None or type(x) is not Tensor:
            result = func(*args, **(kwargs or {}))
            return (
                result.to(self._dtype)
                if func is nn.functional.embedding and self._dtype
                else result
            )
        layer = self._layers[module]
        if module in self._unseen and x.numel() > x.shape[-1]:
            self._unseen.remove(module)
            self._see(module, x)
        product = self._unseen and QuantizedLinear(
            layer.weight, bias, smooth_scale=layer.scale, rotate=True
        )
        if self._pages_out:
            page_out(layer.weight)
        if not product:
            raise _AllSeen
        return product(x)


def _token_models(module: nn.Module, above: frozenset[nn.Module]) -> Iterator[Any]:
    """The outermost of Transformers' models that take token ids."""
    if is_pretrained(module) and module.main_input_name == "input_ids":
        yield module
        return
    for child in module.children():
        yield from () if child in above else _token_models(child, above | {module})


def _random_inputs(model: Any) -> dict[str, Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    # Some models start their positions at 2.
    length = min(_TOKENS, (getattr(config, "max_position_embeddings", 0) or _TOKENS + 2) - 2)
    count = len(model.get_input_embeddings().weight)
    names = ["input_ids", *["decoder_input_ids"] * hasattr(model.base_model, "decoder")]
    return {n: torch.randint(count, (2, length), generator=generator, device="cpu") for n in names}


def _run(model: Any, watch: _Watch) -> list[_Readers]:
    modes, state = {m: m.training for m in model.modules()}, torch.get_rng_state()

    def undo() -> None:
        for module, training in modes.items():
            module.training = training
        if not torch.equal(state, torch.get_rng_state()):  # Some draw numbers that they ignore.
            torch.set_rng_state(state)

    try:
        inputs = _random_inputs(model)
        for module in modes:
            module.training = False
        with (
            contextlib.suppress(_AllSeen),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            watch,
        ):
            model(**inputs)
        undo()
    except BaseException:
        undo()
        raise
    return watch.groups


def self_calibrated(
    model: nn.Module,
    layers: Mapping[nn.Module, Layer],
    notes: list[str],
    *,
    pages_out: bool,
    dtype: torch.dtype | None,
) -> dict[nn.Module, Floats]:
    """The `smooth_scale` of each layer that gains by it."""
    scales: dict[nn.Module, Floats] = {}
    for part in dict.fromkeys(_token_models(model, frozenset())):
        own = {module: layers[module] for module in part.modules() if module in layers}
        if not own or any(parameter.is_meta for parameter in part.parameters()):
            continue
        try:
            groups = _run(part, _Watch(own, pages_out=pages_out, dtype=dtype))
        except MemoryError:
            raise
        except Exception as error:  # It may need other inputs, of any kind.
            cause = printable(f"{type(error).__name__}: {error}".splitlines()[0])
            notes.append(f"It is not calibrated, as random token ids alone raise {cause}")
            continue
        count = len(scales)
        for maxima, rows, members in groups:
            largest, samples = zip(*members.values(), strict=True)
            sizes, plain = [own[m].sizes for m in members], [own[m].scale for m in members]
            scale = _suitability.better_scale(sizes, maxima, largest, rows, samples, plain)
            scales.update({} if scale is None else dict.fromkeys(members, scale))
        notes.append(_suitability.self_calibration_note(len(scales) - count, len(own)))
    return scales
