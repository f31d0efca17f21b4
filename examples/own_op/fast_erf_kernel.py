import math

from cutlass import BFloat16, Float32, Int32, Int64, cute

THREADS = 256


def erf(x):
    return cute.math.erf(x)


def erf_backward(x, grad):
    return grad * cute.math.exp(-x * x) * (2 / math.sqrt(math.pi))


def build(spec):
    formula, input_count = (erf, 1) if spec.op == "erf" else (erf_backward, 2)
    dtype = {"float32": Float32, "bfloat16": BFloat16}[spec.dtype]
    width = dict(spec.rung)["width"]

    def rows_at(address, count):
        """Each thread takes a row of 16 aligned bytes, and moves it with one instruction."""
        start = cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=16)
        return cute.make_tensor(start, cute.make_layout((count, width), stride=(width, 1)))

    @cute.kernel
    def elementwise(out: cute.Tensor, inputs: tuple):
        row = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        if row < out.shape[0]:
            vectors = [each[row, None].load().to(Float32) for each in inputs]
            out[row, None].store(formula(*vectors).to(dtype))

    @cute.jit
    def launch(out: Int64, inputs: tuple, rows: Int32, stream):
        kernel = elementwise(rows_at(out, rows), tuple(rows_at(each, rows) for each in inputs))
        kernel.launch(grid=cute.ceil_div(rows, THREADS), block=THREADS, stream=stream)

    return launch, (Int64(0), (Int64(0),) * input_count, Int32(0), cute.runtime.make_fake_stream())
