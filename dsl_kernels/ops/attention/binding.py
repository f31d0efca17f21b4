"""`scaled_dot_product_attention` on the torch side: describes a call, and launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from dsl_kernels import Backward, CallerError, Decline, Op, Spec, register
from dsl_kernels.ops import aliasing, host
from dsl_kernels.ops.attention import backward, dropout, node, shapes
from dsl_kernels.ops.attention.dense_mask import DenseMask
from dsl_kernels.ops.attention.folding import Folding
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.ops.attention.launcher import Launcher
from dsl_kernels.ops.attention.packaged import PACKAGED
from dsl_kernels.ops.attention.record import launch_record
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.policy import attention as policy
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.runtime import compat


class InGraph(NamedTuple):
    """The extra argument that marks a call from a traced program.

    In such a call `out` is always a new tensor, and the program calls the backward op itself.
    """

    statistics: Tensor | None = None
    """A buffer to fill with the row statistics that the backward op reads."""
    seed: Tensor | None = None


def signature(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
    in_graph: InGraph | None = None,
) -> Hashable:
    return (
        *(summary(query), summary(key), summary(value), summary(attn_mask), summary(out)),
        *(dropout_p and (0 < dropout_p < 1,), is_causal, shapes.is_served_scale(scale), enable_gqa),
        *(torch.is_grad_enabled(), shapes.autocast_dtype(), _backend_is_forced()),
        # These two change stock's choice of backend, and with it the result's strides.
        *(compat.is_deterministic(), *compat.sdp_priority_order()),
    )


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
    in_graph: InGraph | None = None,
) -> AttentionCall | Decline:
    operands = [query, key, value]
    wanted = shapes.wanted_gradients(query, key, value, attn_mask)
    call = shapes.awaited_cast([*operands, attn_mask, out]) or shapes.call_of(
        operands, attn_mask, dropout_p, is_causal, scale, enable_gqa, wanted
    )
    if isinstance(call, Decline):
        return call
    if _backend_is_forced():
        return Decline("sdpa_kernel or a torch.backends switch has chosen among stock's backends")
    if out is not None and not _can_hold_result(out, query, value):
        return Decline("out= has the wrong shape or dtype, or elements that share memory")
    return shapes.with_layouts(call, key, attn_mask)


def bind(kernel: Callable[..., Any], spec: Spec, call: AttentionCall, device: torch.device) -> Any:
    if packed := policy.packed(call, spec):
        launch = _packing(_bind(kernel, spec, packed, device), call)
    else:
        launch = _bind(kernel, spec, call, device)
    return launch if call.dims == 4 else functools.partial(_launch_folded, launch)


def _bind(
    kernel: Callable[..., Any], spec: Spec, call: AttentionCall, device: torch.device
) -> Callable[..., Tensor]:
    # `call` has no strides, so the first launch makes the plan for all calls with this signature.
    planned: _Planned | None = None
    wanted = call.gradients + "m" * bool(call.mask_gradient)
    rung = Rung.of(spec)
    shares_key_tiles = rung.key_tile == rung._replace(family="backward").key_tile
    statistics_shape = (call.batch, call.heads, call.q_len, 2)
    statistics_strides = (call.heads * call.q_len * 2, call.q_len * 2, 2, 1)

    def launch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        out: Tensor | None = None,
        in_graph: InGraph | None = None,
    ) -> Tensor:
        nonlocal planned
        operands = query, key, value
        in_place = None if wanted else out
        if planned is None:
            backend = SDPBackend.MATH  # With `out`, stock's choice of backend is irrelevant.
            if in_place is None:
                arguments = *operands, attn_mask, dropout_p, is_causal
                backend = _stock_backend(call, *arguments, enable_gqa=enable_gqa)
            planned = _plan(kernel, spec, operands, attn_mask, is_causal, backend, in_place)
        if in_place is not None and in_graph is None:
            read = operands if attn_mask is None else (*operands, attn_mask)
            if _is_tracked(in_place) or any(aliasing.overlaps(in_place, each) for each in read):
                in_place = None
            else:
                aliasing.mark_written(in_place)

        statistics, seed = in_graph or (None, dropout.new_seed(device) if dropout_p else None)
        tile_states = None
        if wanted:
            statistics = host.allocate(statistics_shape, statistics_strides, torch.float32)
            if planned.launcher.classifies_tiles and shares_key_tiles:
                tile_states = planned.launcher.new_scratch()
        mask = None
        if planned.mask and attn_mask is not None:
            mask, _copy = planned.mask.arguments(attn_mask)
        result = planned.launcher(
            query,
            key,
            value,
            scale,
            mask=mask,
            dropout=dropout.arguments(seed, dropout_p),
            statistics=0 if statistics is None else statistics.data_ptr(),
            scratch=tile_states,
            out=in_place,
        )
        if statistics is not None and wanted:
            options = node.Options(seed, dropout_p, is_causal, scale, wanted)
            done = node.Forward(result, statistics, tile_states, options, planned.stock_uses_math)
            try:
                result = node.record(query, key, value, attn_mask, done)
            except Exception as error:  # from a saved-tensor hook, as when a checkpoint stops
                raise CallerError from error
            # Stock's math backend does not save its output, so the caller may modify it in place.
            if planned.stock_uses_math:
                result = result.clone()
        return result if out is in_place else deliver(result, out)

    return launch


def _packing(launch: Callable[..., Tensor], call: AttentionCall) -> Callable[..., Tensor]:
    """Wraps a launch for `policy.packed`, which treats each GQA group as one long head.

    The statistics have the same memory layout for the packed call as for the original.
    """

    def launch_packed(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        out: Tensor | None = None,
        in_graph: InGraph | None = None,
    ) -> Tensor:
        rows = query.reshape(call.batch, key.shape[1], -1, call.head_dim)
        result = launch(rows, key, value, scale=scale, in_graph=in_graph)
        result = result.reshape(shapes.result_shape(query, value))
        if out is None:
            backend = _stock_backend(call, query, key, value, enable_gqa=True)
            strides = shapes.stock_strides(query, value, backend)
            out = result.new_empty_strided(result.shape, strides)
        return deliver(result, out)

    return launch_packed


def _stock_backend(call: AttentionCall, *arguments: Any, enable_gqa: bool) -> SDPBackend:
    if call.dims != 4:
        return SDPBackend.MATH
    return SDPBackend(compat.fused_sdp_choice(*arguments, enable_gqa=enable_gqa))


def _launch_folded(
    launch: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    folding = Folding.of((query, key, value), attn_mask)
    assert isinstance(folding, Folding)
    result = launch(*folding.fold(query, key, value, attn_mask), dropout_p, is_causal, scale)
    return deliver(folding.unfold(result), out)


class _Planned(NamedTuple):
    launcher: Launcher
    mask: DenseMask | None
    stock_uses_math: bool


def _plan(
    kernel: Callable[..., Any],
    spec: Spec,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    causal: bool,
    backend: SDPBackend,
    out: Tensor | None,
) -> _Planned:
    (query, key, value), uses_math = operands, backend == SDPBackend.MATH
    strides = shapes.stock_strides(query, value, backend) if out is None else out.stride()
    if mask is None:
        return _Planned(Launcher(kernel, spec, operands, strides, causal=causal), None, uses_math)
    dense = DenseMask(mask, query, key, Rung.of(spec))
    launcher = Launcher(kernel, spec, operands, strides, summary=dense.summary)
    return _Planned(launcher, dense, uses_math)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Tensor | None = None,
    in_graph: InGraph | None = None,
) -> Tensor:
    """Stock's function, with `out=`."""
    if in_graph is None or in_graph.statistics is None:
        result = compat.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    else:
        seed = in_graph.seed
        formula = Formula(query, key, value, attn_mask, seed, dropout_p, is_causal, scale)
        result, statistics = formula.forward()
        in_graph.statistics.copy_(statistics)
    return deliver(result, out)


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


def _is_tracked(out: Tensor) -> bool:
    """Whether autograd must record a write to `out`. It would not see our kernel's write."""
    return out.requires_grad and torch.is_grad_enabled()


def _can_hold_result(out: Tensor, query: Tensor, value: Tensor) -> bool:
    fits = out.shape == shapes.result_shape(query, value) and out.dtype == query.dtype
    return fits and not aliasing.overlaps_itself(out)


def _backend_is_forced() -> bool:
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
        bind=bind,
        launch_record=launch_record,
        packaged=PACKAGED,
        stock=scaled_dot_product_attention,
        backward=Backward(op=backward.OP, call=policy.backward_call, is_random=_has_dropout),
        overrides=("aten::scaled_dot_product_attention",),
        compiled="dsl_kernels.ops.attention.compiled:COMPILED",
        dispatch_keys=("AutogradCUDA", "CUDA"),
        benchmarks="dsl_kernels.ops.attention.benchmarks:cases",
        needs=(compat.SDPA_BACKENDS, compat.TENSOR_VERSIONS),
    )
)
