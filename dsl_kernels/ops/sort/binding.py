"""Sort on the torch side.

Every form of `sort`, `argsort` and `msort` ends up calling `sort.stable` or `sort.values_stable`,
so only those two overloads are hooked.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Spec, register
from dsl_kernels.ops import host, outputs, rowwise
from dsl_kernels.policy import sort as policy
from dsl_kernels.policy.dtypes import FLOAT_SIZES, KEY_SIZES
from dsl_kernels.policy.sort import SortCall, plans
from dsl_kernels.policy.strided_rows import accepted


def describe(
    x: Tensor,
    *,
    stable: bool | None = None,
    dim: int = -1,
    descending: bool = False,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> SortCall | Decline:
    call = SortCall(tuple(x.shape), host.dtype_name(x.dtype), dim, descending, host.strides_of(x))
    return outputs.objection(x, x.shape, (values, x.dtype), (indices, torch.int64)) or call


def describe_function(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False, out: Any = None
) -> SortCall | Decline:
    values, indices = out if isinstance(out, (tuple, list)) else (None, out)
    return describe(input, dim=dim, descending=descending, values=values, indices=indices)


def launch_record(
    spec: Spec,
    call: SortCall,
    device: torch.device,
    x: Tensor,
    values: Any = None,
    indices: Any = None,
    **_: Any,
) -> LaunchRecord:
    layout, item_size, scratch = accepted(call.layout()), KEY_SIZES[call.dtype], None
    plan: tuple[Any, ...]
    match plans.family(layout.n, item_size):
        case "network":
            plan = plans.for_network(layout.n, call.descending)
        case "block":
            plan = plans.for_block(layout.n, call.descending)
        case _:
            options = {"descending": call.descending, "is_float": call.dtype in FLOAT_SIZES}
            plan = plans.for_passes(layout.rows, layout.n, item_size, host.gpu(device), **options)
            scratch = Buffer.dense([layout.rows * plan.scratch_pitch], torch.uint8)
    strides, outs = call.result_strides(), ((x.dtype, values), (torch.int64, indices))
    results = [Buffer(call.shape, strides, dtype, into=out, may_overlap=[x]) for dtype, out in outs]
    arguments = x, *results, scratch, layout, plan, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results)


OP = register(
    rowwise.op(
        "sort",
        policy,
        launch_record=launch_record,
        call=SortCall,
        builder="dsl_kernels.ops.sort.kernels:build",
        describe=describe,
        describe_function=describe_function,
        stock=torch.ops.aten.sort.stable,
        overrides=("aten::sort.stable", "aten::sort.values_stable"),
        aliases=("argsort",),
        benchmarks="dsl_kernels.ops.sort.benchmarks:cases",
        trials="dsl_kernels.ops.sort.benchmarks:TRIALS",
    )
)
