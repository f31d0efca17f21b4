"""`torch.cummax` on the CPU, as an op with a launch record. See `hostop` for the idea.

Like top-k, it has two results, scratch memory, and a nest of tuples among its arguments.
"""

from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Packaged, Spec, address

LONGEST = 1000


@dataclass(frozen=True)
class ScanCall:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dim: int
    dtype: str = "float32"


def describe(x, dim):
    if x.ndim != 2 or not -2 <= dim < 2:
        return Decline("needs a matrix")
    return ScanCall(tuple(x.shape), x.stride(), dim % 2, str(x.dtype).removeprefix("torch."))


def decide(call, arch):
    if call.dtype != "float32" or not 0 < call.shape[call.dim] <= LONGEST:
        return Decline(f"needs 1 to {LONGEST} elements of float32")
    return Spec.of("scan", call.dtype, arch)


def walk(call):
    """For the scanned dimension and then the other: its size, and its strides in and out."""
    axes = tuple(zip(call.shape, zip(call.strides, (call.shape[1], 1), strict=True), strict=True))
    return axes[call.dim], axes[1 - call.dim]


def bind(kernel, spec, call, device):
    def launch(x, dim):
        values, indices = x.new_empty(call.shape), x.new_empty(call.shape, dtype=torch.int64)
        best = indices.new_empty(call.shape[1 - call.dim])
        kernel(address(x), (values.data_ptr(), indices.data_ptr()), best.data_ptr(), walk(call))
        return values, indices

    return launch


def launch_record(spec, call, device, x, dim):
    results = tuple(Buffer(call.shape, (call.shape[1], 1), each) for each in (x.dtype, torch.int64))
    best = Buffer([call.shape[1 - call.dim]], [1], torch.int64)
    return LaunchRecord(arguments=(x, results, best, walk(call)), results=results)


OP = dsl_kernels.register(
    Op(
        name="scan",
        call=ScanCall,
        decide=decide,
        builder="hostscan_kernel:build",
        describe=describe,
        bind=bind,
        transparent=True,
        launch_record=launch_record,
        packaged=Packaged(),
        stock=torch.cummax,
        overrides=("aten::cummax",),
        dispatch_keys=("CPU",),
        device="cpu",
    )
)
