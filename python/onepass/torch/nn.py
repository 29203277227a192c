"""Drop-in modules, with the parameters, arguments and `state_dict` of their `torch.nn` namesakes.

The recurrent ones also take `quantize="int8"`.
"""

from typing import Any

from torch import nn

from onepass._layers import check_quantize
from onepass.torch import _norm_mixins as norms
from onepass.torch import _recurrent_mixins as recurrent

__all__ = [
    "GRU",
    "LSTM",
    "GRUCell",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LSTMCell",
    "LayerNorm",
    "RMSNorm",
]


class LayerNorm(norms.LayerNorm, nn.LayerNorm):
    stock_class = nn.LayerNorm


class RMSNorm(norms.RMSNorm, nn.RMSNorm):
    stock_class = nn.RMSNorm


class GroupNorm(norms.GroupNorm, nn.GroupNorm):
    stock_class = nn.GroupNorm


class InstanceNorm1d(norms.InstanceNorm, nn.InstanceNorm1d):
    stock_class = nn.InstanceNorm1d


class InstanceNorm2d(norms.InstanceNorm, nn.InstanceNorm2d):
    stock_class = nn.InstanceNorm2d


class InstanceNorm3d(norms.InstanceNorm, nn.InstanceNorm3d):
    stock_class = nn.InstanceNorm3d


class _Quantizable:
    def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
        check_quantize(type(self).__name__, quantize)
        super().__init__(*args, **kwargs)
        self.quantize = quantize
        recurrent.allow_tracing()


class LSTM(_Quantizable, recurrent.LSTM, nn.LSTM):
    stock_class = nn.LSTM


class GRU(_Quantizable, recurrent.GRU, nn.GRU):
    stock_class = nn.GRU


class LSTMCell(_Quantizable, recurrent.LSTMCell, nn.LSTMCell):
    stock_class = nn.LSTMCell


class GRUCell(_Quantizable, recurrent.GRUCell, nn.GRUCell):
    stock_class = nn.GRUCell
