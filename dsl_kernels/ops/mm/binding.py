"""Matrix products on the torch side.

A linear layer calls `mm` or `addmm` in both of its passes, and so does `@` with a matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, Op, Spec, address, register, stream
from dsl_kernels.ops import host
from dsl_kernels.ops.mm.product import PaddedProduct
from dsl_kernels.policy import mm as policy
from dsl_kernels.policy.mm import ProductCall
from dsl_kernels.policy.mm.arguments import Resizing
from dsl_kernels.runtime.dispatch.tensors import default_signature


def signature(*tensors: Tensor, **scales: Any) -> Hashable:
    return default_signature(*tensors, **scales), torch.cuda.tunable.is_enabled()


def describe(*tensors: Tensor, beta: Any = 1, alpha: Any = 1) -> ProductCall | Decline:
    """Takes the arguments of `mm`, or those of `addmm`, which start with the bias."""
    *biases, a, b = tensors
    if a.ndim != 2 or b.ndim != 2 or any(each.dtype != a.dtype for each in tensors):
        return Decline("the operands must be matrices of one dtype")
    if not (_is_dense(a) and _is_dense(b)):
        return Decline("a matrix is neither contiguous nor the transpose of a contiguous one")
    (m, k), (inner, n) = a.shape, b.shape
    call = ProductCall(
        m=m,
        k=k,
        n=n,
        dtype=host.dtype_name(a.dtype),
        a_transposed=a.stride(1) != 1,
        b_transposed=b.stride(1) != 1,
        bias=bool(biases),
    )
    # Declining these here keeps them out of recorded workloads.
    if reason := policy.needs_no_padding(call):
        return reason
    if torch.cuda.tunable.is_enabled():
        return Decline("TunableOp is on, and chooses cuBLAS's kernel for these very sizes")
    if inner != k:
        return Decline("the matrices' shapes do not match")
    if beta != 1 or alpha != 1 or any((x.shape, x.stride()) != ((n,), (1,)) for x in biases):
        return Decline("addmm is served only with a contiguous row as its bias, and no scaling")
    return call


def _is_dense(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    return matrix.stride() == ((columns, 1) if matrix.stride(1) == 1 else (1, rows))


def bind(
    kernel: Callable[..., Any], spec: Spec, call: ProductCall, device: torch.device
) -> Callable[..., Tensor]:
    def resize(source: Tensor, target: Tensor) -> None:
        (rows, columns), pitch = source.shape, source.stride(0)
        sizes = Resizing(rows, columns, pitch, *target.shape)
        kernel(address(source), target.data_ptr(), sizes, stream(device.index))

    product = PaddedProduct(call, resize)

    def launch(*tensors: Tensor, **scales: Any) -> Tensor:
        return product(tensors[-2], tensors[-1], tensors[0] if call.bias else None)

    return launch


def stock(*tensors: Tensor, **scales: Any) -> Tensor:
    return torch.mm(*tensors) if len(tensors) == 2 else torch.addmm(*tensors, **scales)


OP = register(
    Op(
        name=policy.NAME,
        call=ProductCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.mm.benchmarks:TRIALS",
        grid=policy.grid,
        builder="dsl_kernels.ops.mm.kernel:build",
        transparent=True,
        signature=signature,
        describe=describe,
        bind=bind,
        stock=stock,
        overrides=("aten::mm", "aten::addmm"),
        waits_for_native_hook=True,
        benchmarks="dsl_kernels.ops.mm.benchmarks:cases",
    )
)
