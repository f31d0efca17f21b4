"""Models in which most layers keep a state of fixed size: the gated delta rule, and Mamba-2."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import configs
import torch
import transformers
from job import TOY, Job, inference, training


def qwen35_prompt(side: str) -> Job:
    return _prompt("The whole Qwen3.5-2B reads 8,192 tokens", configs.qwen35(), 8192, side)


def qwen35_fine_tuning(side: str) -> Job:
    """A float32 copy would not fit beside it, so its error is not measured."""
    title = "The whole Qwen3.5-2B takes a step on 4,096 tokens"
    return replace(_step(title, configs.qwen35(), 4096, side), error=None)


def granite_prompt(side: str) -> Job:
    return _prompt("Granite 4.0 H, 4 layers, reads 2,048 tokens", configs.granite(4), 2048, side)


def granite_fine_tuning(side: str) -> Job:
    title = "Granite 4.0 H, 4 layers, takes a step on 2,048 tokens"
    return _step(title, configs.granite(4), 2048, side)


def _prompt(title: str, config: Any, length: int, side: str) -> Job:
    model, text = configs.build(transformers.AutoModel, config), _text(config, length)
    return inference(title, model, side, lambda model: model(**text).last_hidden_state)


def _step(title: str, config: Any, length: int, side: str) -> Job:
    model = configs.build(transformers.AutoModelForCausalLM, config)
    return training(title, model, side, configs.with_labels(_text(config, length)))


def _text(config: Any, length: int) -> dict[str, Any]:
    tokens = torch.randint(config.vocab_size, (1, 64 if TOY else length))
    return {"input_ids": tokens, "use_cache": False}
