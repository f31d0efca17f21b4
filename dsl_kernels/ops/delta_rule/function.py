"""The direct functions, which take the arguments that FLA's and `mamba_ssm`'s do."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.delta_rule import formula, mamba, traced
from dsl_kernels.ops.delta_rule.binding import OP, shape_problem
from dsl_kernels.ops.delta_rule.formula import Arguments

_run = direct(OP, traced=traced.gated_delta_rule)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """For each token: `S = exp(g) S`, `S += beta k (v - S.T k).T`, and `o = scale S.T q`.

    Returns o, and the final state or None. As in FLA, options that it does not know are ignored.
    """
    if options.get("head_first") or options.get("cp_context") is not None:
        raise ValueError("head_first and cp_context are not supported")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid() * (2 if allow_neg_eigval else 1)
    if options.get("use_gate_in_kernel"):
        if options.get("A_log") is None:
            raise ValueError("use_gate_in_kernel needs A_log")
        g = formula.log_decay(g, options["A_log"], options.get("dt_bias"))

    scale = float(k.shape[-1] ** -0.5 if scale is None else scale)
    flags = bool(output_final_state), bool(use_qk_l2norm_in_kernel)
    is_transposed = bool(state_v_first or options.get("transpose_state_layout"))
    return _checked(q, k, v, g, beta, scale, initial_state, *flags, cu_seqlens, True, is_transposed)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each token: `S = exp(A dt) S + dt x B.T`, and `y = S C + D x`.

    The arguments are those of `mamba_ssm`'s `mamba_chunk_scan_combined`. It ignores `chunk_size`.
    """
    if x.ndim != 4 or dt.shape != x.shape[:3]:
        raise ValueError("x must be [batch, length, heads, size], and dt [batch, length, heads]")
    if B.ndim != 4 or B.shape != C.shape or B.shape[:2] != x.shape[:2]:
        raise ValueError("B and C must both be [batch, length, groups, state size]")
    if any(each is not None and each.shape != x.shape[2:3] for each in (A, D, dt_bias)):
        raise ValueError("A, D and dt_bias must have one number for each head")
    if seq_idx is not None and seq_idx.shape != x.shape[:2]:
        raise ValueError("seq_idx must be [batch, length]")
    dt = mamba.time_steps(dt, dt_bias, dt_softplus, dt_limit)
    scan = mamba.as_delta_rule(x, dt, A, B, C, initial_states, seq_idx, return_final_states)
    out, state = _checked(*scan)
    out = mamba.with_skip(out, x, D, x.dtype)
    return out if state is None else (out, state)


def _checked(*args: Any) -> tuple[Tensor, Tensor | None]:
    if problem := shape_problem(Arguments(*args)):
        raise ValueError(problem)
    out, state = _run(*args)
    return out, state
