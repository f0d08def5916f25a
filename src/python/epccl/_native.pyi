# The types of module.cc and sizes.h. include/epccl.h describes the fields.

from typing import Any, TypeAlias

# Set to a tensor or None; reads as an address.
_Pointer: TypeAlias = Any

VERSION_CODE: int
MAX_TOPK: int
MAX_EXPERTS: int
MAX_EXPERT_PLACES: int
BANKS: int
MAX_TILE_BYTES: int
MAX_MAILBOX_DEPTH: int
DEVICE_CUDA: int
DEVICE_HOST: int
RANK_MAJOR: int
EXPERT_MAJOR: int
MASKED: int
REUSE_ROUTING: int
WEIGHTED: int
SCALE_ROWS: int
WEIGHT_GRADS: int
TOKEN_WEIGHTS: int
SPLIT: int
DROP_OVERFLOW: int
HOST_COUNTS: int
FP8_PER_128: int
FP8_PER_TOKEN: int
SCALE_FLOAT32: int
SCALE_POWER_OF_TWO: int
SCALE_PACKED_UE8M0: int
UINT8: int
INT32: int
INT64: int
FLOAT16: int
BFLOAT16: int
FLOAT32: int

class Error(RuntimeError): ...
class ArgumentError(Error, ValueError): ...
class RemoteError(Error): ...

class Config:
    device: int
    sms: int
    no_nccl_reuse: int
    timeout_seconds: float
    split_tokens: int
    split_row_bytes: int
    masking: int

class Info:
    nodes: int
    sms: int
    reuses_nccl: int
    workspace_bytes: int

class Shape:
    experts: int
    topk: int
    layout: int
    local_experts: int
    alignment: int
    max_tokens: int
    max_recv_tokens: int
    direct: int

class DispatchIn:
    flags: int
    sms: int
    tokens: int
    ids: _Pointer
    id_type: int
    placement: _Pointer
    weights: _Pointer
    rows: _Pointer
    type: int
    hidden: int
    scales: _Pointer
    scale_type: int
    scale_count: int
    token_stride: int
    scale_stride: int
    quantize: int
    scale_format: int

class DispatchOut:
    rows: _Pointer
    capacity: int
    scales: _Pointer
    scale_pitch: int
    ids: _Pointer
    weights: _Pointer
    source_ranks: _Pointer
    source_tokens: _Pointer
    expert_counts: _Pointer
    expert_offsets: _Pointer
    rank_offsets: _Pointer
    demand: _Pointer
    expert_rows: _Pointer
    weight_grads: _Pointer
    wait_nanoseconds: _Pointer

class CombineIn:
    flags: int
    sms: int
    rows: _Pointer
    type: int
    hidden: int
    weight_grads: _Pointer
    token_weights: _Pointer

class CombineOut:
    rows: _Pointer
    tokens: int
    first_bias: _Pointer
    second_bias: _Pointer
    weight_grads: _Pointer
    wait_nanoseconds: _Pointer

def unique_id() -> bytes: ...
def staged_row_bytes(row_bytes: int, /) -> int: ...

# These two also take symbolic sizes.
def worst_capacity(layout: int, pairs: int, topk: int, local_experts: int, alignment: int, /) -> int: ...
def scale_count(quantize: int, scale_format: int, hidden: int, /) -> int: ...

class Comm:
    def __init__(self, ranks: int, unique_id: bytes, rank: int, nccl: int, config: Config, /) -> None: ...
    def info(self) -> Info: ...
    def destroyed(self) -> bool: ...
    def destroy(self) -> None: ...
    def check(self) -> None: ...
    def abort(self) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def set_mask(self, rank: int, masked: int, stream: int, /) -> None: ...
    def get_mask(self, mask: _Pointer, stream: int, /) -> None: ...
    def plan_sizes(self, shape: Shape, /) -> tuple[int, int]: ...

class Plan:
    def __init__(self, comm: Comm, shape: Shape, memory: _Pointer, size: int, /) -> None: ...
    def route(self, inputs: DispatchIn, outputs: DispatchOut, stream: int, /) -> None: ...
    def dispatch(self, inputs: DispatchIn, outputs: DispatchOut, stream: int, /) -> None: ...
    def combine(self, inputs: CombineIn, outputs: CombineOut, stream: int, /) -> None: ...
    def complete(self, stream: int, /) -> None: ...
    def wait_counts(self) -> tuple[int, int, list[int]]: ...
    def slot_rows(self) -> int: ...
