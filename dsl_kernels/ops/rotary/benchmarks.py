"""The rotary embeddings that `dsl-kernels bench` times, and that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import Passes, as_accurate, both_passes, random_tensor
from dsl_kernels.ops.rotary import formula
from dsl_kernels.ops.rotary.function import rotary_embedding
from dsl_kernels.policy.rotary.calls import ITEM_SIZES, RotaryCall


def cases() -> Iterator[Case]:
    for gradients in (False, True):
        layer = functools.partial(projected, 4, 4096, gradients=gradients)
        yield case(layer(32, 8, 128, 128), name="halves")
        yield case(layer(8, 4, 256, 256), name="wide-heads")
        yield case(layer(24, 8, 128, 96), name="partial")
        yield case(layer(32, 8, 128, 64, interleaved=True, per_pair=True), name="interleaved")
        yield case(layer(16, 16, 64, 64, dtype="float32"), name="float32")


def projected(
    batch: int, length: int, heads: int, kv_heads: int, width: int, table: int, **fields: Any
) -> RotaryCall:
    """A call whose q and k come from a projection, transposed to put heads before positions."""
    q, k = ((length * n * width, width, n * width, 1) for n in (heads, kv_heads))
    return RotaryCall(
        q_shape=(batch, heads, length, width),
        k_shape=(batch, kv_heads, length, width),
        table_shape=(1, 1, length, table),
        q_strides=q,
        k_strides=k,
        q_out_strides=q,
        k_out_strides=k,
        **fields,
    )


def case(call: RotaryCall, rng: Random | None = None, name: str = "") -> Case:
    source, table, out = call.dtypes
    heads = [(call.q_shape, call.q_strides), (call.k_shape, call.k_strides)]
    layouts = [(shape, strides) for shape, strides in heads if shape]
    options: Any = {"interleaved": call.interleaved, "per_pair": call.per_pair}

    def inputs() -> tuple[Tensor, ...]:
        tables = (call.cos_strides, call.sin_strides)
        return (
            *(
                random_tensor(shape, source, strides, requires_grad=call.gradients)
                for shape, strides in layouts
            ),
            *(random_tensor(call.table_shape, table, strides) for strides in tables),
        )

    def passes(function: Callable[..., Any]) -> Passes:
        if call.k_shape:
            return both_passes(function)
        return both_passes(lambda q, *tables: function(q, None, *tables)[0])

    out_dtype = None if out == source else getattr(torch, out)
    stock = functools.partial(formula.rotary_embedding, form=formula.Form(**options))
    moved = sum(math.prod(shape) for shape, _ in layouts) * (ITEM_SIZES[source] + ITEM_SIZES[out])
    tables = 2 * math.prod(call.table_shape) * ITEM_SIZES[table]
    return Case(
        name=name + ("-training" if call.gradients else ""),
        dtype=source,
        shape=" and ".join(" x ".join(map(str, shape)) for shape, _ in layouts),
        inputs=inputs,
        run=passes(functools.partial(rotary_embedding, **options, out_dtype=out_dtype)),
        check=functools.partial(as_accurate, passes(stock)),
        bytes=(moved + tables) * (2 if call.gradients else 1),
    )


def draw(rng: Random) -> RotaryCall:
    width, heads = rng.choice([64, 72, 80, 96, 128, 256]), log_uniform(rng, 1, 64)
    tokens, interleaved = log_uniform(rng, 1, 2**23 // (heads * width)), rng.random() < 0.3
    batch, rotated = log_uniform(rng, 1, min(tokens, 32)), rng.choice([width, width, 32])
    return projected(
        *(batch, tokens // batch, heads, log_uniform(rng, 1, heads), width),
        rotated // 2 if interleaved else rotated,
        dtype=rng.choice(["bfloat16", "bfloat16", "float32"]),
        interleaved=interleaved,
        per_pair=interleaved,
        gradients=rng.random() < 0.5,
    )


TRIALS = Trials(draw=draw, case=case, calls=60)
