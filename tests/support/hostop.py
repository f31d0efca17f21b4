"""`F.hardshrink` on the CPU, as a real op whose CuTe function launches nothing.

It takes a call through compile, store, load and dispatch with no GPU. Each power of two of the
size is a kernel of its own, so tests can choose between sharing a key and not.
"""

from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import Decline, Op, Spec

DTYPES = ("float32", "float64")
LARGEST = 2**16


@dataclass(frozen=True)
class ShrinkCall:
    n: int
    dtype: str = "float32"


def decide(call, arch):
    if call.dtype not in DTYPES:
        return Decline(f"dtype must be one of {', '.join(DTYPES)}")
    if not 0 < call.n <= LARGEST:
        return Decline(f"{call.n} elements is outside 1 to {LARGEST}")
    return Spec.of("shrink", call.dtype, arch, width=max(8, 1 << (call.n - 1).bit_length()))


def grid(arch):
    return [decide(ShrinkCall(n, dtype), arch) for dtype in DTYPES for n in (8, 16)]


def describe(x, threshold=0.5, *, out=None):
    if not x.is_contiguous():
        return Decline("the input must be contiguous")
    if out is not None and (out.shape, out.stride(), out.dtype) != (x.shape, x.stride(), x.dtype):
        return Decline("out must be like the input")
    return ShrinkCall(x.numel(), str(x.dtype).removeprefix("torch."))


def bind(kernel, spec, call, device):
    def launch(x, threshold=0.5, *, out=None):
        out = torch.empty_like(x) if out is None else out
        kernel(dsl_kernels.address(x), out.data_ptr(), call.n, float(threshold))
        return out

    return launch


OP = dsl_kernels.register(
    Op(
        name="shrink",
        call=ShrinkCall,
        decide=decide,
        grid=grid,
        common=lambda spec: dict(spec.rung)["width"] == 8,
        builder="hostop_kernel:build",
        describe=describe,
        bind=bind,
        stock=torch.hardshrink,
        overrides=("aten::hardshrink", "aten::hardshrink.out"),
        device="cpu",
    )
)
