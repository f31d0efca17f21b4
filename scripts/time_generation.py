#!/usr/bin/env python3
"""Times a token of greedy `generate`, for one side. Run each side in a process of its own.

A token's time is that of a whole call, less that of a call for one token, over the other tokens. So
it includes what a call spends on its graph. Weights are random, and a batch is padded on the left.
A model's name may end in +LoRA, for PEFT's adapters of rank 16.
"""

import argparse
import json
import statistics
import time

import torch
import transformers

QWEN3 = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3 |= {"max_position_embeddings": 40960}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
MODELS = {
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
    "T5-base": ("t5", {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}),
    "Whisper-small": (
        "whisper",
        {"d_model": 768, "encoder_layers": 12, "decoder_layers": 12, "decoder_ffn_dim": 3072}
        | {"encoder_attention_heads": 12, "decoder_attention_heads": 12, "encoder_ffn_dim": 3072},
    ),
}
AUTO = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def build(name: str, side: str) -> transformers.PreTrainedModel:
    kind, fields = MODELS[name.removesuffix("+LoRA")]
    config = transformers.AutoConfig.for_model(kind, **fields, decoder_start_token_id=0)
    auto = getattr(transformers, AUTO.get(kind, "AutoModelForCausalLM"))
    with torch.device("cuda"):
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
        return {"input_features": torch.randn(batch, 80, 3000, device="cuda", dtype=model.dtype)}
    padding = torch.linspace(0, length // 2, batch, device="cuda")[:, None]
    mask = (torch.arange(length, device="cuda") >= padding).long()
    return {"input_ids": torch.randint_like(mask, 3, 1000) * mask, "attention_mask": mask}


def measure(model: transformers.PreTrainedModel, inputs: dict, tokens: int, runs: int) -> dict:
    def milliseconds(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(**inputs, max_new_tokens=count)
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start)

    first = milliseconds(8)
    milliseconds(tokens)
    whole, one, three = (
        statistics.median(milliseconds(count) for _ in range(runs)) for count in (tokens, 1, 3)
    )
    return {"ms": (whole - one) / (tokens - 1), "first_ms": first, "three_ms": three}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["stock", "compiled", "fused"])
    parser.add_argument("cases", nargs="+", help=f"MODEL,BATCH,LENGTH, of {', '.join(MODELS)}")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    arguments, results, built = parser.parse_args(), [], {}
    transformers.logging.set_verbosity_error()
    for case in arguments.cases:
        name, *sizes = case.split(",")
        built = {name: built.get(name) or build(name, arguments.side)}
        inputs = prompt(built[name], *map(int, sizes))
        found = measure(built[name], inputs, arguments.tokens, arguments.runs)
        figures = {f"{arguments.side}_{key}": each for key, each in found.items()}
        results.append({"op": "generation", "name": case, **figures})
    print(json.dumps({"results": results}, indent=1))
