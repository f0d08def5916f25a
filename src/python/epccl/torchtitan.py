"""A torchtitan token dispatcher on epccl: rows arrive in their experts' order, and combine weights them."""

from dataclasses import dataclass
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.models.common.moe.token_dispatcher import BaseEPTokenDispatcher, LocalTokenDispatcher

from . import combine, communicator, dispatch

__all__ = ["TokenDispatcher"]


class TokenDispatcher(BaseEPTokenDispatcher):  # type: ignore[misc]
    """Select it with `TokenDispatcherTransform(dispatcher=TokenDispatcher)`."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):  # type: ignore[misc]
        """
        Attributes:
            max_tokens: the largest batch of any rank. With it the host never waits.
            capacity: with `max_tokens`, the rows that a rank can receive; the default is the worst case.
            pad_multiple: each expert gets a multiple of this many rows, as quantised GEMMs need.
            sms: the SM budget; 0 is the communicator's.
        """

        max_tokens: int | None = None
        capacity: int | None = None
        pad_multiple: int | None = None
        sms: int = 0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._options = dict(
            max_tokens=config.max_tokens,
            capacity=config.capacity,
            alignment=config.pad_multiple or 1,
            sms=config.sms,
        )
        self._comm: Any = None

    def init_buffer(self) -> None:
        self._comm = None if self.ep_mesh is None else communicator(self.ep_mesh)

    def dispatch(
        self, x: Tensor, scores: Tensor, ids: Tensor, sent_counts: Tensor
    ) -> tuple[Tensor, Tensor, object]:
        if self._comm is None:
            self.init_buffer()
        if self._comm is None:
            return LocalTokenDispatcher.dispatch(self, x, scores, ids, sent_counts)  # type: ignore[no-any-return]
        remat.recompute_needs_tensor(x, scores, ids)
        options: dict[str, Any] = dict(zero_unused=False, outputs=("offsets",), **self._options)
        got = dispatch(self._comm, x, ids, scores, experts=self.num_experts, **options)
        return got.rows, got.offsets.diff(), got.plan

    def combine(self, rows: Tensor, plan: Any, x: Tensor) -> Tensor:  # noqa: ANN401
        if self._comm is None:
            return LocalTokenDispatcher.combine(self, rows, plan, x)  # type: ignore[no-any-return]
        remat.recompute_needs_tensor(rows)
        return combine(rows, plan, weighted=True)
