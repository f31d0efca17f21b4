"""What the backward functions accept, and the same gradients in stock PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels.runtime.records import writing

Pair = tuple[Tensor | None, Tensor | None]
"""A gradient or a buffer for `a`, and one for `b`."""

Wanted = tuple[bool, bool]
BOTH: Wanted = (True, True)


def gradients(
    name: str, grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
) -> Pair:
    """Computes the wanted gradients with stock ops.

    A gradient that has no buffer in `out` keeps `grad`'s shape. An autograd node may return that
    shape, because autograd then reduces it to the input's.
    """
    check(name, grad, a, b, out)
    check_buffers_apart(name, out)
    grad = grad.to(result_dtype(a, b))
    full_a = share_of_a(name, grad, a, b) if wanted[0] else None
    full_b = share_of_b(name, grad, a, b) if wanted[1] else None
    out_a, out_b = out or (None, None)
    return fill(out_a, full_a), fill(out_b, full_b)


def share_of_a(name: str, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _share(grad, a == b, loses=a < b if name == "maximum_backward" else a > b)


def share_of_b(name: str, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _share(grad, a == b, loses=a > b if name == "maximum_backward" else a < b)


def fit(gradient: Tensor, input: Tensor) -> Tensor:
    """Gives a gradient its input's shape, then its dtype and device, as autograd does."""
    if gradient.shape != input.shape:
        gradient = gradient.sum_to_size(input.shape)
    is_alike = gradient.dtype == input.dtype and gradient.device == input.device
    return gradient if is_alike else gradient.to(input)


def fill(buffer: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if buffer is None or gradient is None or gradient is buffer:
        return gradient
    return buffer.copy_(fit(gradient, buffer))


def result_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """`torch.result_type` for floating-point tensors, in a form that `torch.compile` can trace."""
    if (a.ndim == 0) != (b.ndim == 0):
        return (a if a.ndim else b).dtype
    return torch.promote_types(a.dtype, b.dtype)


def check(name: str, grad: Tensor, a: Tensor, b: Tensor, out: Pair | None = None) -> None:
    """Validates the arguments, apart from the checks that need the tensors' addresses."""
    for label, tensor in (("grad", grad), ("a", a), ("b", b)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: {label} must be a tensor, not {type(tensor).__name__}")
        if not tensor.is_floating_point():
            raise ValueError(f"{name}: {label} must be floating point, not {tensor.dtype}")
    if broadcast_shape(a, b) != grad.shape:
        raise ValueError(
            f"{name}: a and b must broadcast to the shape of grad, {tuple(grad.shape)}, "
            f"but have shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if out is None:
        return
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"{name}: out must be a pair, (grad_a, grad_b)")
    for label, buffer, input in (("a", out[0], a), ("b", out[1], b)):
        if buffer is not None:
            _check_buffer(f"{name}: the buffer for {label}'s gradient", buffer, input)


def check_buffers_apart(name: str, out: Pair | None) -> None:
    if out and out[0] is not None and out[1] is not None and writing.overlaps(out[0], out[1]):
        raise ValueError(f"{name}: the two buffers in out overlap in memory")


def broadcast_shape(a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    rank = max(a.ndim, b.ndim)
    first, second = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (a, b))
    pairs = list(zip(first, second, strict=True))
    if any(one != other and one != 1 and other != 1 for one, other in pairs):
        return None
    return tuple(other if one == 1 else one for one, other in pairs)


def _share(grad: Tensor, ties: Tensor, loses: Tensor) -> Tensor:
    """Uses the same ops as autograd's own formula, so the result can be differentiated again."""
    return torch.where(ties, grad / 2, grad).masked_fill_(loses, 0)


def _check_buffer(subject: str, buffer: Tensor, input: Tensor) -> None:
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{subject} must be a tensor or None, not {type(buffer).__name__}")
    for label, has, needs in (
        ("shape", tuple(buffer.shape), tuple(input.shape)),
        ("dtype", buffer.dtype, input.dtype),
        ("device", buffer.device, input.device),
    ):
        if has != needs:
            raise ValueError(f"{subject} must have {label} {needs}, not {has}")
    if writing.overlaps_itself(buffer):
        raise ValueError(f"{subject} has elements that overlap in memory")
