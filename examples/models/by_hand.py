"""A model rewritten by hand for speed. It needs flash-attn-4, quack-kernels and liger-kernel."""

from __future__ import annotations

from typing import Any

import configs
import torch.nn.functional as F
import transformers
from torch import Tensor


def rewritten(config: transformers.PreTrainedConfig, side: str) -> Any:
    """Liger's layers, FlashAttention-4 with no mask, and QuACK's loss or Liger's."""
    from liger_kernel.transformers import monkey_patch

    patch = getattr(monkey_patch, f"apply_liger_kernel_to_{config.model_type}")
    patch(fused_linear_cross_entropy=False)
    transformers.AttentionInterface.register("by_hand", _attention)
    model = configs.build(transformers.AutoModelForCausalLM, config, attn_implementation="by_hand")
    model.loss_function = _quack_loss if side.endswith("quack") else _liger_loss
    return model


def _attention(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
    """A packed batch brings `starts` and `longest`, which describe its documents."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    heads, window = [each.transpose(1, 2) for each in (q, k, v)], given.get("sliding_window")
    options = {"softmax_scale": given["scaling"], "causal": True}
    if "starts" in given:
        options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], given["starts"])
        options |= dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], given["longest"])
        out = flash_attn_varlen_func(*(each.squeeze(0) for each in heads), **options)
    else:
        out = flash_attn_func(*heads, window_size=(window and window - 1, None), **options)
    return out[0] if isinstance(out, tuple) else out, None


def _quack_loss(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
    """QuACK 0.6.5 gives NaN for bfloat16 logits of these widths, so it gets them in float32."""
    from quack import cross_entropy

    return cross_entropy(logits.flatten(0, 1).float(), _next_tokens(labels))


def _liger_loss(logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Tensor:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()(logits.flatten(0, 1), _next_tokens(labels))


def _next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=-100).ravel()
