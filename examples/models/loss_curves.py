"""Trains a small language model with routing off and on, and checks that both learn alike.

The texts come from a fixed Markov chain, so there is something to learn, and a least possible loss.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator

import configs
import torch
import transformers
from job import DEVICE, ENABLED, FUSED, STOCK, TOY, prepared
from torch import Tensor

from dsl_kernels import cutedsl

STEPS, TEXTS, LENGTH, VOCABULARY = (60, 8, 32, 64) if TOY else (300, 16, 1024, 8192)
SUCCESSORS = 4
POINTS = 6
TOLERANCE = 0.02
"""By how much a side's loss may differ from stock's, as a share of all that there is to learn."""


def batches() -> Iterator[dict[str, Tensor]]:
    """Each token is followed by one of a few others. The texts have any lengths, and are padded."""
    generator = torch.Generator().manual_seed(0)
    successors = torch.randint(VOCABULARY, (VOCABULARY, SUCCESSORS), generator=generator)
    tokens = torch.randint(VOCABULARY, (STEPS, TEXTS, LENGTH), generator=generator)
    for i in range(1, LENGTH):
        tokens[..., i] = successors[tokens[..., i - 1], tokens[..., i] % SUCCESSORS]
    lengths = torch.randint(LENGTH // 4, LENGTH + 1, (STEPS, TEXTS, 1), generator=generator)
    masks = (torch.arange(LENGTH) < lengths).to(DEVICE)
    for texts, mask in zip(tokens.to(DEVICE), masks, strict=True):
        yield configs.with_labels({"input_ids": texts, "attention_mask": mask.long()})


def curve(side: str) -> Tensor:
    """The mean loss in each part of the run. It trains in mixed precision, as most jobs do."""
    width = 64 if TOY else 512
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=1 if TOY else 4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=width // 8,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = prepared(transformers.AutoModelForCausalLM.from_config(config).to(DEVICE), side)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.2 / width), []
    with cutedsl.disabled() if side == STOCK else cutedsl.enabled():
        for batch in batches():
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    return torch.stack(losses).view(POINTS, -1).mean(1).cpu()


def main() -> int:
    curves = {side: curve(side) for side in (STOCK, ENABLED, FUSED)}
    print("Steps    ", *(f"{STEPS * (i + 1) // POINTS:7}" for i in range(POINTS)))
    for side, losses in curves.items():
        print(f"{side:9}", *(f"{loss:7.3f}" for loss in losses))
    served = {op: n for op, n in cutedsl.stats()["calls"].items() if n["aot"] or n["jit"]}
    print(f"Our kernels served: {', '.join(served) or 'nothing'}")

    first, least = math.log(VOCABULARY), math.log(SUCCESSORS)
    has_learned = curves[STOCK][-1] < (first + least) / 2
    gap = max((losses - curves[STOCK]).abs().max() for losses in curves.values()) / (first - least)
    print(f"The curves differ by up to {gap:.2%} of the way from {first:.2f} down to {least:.2f}.")
    return not (has_learned and gap <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
