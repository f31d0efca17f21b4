"""The numbers that a kernel takes in place of a tensor and a stream."""

from __future__ import annotations

from torch import Tensor

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compat import is_copy_on_write


def address(tensor: Tensor) -> int:
    """`data_ptr()` for a tensor that is only read. A copy-on-write tensor stays one."""
    if is_copy_on_write(tensor):
        return compat.storage_address(tensor) + tensor.storage_offset() * tensor.element_size()
    return tensor.data_ptr()


def stream(device_index: int) -> int:
    """The handle of a device's current CUDA stream."""
    return compat.current_stream(device_index)
