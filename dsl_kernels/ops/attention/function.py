"""`dsl_kernels.attention`, and the custom ops that stand for it under tracing."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline, custom_op, direct
from dsl_kernels.ops.attention import backward, dropout, general, shapes
from dsl_kernels.ops.attention.arguments import Arguments, BackwardArguments, InGraph
from dsl_kernels.ops.attention.binding import OP, deliver
from dsl_kernels.ops.attention.shapes import HALF
from dsl_kernels.policy import attention as policy
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.runtime.dispatch import devices, profiles
from dsl_kernels.runtime.dispatch.tensors import need_gradients
from dsl_kernels.runtime.settings import Environment

_TYPICAL_SIZES = {"batch": 8, "q_len": 1024, "kv_len": 1024}

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask"
_OPTIONS = "Tensor? seed, float dropout_p, bool is_causal, float? scale"


def _new_result(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return shapes.new_result(query, value)


def _new_results(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    statistics = query.new_empty((*query.shape[:3], 2), dtype=torch.float32)
    return _new_result(query, key, value), statistics


def _new_gradients(
    inputs: list[Tensor], statistics: Tensor, attn_mask: Any, *options: Any
) -> list[Tensor]:
    pairs = zip("qkvm", [*inputs[:3], attn_mask], strict=True)
    return [torch.empty_like(like) for name, like in pairs if name in options[-1]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, statistics, query, key, value, mask, seed = ctx.saved_tensors
    needs = ctx.needs_input_grad
    wanted = "".join(name for name, needed in zip("qkvm", needs, strict=False) if needed)
    inputs = [query, key, value, out, grad_out]
    gradients = iter(_backward_op(inputs, statistics, mask, seed, *ctx.options, wanted))
    return tuple(next(gradients) if needed else None for needed in needs)


_inference_op = custom_op(
    OP,
    f"attention({_OPERANDS}, bool is_causal, float? scale, bool enable_gqa) -> Tensor",
    arguments=lambda *args: (*args[:4], 0.0, *args[4:], None, InGraph()),
    fake=_new_result,
)
_forward_op = custom_op(
    OP,
    f"attention_forward({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)",
    arguments=lambda *args: (*args[:4], *args[5:], True, None, InGraph(True, args[4])),
    fake=_new_results,
    autograd=(_save, _differentiate),
    use_profile=False,
)
_backward_op = custom_op(
    backward.OP,
    f"attention_backward(Tensor[] inputs, Tensor statistics, Tensor? attn_mask, {_OPTIONS}, "
    "str wanted) -> Tensor[]",
    arguments=lambda inputs, *rest: BackwardArguments(*inputs, *rest),
    fake=_new_gradients,
)


@torch.library.custom_op("dsl_kernels::attention_mask", mutates_args=())
def _own_mask(mask: Tensor) -> Tensor:
    """A copy that the compiler cannot remove, for a backward. Layers with one mask share it."""
    return mask.clone()


_own_mask.register_fake(torch.empty_like)


def through_custom_ops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if not (dropout_p or shapes.wanted_gradients(query, key, value, attn_mask)):
        return _inference_op(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    seed = dropout.new_seed(query.device) if dropout_p else None
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # Stock keeps a converted one.
        attn_mask = _own_mask(attn_mask)
    return _forward_op(query, key, value, attn_mask, seed, dropout_p, is_causal, scale)[0]


def _traced(*args: Any) -> Tensor:
    """Runs a direct call under tracing, through the custom ops where possible.

    A call goes to stock if its result might differ in shape or dtype from what those ops declare.
    """
    given = Arguments(*args)
    arguments, out = given[:8], given.out
    query, key, value, attn_mask, dropout_p = given[:5]
    if (
        not (query.device.type == OP.device and query.dtype in HALF)
        or not (query.dim() == key.dim() == value.dim() == 4 and key.shape[0] == query.shape[0])
        or shapes.awaited_cast([query, key, value, attn_mask])
    ):
        return OP.stock(*arguments, out)
    wanted = shapes.wanted_gradients(query, key, value, attn_mask)
    if dropout_p or wanted:
        call = shapes.call_of([query, key, value], *arguments[3:], wanted)
        if isinstance(call, Decline) or not _is_served(call, key, attn_mask):
            return OP.stock(*arguments, out)  # Stock is far faster than the custom ops' fallback.
    return deliver(through_custom_ops(*arguments), out)


def _is_served(call: AttentionCall, key: Tensor, mask: Tensor | None) -> bool:
    """Whether the policy and the profile route this call to our kernels.

    A typical size stands in for a symbolic batch or length, since guards on it would cause
    recompiles.
    """
    from torch.fx.experimental import symbolic_shapes  # It imports SymPy.

    call = shapes.with_layouts(call, key, mask)
    fields = {each.name: getattr(call, each.name) for each in dataclasses.fields(call)}
    for name, size in _TYPICAL_SIZES.items():
        fields[name] = fields[name] if symbolic_shapes.has_static_value(fields[name]) else size
    for name, value in fields.items():
        if isinstance(value, (int, torch.SymInt, torch.SymBool)):
            fields[name] = symbolic_shapes.guard_scalar(value)
    return _is_routed(key.device.index, **fields)


@torch.compiler.assume_constant_result
def _is_routed(index: int, **fields: Any) -> bool:
    card = devices.card_at(index, policy.ARCH)
    answer = profiles.kernels(OP, AttentionCall(**fields), card, Environment.read())
    return not isinstance(answer, Decline)


_entry = direct(OP, traced=_traced)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` on our kernels, with no need for `cutedsl.enabled()`.

    Where no kernel applies, and inside `cutedsl.disabled()`, it is PyTorch's function. `out` must
    have the result's shape, dtype and device, and may have any strides.

    `sinks` has a score for each query head, which joins each of that head's rows in the softmax
    and adds nothing to the result.
    """
    scale = scale if scale is None or isinstance(scale, (float, torch.SymFloat)) else float(scale)
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if sinks is not None:
        return deliver(general.with_sinks(Arguments(*given), sinks), out)
    if out is not None and need_gradients([x for x in (*given[:4], out) if x is not None]):
        return deliver(_entry(*given, None), out)  # Autograd must see the write.
    result: Tensor = _entry(*given, out)
    return result
