import math

from cutlass import BFloat16, Float32, cute

THREADS = 256


def erf(x):
    return cute.math.erf(x)


def erf_backward(x, grad):
    return grad * cute.math.exp(-x * x) * (2 / math.sqrt(math.pi))


def build(spec):
    formula, input_count = (erf, 1) if spec.op == "erf" else (erf_backward, 2)
    dtype = {"float32": Float32, "bfloat16": BFloat16}[spec.dtype]

    @cute.kernel
    def elementwise(out: cute.Tensor, inputs: tuple):
        row = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        if row < out.shape[0]:
            vectors = [each[row, None].load().to(Float32) for each in inputs]
            out[row, None].store(formula(*vectors).to(dtype))

    @cute.jit
    def launch(out: cute.Tensor, inputs: tuple, stream):
        grid = cute.ceil_div(out.shape[0], THREADS), 1, 1
        elementwise(out, inputs).launch(grid=grid, block=(THREADS, 1, 1), stream=stream)

    # Each thread takes one row of 16 aligned bytes, which it moves with one 128-bit instruction.
    shape = cute.sym_int(), dict(spec.rung)["width"]
    out, *inputs = (
        cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=(1, 0), assumed_align=16)
        for _ in range(1 + input_count)
    )
    return launch, (out, tuple(inputs), cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True))
