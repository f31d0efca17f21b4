"""Evaluates score_mods and mask_mods at every position of a small grid, and PyTorch's answer."""

import math

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction
from dsl_kernels.ops.flex_attention.trace import Setting, trace_mask_mod, trace_score_mod
from dsl_kernels.policy.expression.text import parse

GRID = B, H, Q, KV = 2, 3, 7, 9
POINTS = math.prod(GRID)


def is_mask(mod):
    return mod.__code__.co_argcount - len(mod.__defaults__ or ()) == 4


def trace(mod, device="cpu"):
    setting = Setting(bits=tuple(size.bit_length() for size in GRID))
    return (trace_mask_mod if is_mask(mod) else trace_score_mod)(mod, torch.device(device), setting)


def scores(device="cpu"):
    return (torch.randn(GRID, generator=torch.Generator().manual_seed(0)) * 3).to(device)


def expected(mod):
    """Calls the function once for each point with 0-dim tensors, which is what it means."""
    indices = [torch.arange(n) for n in GRID]
    points = zip(scores().flatten(), torch.cartesian_prod(*indices), strict=True)
    lead = 1 if is_mask(mod) else 0
    values = [float(mod(*[x.clone() for x in (score, *at)][lead:])) for score, at in points]
    return torch.tensor(values, dtype=torch.float32).view(GRID)


def _evaluate(functions, arguments, source, target, point):
    def at(address, offset):
        pointer = cute.make_ptr(Float32, address + Int64(offset) * 4)
        return cute.make_tensor(pointer, cute.make_layout(1))

    indices = point // (H * Q * KV), point // (Q * KV) % H, point // KV % Q, point % KV
    score = at(source, point)[0]
    for row, ((function, mask), own) in enumerate(zip(functions, arguments, strict=True)):
        value = function(own, *indices) if mask else function(own, score, *indices)
        at(target, row * POINTS + point)[0] = Float32(value)


def compile_probe(traces, on_gpu=False):
    """One compile for all the expressions. Returns a function of traces that have the same ones."""
    functions = [
        (DeviceFunction(x.expression, portable=not on_gpu), parse(x.expression).is_mask)
        for x in traces
    ]

    @cute.jit
    def on_host(arguments, source: Int64, target: Int64):
        for point in cutlass.range(POINTS, unroll=1):
            _evaluate(functions, arguments, source, target, point)

    @cute.kernel
    def kernel(arguments, source: Int64, target: Int64):
        _evaluate(functions, arguments, source, target, Int32(cute.arch.block_idx()[0]))

    @cute.jit
    def on_device(arguments, source: Int64, target: Int64):
        kernel(arguments, source, target).launch(grid=(POINTS, 1, 1), block=(1, 1, 1))

    arch = "sm_90a"
    if on_gpu and torch.cuda.is_available():
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    compiled = cute.compile(
        on_device if on_gpu else on_host,
        tuple(function.fake_arguments() for function, _ in functions),
        Int64(0),
        Int64(0),
        options=f"--enable-tvm-ffi --gpu-arch {arch}",
    )

    def run(traces):
        assert [x.expression for x in traces] == [function.text for function, _ in functions]
        source = scores("cuda" if on_gpu else "cpu")
        target = source.new_empty(len(traces), *GRID)
        compiled(tuple(x.arguments() for x in traces), source.data_ptr(), target.data_ptr())
        return target.cpu()

    return run


def evaluate(mods, device="cpu"):
    traces = [trace(mod, device) for mod in mods]
    return compile_probe(traces, on_gpu=device == "cuda")(traces)
