"""The op `attention_backward`, which the forward's autograd node calls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from dsl_kernels import Decline, LaunchRecord, Op, Spec, direct
from dsl_kernels.ops.attention import dropout, launches, masks, shapes
from dsl_kernels.ops.attention.arguments import BACKWARD_SCHEMA, BackwardArguments
from dsl_kernels.ops.attention.folding import Folding
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.policy import attention as policy
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention.arguments import Rung


def describe(*args: Any) -> AttentionCall | Decline:
    given = BackwardArguments(*args)
    options = given.dropout_p, given.is_causal, given.scale, True, given.wanted
    if isinstance(call := shapes.call_of(given.operands, given.attn_mask, *options), Decline):
        return call
    expected = [(shapes.result_shape(given.query, given.value), given.query.dtype)] * 2
    expected.append(((call.batch, call.heads, call.q_len, 2), torch.float32))
    if [(tuple(each.shape), each.dtype) for each in given[3:6]] != expected:
        return Decline("the output, its gradient or the statistics do not match the inputs")
    return replace(call, mask_dtype="bool") if _has_only_bits(given) else call


def launch_record(
    spec: Spec, call: AttentionCall, device: torch.device, *args: Any
) -> LaunchRecord:
    given, rung = BackwardArguments(*args), Rung.of(spec)
    if _has_only_bits(given):
        mask = masks.of_tiles(given.tile_planes, call, rung)
    else:
        mask = masks.of_tensor(given.attn_mask, call, rung, given.operands)
    fields: dict[str, Any] = {"dropout": dropout.arguments(given.seed, given.dropout_p)}
    if mask.planes == tuple(given.tile_planes):  # A copy of the mask may broadcast differently.
        fields["forward_states"] = given.tiles
    mask_gradient = None
    if call.mask_gradient:
        fields["mask_gradient"], mask_gradient = masks.gradient(given, call)
    record = launches.backward(
        *(
            spec,
            policy.packed(call, spec) or call,
            device,
            given[:5],
            given.statistics,
            given.scale,
            mask,
        ),
        causal=call.causal,
        **fields,
    )
    return replace(record, results=[*record.results, mask_gradient])


def stock(*args: Any) -> tuple[Tensor | None, ...]:
    given = BackwardArguments(*args)
    if given.is_last and torch.is_grad_enabled():
        return tuple(_LastDerivative.apply(*given))
    query, key, value, mask, grad_out = *given.operands, given.attn_mask, given.grad_out
    if _has_only_bits(given):
        key_tile = Rung("backward", max(query.shape[-1], value.shape[-1]), "bool").key_tile
        mask = masks.unpacked(given.tiles, given.tile_planes, key.shape[-2], key_tile)
    unfolded = [
        query.shape,
        key.shape,
        value.shape,
        mask is not None and masks.foldable_shape(mask, given.operands),
    ]
    if query.ndim != 4:
        folding = Folding.of(given.operands, mask)
        assert isinstance(folding, Folding)
        query, key, value, mask = folding.fold(query, key, value, mask)
        grad_out = grad_out.reshape(shapes.result_shape(query, value))
    formula = Formula(query, key, value, mask, *given[7:11])
    found: list[Any] = formula.backward(grad_out, of_mask="m" in given.wanted)
    triples = zip("qkvm", found, unfolded, strict=True)
    return tuple(x.reshape(shape) if name in given.wanted else None for name, x, shape in triples)


def _has_only_bits(given: BackwardArguments) -> bool:
    return given.attn_mask is None and given.tiles is not None


class _LastDerivative(torch.autograd.Function):
    """Runs the backward under `create_graph=True`, and raises only if that is differentiated.

    Stock's fused kernels behave the same way.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor | None, ...]:
        return tuple(_run(*args))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "derivative for the backward of scaled_dot_product_attention is not implemented; "
            "call it under sdpa_kernel(SDPBackend.MATH) to differentiate it twice"
        )


OP = Op(
    name="attention_backward",
    call=AttentionCall,
    decide=policy.decide_backward,
    grid=policy.backward_grid,
    common=policy.common,
    builder="dsl_kernels.ops.attention.kernels.backward.build:build",
    transparent=True,
    describe=describe,
    launch_record=launch_record,
    schema=BACKWARD_SCHEMA,
    stock=stock,
    benchmarks="dsl_kernels.ops.attention.training_benchmarks:cases",
)
_run = direct(OP)
