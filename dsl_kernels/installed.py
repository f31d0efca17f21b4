"""Finds the ops that come with this package and with others, and imports them."""

from __future__ import annotations

import functools

from dsl_kernels.runtime import log, registry, signals
from dsl_kernels.runtime.op import Op

_GROUP = "dsl_kernels.ops"
_BUILT_IN_OPS = {
    "minimum_forward": "dsl_kernels.ops.minmax.binding:MINIMUM_FORWARD",
    "maximum_forward": "dsl_kernels.ops.minmax.binding:MAXIMUM_FORWARD",
    "topk": "dsl_kernels.ops.topk.binding:OP",
    "attention": "dsl_kernels.ops.attention.binding:OP",
    "multi_head_attention": "dsl_kernels.ops.attention.multi_head:OP",
    "flex_attention": "dsl_kernels.ops.flex_attention.binding:OP",
    "cross_entropy": "dsl_kernels.ops.cross_entropy.binding:OP",
    "softmax": "dsl_kernels.ops.softmax.binding:SOFTMAX",
    "log_softmax": "dsl_kernels.ops.softmax.binding:LOG_SOFTMAX",
    "logsumexp": "dsl_kernels.ops.softmax.logsumexp:OP",
    "layer_norm": "dsl_kernels.ops.norm.layer:OP",
    "rms_norm": "dsl_kernels.ops.norm.rms:OP",
    "group_norm": "dsl_kernels.ops.group_norm.binding:OP",
    "sort": "dsl_kernels.ops.sort.binding:OP",
    "kthvalue": "dsl_kernels.ops.selection.binding:KTHVALUE",
    "median": "dsl_kernels.ops.selection.binding:MEDIAN",
    "nanmedian": "dsl_kernels.ops.selection.binding:NANMEDIAN",
    "cumsum": "dsl_kernels.ops.cumsum.binding:OP",
    "index_add": "dsl_kernels.ops.scatter.binding:INDEX_ADD",
    "embedding_backward": "dsl_kernels.ops.scatter.binding:EMBEDDING_BACKWARD",
    "mm": "dsl_kernels.ops.mm.binding:OP",
}
# These ops override no PyTorch op, so a switch need not import them. Their direct functions import
# them.
_DIRECT_ONLY_OPS = {
    "causal_conv1d": "dsl_kernels.ops.causal_conv1d.binding:OP",
    "causal_conv1d_update": "dsl_kernels.ops.causal_conv1d.update:OP",
    "copy_into": "dsl_kernels.ops.copy_into.binding:OP",
    "experts": "dsl_kernels.ops.experts.binding:OP",
    "gated_activation": "dsl_kernels.ops.gated.binding:OP",
    "gated_delta_rule": "dsl_kernels.ops.delta_rule.binding:OP",
    "gated_delta_step": "dsl_kernels.ops.delta_rule.step:OP",
    "gated_rms_norm": "dsl_kernels.ops.gated_rms_norm.binding:OP",
    "rotary_embedding": "dsl_kernels.ops.rotary.binding:OP",
    "step_attention": "dsl_kernels.ops.step_attention.binding:OP",
    "thin_linear": "dsl_kernels.ops.thin_linear.binding:OP",
}


def registered_ops() -> dict[str, Op]:
    """Every op that has kernels, by name: built in, from an entry point, or registered."""
    return {op.name: op for op in load_all_ops() if op.builder}


def load_all_ops() -> list[Op]:
    load_overriding_ops()
    for name, value in _DIRECT_ONLY_OPS.items():
        if name not in registry.ops:
            _load(name, value)
    return list(registry.ops.values())


@functools.cache
def load_overriding_ops() -> None:
    """Register every op that may have a place in the dispatcher."""
    from importlib.metadata import distributions, entry_points

    for name, value in _BUILT_IN_OPS.items():
        _load(name, value)
    # Most environments have no entry point in our group. Parsing every package's entry points takes
    # three times as long as this text search.
    if any(_GROUP in (each.read_text("entry_points.txt") or "") for each in distributions()):
        for entry in entry_points(group=_GROUP):
            _load(entry.name, entry.value)


def _load(name: str, value: str) -> None:
    """Import the entry point `value`, which names an op, or a module that registers its own."""
    from importlib.metadata import EntryPoint

    try:
        if isinstance(loaded := EntryPoint(name, value, _GROUP).load(), Op):
            registry.register(loaded)
    except Exception as error:
        signals.reraise_if_from_handler(error)
        log.warn_once(value, f"Skipping the op {value}: {error!r}")
