"""The calls that each kind of layer makes in a pass, as a workload file would hold them.

A fused layer's kernel follows from dtypes and its variety, so its sizes need only be plausible.
Sizes that do matter are read from the attributes that transformers gives them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsl_kernels import Op
from dsl_kernels.fusion.experts import site as experts
from dsl_kernels.fusion.foresight.outlook import Outlook, held
from dsl_kernels.fusion.patterns import attention, gated, gated_norm, grouped, loss, norm, rotary
from dsl_kernels.fusion.report import Layer
from dsl_kernels.fusion.routines import convolution, delta_rule, mamba
from dsl_kernels.ops.host import dtype_name
from dsl_kernels.policy.attention import AttentionCall, by_hand
from dsl_kernels.policy.causal_conv1d import ConvCall, UpdateCall
from dsl_kernels.policy.cross_entropy import CrossEntropyCall
from dsl_kernels.policy.cumsum import CumsumCall
from dsl_kernels.policy.delta_rule import DeltaCall
from dsl_kernels.policy.experts import ExpertsCall
from dsl_kernels.policy.gated import GatedCall
from dsl_kernels.policy.gated_rms_norm import GatedNormCall
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.policy.rotary.calls import RotaryCall
from dsl_kernels.policy.scatter import ScatterCall
from dsl_kernels.policy.softmax import SoftmaxCall
from dsl_kernels.policy.sort import SortCall
from dsl_kernels.policy.topk import TopKCall

_ANY_WIDTH = 64
_GROUP = "num_key_value_groups"
_DROPOUTS = "attention_dropout", "attn_dropout", "dropout"


class Call(NamedTuple):
    op: str
    call: Any
    is_direct: bool = False
    """Whether it gets its kernel with no switch, and whatever the profile's rules say."""


def of_module(module: nn.Module, fused: Sequence[Layer], known: Outlook) -> Iterator[Call]:
    """Those of the module's own code, in which these layers are fused."""
    guesses = _FOR_STEPS if known.length == 1 else _FOR_SEQUENCES
    for layer in (each for each in fused if each.formula in guesses):
        op, guess = guesses[layer.formula]
        if call := guess(module, layer.detail, known):
            yield Call(op.name, call, is_direct=True)
    if isinstance(module, nn.Embedding) and known.trains and _is_learned(module):
        shape = module.num_embeddings, module.embedding_dim
        count = known.batch * known.length
        yield Call("embedding_backward", ScatterCall(shape, count, dtype_name(known.dtype)))
    elif isinstance(module, nn.LayerNorm):
        yield from _layer_norm(module, known)
    elif held(module, "is_causal") is not None and _calls_sdpa(module):
        if call := _attention(module, known, is_grouped=not known.mask):
            yield Call("attention", call)
    elif (chosen := _size(module, "top_k")) and (count := _size(module, "num_experts")):
        yield Call("topk", TopKCall((known.batch * known.length, count), chosen))


def of_sampling(model: Any, known: Outlook, config: Any) -> Iterator[Call]:
    """Those with which `generate` draws a token."""
    if not config.do_sample:
        return
    shape = known.batch, model.config.get_text_config(decoder=True).vocab_size
    if config.top_k:
        yield Call("topk", TopKCall(shape, min(config.top_k, shape[1])))
    yield Call("softmax", SoftmaxCall(shape))
    if config.top_p is not None and config.top_p < 1:
        yield from (Call("sort", SortCall(shape)), Call("cumsum", CumsumCall(shape)))


def _attention(module: Any, known: Outlook, *, is_grouped: bool) -> AttentionCall | None:
    """Unless `is_grouped`, the keys have been repeated for each head."""
    size, group = _size(module, "head_dim", "attention_head_size"), _size(module, _GROUP)
    if not (size and (heads := getattr(held(module, "config"), "num_attention_heads", 0))):
        return None
    dropout = next((x for name in _DROPOUTS if (x := held(module, name)) is not None), 0)
    return AttentionCall(
        batch=known.batch,
        heads=heads,
        kv_heads=heads // group if is_grouped and group > 1 else None,
        q_len=known.length,
        kv_len=known.past + known.length,
        head_dim=size,
        dtype=dtype_name(known.product_dtype),
        mask_dtype=known.mask,
        mask_layout="keys" if known.mask and known.length == 1 else "shared",
        causal=bool(held(module, "is_causal")) and known.length > 1 and not known.mask,
        dropout=module.training and bool(getattr(dropout, "p", dropout)),
        gradients="qkv" * known.trains,
    )


def _grouped(module: nn.Module, variety: str, known: Outlook) -> AttentionCall | None:
    """transformers repeats the keys only where there is a mask."""
    is_repeated = known.mask and _size(module, _GROUP) > 1
    return _attention(module, known, is_grouped=True) if is_repeated else None


def _by_hand(module: nn.Module, variety: str, known: Outlook) -> AttentionCall | None:
    """Only the plainest variety, which adds a mask to its scores."""
    if variety != "mask" or known.mask in (None, "bool"):
        return None
    if (call := _attention(module, known, is_grouped=True)) is None:
        return None
    sizes = call.batch * call.heads, call.q_len, call.kv_len, call.head_dim * bool(call.kv_heads)
    return call if by_hand.is_worth_it(*sizes) else None


def _layer_norm(module: nn.LayerNorm, known: Outlook) -> Iterator[Call]:
    own = [*module.parameters()]
    call = NormCall(
        (known.batch, known.length, *module.normalized_shape),
        "float32" if known.cast else dtype_name(known.dtype),
        dims=len(module.normalized_shape),
        parameters=len(own),
        gradients="x" + "wb"[: sum(each.requires_grad for each in own)] if known.trains else "",
    )
    yield Call("layer_norm", call)
    if known.trains:
        yield Call("layer_norm_backward", call)


def _norm(module: nn.Module, variety: str, known: Outlook) -> NormCall:
    weight = next(module.parameters(), None)
    width = _ANY_WIDTH if weight is None else weight.shape[-1]
    x = known.dtype if width == known.width else known.product_dtype
    return NormCall(
        (known.batch, known.length, width),
        dtype_name(x),
        weight_dtype=dtype_name(_dtype_of(weight, x)),
        out_dtype=dtype_name(_normed(x, weight, variety)),
        gradients="x" * known.trains,
    )


def _gated_norm(module: nn.Module, variety: str, known: Outlook) -> GatedNormCall:
    """Where the gate comes first, the input is from Mamba-2's scan, which gives float32."""
    weight, dtype = next(module.parameters()), known.product_dtype
    gate_first = variety.startswith("gate first")
    return GatedNormCall(
        (known.batch, known.length, _ANY_WIDTH),
        "float32" if gate_first and known.length > 1 else dtype_name(dtype),
        gate_first=gate_first,
        gate_dtype=dtype_name(dtype),
        weight_dtype=dtype_name(_dtype_of(weight, dtype)),
        gradients="x" * known.trains,
    )


def _gated(module: nn.Module, variety: Any, known: Outlook) -> GatedCall:
    shape = known.batch, known.length, _ANY_WIDTH
    return GatedCall(shape, dtype_name(known.product_dtype), variety, gradients=known.trains)


def _rotary(module: nn.Module, variety: str, known: Outlook) -> RotaryCall:
    """The tables have the hidden states' dtype. A norm of q may widen it."""
    weight = held(held(module, "q_norm"), "weight")
    q = _normed(known.product_dtype, weight, "weight")
    return RotaryCall(
        q_shape=(known.batch, 1, known.length, _ANY_WIDTH),
        table_shape=(known.length, _ANY_WIDTH),
        dtype=dtype_name(q),
        table_dtype=dtype_name(known.dtype),
        out_dtype=dtype_name(torch.promote_types(q, known.dtype)),
        interleaved=variety.startswith("interleaved"),
        gradients=known.trains,
    )


def _loss(module: nn.Module, variety: str, known: Outlook) -> CrossEntropyCall | None:
    shape, dtype = (known.batch * known.length, _ANY_WIDTH), dtype_name(known.product_dtype)
    call = CrossEntropyCall(shape, dtype, float32_loss=True, gradients=known.trains)
    return call if known.has_labels and dtype != "float32" else None


def _experts(module: nn.Module, activation: Any, known: Outlook) -> ExpertsCall:
    """The gate and the layout are those that models have with this activation."""
    gate: Any = {"relu2": "none", "clamped": "interleaved"}.get(activation, "halves")
    sizes = known.batch * known.length, _ANY_WIDTH, _ANY_WIDTH, 1, 1
    form = activation, gate, activation == "clamped"
    return ExpertsCall(*sizes, dtype_name(known.product_dtype), *form, gradients="x" * known.trains)


def _scan(module: nn.Module, variety: str, known: Outlook) -> DeltaCall:
    sizes = known.batch, known.length, 1, 1, _size(module, "head_k_dim", "ssm_state_size")
    return DeltaCall(*sizes, _ANY_WIDTH, dtype_name(known.product_dtype), gradients=known.trains)


def _convolution(module: nn.Module, variety: str, known: Outlook) -> ConvCall:
    weight, dtype = _filters(module), known.product_dtype
    return ConvCall(
        known.batch,
        len(weight),
        known.length,
        dtype_name(dtype),
        weight.shape[-1],
        silu=bool(held(module, "activation")),
        weight_dtype=dtype_name(_dtype_of(weight, dtype)),
        gradients="xw" * known.trains,
    )


def _convolution_step(module: nn.Module, variety: str, known: Outlook) -> UpdateCall:
    weight, dtype = _filters(module), dtype_name(known.product_dtype)
    channels, width, silu = len(weight), weight.shape[-1], bool(held(module, "activation"))
    return UpdateCall(known.batch, channels, dtype, width, width, silu, dtype_name(weight.dtype))


def _calls_sdpa(module: nn.Module) -> bool:
    return getattr(held(module, "config"), "_attn_implementation", None) == "sdpa"


def _is_learned(module: nn.Module) -> bool:
    return getattr(held(module, "weight"), "requires_grad", True)


def _filters(module: nn.Module) -> Tensor:
    return next(held(each, "weight") for each in module.children() if isinstance(each, nn.Conv1d))


def _normed(dtype: torch.dtype, weight: Tensor | None, variety: str) -> torch.dtype:
    """A plain weight multiplies last, and so widens the result. One with an offset does not."""
    return torch.promote_types(dtype, _dtype_of(weight, dtype)) if variety == "weight" else dtype


def _dtype_of(weight: Tensor | None, default: torch.dtype) -> torch.dtype:
    """A sharded weight is cast when it is gathered."""
    return weight.dtype if type(weight) is nn.Parameter else default


def _size(module: nn.Module, *names: str) -> int:
    return next((x for name in names if type(x := held(module, name)) is int), 0)


Guesses = dict[str, tuple[Op, Callable[..., Any]]]
"""By the title of a fused formula: its op, and `guess(module, variety, known)` for the call."""


def _by_title(*pairs: tuple[Any, Callable[..., Any]]) -> Guesses:
    return {formula.title: (formula.op, guess) for formula, guess in pairs}


_ALWAYS = {experts.TITLE: (experts.OP, _experts)} | _by_title(
    (norm.PATTERN, _norm),
    (gated_norm.PATTERN, _gated_norm),
    (gated.PATTERN, _gated),
    (rotary.PATTERN, _rotary),
    (loss.PATTERN, _loss),
    (grouped.PATTERN, _grouped),
    (attention.PATTERN, _by_hand),
    (delta_rule.SCAN, _scan),
)
_FOR_SEQUENCES = _ALWAYS | _by_title((mamba.SCAN, _scan), (convolution.WHOLE, _convolution))
_FOR_STEPS = _ALWAYS | _by_title((mamba.STEP, _scan), (convolution.STEP, _convolution_step))
