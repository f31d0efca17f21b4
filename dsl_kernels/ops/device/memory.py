"""Loads, stores and counters on raw pointers."""

import cutlass
from cutlass import Int32, Int64, cute


def global_pointer(dtype: type[cutlass.Numeric], address: Int64) -> cute.Pointer:
    return cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=dtype.width // 8)


def shared_pointer(dtype: type[cutlass.Numeric], offset: Int32 | int = 0) -> cute.Pointer:
    """A pointer `offset` bytes into dynamic shared memory. The offset must be a multiple of 16."""
    address = Int32(cute.arch.get_dyn_smem(Int32, alignment=16).toint()) + offset
    return cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=16)


def generic_pointer(pointer: cute.Pointer) -> Int64:
    """Converts a shared-memory pointer to a generic address, usable in place of a global one."""
    return cute.arch.inline_ptx(
        "cvta.shared.u64 {$w0}, {$r0};",
        write_only_types=[Int64],
        read_only_args=[Int64(pointer.toint())],
    )


def as_array(pointer: cute.Pointer) -> cute.Tensor:
    """Lets `pointer[i]` be read and written."""
    return cute.make_tensor(pointer, cute.make_layout(1, stride=1))


def load_vector(pointer: cute.Pointer, count: int) -> list[cutlass.Numeric]:
    """Loads `count` values in one access. The pointer must be aligned to their total size."""
    loaded = _vector_at(pointer, count).load()
    return [pointer.dtype(loaded[i]) for i in range(count)]


def store_vector(pointer: cute.Pointer, values: list[cutlass.Numeric]) -> None:
    """The counterpart of `load_vector`."""
    registers = cute.make_rmem_tensor(len(values), pointer.dtype)
    for i, value in enumerate(values):
        registers[i] = value
    _vector_at(pointer, len(values)).store(registers.load())


def prefetch(pointer: cute.Pointer) -> None:
    """Prefetches a cache line into L2. The DSL's own prefetch does not compile for sm_8x."""
    cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[pointer])


def discard(pointer: cute.Pointer) -> None:
    """Lets L2 drop an aligned line of 128 bytes, whose content is then undefined."""
    cute.arch.inline_ptx("discard.global.L2 [{$r0}], 128;", read_only_args=[pointer])


def count_up(counter: cute.Pointer, by: Int32 | int = 1) -> Int32:
    """Atomically adds to a counter in shared memory, and returns its previous value."""
    return cute.arch.atomic_add(counter, Int32(by), sem="relaxed", scope="cta")


def add_to_global(pointer: cute.Pointer, value: cutlass.Float32 | Int32 | Int64) -> None:
    """An atomic add (PTX `red`) that returns nothing, so the thread does not wait for it."""
    kind = "u64" if value.width == 64 else "u32" if isinstance(value, Int32) else "f32"
    cute.arch.inline_ptx(
        f"red.relaxed.gpu.global.add.{kind} [{{$r0}}], {{$r1}};", read_only_args=[pointer, value]
    )


def _vector_at(pointer: cute.Pointer, count: int) -> cute.Tensor:
    size = count * pointer.dtype.width // 8
    aligned = cute.make_ptr(pointer.dtype, pointer.toint(), pointer.memspace, assumed_align=size)
    return cute.make_tensor(aligned, cute.make_layout(count))
