"""The CuTe code of `hostop`."""

import cutlass
from cutlass import cute


def shrink_for(dtype, width):
    element = {"float32": cutlass.Float32, "float64": cutlass.Float64}[dtype]

    @cute.jit
    def shrink(source: cutlass.Int64, target: cutlass.Int64, n: cutlass.Int32, threshold: element):
        x = cute.make_tensor(cute.make_ptr(element, source), cute.make_layout(n))
        y = cute.make_tensor(cute.make_ptr(element, target), cute.make_layout(n))
        # Stopping at the width makes a narrower rung's kernel give a wrong answer.
        for i in range(cutlass.min(n, width)):
            value = x[i]
            if (value >= -threshold) & (value <= threshold):
                value = element(0)
            y[i] = value

    return shrink, (cutlass.Int64(0), cutlass.Int64(0), cutlass.Int32(0), element(0))
