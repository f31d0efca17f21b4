#!/usr/bin/env python3
"""Times eager transformers models: stock, routed, routed and fused, and rewritten by hand.

Each side has a process of its own, and only `routed` and `fused` import this package. The two
`by_hand` sides need flash-attn-4, quack-kernels and liger-kernel. The models have their real
widths, random weights and, for fine-tuning, a few layers.
"""

import argparse
import json
import statistics
import subprocess
import sys
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from time_compiled import Job, milliseconds
from torch import Tensor

SIDES = ("stock", "routed", "fused", "by_hand", "by_hand_16")
TOKENS = 8192


def qwen3(layers: int) -> transformers.PreTrainedConfig:
    """Qwen3-1.7B, which has 28 layers."""
    return transformers.Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )


def gemma3(layers: int) -> transformers.PreTrainedConfig:
    """Gemma 3 4B, which has 34 layers. Every sixth sees the whole text."""
    return transformers.Gemma3TextConfig(
        num_hidden_layers=layers, hidden_size=2560, intermediate_size=10_240, sliding_window=1024
    )


def packed_qwen3(side: str) -> Job:
    """Documents of 1,000 tokens, which transformers tells apart by their positions."""
    starts = torch.tensor([*range(0, TOKENS, 1000), TOKENS], dtype=torch.int32)
    extra = {"starts": starts, "longest": 1000} if side.startswith("by_hand") else {}
    positions = torch.arange(TOKENS)[None] % 1000
    return fine_tuning(build(qwen3(4), side), (1, TOKENS), position_ids=positions, **extra)


def padded_qwen3(side: str) -> Job:
    mask = (torch.arange(TOKENS // 4) < torch.linspace(512, TOKENS // 4, 4)[:, None]).long()
    return fine_tuning(build(qwen3(4), side), mask.shape, attention_mask=mask)


def long_gemma3(side: str) -> Job:
    return fine_tuning(build(gemma3(6), side), (1, TOKENS))


def generate(side: str) -> Job:
    """16 tokens for one prompt, from the whole model."""
    model, prompt = build(qwen3(28), side).eval(), torch.randint(1000, (1, 128))
    return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)


JOBS = {job.__name__: job for job in (packed_qwen3, padded_qwen3, long_gemma3, generate)}


def fine_tuning(model: Any, shape: tuple[int, ...], **inputs: Any) -> Job:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    labels = tokens = torch.randint(model.config.vocab_size, shape)
    if "attention_mask" in inputs:
        labels = tokens.masked_fill(inputs["attention_mask"] == 0, -100)

    def step() -> Tensor:
        loss = model(tokens, labels=labels, use_cache=False, **inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def build(config: transformers.PreTrainedConfig, side: str) -> Any:
    if side.startswith("by_hand"):
        return rewritten(config, widens_logits=side == "by_hand")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if side != "stock":
        import dsl_kernels

        dsl_kernels.cutedsl.enable()
        if side == "fused":
            dsl_kernels.fuse(model)
    return model


def rewritten(config: transformers.PreTrainedConfig, widens_logits: bool) -> Any:
    """Liger's layers, FlashAttention-4 with no mask, and QuACK's loss or Liger's.

    QuACK 0.6.5 gives NaN for bfloat16 logits of these widths, so it gets them in float32.
    """
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
    from liger_kernel.transformers import LigerCrossEntropyLoss, monkey_patch
    from quack import cross_entropy

    def attention(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
        heads, window = [each.transpose(1, 2) for each in (q, k, v)], given.get("sliding_window")
        options = {"softmax_scale": given["scaling"], "causal": True}
        if "starts" in given:
            options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], given["starts"])
            options |= dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], given["longest"])
            out = flash_attn_varlen_func(*(each.squeeze(0) for each in heads), **options)
        else:
            out = flash_attn_func(*heads, window_size=(window and window - 1, None), **options)
        return out[0] if isinstance(out, tuple) else out, None

    def loss(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
        rows, targets = logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).ravel()
        if widens_logits:
            return cross_entropy(rows.float(), targets)
        return LigerCrossEntropyLoss()(rows, targets)

    patch = getattr(monkey_patch, f"apply_liger_kernel_to_{config.model_type}")
    patch(fused_linear_cross_entropy=False)
    transformers.AttentionInterface.register("by_hand", attention)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="by_hand"
    )
    model.loss_function = loss
    return model


def measure(name: str, side: str, runs: int = 7) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        job = JOBS[name](side)
    report = {"job": name, "side": side, "first_result": job().float().mean().item()}
    torch.cuda.reset_peak_memory_stats()
    report["ms"] = round(statistics.median(milliseconds(job) for _ in range(runs)), 2)
    report["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
    if side in ("routed", "fused"):
        from dsl_kernels import cutedsl

        report["declined"] = cutedsl.stats(reset=True)["reasons"]
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--side", choices=SIDES, help="run one, in this process")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        if arguments.side:
            print(json.dumps(measure(name, arguments.side)))
            continue
        for side in SIDES:
            if name != "generate" or not side.startswith("by_hand"):
                subprocess.run([sys.executable, __file__, name, "--side", side], check=True)


if __name__ == "__main__":
    main()
