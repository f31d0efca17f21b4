"""`dsl_kernels.experts`."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.experts import traced
from dsl_kernels.ops.experts.binding import OP, problem_of
from dsl_kernels.ops.experts.formula import Arguments

_run = direct(OP, traced=traced.experts)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    gate: str = "halves",
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """For each token, the sum over the experts in its row of `ids` of `weight * down(act(up(x)))`.

    An id that is out of range adds nothing. Under autocast, x and the parameters take its dtype.
    """
    form = activation, gate, float(alpha), float(limit)
    given = Arguments(x, ids, weights, up, down, up_bias, down_bias, *form)
    if problem := problem_of(given):
        raise ValueError(problem)
    if not torch.is_autocast_enabled(kind := x.device.type) or x.dtype == torch.float64:
        return _run(*given, False)[0]
    dtype, tensors = torch.get_autocast_dtype(kind), (x, up, down, up_bias, down_bias)
    narrow, *parameters = (each if each is None else each.to(dtype) for each in tensors)
    return _run(narrow, ids, weights, *parameters, *form, False)[0]
