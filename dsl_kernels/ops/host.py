"""Torch helpers that several ops' bindings share, written to cost little host time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import devices

allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
"""`allocate(shape, strides, dtype)` on the current device, from PyTorch's caching allocator.

Inductor allocates the same way. This skips the dispatcher, and also the kernel that deterministic
mode launches to fill new memory.
"""
allocate = compat.empty_strided_cuda

_library = torch.library.Library("dsl_kernels", "FRAGMENT")


def scratch(size: int) -> tuple[torch.Tensor | None, int]:
    """Allocates `size` bytes, and returns the buffer and its address, or `(None, 0)` for size 0.

    The caller must keep a reference to the buffer until it has launched the kernel.
    """
    if not size:
        return None, 0
    buffer = allocate((size,), (1,), torch.uint8)
    return buffer, buffer.data_ptr()


def pack(numbers: tuple[Any, ...]) -> Any:
    """Converts a tuple argument for tvm-ffi once, so that each launch does not have to."""
    import tvm_ffi  # A process whose calls are all declined need not load it.

    return tvm_ffi.convert(tuple(numbers))


def laid_out_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` with the strides of `torch.empty_like(like)`, copying it if necessary.

    A traced graph expects those strides, because the op's fake implementation reported them.
    """
    if tensor.stride() == like.stride() and like.is_contiguous():
        return tensor
    strides = torch.empty_like(like, device="meta").stride()
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def define(name: str, schema: str, body: Callable[..., Any], *, fake: Callable[..., Any]) -> Any:
    """Defines a custom op with no gradient. It is cheaper to call than a `custom_op` of torch's."""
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
    """The sizes of a device that a policy has accepted."""
    card = devices.card(device)
    assert isinstance(card, Card)
    return card.gpu
