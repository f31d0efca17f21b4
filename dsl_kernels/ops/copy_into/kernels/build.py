"""Turns a spec into the function and placeholder arguments that the worker compiles."""

from typing import Any

from cutlass import Int64, Uint32, cute

from dsl_kernels.ops.copy_into.kernels.tiles import TiledCopy
from dsl_kernels.ops.device.elementwise import build_elementwise
from dsl_kernels.ops.device.launch import can_start_early, name_kernel, unsigned_placeholder
from dsl_kernels.policy.copy_into.tiles import Cell, tiling
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided import Dimension


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung = dict(spec.rung)
    item_size = int(rung["item_size"])
    if rung["family"] == "rows":
        return build_elementwise(
            lambda words: [words],
            name=("Copy_rows", f"{item_size}B"),
            item_size=item_size,
            inputs=1,
            outputs=1,
            arch=spec.arch,
        )

    cell = Cell(item_size, int(rung["side"]))
    name_kernel(TiledCopy.kernel, "Copy_tiles", f"{item_size}B", f"{cell.side}x{cell.side}")
    example = tiling([Dimension(8, (1, 8)), Dimension(8, (8, 1))], cell)
    address, stream = Int64(0), cute.runtime.make_fake_stream()
    arguments = address, address, unsigned_placeholder(example), Uint32(0), stream
    return TiledCopy(cell, can_start_early(spec.arch)), arguments
