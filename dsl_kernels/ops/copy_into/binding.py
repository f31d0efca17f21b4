"""The strided copy on the torch side: describes a call, and states its launch."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, LaunchRecord, Op, Spec, address, register
from dsl_kernels.ops import host
from dsl_kernels.ops.copy_into import formula
from dsl_kernels.policy import copy_into as policy
from dsl_kernels.policy.copy_into import CopyCall, Rows, Tiles
from dsl_kernels.policy.copy_into import tiles as copy_tiles
from dsl_kernels.policy.strided import VECTOR_BYTES


def signature(dst: Tensor, src: Tensor) -> Hashable:
    return (
        (dst.shape, dst.stride(), dst.dtype, dst.get_device()),
        (src.shape, src.stride(), src.dtype, src.get_device()),
        (dst.data_ptr() | address(src)) % VECTOR_BYTES,
    )


def describe(dst: Tensor, src: Tensor) -> CopyCall:
    formula.check(dst, src)
    dst_strides, src_strides = (None if x.is_contiguous() else x.stride() for x in (dst, src))
    alignment = math.gcd(address(dst), address(src), VECTOR_BYTES)
    dtype = host.dtype_name(dst.dtype)
    return CopyCall(tuple(dst.shape), dtype, dst_strides, src_strides, alignment)


def launch_record(
    spec: Spec, call: CopyCall, device: torch.device, dst: Tensor, src: Tensor
) -> LaunchRecord:
    out, plan = Buffer(dst.shape, dst.stride(), dst.dtype, into=dst), policy.plan(call)
    arguments: tuple[Any, ...]
    if isinstance(plan, Rows):
        arguments = (out,), (src,), plan.sweep
    else:
        assert isinstance(plan, Tiles)
        blocks = copy_tiles.blocks(plan.tiling.tiles.steps, plan.cell, host.gpu(device))
        arguments = out, src, plan.tiling, blocks
    return LaunchRecord(arguments=(*arguments, LaunchRecord.STREAM), results=[out])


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
        launch_record=launch_record,
        stock=formula.copy_into,
        benchmarks="dsl_kernels.ops.copy_into.benchmarks:cases",
    )
)
