"""What PyTorch's convolutions tell of themselves."""

from typing import Any

from torch import nn

from onepass._convolutions import Geometry

KINDS = nn.Conv1d | nn.Conv2d


def geometry_of(module: Any) -> Geometry:
    kernel = tuple(module.weight.shape[2:])

    def each_axis(sizes: Any) -> tuple[int, ...]:
        given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
        return given * len(kernel) if len(given) == 1 else given

    dilations = each_axis(module.dilation)
    if module.padding == "same":
        totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
        pads = *(total // 2 for total in totals), *(total - total // 2 for total in totals)
    else:
        pads = each_axis(0 if module.padding == "valid" else module.padding) * 2
    return Geometry(kernel, each_axis(module.stride), dilations, pads)
