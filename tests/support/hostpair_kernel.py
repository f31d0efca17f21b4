"""The two kernels of `hostpair` and of `hostbound`."""

import cutlass
from cutlass import Float32, Int32, Int64, cute


def build(spec):
    is_forward = not spec.op.endswith("backward")

    @cute.jit
    def clip(passed: Int64, source: Int64, target: Int64, n: Int32):
        """Where 0 < x < 6 the forward passes x on, and the backward passes the gradient on."""
        values = cute.make_tensor(cute.make_ptr(Float32, passed), cute.make_layout(n))
        x = cute.make_tensor(cute.make_ptr(Float32, source), cute.make_layout(n))
        y = cute.make_tensor(cute.make_ptr(Float32, target), cute.make_layout(n))
        for i in range(n):
            value = values[i]
            if x[i] <= 0:
                value = Float32(0)
            if x[i] >= 6:
                value = Float32(6 if cutlass.const_expr(is_forward) else 0)
            y[i] = value

    return clip, (Int64(0), Int64(0), Int64(0), Int32(0))
