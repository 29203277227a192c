"""Keeps the logits processors of Transformers' `generate` from repeating a `torch.isin`.

Those that suppress tokens search the whole vocabulary at each step, which can take as long as the
step of a small int8 model.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList

from onepass._core import have_same_bits

_SEARCHES = {"isin", "isin_mps_friendly"}
"""Older releases of Transformers reach the first through the second."""


def _are_tokens(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu and (value.dtype, value.dim()) == (torch.int64, 1)


class _LastSearch(TorchFunctionMode):
    _arguments: Sequence[Tensor] = ()
    _result: Tensor

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not torch.isin or kwargs or not all(map(_are_tokens, args)):
            return func(*args, **(kwargs or {}))
        if not (self._arguments and all(map(have_same_bits, args, self._arguments))):
            self._arguments, self._result = [each.clone() for each in args], func(*args)
        return self._result.clone()


def _searches(processor: object) -> bool:
    """The others are left alone, as some run the model, and a mode would slow that."""
    code = getattr(type(processor).__call__, "__code__", None)
    return code is not None and not _SEARCHES.isdisjoint(code.co_names)


class _Processors(LogitsProcessorList):  # type: ignore[misc]
    def __init__(self, processors: Iterable[object] = ()) -> None:
        super().__init__(processors)
        self._modes = defaultdict[int, _LastSearch](_LastSearch)

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        for place, processor in enumerate(self):
            with self._modes[place] if _searches(processor) else contextlib.nullcontext():
                scores = LogitsProcessorList([processor])(input_ids, scores, **kwargs)
        return scores


def quickened(processors: Any) -> object:
    gains = type(processors) is LogitsProcessorList and any(map(_searches, processors))
    return _Processors(processors) if gains else processors
