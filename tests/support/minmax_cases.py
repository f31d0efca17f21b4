"""Inputs for the backward of minimum and maximum, and autograd's own answer."""

import torch
from layouts import bits, whole

from dsl_kernels import cutedsl

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
EXTREMA = ["minimum", "maximum"]
EDGES = [0.0, -0.0, 1.0, -1.0, 2.5, torch.inf, -torch.inf, torch.nan]


def edgy(view):
    """Fills a view's storage with so few values that ties and NaNs are everywhere."""
    storage = whole(view)
    edges = torch.tensor(EDGES, dtype=view.dtype, device=view.device)
    storage.copy_(edges[torch.randint_like(bits(storage), len(EDGES), dtype=torch.int64)])
    return view


def operands(shape, device, dtype=torch.float32):
    """A gradient, and two inputs."""
    grad, a, b = (torch.randn(shape, dtype=dtype, device=device) for _ in range(3))
    return grad, edgy(a), edgy(b)


def through_autograd(function, grad, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def stock_gradients(extremum, grad, a, b):
    with cutedsl.disabled():
        return through_autograd(getattr(torch, extremum), grad, a, b)
