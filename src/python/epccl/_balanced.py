"""What a layer needs in order to balance each step: ops that a compiler can trace, and their gradients."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._all_to_all import all_to_all
from ._checks import SUMMABLE_TYPES, dense
from ._communicator import Communicator, tell_peers
from ._kept import KeptReplicas
from ._native import ArgumentError
from ._ops import Context
from ._replicas import Shape, check_slots, describe, place_slots, transfer
from ._tokens import native_of, new_token


# It gives the places and two tables: the plan's, and that of the replicas whose owners are lost.
@torch.library.custom_op("epccl::balance", mutates_args=())
def _balance_op(
    ids: Tensor, token: Tensor, kept: Tensor | None, ranks: int, shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    tables = ids.new_full((2, ranks, shape[2]), -1, dtype=torch.int32)
    if kept is not None:
        tables.copy_(native_of(kept).gather_table())
    places = place_slots(native_of(token), describe(shape, tables), True, ids, None)
    if kept is not None:
        tables[1] = native_of(kept).orphans_in(tables[1])
    return places, tables


@_balance_op.register_fake
def _(
    ids: Tensor, token: Tensor, kept: Tensor | None, ranks: int, shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape), ids.new_empty((2, ranks, shape[2]), dtype=torch.int32)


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


def _empty_block(like: Tensor, shape: Sequence[int], token: Tensor | None = None) -> Tensor:
    """[L + S, ...]. In the pool of the `token`'s communicator, peers reach its spare places unstaged."""
    sizes = shape[1] + shape[2], *like.shape[1:]
    pool = None if token is None else native_of(token).pool()
    block = None if pool is None else pool.empty(sizes, like.dtype)
    return like.new_empty(sizes) if block is None else block


def _make_block(stack: Tensor, shape: Sequence[int], token: Tensor | None) -> Tensor:
    """This rank's experts, then zeros."""
    block = _empty_block(stack, shape, token)
    block[: len(stack)], block[len(stack) :] = stack, 0
    return block


# A compiler may reorder ops that do not depend on each other. So this one takes the rows, and follows their
# dispatch; and the next also gives a zero for their gradient, which the dispatch's backward pass then awaits.
@torch.library.custom_op("epccl::replicate", mutates_args=())
def _replicate_op(
    stacks: Sequence[Tensor],
    rows: Tensor,
    tables: Tensor,
    token: Tensor,
    kept: Tensor | None,
    shape: Sequence[int],
) -> list[Tensor]:
    blocks = [_make_block(stack, shape, token if kept is None else None) for stack in stacks]
    if kept is None:
        _transfer_within(blocks, tables[0], token, shape, False)
        return blocks
    spares = native_of(kept).spares_for(stacks)
    native_of(kept).fill(blocks, spares, *tables)
    for block, spare in zip(blocks, spares, strict=True):
        block[shape[1] :] = spare
    return blocks


@_replicate_op.register_fake
def _(
    stacks: Sequence[Tensor],
    rows: Tensor,
    tables: Tensor,
    token: Tensor,
    kept: Tensor | None,
    shape: Sequence[int],
) -> list[Tensor]:
    return [_empty_block(stack, shape) for stack in stacks]


@torch.library.custom_op("epccl::replicate_backward", mutates_args=())
def _gather_op(grads: Sequence[Tensor], tables: Tensor, token: Tensor, shape: Sequence[int]) -> list[Tensor]:
    blocks = [_empty_block(grad, shape, token).copy_(grad) for grad in grads]
    _transfer_within(blocks, tables[0], token, shape, True)
    return [*blocks, grads[0].new_zeros(())]


@_gather_op.register_fake
def _(grads: Sequence[Tensor], tables: Tensor, token: Tensor, shape: Sequence[int]) -> list[Tensor]:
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

    @staticmethod
    def lay_out(comm: Communicator, shape: Shape, matrices: Sequence[Sequence[Tensor]]) -> "Room":
        """A block for each sequence, to which its parameters move."""
        blocks = []
        for parameters in matrices:
            first = parameters[0].detach()[None]
            pooled = first.device == comm.device and not comm.masking
            blocks.append(_empty_block(first, shape, comm._token if pooled else None).zero_())
            for parameter, place in zip(parameters, blocks[-1], strict=False):
                parameter.data = place.copy_(parameter.detach())
        with torch.inference_mode(False):
            return Room(blocks, blocks[0].new_full((comm.size, shape[2]), -1, dtype=torch.int32))

    def spares(self, shape: Shape) -> list[Tensor]:
        return [block[shape[1] :] for block in self.blocks]


def keep_replicas(comm: Communicator, shape: Shape, room: Room | None) -> Tensor | None:
    """The token of a KeptReplicas, if ranks can be lost."""
    if not comm.masking:
        return None
    with torch.inference_mode(False):
        if room is None or room.held.device != comm.device:
            return new_token(KeptReplicas(comm, shape))
        return new_token(KeptReplicas(comm, shape, room.spares(shape), room.held))


class Step(NamedTuple):
    """One call's replicas."""

    tables: Tensor
    token: Tensor
    kept: Tensor | None
    shape: Shape
    room: Room | None

    @staticmethod
    def plan(
        comm: Communicator, ids: Tensor, shape: Shape, room: Room | None, kept: Tensor | None
    ) -> tuple[Tensor, "Step"]:
        """Also gives the places."""
        try:
            ids = check_slots(comm, ids)
        except ArgumentError as error:
            tell_peers(comm, error)
            raise
        places, tables = _balance_op(ids, comm._token, kept, comm.size, shape)
        return places, Step(tables, comm._token, kept, shape, room)

    def replicate(self, rows: Tensor, stacks: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Gives the rows, and a block for each stack. With a room, the stacks begin its blocks."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (rows, *stacks)):
            return _Replicate.apply(*self, rows, *stacks)  # type: ignore[no-any-return, no-untyped-call]
        # Without gradients a compiler calls `forward` itself, and misplaces a variable number of arguments.
        return rows, *self.make_blocks(rows, stacks)

    def make_blocks(self, rows: Tensor, stacks: Sequence[Tensor]) -> list[Tensor]:
        if self.room is None:
            return _replicate_op(stacks, rows, self.tables, self.token, self.kept, self.shape)  # type: ignore[no-any-return]
        self.fill(self.room, self.tables[1])
        return [block.detach() for block in self.room.blocks]

    def restore_before_backward(self, results: Tensor) -> Tensor:
        if self.room is None:
            return results
        return _Restore.apply(*self, results)  # type: ignore[no-any-return, no-untyped-call]

    def fill(self, room: Room, held: Tensor) -> None:
        table = self.tables[0]
        if self.kept is None:
            _transfer_within(room.blocks, table, self.token, self.shape, False, held)
            room.held.copy_(table)
        else:
            native_of(self.kept).fill(room.blocks, room.spares(self.shape), table, held)


class _Replicate(torch.autograd.Function):
    """The rows pass through, so that every rank's backward pass comes here, whichever of its experts ran."""

    @staticmethod
    def forward(
        ctx: Context,
        tables: Tensor,
        token: Tensor,
        kept: Tensor | None,
        shape: Shape,
        room: Room | None,
        rows: Tensor,
        *stacks: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.token, ctx.shape, ctx.owned, ctx.in_room = token, shape, len(stacks[0]), room is not None
        ctx.learnt = [stack.requires_grad and stack.dtype in SUMMABLE_TYPES for stack in stacks]
        ctx.save_for_backward(tables)
        blocks = Step(tables, token, kept, shape, room).make_blocks(rows, stacks)
        ctx.mark_non_differentiable(
            *(block for block, learnt in zip(blocks, ctx.learnt, strict=True) if not learnt)
        )
        return rows.view_as(rows), *blocks

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        blocks = [grad for grad, learnt in zip(grads[1:], ctx.learnt, strict=True) if learnt]
        tables, for_rows = ctx.saved_tensors[0], grads[0]
        if ctx.in_room:  # then the layer's own GEMMs have made these, and they need no copy
            blocks = [dense(block) for block in blocks]
            _transfer_within(blocks, tables[0], ctx.token, ctx.shape, True)
            for block in blocks:  # a pipeline that puts off the weights' gradients brings them here again
                block[ctx.shape[1] :] = 0
        elif blocks:
            *blocks, zero = _gather_op(blocks, tables, ctx.token, ctx.shape)
            for_rows = for_rows + zero if torch.compiler.is_compiling() else for_rows
        sums = iter(blocks)
        for_stacks = [next(sums)[: ctx.owned] if learnt else None for learnt in ctx.learnt]
        return None, None, None, None, None, for_rows, *for_stacks


class _Restore(torch.autograd.Function):
    """Later steps of the layer may have put other replicas into its room. Only those are copied again."""

    @staticmethod
    def forward(
        ctx: Context,
        tables: Tensor,
        token: Tensor,
        kept: Tensor | None,
        shape: Shape,
        room: Room,
        results: Tensor,
    ) -> Tensor:
        ctx.token, ctx.kept, ctx.shape, ctx.room = token, kept, shape, room
        ctx.save_for_backward(tables)
        return results.view_as(results)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        Step(ctx.saved_tensors[0], ctx.token, ctx.kept, ctx.shape, ctx.room).fill(ctx.room, ctx.room.held)
        return None, None, None, None, None, grads[0]
