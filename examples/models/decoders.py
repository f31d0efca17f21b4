"""A decoder's two commonest jobs, on texts of one length."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import configs
import torch
import transformers
from job import TOY, Job, inference, training


def prompt(title: str, config: Any, length: int, side: str) -> Job:
    model, text = configs.build(transformers.AutoModel, config), _text(config, 1, length)
    return inference(title, model, side, lambda model: model(**text).last_hidden_state)


def step(title: str, config: Any, length: int, side: str, texts: int = 1) -> Job:
    model = configs.build(transformers.AutoModelForCausalLM, config)
    return training(title, model, side, configs.with_labels(_text(config, texts, length)))


def unchecked(job: Job) -> Job:
    """For a model that leaves no room for a float32 copy, or whose router rounding can sway."""
    return replace(job, error=None)


def _text(config: Any, texts: int, length: int) -> dict[str, Any]:
    tokens = torch.randint(config.vocab_size, (texts, 64 if TOY else length))
    return {"input_ids": tokens, "use_cache": False}
