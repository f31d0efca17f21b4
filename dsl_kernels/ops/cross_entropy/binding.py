"""Cross-entropy on the torch side. Stock's is a composite, so it is hooked above autograd."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Buffer,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Spare,
    Spec,
    register,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.cross_entropy import formula
from dsl_kernels.policy import cross_entropy as policy
from dsl_kernels.policy.cross_entropy import CrossEntropyCall
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.arguments import REDUCTIONS, Loss
from dsl_kernels.policy.rows.layouts import ITEM_SIZES
from dsl_kernels.runtime.dispatch.tensors import default_signature

BUILDER = "dsl_kernels.ops.cross_entropy.kernels:build"


def signature(*args: Any) -> Hashable:
    return default_signature(*args), torch.is_autocast_enabled("cuda")


def describe(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
) -> CrossEntropyCall | Decline:
    """Only the direct function passes `dtype`. Under autocast, stock's loss is float32."""
    if dtype not in (None, logits.dtype, torch.float32):
        return Decline("the loss must be float32, or have the dtype of the logits")
    is_cast = torch.is_autocast_enabled("cuda")
    if weight is not None:
        if host.needed_gradients("w", weight):
            return Decline("the class weights need a gradient")
        if weight.dtype != logits.dtype and not (
            (is_cast or dtype) and host.dtype_name(weight.dtype) in ITEM_SIZES
        ):
            return Decline("the class weights and the logits differ in dtype")
    if isinstance(
        call := _describe(logits, target, weight, reduction, ignore_index, label_smoothing), Decline
    ):
        return call
    gradients = bool(host.needed_gradients("x", logits))
    return replace(call, float32_loss=is_cast or dtype == torch.float32, gradients=gradients)


def describe_function(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    **options: Any,
) -> CrossEntropyCall | Decline:
    return describe(input, target, weight, REDUCTIONS.index(reduction), **options)


def _describe(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> CrossEntropyCall | Decline:
    if target.dtype != torch.int64 or target.device != logits.device or not logits.ndim:
        return Decline("the targets must be int64 class indices, on the device of the logits")
    if not 0 <= reduction < len(REDUCTIONS):
        return Decline("reduction is out of range")
    is_dense = weight is None or (weight.is_contiguous() and weight.dtype == torch.float32)
    call = CrossEntropyCall(
        tuple(logits.shape),
        host.dtype_name(logits.dtype),
        host.strides_of(logits),
        REDUCTIONS[reduction],
        ignore_index,
        float(label_smoothing),
        weighted=weight is not None,
        copies=not (is_dense and target.is_contiguous()),
    )
    if tuple(target.shape) != call.matrix.outer_shape or (
        weight is not None and tuple(weight.shape) != (call.matrix.n,)
    ):
        return Decline("the shape of the targets or the class weights does not fit the logits")
    return call


def launch_record(
    spec: Spec,
    call: CrossEntropyCall,
    device: torch.device,
    logits: Any,
    target: Any,
    weight: Any = None,
    *_: Any,
) -> LaunchRecord:
    matrix, reduces, loss = call.matrix, call.reduction != "none", _loss(call)
    out = Buffer.dense(
        () if reduces else matrix.outer_shape, torch.float32 if call.float32_loss else logits.dtype
    )
    statistics = Buffer.dense((matrix.rows + 1, 2), torch.float32)
    terms = Buffer.dense((matrix.rows, 2), torch.float32) if reduces else None
    read, kept, gradients = (
        (host.contiguous(target), host.contiguous(weight, torch.float32)),
        None,
        None,
    )
    if call.gradients:
        kept = Buffer(call.shape, matrix.dense_strides(), logits.dtype, stands_for=logits)
        options = loss.reduction, loss.ignore_index, loss.smoothing, Spare(kept)
        gradients = Gradients(
            of=[logits], arguments=(Gradient(out), kept, *read, statistics, *options)
        )
    # The plan sets the order of the sums, so it must not depend on whether gradients are needed.
    work = plans.Work(matrix.rows, matrix.n, (logits.element_size(),), may_lead=True)
    plan = (plans.for_two_passes if call.keeps_gradient else plans.for_reducing)(
        work, host.gpu(device), spec.arch
    )
    tensors = logits, *read, out, statistics, terms, kept
    arguments = *tensors, matrix.locate(call.strides), loss, plan, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=[out], gradients=gradients)


def _loss(call: CrossEntropyCall) -> Loss:
    reduction = REDUCTIONS.index(call.reduction)
    return Loss(call.ignore_index, call.label_smoothing, reduction, int(call.float32_loss))


def describe_backward(
    grad: Tensor,
    kept: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    *options: Any,
) -> CrossEntropyCall | Decline:
    """`options` are the reduction, `ignore_index`, the smoothing, and a tensor to write to."""
    if isinstance(call := _describe(kept, target, weight, *options[:3]), Decline):
        return call
    strides = None if call.matrix.is_dense(None) else call.matrix.dense_strides()
    return replace(call, strides=strides, float32_loss=grad.dtype == torch.float32)


def backward_record(
    spec: Spec, call: CrossEntropyCall, device: torch.device, grad: Any, kept: Any, *args: Any
) -> LaunchRecord:
    matrix, strides, out = call.matrix, call.matrix.dense_strides(), args[-1]
    if not matrix.is_dense(kept.stride()):  # A saved-tensor hook has changed it.
        kept, out = Buffer.copy_of(kept, strides), None
    dx = Buffer(call.shape, strides, kept.dtype, into=out, may_be=[kept] if out else [])
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],)).by_dense_result()
    plan = (plans.for_scaling if call.keeps_gradient else plans.for_mapping)(work, host.gpu(device))
    tensors = host.contiguous(grad), kept, *map(host.contiguous, args[:3]), dx
    return LaunchRecord(
        arguments=(*tensors, matrix.locate(strides), _loss(call), plan, LaunchRecord.STREAM),
        results=[dx if matrix.is_dense(None) else Buffer.copy_of(dx)],  # Stock's is contiguous.
    )


_OPTIONS = "int reduction, int ignore_index, float label_smoothing"
BACKWARD = rowwise.op(
    "cross_entropy_backward",
    policy,
    call=CrossEntropyCall,
    builder=BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema="(Tensor grad, Tensor kept, Tensor target, Tensor? weight, Tensor statistics, "
    f"{_OPTIONS}, Tensor? out) -> Tensor",
    stock=formula.gradient,
)
OP = register(
    rowwise.op(
        "cross_entropy",
        policy,
        launch_record=launch_record,
        schema=f"(Tensor logits, Tensor target, Tensor? weight, {_OPTIONS}, ScalarType? dtype) "
        "-> Tensor",
        call=CrossEntropyCall,
        builder=BUILDER,
        signature=signature,
        describe=describe,
        describe_function=describe_function,
        stock=formula.loss,
        backward=Backward(op=BACKWARD),
        overrides=("aten::cross_entropy_loss",),
        bypasses=("aten::log_softmax.int", "aten::_log_softmax", "aten::nll_loss_forward"),
        dispatch_keys=("AutogradCUDA", "CUDA"),
        benchmarks="dsl_kernels.ops.cross_entropy.benchmarks:cases",
        trials="dsl_kernels.ops.cross_entropy.benchmarks:TRIALS",
    )
)
