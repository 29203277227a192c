from collections.abc import Callable, Sequence
from typing import Any

version: str
compiler: str
operators: list[tuple[Any, ...]]
layers: list[tuple[str, list[str]]]

class Placeholder:
    @property
    def shape(self) -> list[int | None] | None: ...
    @property
    def dtype(self) -> str: ...

class Packed:
    """What the classes of packed layers have in common."""

    @property
    def packed_bytes(self) -> int: ...

class Roofline:
    def __init__(self, elements: int, inputs: list[int], outputs: list[int], /) -> None: ...
    def run(self, threads: int, stream: bool, prefetch: bool, repeats: int, /) -> None: ...

def spend_multiply_adds(threads: int, count: int, int8: bool, /) -> None: ...
def placeholder(
    shape: Sequence[int | None] | None, dtype: object, wants_plan: bool, /
) -> Placeholder: ...
def set_dispatcher(handler: Callable[[str], Callable[..., Any]], /) -> None: ...
def are_plain(*tensors: object) -> bool: ...
def are_learning(*tensors: object) -> bool: ...
def calls_so_far() -> int: ...
def fingerprint(tables: list[dict[Any, Any]], /) -> int: ...
def page_out(address: int, size: int, /) -> None: ...
def trim_heap() -> None: ...
def stamp(*tensors: object) -> tuple[int, int]: ...
def set_num_threads(n: int | None, /) -> None: ...
def release_memory() -> int: ...
def get_num_threads() -> int: ...
def active_instruction_set() -> str: ...
def cap_instruction_set(name: str, /) -> None: ...
def supported_instruction_sets() -> list[str]: ...
def cache_sizes() -> tuple[int, int, int]: ...

# Each operator of the table has a function. It takes the parameters by position, and then `out` if
# the operator has that. Parameters that are left off the end keep their defaults.
def __getattr__(operator: str) -> Callable[..., Any]: ...

dynamic_quant: Callable[..., tuple[Any, Any]]
activation_dynamic_quant: Callable[..., tuple[Any, Any]]

# Each takes the arguments of its public function, all by position.
smoothing_scale: Callable[..., Any]
survey_layer: Callable[..., tuple[str, Any]]
balance_layers: Callable[..., Any]
pack_lstm: Callable[..., Packed]
pack_gru: Callable[..., Packed]
pack_linear: Callable[..., Packed]
pack_linear_group: Callable[..., Packed]
pack_mlp: Callable[..., Packed]
norm_backward: Callable[..., tuple[Any, ...]]
gate_backward: Callable[..., tuple[Any, ...]]
group_norm_backward: Callable[..., tuple[Any, ...]]
recurrent_forward: Callable[..., tuple[Any, ...]]
recurrent_backward: Callable[..., tuple[Any, ...]]
pack_program: Callable[..., Packed]
run_program: Callable[..., tuple[Any, ...]]
pack_transformer_layer: Callable[..., Packed]
transformer_layer: Callable[..., Any]
transformer_project: Callable[..., tuple[Any, Any, Any]]
transformer_finish: Callable[..., Any]
lstm: Callable[..., tuple[Any, Any, Any]]
gru: Callable[..., tuple[Any, Any]]
quantized_linear: Callable[..., Any]
quantized_linear_group: Callable[..., tuple[Any, ...]]
quantized_mlp: Callable[..., Any]
dequantized_weight: Callable[..., Any]
linear_int8_weights: Callable[..., tuple[Any, ...]]
lstm_int8_weights: Callable[..., tuple[Any, ...]]
gru_int8_weights: Callable[..., tuple[Any, ...]]
