"""Training and inference under `torch.compile`."""

from __future__ import annotations

import configs
import transformers
from job import TOY, Job, inference, training

# Inductor would spend minutes on a toy's C++.
BACKEND = "eager" if TOY else "inductor"


def compiled_fine_tuning(side: str) -> Job:
    config = configs.qwen3(4, use_cache=False)
    model = configs.build(transformers.AutoModelForCausalLM, config)
    batch = configs.with_labels(configs.packed(config.vocab_size))
    title = "Qwen3-1.7B, 4 layers, takes a step on 8,192 packed tokens"
    return training(title, model, side, batch, backend=BACKEND)


def compiled_prefill(side: str) -> Job:
    config = configs.qwen3(4, use_cache=False)
    model, batch = configs.build(transformers.AutoModel, config), configs.packed(config.vocab_size)
    title = "Qwen3-1.7B, 4 layers, reads 8,192 packed tokens"
    return inference(title, model, side, lambda m: m(**batch).last_hidden_state, backend=BACKEND)


def compiled_encoder(side: str) -> Job:
    toy = {"vocab_size": 50_368, "hidden_size": 96, "local_attention": 8}
    config = configs.sized(transformers.ModernBertConfig, toy, num_hidden_layers=6)
    model, batch = (
        configs.build(transformers.AutoModel, config),
        configs.padded(50_000, 4, 1024, 4096),
    )
    title = "ModernBERT, 6 layers, encodes 4 x 4,096 padded tokens"
    is_text = batch["attention_mask"].bool()
    return inference(title, model, side, lambda m: m(**batch)[0], is_text, backend=BACKEND)
