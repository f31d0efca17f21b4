"""What must hold before a kernel writes to a caller's tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dsl_kernels.policy import overlap
from dsl_kernels.policy.overlap import Footprint
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.handles import address
from dsl_kernels.runtime.op import CallerError

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Overlap(Exception):
    """A tensor to be written shares memory with another. Stock then serves the call, or refuses."""


def make_ready(
    out: Tensor,
    layout: Layout,
    others: Sequence[Tensor],
    may_be: Sequence[bool],
    may_overlap: Sequence[bool],
) -> bool:
    """Prepares `out` for a result, and returns whether the kernel can write there itself.

    The two lists of flags say what the buffer allows with each of the call's other tensors.
    """
    shape, strides, _ = layout
    if not out.numel() and out.shape != shape:
        out.resize_(shape).as_strided_(shape, strides)
    is_shared = False
    for other, can_be, can_overlap in zip(others, may_be, may_overlap, strict=True):
        if overlaps(out, other) and not (can_be and out.is_set_to(other)):
            if not can_overlap:
                raise Overlap
            is_shared = True
    if not compat.is_excluded(compat.DispatchKey.ADInplaceOrView):  # Or PyTorch's kernel does it.
        mark_written(out)
    return not is_shared and has_strides(shape, out.stride(), strides)


def has_strides(shape: Sequence[int], actual: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether two layouts of one shape put each element in the same place."""
    return all(size == 1 or a == b for size, a, b in zip(shape, actual, wanted, strict=True))


def footprint(tensor: Tensor) -> Footprint:
    return Footprint(tensor.shape, tensor.stride(), tensor.element_size())


def overlaps_itself(tensor: Tensor) -> bool:
    if not _has_memory(tensor) or tensor.is_contiguous():
        return False
    return overlap.overlaps_itself(footprint(tensor))


def overlaps(written: Tensor, other: Tensor) -> bool:
    """Whether writing to `written` changes `other`. Both must be on the same device."""
    if not (_has_memory(written) and _has_memory(other)):
        return False
    start = written.data_ptr()  # A copy-on-write tensor gets memory of its own here.
    distance = address(other) - start
    if not -_bytes_left(other) < distance < _bytes_left(written):
        return False
    return overlap.overlap(footprint(written), footprint(other), distance)


def mark_written(tensor: Tensor) -> None:
    """Increments the tensor's version counter, as any in-place op does.

    Autograd then refuses a value that it saved before the write. A launch must call this before it
    writes, because this raises for an inference tensor outside inference mode.
    """
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise CallerError from RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. "
            "Write to a clone of it, or do so under torch.inference_mode()."
        )
    compat.increment_version((tensor,))


def _bytes_left(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else footprint(tensor).span()


def _has_memory(tensor: Tensor) -> bool:
    """A tensor that is being traced or transformed has no address to compare."""
    if torch.compiler.is_compiling() or tensor.is_meta or not compat.has_storage(tensor):
        return False
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return not (compat.is_transformed(tensor) or tensor.is_nested)
