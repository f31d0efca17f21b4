"""The direct function, which takes the arguments of FLA's `chunk_gated_delta_rule`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from dsl_kernels import direct
from dsl_kernels.ops.delta_rule.binding import OP, shape_problem
from dsl_kernels.ops.delta_rule.formula import Arguments

_run = direct(OP)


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
        g = _log_decay(g, options.get("A_log"), options.get("dt_bias"))
    is_transposed = state_v_first or options.get("transpose_state_layout")
    if is_transposed and initial_state is not None:
        initial_state = initial_state.mT

    scale = float(k.shape[-1] ** -0.5 if scale is None else scale)
    flags = bool(output_final_state), bool(use_qk_l2norm_in_kernel)
    given = Arguments(q, k, v, g, beta, scale, initial_state, *flags, cu_seqlens)
    if problem := shape_problem(given):
        raise ValueError(problem)
    out, state = _run(*given)
    return out, state.mT.contiguous() if is_transposed and state is not None else state


def _log_decay(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    if a_log is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    return -a_log.float().exp() * softplus(g.float() if dt_bias is None else g.float() + dt_bias)
