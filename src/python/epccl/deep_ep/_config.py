"""DeepEP's Config."""

from dataclasses import dataclass

# What size hints answer. The workspace depends on no shape, so no framework need ever rebuild its buffer.
NOMINAL_BYTES = 64 << 20

_DEEP_EP_NODE_RANKS = 8


@dataclass
class Config:
    """Only `num_sms` has an effect: the library chooses its own tiles and ring depths."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return NOMINAL_BYTES

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0 if num_ranks <= _DEEP_EP_NODE_RANKS else NOMINAL_BYTES
