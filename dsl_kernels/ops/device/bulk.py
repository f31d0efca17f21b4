"""Asynchronous bulk copies by the TMA unit. A single thread issues each copy."""

from cutlass import Int32, cute


def load(into: cute.Pointer, source: cute.Pointer, size: int, barrier: cute.Pointer) -> None:
    """Copies from global to shared memory. The mbarrier counts the bytes as they arrive."""
    cute.arch.inline_ptx(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];",
        read_only_args=[Int32(into.toint()), source, Int32(barrier.toint())],
    )


def store(into: cute.Pointer, source: cute.Pointer, size: int) -> None:
    """Copies from shared to global memory, in the next bulk group that the thread commits."""
    _to_global("cp.async.bulk.global.shared::cta.bulk_group", into, source, size)


def add(into: cute.Pointer, source: cute.Pointer, size: int) -> None:
    """Like `store`, but adds float32 values atomically."""
    _to_global("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32", into, source, size)


def _to_global(instruction: str, into: cute.Pointer, source: cute.Pointer, size: int) -> None:
    cute.arch.inline_ptx(
        f"{instruction} [{{$r0}}], [{{$r1}}], {size};",
        read_only_args=[into, Int32(source.toint())],
    )
