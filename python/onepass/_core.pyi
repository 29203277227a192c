from collections.abc import Callable, Sequence
from typing import Any

version: str
compiler: str

class Placeholder:
    @property
    def shape(self) -> list[int | None] | None: ...
    @property
    def dtype(self) -> str: ...

class Packed:
    """What the classes of packed layers have in common."""

    @property
    def packed_bytes(self) -> int: ...

class Floor:
    def __init__(self, elements: int, inputs: list[int], outputs: list[int], /) -> None: ...
    def run(self, threads: int, stream: bool, repeats: int, /) -> None: ...

def spend_multiply_adds(threads: int, count: int, int8: bool, /) -> None: ...
def placeholder(
    shape: Sequence[int | None] | None, dtype: object, wants_plan: bool, /
) -> Placeholder: ...
def are_plain(*tensors: object) -> bool: ...
def calls_so_far() -> int: ...
def fingerprint(tables: list[dict[Any, Any]], /) -> int: ...
def page_out(address: int, size: int, /) -> None: ...
def trim_heap() -> None: ...
def stamp(*tensors: object) -> tuple[int, int]: ...
def set_num_threads(n: int | None, /) -> None: ...
def get_num_threads() -> int: ...
def active_target() -> str: ...
def cap_target(name: str, /) -> None: ...
def supported_targets() -> list[str]: ...
def cache_sizes() -> tuple[int, int, int]: ...

# Each takes the arguments of its public function, all by position.
layer_norm: Callable[..., Any]
rms_norm: Callable[..., Any]
add_layer_norm: Callable[..., Any]
add_rms_norm: Callable[..., Any]
add_rms_norm_dynamic_quant: Callable[..., tuple[Any, ...]]
dynamic_quant: Callable[..., tuple[Any, Any]]
add_layer_norm_dynamic_quant: Callable[..., tuple[Any, ...]]
activation_dynamic_quant: Callable[..., tuple[Any, Any]]
smoothing_scale: Callable[..., Any]
dequantize: Callable[..., Any]
gated_activation: Callable[..., Any]
bias_gate_gelu: Callable[..., Any]
group_norm: Callable[..., Any]
to_layout: Callable[..., Any]
from_layout: Callable[..., Any]
dynamic_rnn_v2: Callable[..., tuple[Any, ...]]
pack_lstm: Callable[..., Packed]
pack_gru: Callable[..., Packed]
pack_linear: Callable[..., Packed]
pack_linear_group: Callable[..., Packed]
pack_mlp: Callable[..., Packed]
lstm: Callable[..., tuple[Any, Any, Any]]
gru: Callable[..., tuple[Any, Any]]
quantized_linear: Callable[..., Any]
quantized_linear_group: Callable[..., tuple[Any, ...]]
quantized_mlp: Callable[..., Any]
dequantized_weight: Callable[..., Any]
linear_int8_weights: Callable[..., tuple[Any, ...]]
lstm_int8_weights: Callable[..., tuple[Any, ...]]
gru_int8_weights: Callable[..., tuple[Any, ...]]
