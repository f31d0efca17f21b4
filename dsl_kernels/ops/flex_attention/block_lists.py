"""Restates a `BlockMask` so that PyTorch's function reads it as our kernels do.

A full block shows all of its keys, a partial block shows those that the mask_mod allows, and a
block in neither list shows none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def listed(mask: Any, mask_mod: MaskMod) -> MaskMod:
    """Returns a mask_mod that combines the block lists of `mask` with `mask_mod`."""
    partial, full = _tables(mask, *mask.seq_lengths)
    height, width = mask.BLOCK_SIZE

    def shows(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        block = b % full.shape[0], h % full.shape[1], q // height, kv // width
        return full[block] | (partial[block] & mask_mod(b, h, q, kv))

    return shows


def folded(mask: BlockMask) -> BlockMask:
    """Folds the block lists into the mask_mod, since PyTorch's unfused code reads only that."""
    by_query = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    by_key = mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices
    shows = listed(mask, mask.mask_mod)
    return BlockMask(mask.seq_lengths, *by_query, *by_key, mask.BLOCK_SIZE, shows)


def cropped(mask: BlockMask, q_len: int, kv_len: int) -> BlockMask:
    """Crops a mask to its upper left corner, and builds the query lists that a backward needs."""
    partial, full = _tables(mask, q_len, kv_len)
    lists = *_lists(partial & ~full), *_lists(full)
    return BlockMask.from_kv_blocks(*lists, mask.BLOCK_SIZE, mask.mask_mod, (q_len, kv_len))


def _tables(mask: BlockMask, q_len: int, kv_len: int) -> tuple[Tensor, Tensor]:
    """Returns boolean tables of partial and of full blocks, by batch, head, row and column."""
    height, width = mask.BLOCK_SIZE
    rows, columns = (q_len + height - 1) // height, (kv_len + width - 1) // width
    partial = _table(mask.kv_num_blocks, mask.kv_indices, rows, columns)
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return partial, torch.zeros_like(partial)
    return partial, _table(mask.full_kv_num_blocks, mask.full_kv_indices, rows, columns)


def _table(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    # Entries that name no block go to a spare column.
    places = torch.where(counted & (indices >= 0) & (indices < columns), indices, columns)
    table = counted.new_zeros(*places.shape[:-1], columns + 1).scatter(-1, places.long(), True)
    return table[(None,) * (4 - table.dim())][:, :, :rows, :columns]


def _lists(table: Tensor) -> tuple[Tensor, Tensor]:
    order = table.int().argsort(dim=-1, descending=True, stable=True)
    return table.sum(-1, dtype=torch.int32), order.int().contiguous()
