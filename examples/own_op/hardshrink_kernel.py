from cutlass import Float32, cute


@cute.kernel
def hardshrink(x: cute.Tensor, y: cute.Tensor, lambd: Float32):
    i = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]
    if i < x.shape[0]:
        value = x[i]
        if (value >= -lambd) & (value <= lambd):
            value = Float32(0)
        y[i] = value


def build(spec):
    threads = dict(spec.rung)["threads"]

    @cute.jit
    def launch(x: cute.Tensor, y: cute.Tensor, lambd: Float32, stream):
        blocks = cute.ceil_div(x.shape[0], threads)
        hardshrink(x, y, lambd).launch(grid=(blocks, 1, 1), block=(threads, 1, 1), stream=stream)

    n = cute.sym_int()
    x, y = (cute.runtime.make_fake_compact_tensor(Float32, (n,), assumed_align=4) for _ in "xy")
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return launch, (x, y, Float32(0), stream)
