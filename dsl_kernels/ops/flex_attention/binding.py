"""FlexAttention on the torch side: traces the user's functions, describes the call, launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Buffer,
    CallerError,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Op,
    Spec,
    address,
    launcher,
    register,
)
from dsl_kernels.ops.attention import launches, shapes
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.ops.flex_attention import backward, blocks
from dsl_kernels.ops.flex_attention.backward import Scores
from dsl_kernels.ops.flex_attention.blocks import Blocks
from dsl_kernels.ops.flex_attention.mods import Mods
from dsl_kernels.policy import flex_attention as policy
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat, imports

_CAST = {torch.float32, *shapes.HALF}
_BACKEND_IS_CHOSEN = Decline("kernel_options has chosen among stock's backends")


class _Request(NamedTuple):
    lse: bool
    max_scores: bool


FOR_BACKWARD = _Request(lse=True, max_scores=True)
"""As `return_aux`, this asks for the output, the LSE and the statistics that a backward takes."""


def signature(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Mapping[str, Any] | None,
    return_aux: Any,
    mods: Mods,
) -> Hashable:
    wanted = shapes.wanted_gradients(query, key, value, None)
    return (
        *(summary(query), summary(key), summary(value), enable_gqa),
        *(address(query) % 16, address(key) % 16, address(value) % 16),
        scale is None or (shapes.is_served_scale(scale),),
        *(bool(return_lse), return_aux and (return_aux.lse, return_aux.max_scores)),
        *(torch.is_grad_enabled(), shapes.autocast_dtype()),
        problem_with_options(return_lse, kernel_options, return_aux),
        mods.trace(query, key, score_mod, block_mask).summary(query, wanted),
        None if block_mask is None else blocks.summary(block_mask),
    )


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    return_aux: Any = None,
    mods: Mods | None = None,
) -> FlexCall | Decline:
    if mods is None:  # `explain` passes the arguments as the user wrote them.
        mods, (query, key, value) = Mods(raises=True), autocast(query, key, value)
    mods.trace(query, key, score_mod, block_mask)
    wanted = shapes.wanted_gradients(query, key, value, None)
    problem = (
        problem_with_options(return_lse, kernel_options, return_aux)
        or mods.problem(query, wanted)
        or shapes.awaited_cast([query, key, value])
    )
    sizes = problem or shapes.sizes_of([query, *batched(query, key, value)], scale, enable_gqa)
    if isinstance(sizes, Decline):
        return sizes
    if block_mask is not None and (reason := blocks.problem_with(block_mask, query, key.shape[2])):
        return Decline(reason)
    if mods.error:
        # A training call falls back to PyTorch instead of raising, and `stats()` gives the reason.
        if mods.raises and not (wanted or mods.learned):
            raise CallerError from mods.error
        return Decline(mods.error.reason_in_one_line)
    score, mask = mods.expressions
    return FlexCall(
        **sizes,
        score_mod=score,
        mask_mod=mask,
        odd_blocks=blocks.is_odd(block_mask),
        gradients=wanted,
        learned=mods.learned,
    )


def _record(
    spec: Spec,
    call: FlexCall,
    device: torch.device,
    operands: Any,
    scale: float | None,
    lists: Any,
    captured: Any,
    wants: tuple[bool, bool],
    scores: Scores | None,
    learned: Any,
) -> LaunchRecord:
    """`captured` has the arguments of both functions, and `wants` is for the LSE and statistics.

    `scores` and `learned` are given only in training.
    """
    query, _, value = operands
    shape, rows = shapes.result_shape(query, value), (call.batch, call.heads, call.q_len)
    strides = shapes.strides_like(query.real, shape)
    out = Buffer(shape, strides if strides[-1] == 1 else dense_strides(shape), query.dtype)
    lse = Buffer.dense(rows, torch.float32) if wants[0] else None
    statistics = Buffer.dense((*rows, 2), torch.float32) if wants[1] or scores else None
    mask = blocks.masking(lists, captured[1], call.q_len, call.kv_len)
    fields = {"captured": captured[0], "lse": lse, "statistics": statistics}
    arguments, out, _ = launches.forward(spec, call, device, operands, out, scale, mask, **fields)
    inputs, grad_lse = (*operands, out, Gradient(out)), lse and Gradient(lse)
    later = inputs, statistics, grad_lse, scores, call.gradients, call.learned
    gradients = Gradients(of=(*operands, *learned), arguments=later) if scores else None
    return LaunchRecord(arguments=arguments, results=[out, lse, statistics], gradients=gradients)


def bind(kernel: Callable[..., Any], spec: Spec, call: FlexCall, device: torch.device) -> Any:
    """The user's functions and `BlockMask` are objects, which this turns into the record's data."""
    run = launcher(_record, kernel, spec, call, device, backward=backward.run)
    is_trained = policy.backward_call(call) is not None

    def launch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any,
        block_mask: Any,
        scale: float | None,
        enable_gqa: bool,
        return_lse: bool,
        kernel_options: Mapping[str, Any] | None,
        return_aux: Any,
        mods: Mods,
    ) -> Any:
        wants_maxima = bool(return_aux and return_aux.max_scores)
        scale = None if scale is None else float(scale)
        out, lse, statistics = run(
            (query, *batched(query, key, value)),
            scale,
            block_mask and Blocks.of(block_mask),
            [each.arguments() if each else launches.NOTHING for each in (mods.score, mods.mask)],
            (bool(return_lse or (return_aux and return_aux.lse)), wants_maxima),
            Scores.of(mods.score, mods.mask, block_mask, scale) if is_trained else None,
            [*mods.score.learned().values()] if call.learned and mods.score else (),
        )
        if return_aux is FOR_BACKWARD:
            return out, lse, statistics
        if return_aux is None:
            return (out, lse) if return_lse else out
        from torch.nn.attention.flex_attention import AuxOutput  # The caller has imported it.

        maxima = statistics[..., 0].clone() if wants_maxima else None
        return out, AuxOutput(lse, maxima)

    return launch


def autocast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts q, k and v as PyTorch's `flex_attention` does under autocast."""
    dtype = shapes.autocast_dtype()
    if dtype and query.is_cuda and {query.dtype, key.dtype, value.dtype} <= _CAST:
        return query.to(dtype), key.to(dtype), value.to(dtype)
    return query, key, value


def batched(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Expands keys and values with a batch of 1, as in a paged cache, to the query's batch."""
    if query.dim() == key.dim() == value.dim() == 4 and query.shape[0] > key.shape[0] == 1:
        shape = query.shape[0], -1, -1, -1
        return key.expand(shape), value.expand(shape) if value.shape[0] == 1 else value
    return key, value


def problem_with_options(
    return_lse: bool, kernel_options: Mapping[str, Any] | None, return_aux: Any
) -> Decline | None:
    """Returns why the options rule out our kernels, if they do.

    Kernel options other than BACKEND are ignored: they tune stock's kernels, or make promises that
    ours do not need.
    """
    if return_lse and return_aux is not None:
        return Decline("return_lse and return_aux are both given")
    if kernel_options and kernel_options.get("BACKEND", "AUTO") != "AUTO":
        return _BACKEND_IS_CHOSEN
    return None


def stock(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    # These import PyTorch's FlexAttention, which can take seconds.
    from dsl_kernels.ops.flex_attention.formula import Formula
    from dsl_kernels.ops.flex_attention.stock import flex_attention

    *given, return_aux, _ = options
    if return_aux is not FOR_BACKWARD:
        return flex_attention(query, key, value, *given, return_aux=return_aux)
    score_mod, block_mask, scale = given[:3]
    scores = Scores.traced(score_mod, block_mask, scale, query.device)
    out, statistics = Formula(query, key, value, *scores).forward()
    return out, statistics.sum(-1), statistics


def _override(module: ModuleType) -> None:
    from dsl_kernels.ops.flex_attention import override

    override.install(module)


OP = register(
    Op(
        name="flex_attention",
        call=FlexCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.flex_attention.trials:TRIALS",
        grid=policy.grid,
        common=lambda spec: False,
        builder="dsl_kernels.ops.flex_attention.kernels.build:build",
        signature=signature,
        describe=describe,
        bind=bind,
        stock=stock,
        backward=Backward(op=backward.OP, call=policy.backward_call),
        on_routing=lambda: imports.when_imported("torch.nn.attention.flex_attention", _override),
        compiled="dsl_kernels.ops.flex_attention.compiled.higher_order:COMPILED",
        benchmarks="dsl_kernels.ops.flex_attention.benchmarks:cases",
        needs=(compat.FUNCTION_MODES,),
    )
)
