"""What all int8 modules share: holding their weights, and saving, loading and replacing them."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from onepass.torch._checkpoints import (
    SHARED,
    check_state_to_save,
    is_copied_by_peft,
    is_for_a_float_model,
)
from onepass.torch._fuse.fuse import fuse
from onepass.torch._int8 import suitability
from onepass.torch._int8.arrivals import Awaited, Inbox, awaited, has_arrived
from onepass.torch._int8.forms import INTEGERS, Plan, Stored
from onepass.torch._int8.matrix import parts_of
from onepass.torch._int8.read_only import ReadOnly
from onepass.torch._int8.stand_in import StandIn
from onepass.torch._int8.weights import (
    Layout,
    LinearLayout,
    LinearWeights,
    RecurrentLayout,
    Weights,
)
from onepass.torch._modules.mixin import Fused
from onepass.torch._modules.swap import restore_stock

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LARGEST = 1e36
"""Beyond this a rotated weight might overflow."""
_STATE = "_onepass", "_onepass_data", "_onepass_shown"
_SAVED_IN_FLOAT = (
    "onepass: this checkpoint holds the int8 layers' rounded weights as floats, so that a float "
    "model can load it. To keep them in int8, quantize the whole model, or save the state_dict."
)


class _Pickled(dict[str, Tensor]):
    """A stored form that is made for one pickle, which holds it as a plain dict."""

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def _by_value(temporary: object) -> tuple[Callable[[bytes], object], tuple[bytes]]:
    """torch.multiprocessing would share its memory, which is gone before a child opens it."""
    return pickle.loads, (pickle.dumps(temporary),)


for _kind in (_Pickled, StandIn, ReadOnly):
    ForkingPickler.register(_kind, _by_value)


def check_finite(name: str, tensor: Tensor, *, pages_out: bool = False) -> None:
    if tensor.is_meta:
        return
    for part in parts_of(tensor, pages_out=pages_out) if tensor.dim() > 1 else [slice(None)]:
        if not all(abs(float(end)) <= _LARGEST for end in tensor[part].aminmax()):
            raise ValueError(f"{name} holds a value that is not finite, or is beyond {_LARGEST}")


def _checked(name: str, tensor: Any, dtype: torch.dtype | None, shape: Any) -> Tensor:
    """Without a type, any of the floats will do."""
    is_typed = isinstance(tensor, Tensor) and tensor.dtype in ((dtype,) if dtype else FLOATS)
    if not is_typed or tensor.shape != shape or tensor.is_meta:
        found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else tensor
        raise ValueError(f"{name} must hold {dtype or 'floats'} {list(shape)}, got {found}")
    given = tensor.floats() if isinstance(tensor, StandIn) else tensor
    values: Tensor = given.as_subclass(Tensor).detach().cpu()
    vars(values).update({SHARED: vars(tensor)[SHARED]} if SHARED in vars(tensor) else {})
    if dtype not in INTEGERS:
        check_finite(name, values)
    return values


class Int8(Fused):
    """`_onepass` holds the `Weights`, or None while the module waits for them on the meta device.

    Its parameters show them as floats. While a tool has swapped one out, it runs its stock code.
    """

    is_reversible = False
    _onepass_int4 = False

    def __repr__(self) -> str:
        return f"{'int4' if self._onepass_int4 else 'int8'} {super().__repr__()}"

    def _int8_layout(self) -> Layout:
        raise NotImplementedError

    def _layout_for(self: Any, given: Mapping[str, Any]) -> Layout:
        """A stored form may be in int8 or in int4, whichever the module has."""
        layout: Layout = self._int8_layout()
        first = given.get(next(iter(self._onepass_shown)))
        if isinstance(layout, RecurrentLayout) or not isinstance(first, Tensor):
            return layout
        return layout._replace(is_int4=first.dtype == torch.uint8)

    def _hold(self: Any, weights: Weights | None, dtype: torch.dtype) -> None:
        """Lets go of the present weights."""
        own = {name: p for name, p in self._parameters.items() if p is not None}
        if weights is None:
            types = self._int8_layout().types()
            shown = {n: awaited(p, dtype, types.get(n, (0, ()))[1]) for n, p in own.items()}
            scales = {
                name: Awaited(torch.empty(shape, dtype=kind, device="meta"))
                for name, (kind, shape) in types.items()
                if name not in own
            }
            parameters: Any = Inbox(self, {**self._parameters, **shown}, scales)
        else:
            shown = {n: StandIn.of(weights, n, tuple(p.shape), dtype, self) for n, p in own.items()}
            parameters = {**self._parameters, **shown}
            vars(self)["_onepass_int4"] = getattr(weights.layout, "is_int4", False)
        data = weights.data if isinstance(weights, LinearWeights) else weights and weights.handle
        vars(self).update(zip(_STATE, (weights, data, shown), strict=True), _parameters=parameters)
        self._list_weights()

    def _list_weights(self: Any) -> None:
        """LSTM and GRU keep a list of them, and weak references that would stop parametrize."""
        if isinstance(self, nn.RNNBase):
            self._flat_weights = [getattr(self, name) for name in self._flat_weights_names]
            self._flat_weight_refs = [None] * len(self._flat_weights)

    def _is_intact(self: Any) -> bool:
        parameters = self._parameters
        for name, shown in self._onepass_shown.items():
            if parameters.get(name) is not shown:
                return not is_compiling() and self._take_arrivals()
        return True

    def _take_arrivals(self: Any) -> bool:
        """Quantizes what a loader has put in its parameters' places, and tells if it is intact."""
        given = {name: self._parameters.get(name) for name in self._onepass_shown}
        if not all(has_arrived(p) or p is self._onepass_shown[n] for n, p in given.items()):
            return False
        self._parameters.update(before := self._onepass_shown)
        self._take(given, is_float=True)
        if isinstance(old := before.get("weight"), StandIn) and old is not given["weight"]:
            old.hand_over(self._parameters["weight"])
        return isinstance(self, Int8)

    def _receive(self: Any, name: str, tensor: Tensor) -> None:
        """While it waits. It takes its weights in once it has them all, in either form."""
        received, types = self._parameters.received, self._int8_layout().types()
        received[name] = tensor
        if all(
            n in received and received[n].shape == p.size() for n, p in self._onepass_shown.items()
        ):
            self._take({name: received[name] for name in self._onepass_shown}, is_float=True)
        elif types.keys() <= received.keys():
            # Accelerate has given each the type of the parameter that it replaces.
            self._take({n: received[n].to(kind) for n, (kind, _) in types.items()}, is_float=False)

    def _take(self: Any, given: Mapping[str, Any], *, is_float: bool, prefix: str = "") -> None:
        """The stock module's floats, which it quantizes, or the stored form. Raises ValueError."""
        layout, shown = self._layout_for(given), self._onepass_shown
        types = {n: (None, p.size()) for n, p in shown.items()} if is_float else layout.types()
        tied = given.get("weight")
        if isinstance(layout, LinearLayout) and isinstance(tied, StandIn) and tied.fits(layout):
            bias = [_checked(prefix + n, given[n], *types[n]) for n in types if n != "weight"]
            self._hold(LinearWeights(layout, tied.matrix(), *bias), self._shown_dtype())
            return
        tensors = {name: _checked(prefix + name, given[name], *types[name]) for name in types}
        if not is_float:
            self._hold(layout.restore(tensors), self._shown_dtype())
        elif reason := suitability.obstacle(self.kind, tensors):
            if self._onepass is not None:
                where = prefix.rstrip(".") or "the layer"
                warnings.warn(f"onepass: {where} is back in float: {reason}", stacklevel=2)
            self._return_to_float()
            with torch.no_grad():
                for name, values in tensors.items():
                    self._parameters[name].copy_(values)
        else:
            if self._onepass_int4:
                where = prefix.rstrip(".") or "the layer"
                message = f"onepass: {where} is now in int8, as int4 needs `quantize` to calibrate"
                warnings.warn(message, stacklevel=2)
            self._quantize(tensors)

    def _quantize(self: Any, floats: Mapping[str, Tensor], plan: Any = None) -> None:
        layout, first = self._int8_layout(), next(iter(self._parameters.values()))
        if any(tensor.is_meta for tensor in floats.values()):
            self._hold(None, first.dtype)
            return
        if plan is None and not isinstance(layout, RecurrentLayout):
            plan = Plan(suitability.scale_alone(self.kind, floats))
        self._hold(layout.quantize(floats, plan), first.dtype)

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
        def stock(value: Any) -> Any:
            if isinstance(value, Awaited):
                return nn.Parameter(value.detach(), False)
            return nn.Parameter(value.floats(), False) if isinstance(value, StandIn) else value

        vars(self)["_parameters"] = {name: stock(p) for name, p in self._parameters.items()}

    def _become_stock(self: Any) -> None:
        self._dequantize_parameters()
        self._list_weights()
        vars(self).pop("_onepass_int4", None)
        restore_stock(self)

    def _return_to_float(self: Any) -> None:
        """For float weights that are about to be loaded."""
        self._become_stock()
        for name, value in self._parameters.items():
            if value is not None and value.is_meta:
                setattr(self, name, nn.Parameter(torch.empty_like(value, device="cpu"), False))
        fuse(self)

    def _replace(self: Any, name: str, value: Tensor) -> None:
        warnings.warn(f"onepass: a new {name} puts an int8 layer back in float", stacklevel=3)
        self._become_stock()
        setattr(self, name, value)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        """Another layer's weight ties the two. A new parameter makes it a stock module again."""
        parameters, shown = vars(self).get("_parameters", {}), vars(self).get("_onepass_shown", {})
        is_weight = isinstance(value, nn.Parameter) and name in parameters and shown
        if is_weight and isinstance(value, StandIn):
            value = value.latest()
        if not is_weight or value is parameters[name] or not self._is_intact():
            super().__setattr__(name, value)
        elif isinstance(parameters, Inbox) and not value.is_meta:
            self._receive(name, value)
        elif name not in shown:
            self._replace(name, value)
        elif isinstance(value, Awaited) and isinstance(parameters, Inbox):
            parameters[name] = shown[name] = value
        elif has_arrived(value) or (
            isinstance(value, StandIn) and value.shape == shown[name].shape
        ):
            self._take({**shown, name: value}, is_float=True)
        elif not (isinstance(shown[name], StandIn) and shown[name].is_bias_with(value)):
            self._replace(name, value)

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not self._is_intact():
            self._dequantize_parameters()
            return nn.Module._apply(self, fn, recurse)
        device, dtype = "meta" if self._onepass is None else "cpu", self._shown_dtype()
        moved = fn(torch.empty(0, dtype=dtype, device=device))
        if moved.device.type not in ("cpu", "meta") or moved.dtype not in FLOATS:
            raise TypeError(
                "onepass: an int8 layer runs on the CPU, in float32, float16 or bfloat16, "
                f"got {moved.dtype} on {moved.device}"
            )
        if moved.is_meta or moved.dtype != dtype:
            self._hold(None if moved.is_meta else self._onepass, moved.dtype)
        self._buffers.update({name: fn(b) for name, b in self._buffers.items() if b is not None})
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """This is all that a parent's `save_pretrained` asks of it, if that is given a state."""
        if not is_compiling():
            check_state_to_save()
        return super().named_modules(*args, **kwargs)  # type: ignore[misc]

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        is_intact = self._is_intact()
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        needs_floats = not keep_vars and is_for_a_float_model()
        if needs_floats:
            warnings.warn(_SAVED_IN_FLOAT, stacklevel=1)
        if needs_floats or not is_intact:
            for key in (prefix + name for name in self._parameters):
                if isinstance(destination.get(key), StandIn):
                    destination[key] = ReadOnly.of(destination[key].floats())
            return
        if keep_vars:
            return  # The caller wants the parameters themselves, as torch.export does.
        for name in self._onepass_shown:
            del destination[prefix + name]
        if self._onepass is None:
            types = self._int8_layout().types().items()
            stored = {n: torch.empty(shape, dtype=t, device="meta") for n, (t, shape) in types}
        else:
            stored = {name: ReadOnly.of(tensor) for name, tensor in self._onepass.stored().items()}
        destination.update({prefix + name: tensor for name, tensor in stored.items()})

    def _load_from_state_dict(
        self: Any, state: Any, prefix: str, metadata: Any, strict: bool, *problems: list[str]
    ) -> None:
        """Takes the stored form, or the stock module's floats, which it quantizes."""
        missing, unexpected, errors = problems
        if not self._is_intact():
            self._dequantize_parameters()
            nn.Module._load_from_state_dict(self, state, prefix, metadata, strict, *problems)
            return
        given = {key[len(prefix) :]: t for key, t in state.items() if key.startswith(prefix)}
        given = {
            name: t for name, t in given.items() if name.partition(".")[0] not in self._modules
        }
        is_float = getattr(given.get(next(iter(self._onepass_shown))), "dtype", None) in FLOATS
        is_float &= not any("_scale" in name for name in given)
        names = [*(self._onepass_shown if is_float else self._int8_layout().types())]
        unexpected += [prefix + name for name in given if name not in names]
        absent = [prefix + name for name in names if name not in given]
        missing += absent
        if len(absent) == len(names):
            return
        try:
            if absent:
                raise ValueError(f"an int8 layer loads whole, but {', '.join(absent)} is missing")
            self._take(given, is_float=is_float, prefix=prefix)
        except ValueError as error:
            errors.append(f"onepass: {error}")

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if not (self._is_intact() and is_copied_by_peft()):
            return Fused.__reduce_ex__(self, protocol)
        # The copy is part of an adapter, which is trained and stored in float.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._become_stock()
        return twin.__reduce_ex__(protocol)

    def __getstate__(self: Any) -> Any:
        is_intact, state = self._is_intact(), dict(super().__getstate__())  # type: ignore[call-overload]
        weights, _, shown = (state.pop(name) for name in _STATE)
        if not is_intact:
            return state | {"_onepass": None}
        empty = {
            name: nn.Parameter(torch.empty(p.size(), dtype=p.dtype, device="meta"), False)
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
            return
        for tensor in (tensor for tensor in stored.values() if tensor.dtype in INTEGERS):
            vars(tensor).setdefault(SHARED, [])  # Tied modules were saved with the same one.
        dtype = next(iter(self._parameters.values())).dtype
        self._hold(self._int8_layout().restore(stored) if stored else None, dtype)
