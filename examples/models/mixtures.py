"""Mixtures of experts. gpt-oss also has attention with sinks, which it writes out by hand."""

from __future__ import annotations

import configs
from decoders import prompt, step, unchecked
from job import Job


def qwen3_moe_fine_tuning(side: str) -> Job:
    title = "Qwen3-30B-A3B, 4 layers, takes a step on 2 x 4,096 tokens"
    return unchecked(step(title, configs.qwen3_moe(4), 4096, side, texts=2))


def qwen35_moe_fine_tuning(side: str) -> Job:
    title = "Qwen3.5-35B-A3B, 4 layers, takes a step on 4,096 tokens"
    return unchecked(step(title, configs.qwen35_moe(4), 4096, side))


def gpt_oss_prompt(side: str) -> Job:
    title = "gpt-oss-20b, 12 layers, reads 6,144 tokens"
    return unchecked(prompt(title, configs.gpt_oss(12), 6144, side))


def gpt_oss_fine_tuning(side: str) -> Job:
    title = "gpt-oss-20b, 4 layers, takes a step on 3,072 tokens"
    return unchecked(step(title, configs.gpt_oss(4), 3072, side))
