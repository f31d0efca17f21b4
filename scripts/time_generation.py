#!/usr/bin/env python3
"""Times a token of greedy `generate`, for one side. Run each side in a process of its own.

A token's time is that of a whole call, less that of a call for one token, over the other tokens. So
it includes what a call spends on its graph. Weights are random, and a batch is padded on the left.
A model's name may end in +LoRA, for PEFT's adapters of rank 16.

The side `short` times whole calls, stock's and fused, each in a process that it starts: a model's
first call, and then later ones of a few tokens. Run it twice, so that the kernels are cached.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import operator
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
QWEN3 = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3 |= {"max_position_embeddings": 40960}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
MODELS = {
    "Tiny": (
        "qwen3",
        QWEN3
        | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 1000},
    ),
    "Qwen3-1.7B": ("qwen3", QWEN3),
    "Qwen3-0.6B": ("qwen3", QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072}),
    "Llama-3-8B": (
        "llama",
        {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
        | {"max_position_embeddings": 8192},
    ),
    "Gemma-3-4B": (
        "gemma3_text",
        {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
        | {"sliding_window": 1024},
    ),
    "Qwen3.5-2B": (
        "qwen3_5_text",
        QWEN3
        | {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
        | {"linear_num_value_heads": 16},
    ),
    "Qwen3-30B-A3B-half": (
        "qwen3_moe",
        QWEN3
        | {"num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4}
        | {"head_dim": 128, "norm_topk_prob": True, "tie_word_embeddings": False},
    ),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "T5-base": ("t5", {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}),
    "Whisper-small": (
        "whisper",
        {"d_model": 768, "encoder_layers": 12, "decoder_layers": 12, "decoder_ffn_dim": 3072}
        | {"encoder_attention_heads": 12, "decoder_attention_heads": 12, "encoder_ffn_dim": 3072},
    ),
}
AUTO = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}
# What is new to each later call, and whether it is stopped, and so cannot know its length.
LATER = [("", False), ("", True), ("prompt", True), ("batch", False), ("batch", True)]


def build(name: str, side: str) -> transformers.PreTrainedModel:
    kind, fields = MODELS[name.removesuffix("+LoRA")]
    config = transformers.AutoConfig.for_model(kind, **fields, decoder_start_token_id=0)
    auto = getattr(transformers, AUTO.get(kind, "AutoModelForCausalLM"))
    with torch.device(DEVICE):
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
    if name.endswith("+LoRA"):
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules="all-linear")
        ).eval()
    if side == "compiled":
        model.generation_config.cache_implementation = "static"
    if side == "fused":
        import dsl_kernels

        dsl_kernels.fuse(model)
    return model


def prompt(model: transformers.PreTrainedModel, batch: int, length: int) -> dict:
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(batch, 80, 3000, device=DEVICE, dtype=model.dtype)}
    padding = torch.linspace(0, length // 2, batch, device=DEVICE)[:, None]
    mask = (torch.arange(length, device=DEVICE) >= padding).long()
    return {"input_ids": torch.randint_like(mask, 3, 1000) * mask, "attention_mask": mask}


def call_ms(model: transformers.PreTrainedModel, inputs: dict, tokens: int) -> float:
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    model.generate(**inputs, max_new_tokens=tokens)
    torch.get_device_module(DEVICE).synchronize()
    return 1000 * (time.perf_counter() - start)


def measure(model: transformers.PreTrainedModel, inputs: dict, tokens: int, runs: int) -> dict:
    milliseconds = functools.partial(call_ms, model, inputs)
    first = milliseconds(8)
    milliseconds(tokens)
    whole, one, three = (
        statistics.median(milliseconds(count) for _ in range(runs)) for count in (tokens, 1, 3)
    )
    return {"ms": (whole - one) / (tokens - 1), "first_ms": first, "three_ms": three}


def stop_after(tokens: int) -> Callable[..., torch.Tensor]:
    seen = itertools.count(1)
    return lambda text, scores: torch.full_like(text[:, 0], next(seen) >= tokens, dtype=torch.bool)


def short_calls(case: str, side: str, counts: list[int], runs: int) -> dict[str, list[float]]:
    """The milliseconds of each kind of call. No new size comes twice."""
    name, *sizes = case.split(",")
    model, (batch, length) = build(name, side), map(int, sizes)
    batches, lengths = itertools.count(batch + 1), itertools.count(length + 7, 7)
    times = {"first, 8 tokens": [call_ms(model, prompt(model, batch, length), 8)]}
    for _, (new, is_stopped), count in itertools.product(range(runs), LATER, counts):
        rows = next(batches) if new == "batch" else batch
        inputs = prompt(model, rows, next(lengths) if new == "prompt" else length)
        if is_stopped:
            inputs["stopping_criteria"] = [stop_after(count)]
        kind = f"{'new ' + new if new else 'same'}, {'stops at' if is_stopped else 'up to'} {count}"
        times.setdefault(kind, []).append(call_ms(model, inputs, 256 if is_stopped else count))
    return times


def compare_short_calls(case: str, counts: list[int], runs: int) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        stock, fused = (
            pool.apply(short_calls, (case, side, counts, runs)) for side in ("stock", "fused")
        )
    width = 7 * runs
    print(f"{case:28}{'stock, ms':>{width}} |{'fused, ms':>{width}} | most lost")
    for kind, theirs in stock.items():
        cells = ("".join(f"{each:7.0f}" for each in side[kind]) for side in (stock, fused))
        lost = max(map(operator.sub, fused[kind], theirs))
        print(f"{kind:28}{' |'.join(x.rjust(width) for x in cells)} | {lost:+9.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["stock", "compiled", "fused", "short"])
    parser.add_argument("cases", nargs="+", help=f"MODEL,BATCH,LENGTH, of {', '.join(MODELS)}")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 3, 5, 10], help="for short")
    arguments, results, built = parser.parse_args(), [], {}
    transformers.logging.set_verbosity_error()
    if arguments.side == "short":
        for case in arguments.cases:
            compare_short_calls(case, arguments.counts, arguments.runs)
        sys.exit()
    for case in arguments.cases:
        name, *sizes = case.split(",")
        built = {name: built.get(name) or build(name, arguments.side)}
        inputs = prompt(built[name], *map(int, sizes))
        found = measure(built[name], inputs, arguments.tokens, arguments.runs)
        figures = {f"{arguments.side}_{key}": each for key, each in found.items()}
        results.append({"op": "generation", "name": case, **figures})
    print(json.dumps({"results": results}, indent=1))
