"""Models in which most layers keep a state of fixed size: the gated delta rule, and Mamba-2."""

from __future__ import annotations

import configs
from decoders import prompt, step, unchecked
from job import Job


def qwen35_prompt(side: str) -> Job:
    return prompt("The whole Qwen3.5-2B reads 8,192 tokens", configs.qwen35(), 8192, side)


def qwen35_fine_tuning(side: str) -> Job:
    title = "The whole Qwen3.5-2B takes a step on 4,096 tokens"
    return unchecked(step(title, configs.qwen35(), 4096, side))


def granite_prompt(side: str) -> Job:
    return prompt("Granite 4.0 H, 4 layers, reads 2,048 tokens", configs.granite(4), 2048, side)


def granite_fine_tuning(side: str) -> Job:
    title = "Granite 4.0 H, 4 layers, takes a step on 2,048 tokens"
    return step(title, configs.granite(4), 2048, side)
