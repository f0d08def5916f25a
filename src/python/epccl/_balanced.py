"""What a layer needs in order to balance each step: ops that a compiler can trace, and their gradients."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._all_to_all import all_to_all
from ._checks import SUMMABLE_TYPES, dense
from ._communicator import Communicator, tell_peers
from ._native import ArgumentError
from ._ops import Context
from ._replicas import Shape, check_slots, describe, place_slots, transfer
from ._tokens import native_of


@torch.library.custom_op("epccl::balance", mutates_args=())
def _balance_op(ids: Tensor, token: Tensor, ranks: int, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    table = ids.new_full((ranks, shape[2]), -1, dtype=torch.int32)
    return place_slots(native_of(token), describe(shape, table), True, ids, None), table


@_balance_op.register_fake
def _(ids: Tensor, token: Tensor, ranks: int, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape), ids.new_empty((ranks, shape[2]), dtype=torch.int32)


def _transfer_within(
    blocks: Sequence[Tensor],
    table: Tensor,
    token: Tensor,
    shape: Sequence[int],
    adds: bool,
    held: Tensor | None = None,
) -> None:
    """Each block is [L + S, ...]."""
    spare = [block[shape[1] :] for block in blocks]
    transfer(native_of(token), describe(shape, table), adds, blocks, spare, held)


def make_block(stack: Tensor, shape: Sequence[int]) -> Tensor:
    """This rank's experts, then zeros up to L + S."""
    return dense(torch.cat([stack, stack.new_zeros(shape[1] + shape[2] - len(stack), *stack.shape[1:])]))


# A compiler may reorder ops that do not depend on each other. So this one takes the rows, and follows their
# dispatch; and the next also gives a zero for their gradient, which the dispatch's backward pass then awaits.
@torch.library.custom_op("epccl::replicate", mutates_args=())
def _replicate_op(
    stacks: Sequence[Tensor], rows: Tensor, table: Tensor, token: Tensor, shape: Sequence[int]
) -> list[Tensor]:
    blocks = [make_block(stack, shape) for stack in stacks]
    _transfer_within(blocks, table, token, shape, False)
    return blocks


@_replicate_op.register_fake
def _(
    stacks: Sequence[Tensor], rows: Tensor, table: Tensor, token: Tensor, shape: Sequence[int]
) -> list[Tensor]:
    return [make_block(stack, shape) for stack in stacks]


@torch.library.custom_op("epccl::replicate_backward", mutates_args=())
def _gather_op(grads: Sequence[Tensor], table: Tensor, token: Tensor, shape: Sequence[int]) -> list[Tensor]:
    blocks = [grad.clone(memory_format=torch.contiguous_format) for grad in grads]
    _transfer_within(blocks, table, token, shape, True)
    return [*blocks, grads[0].new_zeros(())]


@_gather_op.register_fake
def _(grads: Sequence[Tensor], table: Tensor, token: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [*(grad.new_empty(grad.shape) for grad in grads), grads[0].new_empty(())]


def check_ranks_alike(comm: Communicator, form: object) -> None:
    """Collective, and the host waits."""
    ours, counts = (
        zlib.crc32(repr(form).encode()),
        torch.ones(comm.size, dtype=torch.int64, device=comm.device),
    )
    forms, arrived = all_to_all(comm, ours * counts, counts, capacity=comm.size)
    if set(forms.tolist()[: sum(arrived.tolist())]) != {ours}:
        raise ArgumentError(
            "replicas need all ranks' experts to have one form, and the same parameters frozen"
        )


class Room(NamedTuple):
    """A layer's weights in blocks of [L + S, ...], whose spare places each step fills where they are."""

    blocks: list[Tensor]
    held: Tensor  # the table that they were last filled by


class Step(NamedTuple):
    """One call's replicas."""

    table: Tensor
    token: Tensor
    shape: Shape

    @staticmethod
    def plan(comm: Communicator, ids: Tensor, shape: Shape) -> tuple[Tensor, "Step"]:
        """Also gives the places."""
        try:
            ids = check_slots(comm, ids)
        except ArgumentError as error:
            tell_peers(comm, error)
            raise
        places, table = _balance_op(ids, comm._token, comm.size, shape)
        return places, Step(table, comm._token, shape)

    def replicate(
        self, rows: Tensor, stacks: Sequence[Tensor], room: Room | None = None
    ) -> tuple[Tensor, ...]:
        """Gives the rows, and a block for each stack. With a `room`, the stacks begin its blocks."""
        return _Replicate.apply(self.table, self.token, self.shape, room, rows, *stacks)  # type: ignore[no-any-return, no-untyped-call]

    def restore_before_backward(self, results: Tensor, room: Room) -> Tensor:
        return _Restore.apply(self.table, self.token, self.shape, room, results)  # type: ignore[no-any-return, no-untyped-call]


def _fill(room: Room, table: Tensor, token: Tensor, shape: Shape, is_current: bool) -> None:
    _transfer_within(room.blocks, table, token, shape, False, room.held if is_current else None)
    room.held.copy_(table)


class _Replicate(torch.autograd.Function):
    """The rows pass through, so that every rank's backward pass comes here, whichever of its experts ran."""

    @staticmethod
    def forward(
        ctx: Context,
        table: Tensor,
        token: Tensor,
        shape: Shape,
        room: Room | None,
        rows: Tensor,
        *stacks: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.token, ctx.shape, ctx.owned, ctx.in_room = token, shape, len(stacks[0]), room is not None
        ctx.learnt = [stack.requires_grad and stack.dtype in SUMMABLE_TYPES for stack in stacks]
        ctx.save_for_backward(table)
        if room is None:
            blocks = _replicate_op(stacks, rows, table, token, shape)
        else:
            _fill(room, table, token, shape, is_current=False)
            blocks = [block.detach() for block in room.blocks]
        ctx.mark_non_differentiable(
            *(block for block, learnt in zip(blocks, ctx.learnt, strict=True) if not learnt)
        )
        return rows.view_as(rows), *blocks

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        blocks = [grad for grad, learnt in zip(grads[1:], ctx.learnt, strict=True) if learnt]
        arguments = ctx.saved_tensors[0], ctx.token, ctx.shape
        for_rows = grads[0]
        if ctx.in_room:  # then the layer's own GEMMs have made these, and they need no copy
            blocks = [dense(block) for block in blocks]
            _transfer_within(blocks, *arguments, True)
            for block in blocks:  # a pipeline that puts off the weights' gradients brings them here again
                block[ctx.shape[1] :] = 0
        elif blocks:
            *blocks, zero = _gather_op(blocks, *arguments)
            for_rows = for_rows + zero if torch.compiler.is_compiling() else for_rows
        sums = iter(blocks)
        for_stacks = [next(sums)[: ctx.owned] if learnt else None for learnt in ctx.learnt]
        return None, None, None, None, for_rows, *for_stacks


class _Restore(torch.autograd.Function):
    """Later steps of the layer may have put other replicas into its room. Only those are copied again."""

    @staticmethod
    def forward(
        ctx: Context, table: Tensor, token: Tensor, shape: Shape, room: Room, results: Tensor
    ) -> Tensor:
        ctx.token, ctx.shape, ctx.room = token, shape, room
        ctx.save_for_backward(table)
        return results.view_as(results)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _fill(ctx.room, ctx.saved_tensors[0], ctx.token, ctx.shape, is_current=True)
        return None, None, None, None, grads[0]
