"""`dsl_kernels.copy_into`, and the custom op that stands for it under tracing."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import custom_op, direct
from dsl_kernels.ops.copy_into import formula
from dsl_kernels.ops.copy_into.binding import OP

_custom_op = custom_op(OP, "copy_into(Tensor(a0!) dst, Tensor src) -> ()", fake=formula.check)


def _traced(dst: Tensor, src: Tensor) -> Tensor:
    formula.check(dst, src)
    # A custom op that mutates has no derivative, and cannot write through a lazy conjugate.
    needs_gradient = torch.is_grad_enabled() and (dst.requires_grad or src.requires_grad)
    if needs_gradient or _is_lazy(dst) or _is_lazy(src):
        return formula.copy_into(dst, src)
    _custom_op(dst, src)
    return dst


def _is_lazy(tensor: Tensor) -> bool:
    return not torch.compiler.is_dynamo_compiling() and (tensor.is_conj() or tensor.is_neg())


_entry = direct(OP, traced=_traced)


def copy_into(dst: Tensor, src: Tensor) -> Tensor:
    """Copies `src` into `dst`, whatever the strides of each, and returns `dst`.

    Raises `ValueError`, with `dst` untouched, if they differ in shape, dtype or device, or if `dst`
    overlaps `src` or itself. Where no kernel applies, the copy is `dst.copy_(src)`.
    """
    return _entry(dst, src)
