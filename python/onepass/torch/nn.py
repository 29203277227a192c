"""Drop-in modules, with the parameters, arguments and `state_dict` of their `torch.nn` namesakes.

The recurrent ones also take `quantize="int8"`.
"""

from typing import Any

from torch import nn

from onepass._layers import check_quantize
from onepass.torch._modules import norm_mixins as norms
from onepass.torch._modules import recurrent_mixins as recurrent
from onepass.torch._stored import pass_for_stock, with_signature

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


class _Public:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        pass_for_stock(module)
        return module

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__new__" not in vars(cls):  # Tools read a class's arguments from this method.
            cls.__new__ = with_signature(cls.__new__, cls.__init__)  # type: ignore[method-assign]


class LayerNorm(_Public, norms.LayerNorm, nn.LayerNorm):
    stock_class = nn.LayerNorm


class RMSNorm(_Public, norms.RMSNorm, nn.RMSNorm):
    stock_class = nn.RMSNorm
    forward = with_signature(norms.RMSNorm.forward, nn.RMSNorm.forward)


class GroupNorm(_Public, norms.GroupNorm, nn.GroupNorm):
    stock_class = nn.GroupNorm


class InstanceNorm1d(_Public, norms.InstanceNorm, nn.InstanceNorm1d):
    stock_class = nn.InstanceNorm1d


class InstanceNorm2d(_Public, norms.InstanceNorm, nn.InstanceNorm2d):
    stock_class = nn.InstanceNorm2d


class InstanceNorm3d(_Public, norms.InstanceNorm, nn.InstanceNorm3d):
    stock_class = nn.InstanceNorm3d


class _Quantizable(_Public):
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
