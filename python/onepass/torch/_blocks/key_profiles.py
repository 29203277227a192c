"""Finds the channels in which a layer's keys are large, by running it on made-up rows.

A bias or a gamma can make one channel hundreds of times as large as the others. Rotating a head
would spread that channel's rounding error over all of them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from onepass import _core, _steps
from onepass._steps import Result, Step

if TYPE_CHECKING:
    from onepass.torch._cache.layers import KeyProfile

_ROWS = 32
_LEAST_POWER, _MOST_POWER = -6, 3


def key_profile(width: int, steps: Sequence[Step], weights: Sequence[Tensor]) -> "KeyProfile":
    """For the cache that the last step writes. `weights` are the program's first operands."""
    from onepass.torch._cache.layers import KeyProfile

    *steps, write = steps
    assert isinstance(write, _steps.CacheWrite)
    random = torch.Generator().manual_seed(0)

    def normal(columns: int) -> Tensor:
        return torch.randn(1, _ROWS, columns, generator=random, dtype=torch.float32, device="cpu")

    operands: dict[int, Tensor] = dict(enumerate(weights))
    for step in steps:
        if isinstance(step, _steps.Rotary):
            angles = normal(step.rotated // 2) * torch.pi
            operands |= {step.cos: angles.cos(), step.sin: angles.sin()}
    program = _core.pack_program([width], steps, [Result(write.k)])
    listed = [operands[place] for place in range(len(operands))]
    (keys,) = _core.run_program(program, (normal(width),), listed, None, None)
    keys = keys[0].nan_to_num(0, 0, 0).double()
    sizes = keys.square().mean(0).sqrt().view(write.num_heads, -1)
    # The square root leaves half of a channel's excess to the queries, which have 16 bits.
    powers = (sizes.median(1, keepdim=True).values / sizes).log2().nan_to_num(0) / 2
    balance = powers.round().clamp(_LEAST_POWER, _MOST_POWER).exp2()
    sample = keys[0] - keys.mean(0) + torch.finfo(torch.float32).tiny
    return KeyProfile(balance.float(), sample / sample.norm())
