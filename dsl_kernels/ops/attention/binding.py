"""`scaled_dot_product_attention` on the torch side: describes a call, and registers the op."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Decline, Op, address, register
from dsl_kernels.ops import outputs
from dsl_kernels.ops.attention import backward, shapes
from dsl_kernels.ops.attention.arguments import SCHEMA, Arguments
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.ops.attention.packaged import PACKAGED
from dsl_kernels.ops.attention.record import BYPASSES, launch_record
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.policy import attention as policy
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.runtime import compat


def signature(*args: Any, **kwargs: Any) -> Hashable:
    """The scale passes through to the kernel, so only its range is here."""
    query, key, value, mask, dropout_p, is_causal, scale, gqa, out, in_graph = Arguments(
        *args, **kwargs
    )
    return (
        *(summary(query), summary(key), summary(value), summary(mask)),
        *(address(query) % 16, address(key) % 16, address(value) % 16),
        out is not None and (summary(out), address(out) % 16),
        *(dropout_p, is_causal, scale is None or (shapes.is_served_scale(scale),), gqa),
        in_graph and in_graph.gives_statistics,
        *(torch.is_grad_enabled(), shapes.autocast_dtype(), is_backend_forced()),
        # These two change stock's choice of backend, and with it the result's strides.
        *(compat.is_deterministic(), *compat.sdp_priority_order()),
    )


def describe(*args: Any, **kwargs: Any) -> AttentionCall | Decline:
    given = Arguments(*args, **kwargs)
    query, key, value, mask = given[:4]
    call = shapes.awaited_cast([*given[:4], given.out]) or shapes.call_of(
        given.operands, *given[3:8], shapes.wanted_gradients(query, key, value, mask)
    )
    if isinstance(call, Decline):
        return call
    if is_backend_forced():
        return Decline("sdpa_kernel or a torch.backends switch has chosen among stock's backends")
    if given.out is not None:
        shape = shapes.result_shape(query, value)
        if tuple(given.out.shape) != shape or outputs.objection(
            query, shape, (given.out, query.dtype)
        ):
            return Decline("out= has the wrong shape or dtype, or elements that share memory")
    return shapes.with_layouts(call, key, mask)


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    """Stock's function, with `out=`."""
    given = Arguments(*args, **kwargs)
    if given.in_graph and given.in_graph.gives_statistics:
        return Formula(*given[:4], given.in_graph.seed, *given[4:7]).forward()
    result = compat.scaled_dot_product_attention(
        *given[:6], scale=given.scale, enable_gqa=given.enable_gqa
    )
    return deliver(result, given.out)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"out must be {tuple(result.shape)}, {result.dtype}, on {result.device}; "
            f"it is {tuple(out.shape)}, {out.dtype}, on {out.device}"
        )
    return out.copy_(result)


def _has_dropout(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> bool:
    """Whether an eager call has dropout.

    A call from a traced program does not count: it passes its own seed in the tenth argument.
    """
    return bool(args[4] if 4 < len(args) < 10 else dropout_p)


def is_backend_forced() -> bool:
    return not (
        compat.cudnn_sdp_enabled()
        and compat.flash_sdp_enabled()
        and compat.efficient_sdp_enabled()
        and compat.math_sdp_enabled()
    )


OP = register(
    Op(
        name="attention",
        call=AttentionCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.attention.trials:TRIALS",
        grid=policy.grid,
        common=policy.common,
        builder="dsl_kernels.ops.attention.kernels.forward.build:build",
        signature=signature,
        transparent=True,
        describe=describe,
        schema=SCHEMA,
        launch_record=launch_record,
        packaged=PACKAGED,
        stock=scaled_dot_product_attention,
        backward=Backward(op=backward.OP, call=policy.backward_call, is_random=_has_dropout),
        overrides=("aten::scaled_dot_product_attention",),
        bypasses=BYPASSES,
        compiled="dsl_kernels.ops.attention.compiled:COMPILED",
        dispatch_keys=("AutogradCUDA", "CUDA"),
        benchmarks="dsl_kernels.ops.attention.benchmarks:cases",
        needs=(compat.SDPA_BACKENDS,),
    )
)
