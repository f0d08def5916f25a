"""DeepEP V1's Buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ArgumentError, Communicator, Group
from ..checks import before_creation, check_count
from ._base import LeftOut
from ._config import Config
from ._events import EventHandle, EventOverlap
from ._low_latency import LowLatencyMode
from ._normal import NormalMode


class Buffer(NormalMode, LowLatencyMode):
    """Both modes work on any buffer, whatever its sizes. Creating one is collective.

    In `low_latency_mode`, `num_rdma_bytes` is the room for calls that return a hook.
    """

    def __init__(
        self,
        group: Group | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Group | None = None,
        use_fabric: bool = False,
    ) -> None:
        if group is None and comm is None:
            raise ArgumentError("group or comm must be given")
        group = comm if group is None else group
        with before_creation(group):
            self.num_nvl_bytes = check_count("num_nvl_bytes", num_nvl_bytes, 0, 2**63)
            self.num_rdma_bytes = check_count("num_rdma_bytes", num_rdma_bytes, 0, 2**63)
        self.low_latency_mode = low_latency_mode
        self.enable_shrink = enable_shrink
        room = self.num_rdma_bytes if low_latency_mode else 0
        runtime = Communicator(group, split_bytes=room, masking=enable_shrink)
        super().__init__(group, runtime, explicitly_destroy)
        self.rank = runtime.rank
        self.group_size = runtime.size
        self._scratch: dict[bool, Tensor] = {}

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 is supported, which here it is on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = check_count("new_num_sms", new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        row_bytes = check_count("hidden", hidden) * torch.bfloat16.itemsize
        return Communicator.split_bytes_for(num_max_dispatch_tokens_per_rank, row_bytes, num_ranks)

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Scratch memory of the size that was asked for. The transport's own is never exposed."""
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        if check_count("offset", offset, 0, total) % dtype.itemsize:
            raise ArgumentError(f"offset is {offset}; it must be a multiple of {dtype.itemsize}")
        elements = (total - offset) // dtype.itemsize
        shape = torch.Size((elements,) if size is None else size)
        if shape.numel() > elements:
            raise ArgumentError(f"size is {list(shape)}, but the buffer has only {elements} elements there")
        if use_rdma_buffer not in self._scratch:
            self._scratch[use_rdma_buffer] = torch.zeros(total, dtype=torch.uint8, device=self._device)
        end = offset + shape.numel() * dtype.itemsize
        return self._scratch[use_rdma_buffer][offset:end].view(dtype).view(shape)

    internode_dispatch = LeftOut("internode_dispatch; dispatch serves any number of nodes")
    internode_combine = LeftOut("internode_combine; combine serves any number of nodes")
    low_latency_dispatch_fp4 = LeftOut("low_latency_dispatch_fp4")
    low_latency_combine_low_precision = LeftOut("low_latency_combine_low_precision")
