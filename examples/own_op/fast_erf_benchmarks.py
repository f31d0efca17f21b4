import functools

import torch

from dsl_kernels.bench import Case


def inputs(n, dtype):
    return tuple(torch.randn(n, dtype=dtype, device="cuda") for _ in range(2))


def both_passes(x, grad):
    x = x.detach().requires_grad_()  # A leaf from another stream could not be in a CUDA graph.
    y = torch.erf(x)
    return y, *torch.autograd.grad(y, x, grad)


def check(results, x, grad):
    exact = both_passes(x.double(), grad.double())
    pairs, tolerance = zip(results, exact, strict=True), 16 * torch.finfo(x.dtype).eps
    return all(torch.allclose(ours.double(), each, 0, tolerance) for ours, each in pairs)


def cases(n=2**26):
    for name in "float32", "bfloat16":
        dtype = getattr(torch, name)
        yield Case(
            name=f"both-passes-{name}",
            dtype=name,
            shape=str(n),
            inputs=functools.partial(inputs, n, dtype),
            run=both_passes,
            check=check,
            bytes=5 * n * dtype.itemsize,
        )
