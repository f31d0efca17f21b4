"""A mixture of experts answers a batch of prompts by top-k sampling.

Top-k picks each token's experts and trims the vocabulary. Attention skips the prompts' padding.
"""

from __future__ import annotations

from typing import Any

import torch
from compare import DEVICE, TOY, Example, as_accurate, compare, in_float32, relative_errors
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

BATCH, PROMPT, NEW_TOKENS = (4, 24, 4) if TOY else (32, 256, 16)
TOP_K = 50

# Qwen3-30B-A3B, with 2 of its 48 layers.
CONFIG = Qwen3MoeConfig(
    num_hidden_layers=2,
    vocab_size=512 if TOY else 151_936,
    hidden_size=64 if TOY else 2048,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=8 if TOY else 128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=16 if TOY else 768,
    norm_topk_prob=True,
)


def example() -> Example:
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
        prompts = torch.randint(CONFIG.vocab_size, (BATCH, PROMPT))
        padding = torch.randint(PROMPT * 3 // 4, (BATCH, 1))
        mask = (torch.arange(PROMPT) >= padding).long()

    def run() -> Any:
        return model.generate(
            prompts,
            attention_mask=mask,
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            top_k=TOP_K,
            return_dict_in_generate=True,
            output_logits=True,
            output_scores=True,
        )

    def check(stock: Any, routed: Any) -> str:
        """Texts cannot be compared: one rounding can change a token, and all that follows it.

        What must hold is that every token was drawn from the right distribution for its own text.
        """
        logits, kept = torch.stack(routed.logits), torch.stack(routed.scores).isfinite()
        cutoff = logits.sort(descending=True).values[..., TOP_K - 1, None]
        assert torch.equal(kept, logits >= cutoff), "sampling kept the wrong candidates"

        reference = in_float32(model)
        reference.set_experts_implementation("eager")  # The grouped product is made for bfloat16.
        whole_mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS - 1), value=1)

        def error(output: Any) -> Tensor:
            exact = reference(output.sequences[:, :-1], whole_mask, logits_to_keep=NEW_TOKENS)
            # Where two experts nearly tie, either run may take the other one. That moves a few
            # tokens far, so the worst error is a matter of luck and the mean is not.
            return relative_errors(torch.stack(output.logits, 1), exact.logits).mean()

        return as_accurate("mean error of the logits", error(stock), error(routed))

    return Example(f"Qwen3-MoE samples {NEW_TOKENS} tokens for {BATCH} padded prompts", run, check)


if __name__ == "__main__":
    compare(example())
