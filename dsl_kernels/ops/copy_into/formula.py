"""What `copy_into` accepts, and the same copy in stock PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels.runtime.records import writing

OVERLAP = "copy_into: dst and src overlap in memory; pass src.clone()"


def copy_into(dst: Tensor, src: Tensor) -> Tensor:
    check(dst, src)
    if writing.overlaps(dst, src):
        raise ValueError(OVERLAP)
    # Call the ATen op, because a user may have replaced `Tensor.copy_` with our function.
    torch.ops.aten.copy_.default(dst, src)
    return dst


def check(dst: Tensor, src: Tensor) -> None:
    """Validates the arguments, apart from the checks that need the tensors' addresses."""
    for name, tensor in (("dst", dst), ("src", src)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"copy_into: {name} must be a tensor, not {type(tensor).__name__}")
    if dst.shape != src.shape:
        raise ValueError(
            f"copy_into: dst has shape {tuple(dst.shape)} and src has {tuple(src.shape)}; "
            "to broadcast, pass src.expand_as(dst)"
        )
    if dst.dtype != src.dtype:
        raise ValueError(f"copy_into: dst has dtype {dst.dtype} and src has {src.dtype}")
    if dst.device != src.device:
        raise ValueError(f"copy_into: dst is on device {dst.device} and src is on {src.device}")
    if writing.overlaps_itself(dst):
        raise ValueError(
            f"copy_into: elements of dst overlap in memory (its strides are {dst.stride()})"
        )
