"""Jobs that pick a few of many candidates."""

from __future__ import annotations

from typing import Any

import configs
import torch
import torch.nn.functional as F
import transformers
from job import TOY, Job, in_float32, prepared, relative_errors, routing_off
from torch import Tensor

BATCH, PROMPT, NEW_TOKENS = (4, 24, 4) if TOY else (32, 256, 16)
TOP_K = 50


def top_k_sampling(side: str) -> Job:
    return _sampling("Qwen3-MoE, 2 layers, samples 16 tokens for 32 padded prompts", side)


def top_p_sampling(side: str) -> Job:
    return _sampling("Qwen3-MoE, 2 layers, does the same with top-p as well", side, top_p=0.9)


def search(side: str) -> Job:
    """An exact nearest-neighbour search by cosine similarity: one matrix product and one top-k."""
    sizes = (4, 2000) if TOY else (256, 1_000_000)
    queries, documents = (F.normalize(torch.randn(n, 768, dtype=torch.bfloat16)) for n in sizes)

    def run() -> tuple[Tensor, Tensor]:
        return (queries @ documents.T).topk(100)

    def error() -> float:
        """The share of wrong results. Top-k may return any of the documents that tie."""
        similarities, found = run()
        with routing_off():
            scores = queries @ documents.T
            best = scores.sort(descending=True).values[:, :100]
            assert found.sort().values.diff().all(), "a document was found twice"
        return ((similarities != best) | (scores.gather(1, found) != best)).float().mean().item()

    return Job("256 queries find their 100 nearest of 1,000,000 documents", run, error)


def _sampling(title: str, side: str, **options: Any) -> Job:
    """Top-k picks each token's experts and trims the vocabulary. The model is Qwen3-30B-A3B."""
    config = configs.qwen3_moe(2)
    model = prepared(configs.build(transformers.AutoModelForCausalLM, config).eval(), side)
    prompts = torch.randint(config.vocab_size, (BATCH, PROMPT))
    mask = (torch.arange(PROMPT) >= torch.randint(PROMPT * 3 // 4, (BATCH, 1))).long()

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
            **options,
        )

    @torch.no_grad()
    def error() -> float:
        """One rounding can change a token and all that follow it, so texts cannot be compared.

        What must hold is that every token was drawn from the right distribution for its own text.
        """
        output = run()
        logits, kept = torch.stack(output.logits, 1), torch.stack(output.scores, 1).isfinite()
        with routing_off():
            in_top_k = logits >= logits.sort(descending=True).values[..., TOP_K - 1, None]
            allowed = in_top_k & kept if options else in_top_k
            assert torch.equal(kept, allowed), "sampling kept the wrong candidates"
            reference = in_float32(model)
            reference.set_experts_implementation("eager")  # The grouped product needs bfloat16.
            whole_mask = F.pad(mask, (0, NEW_TOKENS - 1), value=1)
            exact = reference(output.sequences[:, :-1], whole_mask, logits_to_keep=NEW_TOKENS)
        # Where two experts nearly tie, either run may take the other one. That moves a few tokens
        # far, so the worst error is a matter of luck, and the mean is not.
        return relative_errors(logits, exact.logits).mean().item()

    return Job(title, run, error)
