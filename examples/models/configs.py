"""Well-known models at their real widths, most with only a few layers. Weights are random."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from job import TOY
from torch import Tensor

_SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_FEW_EXPERTS = {"head_dim": 8, "num_experts": 16, "moe_intermediate_size": 32}
_LINEAR = {
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
}


def build(kind: Any, config: transformers.PreTrainedConfig, **options: Any) -> Any:
    return kind.from_config(config, dtype=torch.bfloat16, **options)


def sized(kind: Any, toy: dict[str, Any] | None = None, **real: Any) -> Any:
    """`toy` has the fields that must shrink too where there is no GPU."""
    return kind(**real | _SMALL | (toy or {})) if TOY else kind(**real)


def qwen3(layers: int, **more: Any) -> transformers.PreTrainedConfig:
    """Qwen3-1.7B, which has 28 layers."""
    return sized(
        transformers.Qwen3Config,
        {"head_dim": 8},
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        **more,
    )


def gemma3(layers: int) -> transformers.PreTrainedConfig:
    """Gemma 3 4B, which has 34 layers. Every sixth sees the whole text, and the others a window."""
    return sized(
        transformers.Gemma3TextConfig,
        {"head_dim": 8, "sliding_window": 16},
        num_hidden_layers=layers,
        hidden_size=2560,
        intermediate_size=10_240,
        sliding_window=1024,
    )


def qwen35() -> transformers.PreTrainedConfig:
    """The whole of Qwen3.5-2B. Three layers in four are linear attention."""
    return sized(
        transformers.Qwen3_5TextConfig,
        _LINEAR,
        num_hidden_layers=24,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )


def qwen3_moe(layers: int) -> transformers.PreTrainedConfig:
    """Qwen3-30B-A3B, which has 48 layers."""
    return sized(
        transformers.Qwen3MoeConfig,
        _FEW_EXPERTS,
        num_hidden_layers=layers,
        hidden_size=2048,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        norm_topk_prob=True,
    )


def qwen35_moe(layers: int) -> transformers.PreTrainedConfig:
    """Qwen3.5-35B-A3B, which has 40 layers."""
    return sized(
        transformers.Qwen3_5MoeTextConfig, _FEW_EXPERTS | _LINEAR, num_hidden_layers=layers
    )


def gpt_oss(layers: int) -> transformers.PreTrainedConfig:
    """gpt-oss-20b, which has 24 layers."""
    toy = {"head_dim": 8, "sliding_window": 16}
    return sized(transformers.GptOssConfig, toy, num_hidden_layers=layers, num_local_experts=32)


def granite(layers: int) -> transformers.PreTrainedConfig:
    """Granite 4.0 H Micro, which has 40 layers. Here all but the last are Mamba-2."""
    layers = 2 if TOY else layers
    return sized(
        transformers.GraniteMoeHybridConfig,
        {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
        num_hidden_layers=layers,
        layer_types=["linear_attention"] * (layers - 1) + ["full_attention"],
        hidden_size=2048,
        shared_intermediate_size=8192,
        num_local_experts=0,
        num_key_value_heads=8,
        mamba_n_heads=64,
        mamba_d_state=128,
    )


def bert(layers: int) -> transformers.PreTrainedConfig:
    """BERT-large, which has 24 layers."""
    return sized(
        transformers.BertConfig,
        {"hidden_size": 128},
        num_hidden_layers=layers,
        hidden_size=1024,
        num_attention_heads=16,
        intermediate_size=4096,
    )


def packed(vocabulary: int) -> dict[str, Tensor]:
    """Documents in one sequence, which transformers tells apart by their positions."""
    length, document = (64, 24) if TOY else (8192, 1000)
    positions = torch.arange(length)[None] % document
    return {"input_ids": torch.randint(vocabulary, (1, length)), "position_ids": positions}


def padded(vocabulary: int, texts: int, shortest: int, longest: int) -> dict[str, Tensor]:
    """Texts whose lengths are spread evenly, each padded to the longest."""
    if TOY:
        texts, shortest, longest = 4, 4, 32
    mask = (torch.arange(longest) < torch.linspace(shortest, longest, texts)[:, None]).long()
    return {"input_ids": torch.randint(1, vocabulary, mask.shape) * mask, "attention_mask": mask}


def with_labels(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    tokens = batch["input_ids"]
    is_padding = batch.get("attention_mask", torch.ones_like(tokens)) == 0
    return batch | {"labels": tokens.masked_fill(is_padding, -100)}
