"""A block's shared memory, as a `cute.struct` whose fields are sized when the kernel is built."""

from typing import Any

from cutlass import cute


def array_field(dtype: Any, count: int, alignment: int = 16) -> Any:
    return cute.struct.Align[cute.struct.MemRange[dtype, count], alignment]


def shared_struct(**fields: Any) -> Any:
    """Launch with its `size_in_bytes()`, and give it to `SmemAllocator().allocate`."""
    return cute.struct(type("Shared", (), {"__annotations__": fields}))
