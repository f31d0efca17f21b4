"""What the bindings of several ops need from torch, at the least cost on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.runtime import compat

allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
"""`allocate(shape, strides, dtype)` on the current device, from PyTorch's caching allocator.

Inductor allocates this way. It skips the dispatcher, and deterministic mode's filling launch.
"""
allocate = compat.empty_strided_cuda

_library = torch.library.Library("dsl_kernels", "FRAGMENT")


def scratch(size: int) -> tuple[torch.Tensor | None, int]:
    """A buffer of so many bytes, to be held until the launch, and its address. 0 takes none."""
    if not size:
        return None, 0
    buffer = allocate((size,), (1,), torch.uint8)
    return buffer, buffer.data_ptr()


def pack(numbers: tuple[Any, ...]) -> Any:
    """A tuple argument, converted for the kernel once instead of at every launch."""
    import tvm_ffi  # A process whose calls are all declined need not load it.

    return tvm_ffi.convert(tuple(numbers))


def laid_out_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """With the strides of `torch.empty_like(like)`, as a traced graph was promised."""
    if tensor.stride() == like.stride() and like.is_contiguous():
        return tensor
    strides = torch.empty_like(like, device="meta").stride()
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def define(name: str, schema: str, body: Callable[..., Any], *, fake: Callable[..., Any]) -> Any:
    """A custom op with no gradient. A call costs less than one of `torch.library.custom_op`."""
    _library.define(
        name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dsl_kernels::{name}", fake, lib=_library)
    return getattr(torch.ops.dsl_kernels, name).default


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def gpu(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)
