"""What the tests of sort, the order statistics, cumsum and scatter share."""

from contextlib import contextmanager

import topk_cases
import torch

from dsl_kernels import cutedsl

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int32, torch.int64]


def _any_integers(x):
    limits = torch.iinfo(x.dtype)
    drawn = torch.randint_like(x, limits.min, limits.max)
    drawn[..., ::7], drawn[..., 3::11] = limits.max, limits.min
    return drawn


INTEGER_KINDS = {
    "any": _any_integers,
    "expert-ids": lambda x: torch.randint_like(x, 128),
    "around-zero": lambda x: torch.randint_like(x, -300, 300),
    "one-high-digit": lambda x: torch.randint_like(x, 100) << (8 * x.element_size() - 8),
    "equal": lambda x: torch.full_like(x, -5),
}
KINDS = [
    *((kind, dtype) for dtype in FLOATS for kind in topk_cases.KINDS),
    *((kind, dtype) for dtype in INTEGERS for kind in INTEGER_KINDS),
]


def make(shape, dtype=torch.float32, kind=None):
    if dtype.is_floating_point:
        return topk_cases.make(kind or "normal", shape, dtype, "cuda")
    return INTEGER_KINDS[kind or "any"](torch.empty(shape, dtype=dtype, device="cuda"))


# Each gives a view of a tensor with five dimensions.
VIEWS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(3, 0, 4, 2, 1),
    "sliced": lambda x: x[1:, :, ::2, :, 1:],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.is_floating_point():
        actual, expected = topk_cases.bits(actual), topk_cases.bits(expected)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def _counts(op):
    routes = cutedsl.stats()["calls"].get(op, {})
    return sum(routes.values()) - routes.get("stock", 0), routes.get("stock", 0)


@contextmanager
def served(op, calls=1):
    """Our kernel must serve so many calls of the op in this block, and stock none."""
    ours, stock = _counts(op)
    with cutedsl.enabled(ops=[op], strict=True):
        yield
    assert _counts(op) == (ours + calls, stock)


@contextmanager
def declined(op):
    ours, stock = _counts(op)
    with cutedsl.enabled(ops=[op], strict=True):
        yield
    assert _counts(op) == (ours, stock + 1)


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
