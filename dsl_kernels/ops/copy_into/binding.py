"""The strided copy on the torch side: describes a call, and launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Op, Spec, address, register, stream
from dsl_kernels.ops import aliasing, host
from dsl_kernels.ops.copy_into import stock
from dsl_kernels.policy import copy_into as policy
from dsl_kernels.policy import strided
from dsl_kernels.policy.copy_into import CopyCall, Rows, Tiles
from dsl_kernels.policy.copy_into import tiles as copy_tiles
from dsl_kernels.policy.overlap import Footprint, overlap
from dsl_kernels.policy.strided import VECTOR_BYTES


def signature(dst: Tensor, src: Tensor) -> Hashable:
    return (
        (dst.shape, dst.stride(), dst.dtype, dst.get_device()),
        (src.shape, src.stride(), src.dtype, src.get_device()),
        (dst.data_ptr() | address(src)) % VECTOR_BYTES,
    )


def describe(dst: Tensor, src: Tensor) -> CopyCall:
    stock.check(dst, src)
    dst_strides, src_strides = (None if x.is_contiguous() else x.stride() for x in (dst, src))
    alignment = math.gcd(address(dst), address(src), VECTOR_BYTES)
    dtype = host.dtype_name(dst.dtype)
    return CopyCall(tuple(dst.shape), dtype, dst_strides, src_strides, alignment)


def bind(kernel: Callable[..., Any], spec: Spec, call: CopyCall, device: torch.device) -> Any:
    run = _runner(kernel, call, device)
    contiguous, item_size = strided.dense_strides(call.shape), policy.item_size_of(call.dtype)
    written = Footprint(call.shape, call.dst_strides or contiguous, item_size)
    read = Footprint(call.shape, call.src_strides or contiguous, item_size)
    before, after = -read.span(), written.span()

    def launch(dst: Tensor, src: Tensor) -> Tensor:
        target, source = dst.data_ptr(), address(src)
        if before < source - target < after and overlap(written, read, source - target):
            raise ValueError(stock.OVERLAP)
        aliasing.mark_written(dst)
        run(target, source)
        return dst

    return launch


def _runner(
    kernel: Callable[..., Any], call: CopyCall, device: torch.device
) -> Callable[[int, int], None]:
    """Returns `run(dst, src)`, which launches the kernel on two addresses."""
    plan, index = policy.plan(call), device.index
    if isinstance(plan, Rows):
        sweep = host.pack(plan.sweep)
        return lambda dst, src: kernel((dst,), (src,), sweep, stream(index))
    assert isinstance(plan, Tiles)
    tiling = host.pack(plan.tiling)
    blocks = copy_tiles.blocks(plan.tiling.tiles.steps, plan.cell, host.gpu(device))
    return lambda dst, src: kernel(dst, src, tiling, blocks, stream(index))


OP = register(
    Op(
        name="copy_into",
        call=CopyCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.copy_into.trials:TRIALS",
        grid=policy.grid,
        builder="dsl_kernels.ops.copy_into.kernels.build:build",
        signature=signature,
        describe=describe,
        bind=bind,
        stock=stock.copy_into,
        benchmarks="dsl_kernels.ops.copy_into.benchmarks:cases",
    )
)
