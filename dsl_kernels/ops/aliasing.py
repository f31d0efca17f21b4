"""Overlap checks and version counting, for kernels that write into a caller's tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import CallerError, address
from dsl_kernels.policy import overlap
from dsl_kernels.policy.overlap import Footprint
from dsl_kernels.runtime import compat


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
