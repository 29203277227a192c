"""Runs the float model on sample inputs, to see the rows that each layer reads."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from onepass._suitability import KEPT_ROWS, Observed
from onepass.torch._int8 import convolutions


class Observer:
    """Also finds the layers that read the same tensor."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.seen: dict[nn.Module, Observed] = {}
        self.groups = {layer: [layer] for layer in layers}
        self._readers: dict[int, tuple[Any, nn.Module]] = {}
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, _result: object) -> None:
        inputs = [next(iter((*args, *kwargs.values())))]
        if isinstance(layer, convolutions.KINDS):
            x, shape = inputs[0].float().numpy(force=True), layer.weight.shape
            if x.size:
                seen = self.seen.setdefault(layer, Observed(shape[1:].numel()))
                convolutions.geometry_of(layer).observe(
                    x if x.ndim == len(shape) else x[None], seen
                )
            return
        if isinstance(layer, nn.MultiheadAttention):
            inputs = [*args[:3], *(kwargs[n] for n in ("query", "key", "value") if n in kwargs)]
        for x in {id(each): each for each in inputs}.values():
            self._see(layer, x)

    def _see(self, layer: nn.Module, x: Any) -> None:
        x = x.data if isinstance(x, nn.utils.rnn.PackedSequence) else x
        rows = torch.cat(x.unbind()) if x.is_nested else x.reshape(-1, x.shape[-1])
        if len(rows):
            some = torch.randperm(len(rows), generator=self._generator, device="cpu")[:KEPT_ROWS]
            arrays = (part.float().numpy(force=True) for part in (rows.abs().amax(0), rows[some]))
            if layer not in self.seen:
                self.seen[layer] = Observed(rows.shape[1])
            self.seen[layer].add(*arrays)
        seen, first = self._readers.get(id(x), (lambda: None, layer))
        if seen() is not x:
            self._readers[id(x)] = weakref.ref(x), layer
        elif self.groups[first] is not self.groups[layer]:
            joined = self.groups[first] + self.groups[layer]
            self.groups.update(dict.fromkeys(joined, joined))


@contextmanager
def _observed(model: nn.Module, observer: Observer) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}

    def undo() -> None:
        for layer in observer.groups:
            # Not through the hooks' handles, of which an interrupt could lose one.
            for key in [key for key, hook in layer._forward_hooks.items() if hook is observer]:
                layer._forward_hooks_with_kwargs.pop(key, None)
                del layer._forward_hooks[key]
        for module, training in modes.items():
            module.training = training

    try:
        for layer in observer.groups:
            layer.register_forward_hook(observer, with_kwargs=True)
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
        undo()
    except BaseException:
        undo()
        raise


def _run(model: nn.Module, inputs: Any) -> None:
    if isinstance(inputs, Mapping | Tensor | str | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(
            "quantize: calibration must be an iterable of inputs, such as a list of dicts, "
            f"got one {type(inputs).__name__}"
        )
    console, index = Console(stderr=True), -1
    total = len(inputs) if isinstance(inputs, Sized) else None
    progress = track(inputs, "Calibrating", total, console=console, transient=True)
    for index, given in enumerate(progress):
        if not isinstance(given, Mapping | tuple | list | Tensor):
            raise TypeError(
                f"quantize: calibration input {index} must be a dict of keywords or a tuple of "
                f"arguments, got {type(given).__name__}"
            )
        try:
            if isinstance(given, Mapping):
                model(**given)
            else:
                model(*([given] if isinstance(given, Tensor) else given))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"quantize: calibration input {index} fails with {cause}") from error
    if index < 0:
        raise ValueError("quantize: calibration is empty; leave it out to quantize without data")


def observe(model: nn.Module, inputs: Any, layers: Mapping[nn.Module, str]) -> Observer:
    """`layers` come with their names."""
    observer = Observer(layers)
    with _observed(model, observer):
        _run(model, inputs)
    if layers and not observer.seen:
        raise ValueError("quantize: calibration gave no rows to any linear layer")
    for layer, seen in observer.seen.items():
        if not np.isfinite(seen.maxima).all():
            raise ValueError(
                f"quantize: calibration gave values that are not finite to {layers[layer]}"
            )
    return observer
