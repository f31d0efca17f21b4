"""`scaled_dot_product_attention` of keys and values that the code has repeated over the heads.

It is not among the built-in patterns until it has been timed on a GPU. Where stock would choose its
math backend for grouped heads, the launch record imitates that, with copies that cost memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.fusion.patterns import Pattern, Rewrite, Where
from dsl_kernels.fusion.patterns.attention import VOCABULARY, calls, products
from dsl_kernels.fusion.patterns.attention.launch import as_at_first, check_served
from dsl_kernels.fusion.patterns.attention.products import Heads
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Needless, Tape
from dsl_kernels.ops.attention.arguments import Arguments
from dsl_kernels.ops.attention.binding import OP
from dsl_kernels.runtime.dispatch.tensors import need_gradients
from dsl_kernels.runtime.records import modes

kernel = direct(OP, fallback=lambda *args: None)
"""Its rival is stock's own kernel, so the card's profile applies."""

_NAME = "scaled_dot_product_attention"
_REPEATS = {"expand", "repeat", "repeat_interleave"}


def match(tape: Tape) -> Rewrite:
    found = [each for each in tape.actions if each.name == _NAME]
    if len(found) != 1 or len(found[0].result.shape) != 4:
        raise Needless("it does not attend once, with heads")
    (call,), dtype = found, found[0].result.dtype
    given = Arguments(*call.args, **call.kwargs)
    query, key, value = (Heads(each, (0, 1, 2, 3)) for each in given.operands)
    k, v = products.unrepeated(tape, key, value)
    if k is key or key.shape[1] != query.shape[1]:
        raise Needless("it does not repeat its keys and values")
    if (order := products.memory_order(tape, call)) is None:
        raise Mismatch("it may rely on the strides of its result")
    if any(type(each) is Action for each in given[4:8]):
        raise Mismatch("its scale depends on the size of the batch")
    check_served(tape, [query, k, v], dtype)
    back = tuple(map(order.index, range(4)))

    def launch(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor | None:
        if modes.listener.get():  # A decoding step has a rewrite of its own.
            return None
        if not as_at_first(_NAME, True):
            return None
        # Stock keeps the repeats, so the caller may change what they were made of.
        copies = need_gradients([query, key, value, *[mask] * (mask is not None)])
        key = key.permute(k.order).to(dtype, copy=copies)
        value = value.permute(v.order).to(dtype, copy=copies)
        if mask is not None and mask.is_floating_point():
            mask = mask.to(dtype) if torch.is_autocast_enabled(query.device.type) else mask
        out = kernel(query.to(dtype), key, value, mask, *given[4:7], True, None)
        as_at_first(_NAME, out is not None)
        return None if out is None else out.permute(order).contiguous().permute(back)

    inputs = query.action, k.action, v.action, given.attn_mask
    return Rewrite("no repeat", launch, inputs, call, proven=[call])


PATTERN = Pattern(
    title="grouped attention",
    op=OP,
    where=Where.FUNCTION,
    is_hinted=lambda words: _NAME in words and not words.isdisjoint(_REPEATS),
    examples=calls.examples,
    batches=calls.batches,
    is_near=lambda tape: False,
    match=match,
    vocabulary=VOCABULARY | {_NAME: Kind.RANDOM},
)
