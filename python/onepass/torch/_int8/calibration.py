"""SmoothQuant's factors, from running the float model on sample inputs."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from onepass._quantizers import smoothing_scale


class _Observer:
    """Finds each input channel's absolute maximum, and the layers that read the same tensor."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.maxima: dict[nn.Module, Tensor] = {}
        self.groups = {layer: [layer] for layer in layers}
        self._readers: dict[int, tuple[Any, nn.Module]] = {}

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(iter((*args, *kwargs.values())))
        rows = torch.cat(x.unbind()) if x.is_nested else x.reshape(-1, x.shape[-1])
        if len(rows):
            largest = rows.abs().amax(0).float()
            self.maxima[layer] = torch.maximum(self.maxima.get(layer, largest), largest)
        seen, first = self._readers.get(id(x), (lambda: None, layer))
        if seen() is not x:
            self._readers[id(x)] = weakref.ref(x), layer
        elif self.groups[first] is not self.groups[layer]:
            joined = self.groups[first] + self.groups[layer]
            self.groups.update(dict.fromkeys(joined, joined))


@contextmanager
def _observed(model: nn.Module, observer: _Observer) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}

    def undo() -> None:
        for layer in observer.groups:
            # Not through the hooks' handles, of which an interrupt could lose one.
            for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is observer]:
                layer._forward_pre_hooks_with_kwargs.pop(key, None)
                del layer._forward_pre_hooks[key]
        for module, training in modes.items():
            module.training = training

    try:
        for layer in observer.groups:
            layer.register_forward_pre_hook(observer, with_kwargs=True)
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


def _largest_weights(weight: Tensor) -> Tensor:
    # Not `abs()`, which would copy the whole matrix.
    return torch.maximum(weight.amax(0), -weight.amin(0)).float()


def smooth_scales(
    model: nn.Module, inputs: Any, layers: Mapping[nn.Module, tuple[str, Tensor]]
) -> dict[nn.Module, Tensor]:
    """For the layers that the inputs reach. Each comes with its name and its `[N, K]` weight."""
    if any(weight.is_meta for _, weight in layers.values()):
        raise ValueError("quantize: calibration needs real weights, not those of the meta device")
    observer = _Observer(layers)
    with _observed(model, observer):
        _run(model, inputs)
    if layers and not observer.maxima:
        raise ValueError("quantize: calibration gave no rows to any linear layer")
    scales: dict[nn.Module, Tensor] = {}
    for layer, largest in observer.maxima.items():
        if not largest.isfinite().all():
            raise ValueError(
                f"quantize: calibration gave values that are not finite to {layers[layer][0]}"
            )
    for layer, largest in observer.maxima.items():
        if layer not in scales:
            group = observer.groups[layer]
            rows = torch.stack([observer.maxima.get(member, largest) for member in group])
            weights = torch.stack([_largest_weights(layers[member][1]) for member in group])
            scale: Tensor = smoothing_scale(len(largest), rows.amax(0), weights.amax(0))
            scales.update(dict.fromkeys(group, scale))
    return scales
