"""Calibrates a model that takes token ids on random ones.

Its products run in int8 meanwhile. That is quick for any float type, and ignores the threads.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onepass import _core, _suitability
from onepass._report import printable
from onepass._suitability import Floats, Observed
from onepass.torch._checkpoints import is_pretrained
from onepass.torch._int8 import experts
from onepass.torch._int8.forms import Plan
from onepass.torch._int8.matrix import Matrix, page_out

_TOKENS = 128
_JUDGING_ROWS = 32
_FRAME = (0, "bos_token_id"), (0, "cls_token_id"), (-1, "sep_token_id")


class Layer(NamedTuple):
    weight: Tensor
    """`[N, K]`"""
    sizes: Floats
    """Of its columns."""
    scale: Floats
    """Its `smooth_scale` without data."""

    def samples(self) -> Floats:
        """A few of its rows."""
        some = self.weight[_suitability.judged_outputs(len(self.weight))]
        return some.to(torch.float32, copy=True).numpy()


class Readers(NamedTuple):
    """The layers that read one tensor, each with its `samples`."""

    seen: Observed
    layers: dict[nn.Module, Floats]


class _AllSeen(BaseException):
    """What is left of the model has nothing to tell, and a head's logits would be large."""


class _Watch(TorchFunctionMode):
    def __init__(
        self,
        layers: Mapping[nn.Module, Layer],
        *,
        dtype: torch.dtype | None,
        in_int4: bool,
    ) -> None:
        super().__init__()
        self._layers, self._dtype = layers, dtype
        self._by_weight = {id(m.weight): m for m in layers if "weight" in m._parameters}
        self.experts = [*filter(experts.has_interface, layers)]
        self._unseen = {*self._by_weight.values(), *self.experts}
        self._activations = {module: experts.activation_of(module) for module in self.experts}
        self._in_int4 = in_int4
        self._last: Tensor | None = None
        self.groups: list[Readers] = []

    def _see(self, module: nn.Module, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        if x is not self._last:
            # The first sequence calibrates, and the second judges.
            first, second = rows.chunk(2)
            seen = Observed(rows.shape[1])
            seen.is_from_random_ids = True
            seen.maxima = first.abs().amax(0).numpy()
            seen.rows = second[:: -(-len(second) // _JUDGING_ROWS)].clone().numpy()
            if rows.isfinite().all():
                counted = rows if self._in_int4 else first
                seen.powers = _suitability.channel_powers(counted.numpy())
            self.groups.append(Readers(seen, {}))
        self._last = x
        self._unseen.discard(module)
        self.groups[-1].layers[module] = self._layers[module].samples()

    def run_experts(self, module: Any, *args: Tensor, **named: Tensor) -> Tensor:
        given = dict(zip(experts.ARGUMENTS, args, strict=False)) | named
        x, *routing = (given[name] for name in experts.ARGUMENTS)
        if module in self._unseen:
            self._see(module, x)
        floats = {name: module._parameters[name].detach() for name in experts.NAMES}
        count, width, hidden = floats[experts.DOWN].shape
        layout = experts.ExpertsLayout(count, width, hidden, self._activations[module], False)
        weights = layout.quantize(floats, Plan(torch.from_numpy(self._layers[module].scale)))
        return _core.experts(weights.native, x, *routing)  # type: ignore[no-any-return]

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
            self._see(module, x)
        if not self._unseen:
            page_out(layer.weight)
            raise _AllSeen
        return Matrix.pack(layer.weight, None, torch.from_numpy(layer.scale)).layer(bias)(x)


def _token_models(module: Any, above: frozenset[nn.Module], *, in_int4: bool) -> Iterator[Any]:
    """The outermost of Transformers' models that take token ids.

    A decoder of speech or images is misled without its encoder, but int4 cannot do without it.
    """
    if is_pretrained(module) and module.main_input_name == "input_ids":
        yield module
    elif in_int4 or not (is_pretrained(module) and module.config.is_encoder_decoder):
        for child in (child for child in module.children() if child not in above):
            yield from _token_models(child, above | {module}, in_int4=in_int4)


def _random_inputs(model: Any) -> dict[str, Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    # Some models start their positions at 2.
    length = min(_TOKENS, (getattr(config, "max_position_embeddings", 0) or _TOKENS + 2) - 2)
    count = len(model.get_input_embeddings().weight)
    names = ["input_ids", *["decoder_input_ids"] * hasattr(model.base_model, "decoder")]
    ids = {n: torch.randint(count, (2, length), generator=generator, device="cpu") for n in names}
    # Attention gathers on the tokens that frame a text, and their activations are unlike the rest.
    for place, name in _FRAME:
        if isinstance(token := getattr(config, name, None), int) and 0 <= token < count:
            ids["input_ids"][:, place] = token
    return ids


def _run(model: Any, watch: _Watch) -> list[Readers]:
    modes, state = {m: m.training for m in model.modules()}, torch.get_rng_state()

    def undo() -> None:
        for module, training in modes.items():
            module.training = training
        for module in watch.experts:
            vars(module).pop("forward", None)
        if not torch.equal(state, torch.get_rng_state()):  # Some draw numbers that they ignore.
            torch.set_rng_state(state)

    try:
        inputs = _random_inputs(model)
        for module in modes:
            module.training = False
        for module in watch.experts:
            vars(module)["forward"] = partial(watch.run_experts, module)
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


def observe(
    model: nn.Module,
    layers: Mapping[nn.Module, Layer],
    notes: list[str],
    *,
    dtype: torch.dtype | None,
    in_int4: bool,
) -> list[Readers]:
    groups: list[Readers] = []
    for part in dict.fromkeys(_token_models(model, frozenset(), in_int4=in_int4)):
        own = {module: layers[module] for module in part.modules() if module in layers}
        if not own or any(parameter.is_meta for parameter in part.parameters()):
            continue
        try:
            groups += _run(part, _Watch(own, dtype=dtype, in_int4=in_int4))
        except MemoryError:
            raise
        except Exception as error:  # It may need other inputs, of any kind.
            cause = printable(f"{type(error).__name__}: {error}".splitlines()[0])
            notes.append(f"It is not calibrated, as random token ids alone raise {cause}")
    return groups


def better_scales(
    groups: Sequence[Readers], layers: Mapping[nn.Module, Layer], notes: list[str]
) -> dict[nn.Module, Floats]:
    """The `smooth_scale` of each int8 layer that gains by it."""
    scales: dict[nn.Module, Floats] = {}
    for seen, members in groups:
        sizes, plain = [layers[m].sizes for m in members], [layers[m].scale for m in members]
        scale = _suitability.better_scale(sizes, seen, seen.rows, [*members.values()], plain)
        scales.update({} if scale is None else dict.fromkeys(members, scale))
    notes += [_suitability.self_calibration_note(len(scales), len(layers))] if groups else []
    return scales
