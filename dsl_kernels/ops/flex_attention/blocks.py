"""Reads PyTorch's `BlockMask`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.ops.attention.launches import NO_MASK, Masking
from dsl_kernels.policy.attention.arguments import (
    RUN,
    BlockLayout,
    Divisor,
    Grid,
    ListLayout,
    RowStrides,
)
from dsl_kernels.policy.attention.plans import MaskSummary
from dsl_kernels.policy.expression import divisor_scalars
from dsl_kernels.policy.sizes import ceil_div

WHOLE = 1 << 30
"""The block size of a mask that fits any lengths."""


class Blocks(NamedTuple):
    """The fields of a `BlockMask` that our kernels read. The functions below take either type."""

    seq_lengths: tuple[int, int]
    BLOCK_SIZE: tuple[int, int]
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None

    @classmethod
    def of(cls, mask: Any) -> Blocks:
        return cls(mask.seq_lengths, mask.BLOCK_SIZE, *_lists(mask))


def summary(mask: Any) -> Hashable:
    lists = ((t.shape, t.stride(), t.dtype, t.get_device()) for t in _lists(mask) if t is not None)
    return mask.seq_lengths, mask.BLOCK_SIZE, *lists


def is_odd(mask: Any) -> bool:
    return mask is not None and any(size % RUN for size in mask.BLOCK_SIZE)


def is_longer(mask: Any, query: Tensor, key: Tensor) -> bool:
    """Whether the mask was made for longer sequences, which PyTorch's function refuses.

    Our kernels use the upper left corner of such a mask.
    """
    spare = mask.seq_lengths[0] - query.shape[2], mask.seq_lengths[1] - key.shape[2]
    return min(mask.BLOCK_SIZE) != WHOLE and min(spare) >= 0 and max(spare) > 0


def needs_expanding(query: Tensor, key: Tensor, mask: Any) -> bool:
    """Whether keys with a batch of 1 must be expanded for PyTorch's function.

    That function broadcasts them only if the block mask has the query's batch size.
    """
    if query.shape[0] <= 1 or key.shape[0] != 1:
        return False
    return mask is None or mask.kv_num_blocks.shape[0] != query.shape[0]


def problem_with(mask: Any, query: Tensor, kv_len: int) -> str | None:
    batch, heads, q_len, _ = query.shape
    if not all(1 <= size <= WHOLE for size in mask.BLOCK_SIZE):
        return "the block mask's BLOCK_SIZE must be from 1 to 2**30"
    rows, columns = mask.seq_lengths
    if (rows < q_len or columns < kv_len) and min(mask.BLOCK_SIZE) != WHOLE:
        return "the block mask was made for shorter lengths"
    planes, rows = mask.kv_num_blocks.shape[:2], ceil_div(q_len, mask.BLOCK_SIZE[0])
    for tensor, rank in zip(_lists(mask), (3, 4, 3, 4), strict=True):
        if tensor is None:
            continue
        if (tensor.dim(), tensor.dtype, tensor.device) != (rank, torch.int32, query.device):
            return "the block mask must have batch and head dimensions, in int32 on the query's GPU"
        fits = tensor.shape[:2] == planes and tensor.shape[2] >= rows
        if not (fits and planes[0] in (1, batch) and planes[1] in (1, heads)):
            return "the block mask does not broadcast to the scores"
    return None


def masking(mask: Blocks | None, captured: Any, q_len: int, kv_len: int) -> Masking:
    """For a launch record. `captured` are the arguments of the mask's function."""
    if mask is None:
        return NO_MASK
    height, width = mask.BLOCK_SIZE
    batches, heads, _ = mask.kv_num_blocks.shape
    grid = Grid(batches, heads, ceil_div(q_len, height), ceil_div(kv_len, width))
    lists = _lists(mask)
    sizes = _divisor(height), _divisor(width)
    layout = BlockLayout(grid, *sizes, _list_layout(*lists[:2]), _list_layout(*lists[2:]))
    return Masking((*lists, layout, captured), MaskSummary(grid.size))


def _divisor(size: int) -> Divisor:
    _, multiplier, shift = divisor_scalars(size)
    return Divisor(multiplier, shift - 31)


def _lists(mask: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def _list_layout(counts: Tensor | None, indices: Tensor | None) -> ListLayout:
    if counts is None or indices is None:
        return ListLayout(RowStrides(0, 0, 0), RowStrides(0, 0, 0), 0, 0)
    *strides, step = indices.stride()
    return ListLayout(RowStrides(*counts.stride()), RowStrides(*strides), step, indices.shape[3])
