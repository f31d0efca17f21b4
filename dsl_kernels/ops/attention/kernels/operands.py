"""How q, k, v and dO lie in shared memory, and the TMA descriptors that bring them there."""

from typing import Any

from cutlass import Int64

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import RowStrides

CONSUMER_WARPS = 2 * WARPGROUP // WARP


def head_tiles(variant: Variant, rows: int, stages: int = 1) -> Tiles:
    """The backward's products each read half of a wide head, which may need narrower strips."""
    halved = variant.rung.is_backward and variant.width > 128
    columns = variant.width // 2 if halved else variant.width
    return Tiles(variant.dtype, rows, variant.width, stages, 64 if columns % 64 else 128)


def tensor_map(
    tiles: Tiles, address: Int64, shape: tuple[Any, ...], strides: RowStrides
) -> TensorMap:
    """`shape` is the rows, the columns, the heads and the batch."""
    return TensorMap.of(tiles, address, shape, (strides.row, strides.head, strides.batch))


def operand_maps(variant: Variant, call: Any) -> list[TensorMap]:
    """Returns the tensor maps of q, k and v, for a forward or a backward call."""
    problem = call.problem
    key_heads = problem.heads // problem.group
    queries, keys = head_tiles(variant, variant.query_tile), head_tiles(variant, variant.key_tile)
    query_shape = (problem.q_len, problem.head_dim, problem.heads, problem.batch)
    key_shape = (problem.kv_len, problem.head_dim, key_heads, problem.batch)
    value_shape = (problem.kv_len, problem.value_dim, key_heads, problem.batch)
    return [
        tensor_map(queries, call.query, query_shape, problem.query),
        tensor_map(keys, call.key, key_shape, problem.key),
        tensor_map(keys, call.value, value_shape, problem.value),
    ]
