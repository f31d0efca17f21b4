"""The forward's launch record: the result's layout, and what the backward keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from dsl_kernels import Buffer, Computed, Gradient, Gradients, LaunchRecord, Spec
from dsl_kernels.ops.attention import dropout, launches, layouts, masks, shapes
from dsl_kernels.ops.attention.arguments import Arguments, BackwardArguments
from dsl_kernels.policy.attention import AttentionCall, packed
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat

_STOCK_OPS = {
    SDPBackend.FLASH_ATTENTION: "aten::_scaled_dot_product_flash_attention",
    SDPBackend.EFFICIENT_ATTENTION: "aten::_scaled_dot_product_efficient_attention",
    SDPBackend.CUDNN_ATTENTION: "aten::_scaled_dot_product_cudnn_attention",
}
BYPASSES = tuple(_STOCK_OPS.values())


def launch_record(
    spec: Spec, call: AttentionCall, device: torch.device, *args: Any, **kwargs: Any
) -> LaunchRecord | None:
    """The result has the strides that stock's choice of backend gives, which cannot be traced.

    So only a decoding step has a record for a whole class of sizes. With one query, and a head
    stride no greater than the batch stride, all backends put each element in the same place.
    """
    given = Arguments(*args, **kwargs)
    query, shape = given.query, shapes.result_shape(given.query, given.value)
    is_trained = bool(call.gradients or call.mask_gradient)
    if given.out is not None and not is_trained:
        return _into(spec, call, device, given)
    if query.real is None:
        is_step = call.dims == 4 and call.q_len == 1 and 1 < query.stride(1) <= query.stride(0)
        if given.in_graph or is_trained or not is_step:
            return None
        backend = SDPBackend.EFFICIENT_ATTENTION
        return record_of(spec, call, device, given, shapes.stock_strides(query, shape, backend))
    if given.in_graph:
        return record_of(spec, call, device, given, shapes.traced_strides(query.real, shape))
    real = (each and each.real for each in given[:4])
    choice = compat.fused_sdp_choice(*real, *given[4:6], enable_gqa=given.enable_gqa)
    strides = shapes.stock_strides(query.real, shape, SDPBackend(choice))
    return record_of(spec, call, device, given, strides, SDPBackend(choice) if is_trained else None)


def record_of(
    spec: Spec,
    call: AttentionCall,
    device: torch.device,
    given: Arguments,
    strides: Sequence[int],
    backend: SDPBackend | None = None,
    *,
    may_pack: bool = True,
    into: Any = None,
) -> LaunchRecord:
    """`backend` is stock's, for a call that needs gradients."""
    rung, in_graph = Rung.of(spec), given.in_graph
    seed = statistics = None
    if call.dropout:
        seed = in_graph.seed if in_graph else Computed(dropout.new_seed, device)
    if backend is not None or (in_graph and in_graph.gives_statistics):
        statistics = Buffer.dense((call.batch, call.heads, call.q_len, 2), torch.float32)
    mask = masks.of_tensor(given.attn_mask, call, rung, given.operands)
    shape = shapes.result_shape(given.query, given.value)
    arguments, out, tiles = launches.forward(
        spec,
        (packed(call, spec) if may_pack else None) or call,
        device,
        given.operands,
        Buffer(shape, strides, given.query.dtype, into=into, may_overlap=given[:4]),
        given.scale,
        mask,
        causal=call.causal,
        dropout=dropout.arguments(seed, given.dropout_p),
        statistics=statistics,
    )
    if backend is None:
        return LaunchRecord(arguments=arguments, results=[out, statistics] if statistics else [out])

    # Stock's math backend keeps none of the caller's tensors, and the others keep all but the mask.
    is_math = backend == SDPBackend.MATH
    q, k, v = (Buffer.copy_of(x, layouts.like(x)) if is_math else x for x in given.operands)
    result = Buffer.copy_of(out.source or out, strides) if is_math else out
    if rung.key_tile != rung._replace(family="backward").key_tile:
        tiles = None
    are_bits = tiles and call.mask_dtype == "bool" and call.dims == 4
    later = BackwardArguments(
        query=q,
        key=k,
        value=v,
        out=(out.source or out) if is_math else out,
        grad_out=Gradient(result),
        statistics=statistics,
        attn_mask=None if are_bits else _kept_mask(given.attn_mask, given.query.dtype, backend),
        seed=seed,
        dropout_p=given.dropout_p,
        is_causal=call.causal,
        scale=given.scale,
        wanted=call.gradients + "m" * bool(call.mask_gradient),
        tiles=tiles,
        tile_planes=mask.planes,
        is_last=not is_math,
    )
    stock = _STOCK_OPS.get(backend) if call.dims == 4 else None
    return LaunchRecord(
        arguments=arguments,
        results=[result],
        gradients=Gradients(of=given[:4], arguments=later),
        replaces=(compat.overload_named(stock), *given.operands) if stock else (),
    )


def _into(spec: Spec, call: AttentionCall, device: torch.device, given: Arguments) -> LaunchRecord:
    out, effective = given.out, packed(call, spec) or call
    view = layouts.View.of(out).reshaped(layouts.by_query(effective, out))
    if view and view.is_usable and not out.misalignment:
        return record_of(spec, call, device, given, out.stride(), into=out)
    record = record_of(spec, call, device, given, dense_strides(out.shape))
    copied = Computed(Tensor.copy_, out, record.results[0])
    return LaunchRecord(arguments=record.arguments, results=[copied])


def _kept_mask(mask: Any, dtype: torch.dtype, backend: SDPBackend) -> Any:
    """The mask itself where stock keeps that, and a copy where stock converts or pads it."""
    if mask is None:
        return None
    *outer, step = mask.stride()
    is_aligned = step == 1 and all(stride % 8 == 0 for stride in outer)
    is_kept = backend == SDPBackend.CUDNN_ATTENTION or (
        backend == SDPBackend.EFFICIENT_ATTENTION and is_aligned
    )
    return mask if is_kept and mask.dtype == dtype else Buffer.copy_of(mask)
