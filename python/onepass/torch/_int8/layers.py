"""The mixins of the linear and recurrent modules whose weights are int8."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from onepass import _core
from onepass.torch._checkpoints import check_state_to_save, is_for_a_float_model
from onepass.torch._fuse.fuse import fuse
from onepass.torch._int8 import operators, suitability
from onepass.torch._int8.stand_in import StandIn
from onepass.torch._int8.weights import Layout, LinearLayout, RecurrentLayout, Stored, Weights
from onepass.torch._modules import recurrent_mixins
from onepass.torch._modules.mixin import Fused, is_exporting, stock_forward
from onepass.torch._modules.swap import restore_stock
from onepass.torch._ops import layer_operators, rnn_stack
from onepass.torch._padding import Lazy, computed, map_rows

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LARGEST = 1e36
"""Beyond this a rotated weight might overflow."""
_STATE = "_onepass", "_onepass_handle", "_onepass_shown"
_SAVED_IN_FLOAT = (
    "onepass: this checkpoint holds the int8 layers' rounded weights as floats, so that a float "
    "model can load it. To keep them in int8, save the state_dict."
)


class _Pickled(dict[str, Tensor]):
    """A stored form that is made for one pickle, which holds it as a plain dict."""

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def _by_value(temporary: object) -> tuple[Callable[[bytes], object], tuple[bytes]]:
    """torch.multiprocessing would share its memory, which is gone before a child opens it."""
    return pickle.loads, (pickle.dumps(temporary),)


ForkingPickler.register(_Pickled, _by_value)
ForkingPickler.register(StandIn, _by_value)


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not all(abs(float(end)) <= _LARGEST for end in tensor.aminmax()):
        raise ValueError(f"{name} holds a value that is not finite, or is beyond {_LARGEST}")


class Int8(Fused):
    """`_onepass` holds the `Weights`, or None while the module is on the meta device.

    The parameters are stand-ins. While a tool has swapped one out, the module runs its stock code.
    """

    is_reversible = False

    def _int8_layout(self) -> Layout:
        raise NotImplementedError

    def _hold(self: Any, weights: Weights | None, dtype: torch.dtype) -> None:
        """Lets go of the present weights."""
        handle = None if weights is None else weights.handle()
        layout = self._int8_layout()
        shown: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            if parameter is None:
                continue
            shape = tuple(parameter.shape)
            if handle is None:
                shown[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
                continue
            is_matrix = isinstance(layout, LinearLayout) and name.endswith("weight")
            axis = int(layout.is_transposed) if is_matrix else None
            shown[name] = StandIn(handle, name, shape, dtype, axis)
            shown[name]._is_param = True
        self._parameters.update(shown)
        vars(self).update(zip(_STATE, (weights, handle, shown), strict=True))
        self._list_weights()

    def _list_weights(self: Any) -> None:
        """LSTM and GRU keep a list of them, and weak references that would stop parametrize."""
        if isinstance(self, nn.RNNBase):
            self._flat_weights = [getattr(self, name) for name in self._flat_weights_names]
            self._flat_weight_refs = [None] * len(self._flat_weights)

    def _is_intact(self: Any) -> bool:
        parameters = self._parameters
        for name, shown in self._onepass_shown.items():  # noqa: SIM110 - a generator is slower
            if parameters.get(name) is not shown:
                return False
        return True

    def _runs_stock(self: Any, x: Any) -> bool:
        if not self._is_intact():
            return True
        if self._onepass is None and not x.is_meta:
            raise RuntimeError(
                "onepass: this int8 layer was made on the meta device and has no weights yet. "
                "Call load_state_dict(state, assign=True)."
            )
        return self._onepass is None

    def _shown_dtype(self: Any) -> torch.dtype:
        return next(self.parameters()).dtype  # type: ignore[no-any-return]

    def _dequantize_parameters(self: Any) -> None:
        for name, value in self._parameters.items():
            if isinstance(value, StandIn):
                self._parameters[name] = nn.Parameter(value.floats(), False)

    def _return_to_float(self: Any) -> None:
        """For float weights that are about to be loaded, and that int8 does not suit."""
        self._dequantize_parameters()
        self._list_weights()
        restore_stock(self)
        self.to_empty(device="cpu", recurse=False)
        fuse(self)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        """A new parameter, as `tie_weights` assigns one, makes it a stock module again."""
        is_new = type(value) is nn.Parameter and name in vars(self).get("_onepass_shown", ())
        if is_new and self._is_intact():
            warnings.warn(f"onepass: a new {name} puts an int8 layer back in float", stacklevel=2)
            self._dequantize_parameters()
            self._list_weights()
            restore_stock(self)
            setattr(self, name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not self._is_intact():
            self._dequantize_parameters()
            return super()._apply(fn, recurse)  # type: ignore[misc]
        device, dtype = "meta" if self._onepass is None else "cpu", self._shown_dtype()
        moved = fn(torch.empty(0, dtype=dtype, device=device))
        if moved.device.type not in ("cpu", "meta") or moved.dtype not in FLOATS:
            raise TypeError(
                "onepass: an int8 layer runs on the CPU, in float32, float16 or bfloat16, "
                f"got {moved.dtype} on {moved.device}"
            )
        if moved.is_meta or moved.dtype != dtype:
            self._hold(None if moved.is_meta else self._onepass, moved.dtype)
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """This is all that a parent's `save_pretrained` asks of it, if that is given a state."""
        if not is_compiling():
            check_state_to_save()
        return super().named_modules(*args, **kwargs)  # type: ignore[misc]

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        needs_floats = not keep_vars and is_for_a_float_model()
        if needs_floats:
            warnings.warn(_SAVED_IN_FLOAT, stacklevel=1)
        if needs_floats or not self._is_intact():
            for key in (prefix + name for name in self._parameters):
                if isinstance(destination.get(key), StandIn):
                    destination[key] = destination[key].floats()
            return
        if keep_vars:
            return  # The caller wants the parameters themselves, as torch.export does.
        for name in self._onepass_shown:
            del destination[prefix + name]
        if self._onepass is None:
            types = self._int8_layout().types().items()
            stored = {n: torch.empty(shape, dtype=t, device="meta") for n, (t, shape) in types}
        else:
            stored = self._onepass.stored()
        destination.update({prefix + name: tensor for name, tensor in stored.items()})

    def _load_from_state_dict(
        self: Any, state: Any, prefix: str, metadata: Any, strict: bool, *problems: list[str]
    ) -> None:
        """Takes the stored form, or the stock module's floats, which it quantizes."""
        missing, unexpected, errors = problems
        if not self._is_intact():
            self._dequantize_parameters()
            super()._load_from_state_dict(state, prefix, metadata, strict, *problems)  # type: ignore[misc]
            return
        given = {key[len(prefix) :]: t for key, t in state.items() if key.startswith(prefix)}
        given = {
            name: t for name, t in given.items() if name.partition(".")[0] not in self._modules
        }
        layout, shown = self._int8_layout(), self._onepass_shown
        is_float = getattr(given.get(next(iter(shown))), "dtype", None) in FLOATS
        is_float &= not any("_scale" in name for name in given)
        types = {n: (None, p.shape) for n, p in shown.items()} if is_float else layout.types()
        unexpected += [prefix + name for name in given if name not in types]
        absent = [prefix + name for name in types if name not in given]
        missing += absent
        if len(absent) == len(types):
            return
        try:
            if absent:
                raise ValueError(f"an int8 layer loads whole, but {', '.join(absent)} is missing")
            tensors = {name: _checked(prefix + name, given[name], *types[name]) for name in types}
            if not is_float:
                self._hold(layout.restore(tensors), self._shown_dtype())
            elif reason := suitability.obstacle(self.kind, tensors):
                if self._onepass is not None:
                    where = prefix.rstrip(".") or "the layer"
                    warnings.warn(f"onepass: {where} is back in float: {reason}", stacklevel=2)
                self._return_to_float()
                self._load_from_state_dict(state, prefix, metadata, False, *problems)
            else:
                self._quantize(tensors)
        except ValueError as error:
            errors.append(f"onepass: {error}")

    def _quantize(self: Any, floats: Mapping[str, Tensor], smooth_scale: Any = None) -> None:
        layout, first = self._int8_layout(), next(iter(self._parameters.values()))
        if smooth_scale is None and isinstance(layout, LinearLayout):
            smooth_scale = suitability.scale_alone(self.kind, floats)
        is_meta = any(tensor.is_meta for tensor in floats.values())
        self._hold(None if is_meta else layout.quantize(floats, smooth_scale), first.dtype)

    def __getstate__(self: Any) -> Any:
        state: Any = super().__getstate__()
        weights, _, shown = (state.pop(name) for name in _STATE)
        if not self._is_intact():
            return state | {"_onepass": None}
        empty = {
            name: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), False)
            for name, p in shown.items()
        }
        state["_parameters"] = {name: empty.get(name) for name in self._parameters}
        if "_flat_weights" in state:
            state["_flat_weights"] = [empty[name] for name in self._flat_weights_names]
        return state | {"_onepass": {} if weights is None else _Pickled(weights.stored())}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """`_onepass` is the stored form, or None for a module that runs its stock code."""
        super().__setstate__(state)  # type: ignore[misc]
        stored: Stored | None = state["_onepass"]
        if stored is None:
            vars(self).update(zip(_STATE, (None, None, {"": False}), strict=True))
        else:
            dtype = next(iter(self._parameters.values())).dtype
            self._hold(self._int8_layout().restore(stored) if stored else None, dtype)


def _checked(name: str, tensor: Any, dtype: torch.dtype | None, shape: Any) -> Tensor:
    """Without a type, any of the floats will do."""
    is_typed = isinstance(tensor, Tensor) and tensor.dtype in ((dtype,) if dtype else FLOATS)
    if not is_typed or tensor.shape != shape or tensor.is_meta:
        found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else tensor
        raise ValueError(f"{name} must hold {dtype or 'floats'} {list(shape)}, got {found}")
    values: Tensor = tensor.detach().cpu()
    if dtype != torch.int8:
        check_finite(name, values)
    return values


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant(module: Any, name: str) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        array = module._onepass.layer.int8_weights().get(name)
    return None if array is None else torch.from_numpy(array)


class Linear(Int8):
    kind = "int8_linear"
    does = "QuantizedLinear"

    def _int8_layout(self: Any) -> LinearLayout:
        has_bias = self._parameters.get("bias") is not None
        return LinearLayout(self.out_features, self.in_features, has_bias, False)

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        x, *others = (*args, *named.values()) or (None,)
        if others or not isinstance(x, Tensor) or self._runs_stock(x):
            return stock_forward(self)(*args, **named)
        if type(x) is Lazy:
            return map_rows(x, partial(Linear.forward, self))
        is_autocast = torch.is_autocast_enabled("cpu")
        if is_compiling() or is_autocast or not _core.are_plain(x):
            return self._dispatched(x, torch.get_autocast_dtype("cpu") if is_autocast else x.dtype)
        return _core.quantized_linear(self._onepass.layer._packed, x, None, None, None, None, None)

    def _dispatched(self: Any, x: Tensor, dtype: torch.dtype) -> Any:
        if torch.onnx.is_in_onnx_export():
            raise RuntimeError(
                "onepass: an int8 layer cannot be exported to ONNX. Export the float model, "
                "and run `onepass quantize` on the file."
            )
        if is_exporting() or torch.jit.is_tracing():
            # The program may be saved, so it gets the weights and not a handle.
            names = "weight", "weight_scale", "smooth_scale", "bias"
            return layer_operators.int8_linear(x, *[_constant(self, n) for n in names], dtype)
        if x.is_nested:
            rows = [self._dispatched(sequence, dtype) for sequence in x.unbind()]
            return torch.nested.as_nested_tensor(rows, layout=x.layout)
        if not is_compiling() and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(operators.NO_GRADIENT)
        return operators.linear(x, self._onepass_handle, self._int8_layout().outputs, dtype, 0)


class Conv1D(Linear):
    """Transformers' linear layer, whose weight is transposed."""

    kind = "int8_conv1d"

    def _int8_layout(self: Any) -> LinearLayout:
        has_bias = self._parameters.get("bias") is not None
        return LinearLayout(self.nf, self._parameters["weight"].shape[0], has_bias, True)


class MultiheadAttention(Int8):
    """Its joined Q, K and V weight. The stock code multiplies by the stand-in, or by its thirds."""

    kind = "int8_multihead_attention"
    does = "QuantizedLinear, for Q, K and V"

    def _int8_layout(self: Any) -> LinearLayout:
        has_bias = self._parameters.get("in_proj_bias") is not None
        return LinearLayout(3 * self.embed_dim, self.embed_dim, has_bias, False, "in_proj_")

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if isinstance(query := args[0] if args else named.get("query"), Tensor):
            self._runs_stock(query)  # It raises if there are no weights yet.
        return stock_forward(self)(*args, **named)


class _Recurrent(Int8):
    """Goes before one of the mixins for float weights, and gives it packed layers instead."""

    quantize: str | None = "int8"

    def _int8_layout(self: Any) -> RecurrentLayout:
        shapes = {name: tuple(p.shape) for name, p in self._parameters.items() if p is not None}
        return RecurrentLayout(self._layout(), shapes)

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        input = computed(input)
        x = input.data if isinstance(input, nn.utils.rnn.PackedSequence) else input
        if self._runs_stock(x):
            self._list_weights()
            return stock_forward(self)(input, hx)
        call = partial(super().forward, input, hx)
        if is_compiling() or not torch.is_grad_enabled():
            return call()
        return operators.without_gradient(call, [x, *(self._given_states(hx) or ())])

    def _weights(self) -> list[Tensor]:
        return []

    def _takes(self, x: Any, states: Any, _weights: object) -> bool:
        if is_compiling():
            takes = x.dtype in FLOATS and not is_exporting()
        else:
            takes = states is not None and _core.are_plain(x, *states)
        if takes and states is not None and not torch.is_autocast_enabled("cpu"):
            return True
        self._list_weights()  # For the stock code.
        return False

    def _run(self: Any, x: Tensor, lengths: Any, states: Any, _weights: object) -> Any:
        if is_compiling():
            stack = self._layout()
            widths = getattr(self, "proj_size", 0) or self.hidden_size, self.hidden_size
            sizes = stack.directions * widths[0], stack.directions * stack.num_layers
            handle = self._onepass_handle
            results = operators.recurrent(x, handle, states, [*sizes, *widths[: len(states)]])
        else:
            results = rnn_stack.run(self._onepass.layers, x, lengths, states, False)
        return results if x.dtype == torch.float32 else [result.to(x.dtype) for result in results]


class LSTM(_Recurrent, recurrent_mixins.LSTM):
    kind = "int8_lstm"


class GRU(_Recurrent, recurrent_mixins.GRU):
    kind = "int8_gru"


class LSTMCell(_Recurrent, recurrent_mixins.LSTMCell):
    kind = "int8_lstm_cell"


class GRUCell(_Recurrent, recurrent_mixins.GRUCell):
    kind = "int8_gru_cell"
