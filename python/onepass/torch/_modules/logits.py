"""Runs the logits processors of Transformers' `generate` with a quicker `torch.isin`.

Those that suppress tokens search the whole vocabulary at each step, which can take PyTorch as long
as the step of a small int8 model.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList


def _are_tokens(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu and (value.dtype, value.dim()) == (torch.int64, 1)


class _QuickSearch(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.isin and not kwargs and all(map(_are_tokens, args)):
            return torch.from_numpy(np.isin(*(tokens.numpy() for tokens in args)))
        return func(*args, **(kwargs or {}))


def _searches(processor: object) -> bool:
    """The others are left alone, as some run the model, and a mode would slow that."""
    code = getattr(type(processor).__call__, "__code__", None)
    return code is not None and "isin" in code.co_names


class _Processors(LogitsProcessorList):  # type: ignore[misc]
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        for processor in self:
            with _QuickSearch() if _searches(processor) else contextlib.nullcontext():
                scores = LogitsProcessorList([processor])(input_ids, scores, **kwargs)
        return scores


def quickened(processors: Any) -> object:
    gains = type(processors) is LogitsProcessorList and any(map(_searches, processors))
    return _Processors(processors) if gains else processors
