import functools

import torch

from dsl_kernels.bench import Case


def inputs(n, dtype):
    x, grad = (torch.randn(n, dtype=dtype, device="cuda") for _ in range(2))
    return x.requires_grad_(), grad


def both_passes(x, grad):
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
