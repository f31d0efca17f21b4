"""From float32 values to the words that a kernel stores."""

from collections.abc import Sequence

from cutlass import BFloat16, Float32, Numeric, Uint32, cute


def from_float32(values: Sequence[Float32], dtype: type[Numeric]) -> list[Uint32]:
    """Rounds to nearest. One instruction makes each pair of 16-bit elements."""
    if dtype is Float32:
        return [Float32(value).bitcast(Uint32) for value in values]
    kind = "bf16x2" if dtype is BFloat16 else "f16x2"
    return [
        cute.arch.inline_ptx(
            f"cvt.rn.{kind}.f32 {{$w0}}, {{$r0}}, {{$r1}};",
            write_only_types=[Uint32],
            read_only_args=[Float32(high), Float32(low)],
        )
        for low, high in zip(values[::2], values[1::2], strict=True)
    ]
