"""Makes unchanged PyTorch code faster with GPU kernels written in the CuTe DSL."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dsl_kernels.cache.environment import note_starting_folders as _note_starting_folders
from dsl_kernels.installed import registered_ops
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime.launch_record import (
    Buffer,
    Computed,
    Gradient,
    Gradients,
    LaunchRecord,
    Spare,
)
from dsl_kernels.runtime.op import Backward, CallerError, Compiled, HigherOrder, Op, Packaged
from dsl_kernels.runtime.registry import register

if TYPE_CHECKING:
    from dsl_kernels import cutedsl
    from dsl_kernels.fusion.models import fuse, unfuse
    from dsl_kernels.ops.attention.function import attention
    from dsl_kernels.ops.causal_conv1d.function import causal_conv1d, causal_conv1d_update
    from dsl_kernels.ops.copy_into.function import copy_into
    from dsl_kernels.ops.cross_entropy.function import cross_entropy
    from dsl_kernels.ops.delta_rule.function import gated_delta_rule, mamba2_scan
    from dsl_kernels.ops.experts.function import experts
    from dsl_kernels.ops.flex_attention.function import flex_attention
    from dsl_kernels.ops.flex_attention.trace import UnsupportedMod
    from dsl_kernels.ops.gated.binding import gated_activation
    from dsl_kernels.ops.gated_rms_norm.binding import gated_rms_norm
    from dsl_kernels.ops.linear_cross_entropy.function import linear_cross_entropy
    from dsl_kernels.ops.minmax.function import maximum_backward, minimum_backward
    from dsl_kernels.ops.norm.function import rms_norm
    from dsl_kernels.ops.rotary.function import rotary_embedding
    from dsl_kernels.ops.step_attention.binding import step_attention
    from dsl_kernels.ops.thin_linear.binding import thin_linear
    from dsl_kernels.ops.topk.function import topk
    from dsl_kernels.packaging import package
    from dsl_kernels.runtime.dispatch.custom_ops import custom_op
    from dsl_kernels.runtime.dispatch.direct import direct
    from dsl_kernels.runtime.handles import address, stream
    from dsl_kernels.runtime.records.launcher import launcher
    from dsl_kernels.runtime.records.traced_calls import misalignment

__version__ = "0.1.0"

__all__ = [
    "Backward",
    "Buffer",
    "CallerError",
    "Compiled",
    "Computed",
    "Decline",
    "Gradient",
    "Gradients",
    "HigherOrder",
    "LaunchRecord",
    "Op",
    "Packaged",
    "Spare",
    "Spec",
    "UnsupportedMod",
    "address",
    "attention",
    "causal_conv1d",
    "causal_conv1d_update",
    "copy_into",
    "cross_entropy",
    "custom_op",
    "cutedsl",
    "direct",
    "experts",
    "flex_attention",
    "fuse",
    "gated_activation",
    "gated_delta_rule",
    "gated_rms_norm",
    "launcher",
    "linear_cross_entropy",
    "mamba2_scan",
    "maximum_backward",
    "minimum_backward",
    "misalignment",
    "package",
    "register",
    "registered_ops",
    "rms_norm",
    "rotary_embedding",
    "step_attention",
    "stream",
    "thin_linear",
    "topk",
    "unfuse",
]

# These names are imported on first use. They need torch, and a compile worker should not have to
# wait for that import.
_LAZY_NAMES = {
    "UnsupportedMod": "dsl_kernels.ops.flex_attention.trace",
    "address": "dsl_kernels.runtime.handles",
    "attention": "dsl_kernels.ops.attention.function",
    "causal_conv1d": "dsl_kernels.ops.causal_conv1d.function",
    "causal_conv1d_update": "dsl_kernels.ops.causal_conv1d.function",
    "copy_into": "dsl_kernels.ops.copy_into.function",
    "cross_entropy": "dsl_kernels.ops.cross_entropy.function",
    "custom_op": "dsl_kernels.runtime.dispatch.custom_ops",
    "direct": "dsl_kernels.runtime.dispatch.direct",
    "experts": "dsl_kernels.ops.experts.function",
    "flex_attention": "dsl_kernels.ops.flex_attention.function",
    "fuse": "dsl_kernels.fusion.models",
    "gated_activation": "dsl_kernels.ops.gated.binding",
    "gated_delta_rule": "dsl_kernels.ops.delta_rule.function",
    "gated_rms_norm": "dsl_kernels.ops.gated_rms_norm.binding",
    "launcher": "dsl_kernels.runtime.records.launcher",
    "linear_cross_entropy": "dsl_kernels.ops.linear_cross_entropy.function",
    "mamba2_scan": "dsl_kernels.ops.delta_rule.function",
    "maximum_backward": "dsl_kernels.ops.minmax.function",
    "minimum_backward": "dsl_kernels.ops.minmax.function",
    "misalignment": "dsl_kernels.runtime.records.traced_calls",
    "package": "dsl_kernels.packaging",
    "rms_norm": "dsl_kernels.ops.norm.function",
    "rotary_embedding": "dsl_kernels.ops.rotary.function",
    "step_attention": "dsl_kernels.ops.step_attention.binding",
    "stream": "dsl_kernels.runtime.handles",
    "thin_linear": "dsl_kernels.ops.thin_linear.binding",
    "topk": "dsl_kernels.ops.topk.function",
    "unfuse": "dsl_kernels.fusion.models",
}

_note_starting_folders()


def __getattr__(name: str) -> Any:
    if name == "cutedsl":
        return importlib.import_module("dsl_kernels.cutedsl")
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'dsl_kernels' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
