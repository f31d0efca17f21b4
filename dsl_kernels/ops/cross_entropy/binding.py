"""Cross-entropy on the torch side. Stock's is a composite, so it is hooked above autograd."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Buffer, Decline, direct, register
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.cross_entropy import formula
from dsl_kernels.ops.rowwise import Binding, Launch, Operands, summary
from dsl_kernels.policy import cross_entropy as policy
from dsl_kernels.policy.cross_entropy import CrossEntropyCall
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows import plans
from dsl_kernels.policy.rows.arguments import REDUCTIONS, Loss
from dsl_kernels.policy.rows.layouts import ITEM_SIZES

BUILDER = "dsl_kernels.ops.cross_entropy.kernels:build"


def signature(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, *options: Any
) -> Hashable:
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
    return summary(logits), summary(target), summary(weight), options, modes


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
        if rowwise.needed_gradients("w", weight):
            return Decline("the class weights need a gradient")
        if weight.dtype != logits.dtype and not (
            (is_cast or dtype) and host.dtype_name(weight.dtype) in ITEM_SIZES
        ):
            return Decline("the class weights and the logits differ in dtype")
    if isinstance(
        call := _describe(logits, target, weight, reduction, ignore_index, label_smoothing), Decline
    ):
        return call
    gradients = bool(rowwise.needed_gradients("x", logits))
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
        rowwise.strides_of(logits),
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


def arrange(call: CrossEntropyCall, gpu: Gpu, arch: str) -> Launch:
    matrix, reduces, loss = call.matrix, call.reduction != "none", _loss(call)
    dtype = torch.float32 if call.float32_loss else getattr(torch, call.dtype)
    out = rowwise.dense(() if reduces else matrix.outer_shape, dtype)
    statistics, terms = rowwise.dense((matrix.rows + 1, 2)), rowwise.dense((matrix.rows, 2))
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],), may_lead=True)
    options = loss.reduction, loss.ignore_index, loss.smoothing

    def node(operands: Operands, buffers: list[Any]) -> Any:
        done = rowwise.Done(buffers[0], [*operands[1:], buffers[1]], options)
        return CrossEntropy.record(done, operands[0])

    return Launch(
        [out, statistics, terms if reduces else None],
        (matrix.locate(call.strides), loss, plans.for_reducing(work, gpu, arch)),
        prepare=_readable if call.copies else None,
        node=node if call.gradients else None,
    )


def _loss(call: CrossEntropyCall) -> Loss:
    reduction = REDUCTIONS.index(call.reduction)
    return Loss(call.ignore_index, call.label_smoothing, reduction, int(call.float32_loss))


def _readable(logits: Tensor, target: Tensor, weight: Tensor | None) -> Operands:
    return logits, target.contiguous(), None if weight is None else weight.float().contiguous()


def describe_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    *options: Any,
) -> CrossEntropyCall | Decline:
    if isinstance(call := _describe(logits, target, weight, *options), Decline):
        return call
    is_intact = statistics.dtype == torch.float32 and statistics.is_contiguous()
    if not is_intact or grad.dtype not in (torch.float32, logits.dtype):
        return Decline("a saved-tensor hook has changed a dtype")
    copies = call.copies or not grad.is_contiguous()
    return replace(call, float32_loss=grad.dtype == torch.float32, copies=copies)


def arrange_backward(call: CrossEntropyCall, gpu: Gpu, arch: str) -> Launch:
    matrix = call.matrix
    work = plans.Work(matrix.rows, matrix.n, (ITEM_SIZES[call.dtype],)).by_dense_result()
    return Launch(
        [Buffer(call.shape, matrix.dense_strides(), getattr(torch, call.dtype))],
        (matrix.locate(call.strides), _loss(call), plans.for_mapping(work, gpu)),
        prepare=_readable_in_backward if call.copies else None,
    )


def _readable_in_backward(
    grad: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, statistics: Tensor
) -> Operands:
    return grad.contiguous(), *_readable(logits, target, weight), statistics


BACKWARD = rowwise.op(
    "cross_entropy_backward",
    policy,
    Binding(lambda *args: args[:5], arrange_backward),
    call=CrossEntropyCall,
    builder=BUILDER,
    signature=lambda *args: (*map(summary, args[:5]), args[5:]),
    describe=describe_backward,
    stock=formula.gradient,
)
_run_backward = direct(BACKWARD)


class CrossEntropy(rowwise.Node):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _run_backward(grad, *ctx.saved_tensors, *ctx.options)


OP = register(
    rowwise.op(
        "cross_entropy",
        policy,
        Binding(lambda logits, target, weight=None, *_: (logits, target, weight), arrange),
        call=CrossEntropyCall,
        builder=BUILDER,
        signature=signature,
        describe=describe,
        describe_function=describe_function,
        stock=formula.loss,
        backward=Backward(op=BACKWARD, call=lambda call: call if call.gradients else None),
        overrides=("aten::cross_entropy_loss",),
        dispatch_keys=("AutogradCUDA", "CUDA"),
        benchmarks="dsl_kernels.ops.cross_entropy.benchmarks:cases",
        trials="dsl_kernels.ops.cross_entropy.benchmarks:TRIALS",
    )
)
