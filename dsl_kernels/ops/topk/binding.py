"""Top-k on the torch side: describes a call, allocates, and launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Packaged, Spec, address, register, stream
from dsl_kernels.ops import host, outputs
from dsl_kernels.policy import topk as policy
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.topk.large_arguments import LargePlan
from dsl_kernels.policy.topk.large_plan import large_plan
from dsl_kernels.policy.topk.plan import TopKPlan, plan
from dsl_kernels.runtime.compat import is_deterministic, topk

Pair = tuple[Tensor, Tensor]


def signature(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> Hashable:
    written = values is not None and (_summary(values), _summary(indices))
    deterministic = is_deterministic()
    return (
        x.shape,
        x.stride(),
        x.dtype,
        x.get_device(),
        k,
        dim,
        largest,
        sorted,
        deterministic,
        written,
    )


def describe(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> TopKCall | Decline:
    strides = None if x.is_contiguous() else x.stride()
    dtype, deterministic = host.dtype_name(x.dtype), is_deterministic()
    call = TopKCall(tuple(x.shape), k, dtype, dim, largest, sorted, strides, deterministic)
    if values is None:
        return call
    given = (values, x.dtype), (indices, torch.int64)
    return outputs.objection(x, _result_shape(call), *given) or call


def bind(kernel: Callable[..., Any], spec: Spec, call: TopKCall, device: torch.device) -> Any:
    run = _runner(kernel, spec, call, device)
    shape, dtype, allocate = _result_shape(call), getattr(torch, call.dtype), host.allocate
    strides, results = dense_strides(shape), _results(call)

    def launch(x: Tensor, *_: Any, values: Tensor | None = None, indices: Any = None) -> Pair:
        if values is not None:
            return launch_into(x, values, indices)
        values, indices = allocate(shape, strides, dtype), allocate(shape, strides, torch.int64)
        run(address(x), values.data_ptr(), indices.data_ptr())
        return values, indices

    def launch_into(x: Tensor, values: Tensor, indices: Tensor) -> Pair:
        if outputs.make_ready((values, indices), results, [x]):
            run(address(x), values.data_ptr(), indices.data_ptr())
            return values, indices
        new_values, new_indices = launch(x)
        return values.copy_(new_values), indices.copy_(new_indices)

    return launch


def launch_record(
    spec: Spec, call: TopKCall, device: torch.device, x: Tensor, *_: Any
) -> LaunchRecord:
    layout, chosen, scratch_bytes = _planned(spec, call, device)
    results = _results(call)
    if chosen is None:
        return LaunchRecord(arguments=(x, *results, layout, LaunchRecord.STREAM), results=results)
    scratch = Buffer([scratch_bytes], [1], torch.uint8) if scratch_bytes else 0
    arguments = x, *results, scratch, layout, chosen, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results)


def _planned(
    spec: Spec, call: TopKCall, device: torch.device
) -> tuple[Layout, TopKPlan | LargePlan | None, int]:
    """Returns the layout, the plan and the bytes of scratch. The `team` family has no plan."""
    layout, family = call.layout(), dict(spec.rung)["family"]
    assert layout is not None
    if family == "team":
        return layout, None, 0
    item_size, gpu = policy.ITEM_SIZES[call.dtype], host.gpu(device)
    if family == "large":
        return layout, *large_plan(layout, item_size, gpu)
    chosen = plan(layout, item_size, gpu)
    return layout, chosen, layout.rows * chosen.scratch_pitch if chosen.splits else 0


def _runner(
    kernel: Callable[..., Any], spec: Spec, call: TopKCall, device: torch.device
) -> Callable[[int, int, int], None]:
    """Returns `run(x, values, indices)`, which launches the kernel on three addresses."""
    layout, chosen, scratch_bytes = _planned(spec, call, device)
    packed_layout, index = host.pack(layout), device.index
    if chosen is None:
        return lambda x, values, indices: kernel(x, values, indices, packed_layout, stream(index))

    packed_plan = host.pack(chosen)

    def run(x: int, values: int, indices: int) -> None:
        _buffer, scratch = host.scratch(scratch_bytes)
        kernel(x, values, indices, scratch, packed_layout, packed_plan, stream(index))

    return run


def _results(call: TopKCall) -> list[Buffer]:
    shape, dtypes = _result_shape(call), (getattr(torch, call.dtype), torch.int64)
    return [Buffer(shape, dense_strides(shape), dtype) for dtype in dtypes]


def _result_shape(call: TopKCall) -> tuple[int, ...]:
    dim = call.dim % max(len(call.shape), 1)
    return tuple(call.k if i == dim else size for i, size in enumerate(call.shape))


def _summary(out: Any) -> Hashable:
    return out.shape, out.stride(), out.dtype, out.get_device()


OP = register(
    Op(
        name="topk",
        call=TopKCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.topk.trials:TRIALS",
        grid=policy.grid,
        common=policy.common,
        builder="dsl_kernels.ops.topk.kernels.build:build",
        signature=signature,
        transparent=True,
        describe=describe,
        bind=bind,
        launch_record=launch_record,
        packaged=Packaged(stock_forms={"dsl_kernels::topk": topk}),
        stock=topk,
        overrides=("aten::topk", "aten::topk.values"),
        benchmarks="dsl_kernels.ops.topk.benchmarks:cases",
    )
)
