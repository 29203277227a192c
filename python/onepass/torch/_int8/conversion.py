"""Puts a model's layers in int8, and makes blocks of the modules around them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from onepass import _core
from onepass._report import Entry, Report
from onepass._suitability import is_large_table
from onepass.torch._checkpoints import is_pretrained, package_names
from onepass.torch._fuse import fuse
from onepass.torch._fuse.recipes import activated_convolution
from onepass.torch._int8 import blocks, candidates, checkpoints, experts, layers, suitability
from onepass.torch._int8.forms import Plan
from onepass.torch._int8.matrix import Matrix, page_out
from onepass.torch._int8.module import Int8, check_finite
from onepass.torch._int8.stand_in import StandIn
from onepass.torch._int8.suitability import Chosen
from onepass.torch._modules import probe, scopes
from onepass.torch._modules.mixin import Fused, UnfitError, stock_type
from onepass.torch._modules.swap import set_class
from onepass.torch._ops import packing
from onepass.torch._stored import fused_class

_TIED_KINDS = layers.Linear.kind, layers.Table.kind, layers.Convolution.kind
MakeSavable = Callable[[nn.Module], None]
"""Gets each module that is about to hold an int8 layer."""


class Options(NamedTuple):
    weights: str
    skip: tuple[str, ...]
    skip_padding: bool | None

    @staticmethod
    def checked(
        caller: str, weights: str, skip: Iterable[str], skip_padding: bool | None
    ) -> "Options":
        if weights not in ("int8", "int4"):
            raise ValueError(f"{caller}: weights must be 'int8' or 'int4', got {weights!r}")
        patterns = (skip,) if isinstance(skip, str) else tuple(skip)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"{caller}: skip must hold strings, got {type(pattern).__name__}")
        scopes.check_option(caller, skip_padding)
        return Options(weights, patterns, skip_padding)


class Reading(NamedTuple):
    """The model is mapped from its files, of which little may be resident at a time."""

    dtype: torch.dtype | None
    """What its 16-bit matrices are to be shown as, if they only have their files' type."""


def _skipped(model: nn.Module, skip: Iterable[str]) -> dict[nn.Module, str]:
    """Each module that a pattern matches, or that lies below one, with that reason."""
    skipped: dict[nn.Module, str] = {}
    named = [
        (f"{parent}.{name}" if parent else name, child)
        for parent, module in model.named_modules()
        for name, child in module._modules.items()
        if child is not None
    ]
    for pattern in skip:
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            example = f", such as {named[-1][0]!r}" if named else ""
            raise ValueError(
                f"quantize: the skip pattern {pattern!r} matches no module. It is compared with "
                f"whole names{example}."
            )
        reason = f"skip has {pattern!r}"
        skipped.update((below, reason) for module in matches for below in module.modules())
    return skipped


def _saved_apart(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The modules that their frameworks store in float, in files of their own."""
    for module in model.modules():
        adapters = getattr(type(module), "adapter_layer_names", ())
        parts = [
            module._modules[name] for name in adapters if module._modules.get(name) is not None
        ]
        yield from ((m, "it is part of an adapter") for part in parts for m in part.modules())  # type: ignore[union-attr]
        if "sentence_transformers" in package_names(module):
            inner = {m for each in module.modules() if is_pretrained(each) for m in each.modules()}
            others = (m for m in module.modules() if inner and m not in inner)
            yield from ((m, "sentence-transformers saves it in float") for m in others)


def _never_saved(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Transformers makes these weights again on loading, as it does sinusoidal positions."""
    for owner in filter(is_pretrained, model.modules()):
        ignored: Any = owner._keys_to_ignore_on_save or ()
        named = dict(owner.named_parameters(remove_duplicate=False))
        saved = {id(weight) for key, weight in named.items() if key not in ignored}
        for key in (key for key in ignored if key in named and id(named[key]) not in saved):
            yield owner.get_submodule(key.rpartition(".")[0]), "its checkpoints leave it out"


def _routers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """A slightly different score would send a token to another expert."""
    for parent in model.modules():
        mixed = filter(experts.has_interface, parent.children())
        counts = {len(weight) for child in mixed for weight in child.parameters()}
        for module in parent.modules() if counts else ():
            if isinstance(module, nn.Linear) and module.out_features in counts:
                yield module, "it chooses the experts"


def _choose(model: nn.Module, skipped: dict[nn.Module, str], report: Report) -> Chosen:
    chosen: Chosen = []
    for name, module in model.named_modules():
        try:
            kind = None if isinstance(module, Int8) else candidates.kind_of(module)
            if kind and module in skipped:
                raise UnfitError(skipped[module])
        except UnfitError as reason:
            report.left_in_float.append(Entry(name, type(module).__name__, str(reason)))
            continue
        if kind:
            chosen.append((name, module, kind))
    return chosen


def _with_large_tables(model: nn.Module, chosen: Chosen, report: Report) -> Chosen:
    """A table goes into int8 with all that is tied to it, or not at all."""
    holders = Counter(id(p) for m in model.modules() for p in m._parameters.values())
    taken = Counter(id(module._parameters.get("weight")) for _, module, _ in chosen)
    heads = {id(module.weight) for _, module, kind in chosen if kind == layers.Linear.kind}
    total, kept = sum(weight.numel() for weight in _weights(model)), []
    for name, module, kind in chosen:
        reason = ""
        if kind == layers.Table.kind and taken[id(module.weight)] < holders[id(module.weight)]:
            reason = "a module that stays in float shares it"
        elif kind == layers.Table.kind and id(module.weight) not in heads:
            reason = "" if is_large_table(tuple(module.weight.shape), total) else "it is small"
        if reason:
            report.left_in_float.append(Entry(name, type(module).__name__, reason))
        else:
            kept.append((name, module, kind))
    return kept


def _weights(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if not isinstance(p, nn.UninitializedParameter)]


def _size(model: nn.Module) -> int:
    """With the scales of its int8 layers."""
    sizes: dict[object, int] = {id(p): p.numel() * p.element_size() for p in _weights(model)}
    for module in (m for m in model.modules() if isinstance(m, Int8) and m._is_intact()):
        shown = vars(module)["_onepass_shown"]
        sizes.update(dict.fromkeys(map(id, shown.values()), 0))
        for name, (dtype, shape) in module._int8_layout().types().items():
            owner = id(module if "bias" in name else next(iter(shown.values())))
            sizes[owner, name] = dtype.itemsize * torch.Size(shape).numel()
    return sum(sizes.values())


def _convert(module: Any, kind: str, plan: Plan | None = None, tied: StandIn | None = None) -> None:
    """With `tied`, it shares that weight."""
    floats = {name: p.detach() for name, p in module.named_parameters(recurse=False)}
    converted = probe.bare(module, fused_class(kind, stock_type(module)))
    vars(converted).pop("quantize", None)
    if kind == layers.Experts.kind:
        vars(converted)["_onepass_gate"] = module.act_fn, experts.activation_of(module)
    # The module changes only once its int8 weights exist.
    if tied is not None and tied.fits(converted._int8_layout()):
        converted._hold(None, tied.dtype)
        converted._take(floats | {"weight": tied}, is_float=True)
    else:
        converted._quantize(floats, plan)
    if isinstance(module, Fused):
        packing.forget(floats.values())
    set_class(module, type(converted), vars(converted))
    module._hold(module._onepass, module._shown_dtype())  # Its parameters learn who holds them.
    for tensor in (tensor for tensor in floats.values() if type(tensor) is torch.Tensor):
        page_out(tensor)


def _equal_among(earlier: Iterable[object], table: torch.Tensor) -> StandIn | None:
    """The head that an earlier call has quantized from this table, if there is one."""
    for weight in earlier:
        if isinstance(weight, StandIn) and weight.shape == table.shape and not table.is_meta:
            again = Matrix.pack(table.detach(), None, weight.smooth_scale)
            if torch.equal(again.packed, weight.packed):
                return weight
    return None


def _convert_all(
    model: nn.Module, chosen: Chosen, plans: Mapping[nn.Module, Plan], *, shows_progress: bool
) -> None:
    """Modules that shared a float weight share the quantized one."""
    earlier = [m._parameters.get("weight") for m in model.modules() if isinstance(m, Int8)]
    # A head goes before its table, as its inputs decide how their weight is smoothed.
    in_order = sorted(chosen, key=lambda entry: entry[2] == layers.Table.kind)
    console = Console(stderr=True)
    is_shown = shows_progress and console.is_terminal
    replaced: dict[int, tuple[weakref.ref[torch.Tensor], StandIn]] = {}
    for _, module, kind in track(in_order, "Quantizing", console=console) if is_shown else in_order:
        weight = module._parameters.get("weight")
        old, tied = replaced.get(id(weight), (lambda: None, None))
        if old() is not weight or weight is None:
            tied = _equal_among(earlier, weight) if kind == layers.Table.kind else None
        _convert(module, kind, plans.get(module), tied)
        if kind in _TIED_KINDS and isinstance(module.weight, StandIn):
            replaced[id(weight)] = weakref.ref(weight), module.weight


def await_weights(module: Any, *, is_int4: bool) -> None:
    """Makes a module on the meta device a quantized one."""
    with probe.probing():
        kind = candidates.kind_of(module)
    if kind is None:
        raise ValueError(f"onepass: the checkpoint has int8 weights for a {type(module).__name__}")
    vars(module)["_onepass_int4"] = is_int4
    _convert(module, kind)


def _finish(model: nn.Module, fused: Report, report: Report, skip_padding: bool | None) -> Report:
    _core.trim_heap()
    report.fused, report.skipped = fused.fused, fused.skipped
    blocks.make_blocks(model, report, skip_padding)
    report.bytes_after = _size(model)
    report.weights = sum(weight.numel() for weight in _weights(model))
    int8 = [m for m in model.modules() if isinstance(m, Int8) and m._is_intact()]
    shown = {id(p): p for m in int8 for p in m.parameters(recurse=False)}
    report.int8_weights = sum(p.numel() for p in shown.values() if p.dim() >= 2)
    narrow = (p for p in shown.values() if isinstance(p, StandIn) and p.is_int4())
    report.int4_weights = sum(p.numel() for p in narrow)
    owners = {id(p): type(m).__name__ for m in model.modules() for p in m._parameters.values()}
    for weight in _weights(model):
        if id(weight) not in shown and weight.is_floating_point():
            report.float_weights[owners[id(weight)]] += weight.numel()
    if int8 and not report.quantized:
        report.notes.append(f"{len(int8)} layers were in int8 already.")
    return report


def finish_loading(model: nn.Module, options: Options, make_savable: MakeSavable) -> None:
    """For a model whose int8 layers have their weights, as have those tied to them."""
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if isinstance(module, Int8) and vars(module)["_onepass"] is None:
            raise ValueError(f"onepass: the checkpoint does not fit the model's {name}")
        if isinstance(weight, StandIn) and not isinstance(module, Int8):
            mixin = layers.Convolution if weight.dim() > 2 else layers.Linear
            _convert(
                module,
                (layers.Table if isinstance(module, nn.Embedding) else mixin).kind,
                tied=weight,
            )
    with checkpoints.guarded(
        model, {m for m in model.modules() if isinstance(m, Int8)}, make_savable
    ):
        _finish(model, fuse.fuse(model), Report(), options.skip_padding)


def _widen(modules: Iterable[nn.Module], dtype: torch.dtype) -> None:
    for module in modules:
        if isinstance(module, Int8):
            module._hold(vars(module)["_onepass"], dtype)
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter and parameter.element_size() == 2:
                parameter.data = parameter.data.to(dtype)


def convert(
    model: nn.Module,
    options: Options,
    calibration: Iterable[Any] | Literal[False] | None,
    make_savable: MakeSavable,
    reading: Reading | None = None,
) -> Report:
    fuse.check_model("quantize", model)
    report, in_int4 = Report(bytes_before=_size(model)), options.weights == "int4"
    with probe.probing():
        skipped = dict([*_saved_apart(model), *_never_saved(model), *_routers(model)])
        chosen = _choose(model, skipped | _skipped(model, options.skip), report)
        chosen = _with_large_tables(model, chosen, report)
        for name, module, _ in chosen:
            for own, parameter in module.named_parameters(name, recurse=False):
                check_finite(f"quantize: {own}", parameter.detach(), pages_out=bool(reading))
    if wider := reading and reading.dtype:
        _widen({*model.modules()} - {module for _, module, _ in chosen}, wider)
    chosen, plans, remarks = suitability.screen(
        model, chosen, calibration, report, pages_out=bool(reading), dtype=wider, in_int4=in_int4
    )
    chosen = _with_large_tables(model, chosen, report)

    fused = fuse.fuse(model)
    with checkpoints.guarded(model, {m for _, m, _ in chosen}, make_savable), torch.no_grad():
        _convert_all(model, chosen, plans, shows_progress=bool(reading))
    report.quantized += [
        Entry(name, type(m).__name__, m.does + remarks.get(m, "")) for name, m, _ in chosen
    ]
    if wider:
        _widen(model.modules(), wider)
    for name, module in model.named_modules():
        if activated_convolution(module) and not isinstance(module, Fused):
            fused.fused += [e._replace(name=name) for e in fuse.fuse(module).fused if not e.name]
    return _finish(model, fused, report, options.skip_padding)
