#!/usr/bin/env python3
"""Runs every path through every kernel family once, at small sizes, for compute-sanitizer.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck \\
        --kernel-name kns=dsl_kernels python scripts/sanitize.py

Without PyTorch's cache each tensor has an allocation of its own, so a read past its end is seen.
Arguments choose among topk, attention, backward, biases, elementwise, rows, layers, ordering,
products, linear_attention, experts and decoding. Under racecheck, run products without
`--kernel-name`: with that filter the tool crashes in cuBLAS, as it does for stock's products.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops import host
from dsl_kernels.ops.attention.accuracy import gradients
from dsl_kernels.ops.delta_rule import benchmarks as delta_rule
from dsl_kernels.ops.delta_rule import step as delta_step
from dsl_kernels.ops.experts.benchmarks import both_passes
from dsl_kernels.ops.step_attention.benchmarks import random_step
from dsl_kernels.ops.thin_linear.benchmarks import on_tensors, random_inputs
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.step_attention import StepCall
from dsl_kernels.policy.thin_linear import ThinCall

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import delta_cases
import expert_cases
from attention_cases import LONG, SHORT, additive, deterministic, operands, patchy
from row_cases import randn, with_gradients
from topk_cases import make


def topk() -> None:
    sizes = [(5, 7, 3), (5, 128, 8), (5, 255, 32), (2, 129, 129), (2, 3001, 500), (1, 70_001, 129)]
    for dtype, largest in ((torch.float32, True), (torch.bfloat16, False)):
        for rows, n, k in sizes:
            for kind in ("normal", "relu", "ascending"):
                torch.topk(make(kind, (rows, n), dtype), k, largest=largest)
        torch.topk(make("normal", (3001, 2), dtype), 40, dim=0, largest=largest)


def attention() -> None:
    table = torch.randn(50, device="cuda")
    for q_len in (SHORT, LONG):
        for kv_len in (203, 2184):
            tensors, mask = operands(q_len, kv_len, 72, batch=1), patchy(q_len, kv_len)
            dsl_kernels.attention(*tensors, mask)
            dsl_kernels.attention(*tensors, additive(mask, torch.bfloat16))
        rows = -(-q_len // 128)
        counts = torch.ones(1, 1, rows, dtype=torch.int32, device="cuda")
        indices = torch.ones(1, 1, rows, 2, dtype=torch.int32, device="cuda")
        blocks = BlockMask.from_kv_blocks(
            counts, indices, seq_lengths=(q_len, 203), compute_q_blocks=False
        )
        tensors = operands(q_len, 203, batch=1)
        dsl_kernels.flex_attention(*tensors, lambda s, b, h, q, kv: s + table[q - kv], blocks)


def backward() -> None:
    def step(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
        gradients(function, inputs, torch.randn_like(inputs[0]))

    for size, kv_len, is_ordered in (64, 203, False), (120, 328, True), (256, 203, False):
        tensors = operands(LONG, kv_len, size, batch=1, kv_heads=2)
        mask = patchy(LONG, kv_len)
        attend = functools.partial(dsl_kernels.attention, enable_gqa=True)
        with deterministic(is_ordered):
            step(functools.partial(attend, attn_mask=mask), *tensors)
            step(functools.partial(attend, attn_mask=mask, dropout_p=0.1), *tensors)
            for shape in (1, 4, LONG, kv_len), (LONG, kv_len):
                step(attend, *tensors, additive(patchy(*shape), torch.bfloat16))

    def relative(*inputs: torch.Tensor) -> torch.Tensor:
        *tensors, table = inputs
        return dsl_kernels.flex_attention(
            *tensors, lambda s, b, h, q, kv: s.tanh() + table[q - kv + 203], blocks
        )

    blocks = create_block_mask(lambda b, h, q, kv: kv <= q, None, None, LONG, 203)
    step(relative, *operands(LONG, 203, batch=1), torch.randn(LONG + 203, device="cuda"))


def biases() -> None:
    def step(*inputs: torch.Tensor, mask: torch.Tensor | None = None) -> None:
        rest = [] if mask is None else [mask]
        gradients(lambda *given: dsl_kernels.attention(*given, *rest), inputs, inputs[0])

    faint = additive(patchy(LONG, 2184), torch.bfloat16, -1e4)
    step(*operands(LONG, 2184, 56, batch=1), mask=faint)
    strided = torch.randn(LONG, 203, 4, device="cuda").bfloat16().permute(2, 0, 1)
    step(*operands(LONG, 203, 56, batch=1), mask=strided)
    step(*operands(49, 47, 24, batch=300), torch.randn(4, 49, 47, device="cuda").bfloat16())
    dsl_kernels.attention(*operands(1, 7, 56), patchy(1, 7))


def elementwise() -> None:
    a, b, grad = (torch.randn(1027, 1031, device="cuda") for _ in range(3))
    dsl_kernels.minimum_backward(grad, a, b)
    dsl_kernels.maximum_backward(grad[:, 1:], a[:, 1:], b[:, :-1])
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.float64):
        source = a.to(dtype)
        dsl_kernels.copy_into(source.new_empty(1031, 1027), source.t())


def rows() -> None:
    def step(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
        with_gradients(function, inputs)

    def each_op(x: torch.Tensor) -> None:
        weight = randn(x.shape[1], dtype=x.dtype)
        target = torch.full(x.shape[:1], x.shape[1] - 1, device="cuda")
        for function in torch.softmax, torch.logsumexp:
            step(functools.partial(function, dim=1), x[:, 1:])
        step(functools.partial(F.cross_entropy, weight=weight, label_smoothing=0.1), x, target)
        step(functools.partial(F.cross_entropy, reduction="sum"), x, target)
        step(lambda x, w: F.layer_norm(x, w.shape, w, w), x, weight)
        step(lambda x, w: F.rms_norm(x, w.shape, w), x, weight.float())

    each_op(randn(1, 40_001))
    # On a small card, small inputs take teams round their loops, and rows pass through in tiles.
    with mock.patch.object(host, "gpu", lambda device: Gpu(2, 99 << 10)):
        for dtype in torch.float32, torch.bfloat16:
            for shape in (37, 5), (19, 1001), (3, 9000):
                each_op(randn(*shape, dtype=dtype))
            for images in randn(2, 24, 5, 7, dtype=dtype), randn(1, 24, 50, 50, dtype=dtype):
                for each in images, images.contiguous(memory_format=torch.channels_last):
                    step(lambda x, w: F.group_norm(x, 3, w, w), each, randn(24, dtype=dtype))
        step(functools.partial(torch.softmax, dim=0), randn(140_001))


def layers() -> None:
    for width, rotated, interleaved in (128, 128, False), (80, 32, True), (20, 12, False):
        q, k = (
            randn(2, 37, heads, width, dtype=torch.bfloat16).requires_grad_() for heads in (7, 1)
        )
        for per_pair in False, True:
            tables = [randn(37, 1, rotated >> per_pair, dtype=torch.bfloat16) for _ in "cs"]
            options = {"interleaved": interleaved, "per_pair": per_pair}
            results = dsl_kernels.rotary_embedding(q, k, *tables, **options)
            torch.autograd.grad(results, (q, k), results)
    for dtype in torch.float32, torch.bfloat16:
        x = randn(67, 265, dtype=dtype)
        for pair in (
            (x, x.clone()),
            (x[:, 1:], x[:, :-1]),
            x.flatten()[:4096].view(8, -1).chunk(2, 1),
        ):
            with_gradients(dsl_kernels.gated_activation, pair)


def linear_attention() -> None:
    for name in "step-ragged", "ragged", "odd-strips", "packed-with-padding", "transposed", "mamba":
        given = delta_cases.make(*delta_cases.CASES[name], gradients=name != "step-ragged")
        delta_cases.passes(delta_rule.ours, given)
    given = delta_cases.make(*delta_cases.CASES["step-transposed"])
    delta_rule.our_step(*delta_step.arguments(given, *randn(2, 2)))
    options = {"dtype": torch.bfloat16}
    weight, bias = randn(40, 4, **options), randn(40, **options)
    for length in 2, 67:
        packed = torch.arange(length, device="cuda").repeat(3, 1) // 5
        for x in randn(3, 40, length, **options), randn(3, length, 40, **options).mT:
            for seq_idx in None, packed:
                convolve = functools.partial(
                    dsl_kernels.causal_conv1d, activation="silu", seq_idx=seq_idx
                )
                with_gradients(convolve, (x, weight, bias))
    with torch.no_grad():
        for kept in 3, 4:
            state = randn(3, 40, kept, **options)
            dsl_kernels.causal_conv1d_update(randn(3, 40, **options), state, weight, bias, "silu")
    for rows, n, groups in (150, 128, 1), (14, 21, 3), (3, 20008, 1):
        for gate_first in False, True:
            norm = functools.partial(
                dsl_kernels.gated_rms_norm, groups=groups, gate_first=gate_first
            )
            with_gradients(norm, (*randn(2, rows, n, **options), randn(n, **options)))


def ordering() -> None:
    def each_op(x: torch.Tensor, dim: int) -> None:
        x.sort(dim, descending=True)
        x.nanmedian(dim)
        x.cumsum(dim)

    # On a small card, a block takes several tiles of a row that is still short.
    with mock.patch.object(host, "gpu", lambda device: Gpu(2, 99 << 10)):
        for dtype in torch.float32, torch.bfloat16, torch.int64:
            for shape in (37, 5), (5, 255), (2, 3001), (1, 140_001):
                each_op(make("small-integers", shape, torch.float32).to(dtype), 1)
            each_op(make("small-integers", (9001, 3), torch.float32).to(dtype), 0)
        torch.topk(make("relu", (2, 20_001), torch.float32), 4500)
    for count, width in (300, 7), (9001, 16):
        index = (50 ** torch.rand(count, device="cuda") - 1).long()
        source = randn(count, width, dtype=torch.bfloat16)
        source.new_zeros(500, width).index_add(0, index, source).index_add_(0, index, source)
        torch.ops.aten.embedding_dense_backward(source, index, 50, 0, True)


def products() -> None:
    a, b, bias = (randn(*shape, dtype=torch.bfloat16) for shape in ((301, 37), (37, 13), (13,)))
    for first in a, a.t().contiguous().t():
        for second in b, b.t().contiguous().t():
            torch.addmm(bias, first, second)


def experts() -> None:
    for name in "narrow", "one-token", "other-ranks", "no-gate", "gpt-oss":
        both_passes(dsl_kernels.experts, expert_cases.make(*expert_cases.CASES[name]))


def decoding() -> None:
    for rows in 1, 13, 29, 61:
        for call in (
            ThinCall(rows, 1032, (75, 16, 9), norm=True, bias=True),
            ThinCall(rows, 264, (75, 75), activation="silu", norm=True),
            ThinCall(rows, 4104, (40,), residual=True),
        ):
            on_tensors(dsl_kernels.thin_linear, call)(*random_inputs(call))
    for call in (
        StepCall(2, 6, 2, 64, 320),
        StepCall(1, 2, 1, 128, 16384),
        StepCall(70, 2, 2, 80, 64),
    ):
        for slot in 0, call.capacity - 1:
            mask = torch.rand(call.batch, 1, 1, call.capacity, device="cuda") < 0.5
            dsl_kernels.step_attention(*random_step(call, slot)._replace(mask=mask))


if __name__ == "__main__":
    every = topk, attention, backward, biases, elementwise, rows, layers, ordering, products
    parts = {part.__name__: part for part in (*every, linear_attention, experts, decoding)}
    os.environ["DSL_KERNELS_PROFILE"] = "none"
    with cutedsl.enabled(ops=list(dsl_kernels.registered_ops()), strict=True):
        for name in sys.argv[1:] or parts:
            parts[name]()
    torch.cuda.synchronize()
    print(cutedsl.stats()["calls"])
