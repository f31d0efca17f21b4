"""The names that decoding needs of `generate`, and of transformers' caches and masks."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from dsl_kernels.fusion.slots import original_of

_UTILITIES = "transformers.utils.import_utils"
_GENERATION, _CACHES = "transformers.generation.utils", "transformers.cache_utils"
_MASKS = "transformers.masking_utils"
_CACHE_NAMES = "cache", "past_key_values", "cache_params"
_CACHE_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}

DECODING_METHODS = {
    "_sample": None,
    "_beam_search": "it is a beam search",
    "_assisted_decoding": "it is assisted decoding",
}
"""The loops of `generate`, each with the reason if it is not served."""
REGISTRIES = {"_registered_model_output_types", "_CAN_RECORD_REGISTRY"}
"""Globals that grow as other models are used, and that change no step."""
SOURCE_MASK = "attention_mask"
SOURCE_INPUTS = SOURCE_MASK, "encoder_outputs"
"""The inputs of an encoder-decoder that are as long as the encoder's text."""

_is_capturing = ContextVar("is_capturing", default=False)


def generation_mixin(module: nn.Module) -> type | None:
    mixin: Any = getattr(sys.modules.get(_GENERATION), "GenerationMixin", None)
    return mixin if mixin and isinstance(module, mixin) else None


def loop_obstacle(arguments: Mapping[str, Any]) -> str | None:
    """Why a call of the sampling loop, with these arguments by name, is not served."""
    if not arguments.keys() >= {"self", "generation_config", "stopping_criteria"}:
        return "this release of transformers has another loop"
    config = arguments["generation_config"]
    if config.output_attentions or config.output_hidden_states:
        return "it returns attentions or hidden states"
    return "its ranks keep in step" if arguments.get("synced_gpus") else None


def decoding_obstacle(model: Any) -> str | None:
    kind = getattr(model.config.get_text_config(decoder=True), "_attn_implementation", None)
    return None if kind in (None, "sdpa", "eager") else f"its attention is {kind}"


def sure_length(config: Any, criteria: Iterable[Any]) -> int:
    """The length that the text is sure to reach, whatever its tokens are."""
    lengths = [config.max_length or sys.maxsize]
    for each in criteria:
        name = type(each).__name__ if is_library(type(each).__module__) else None
        if name == "MaxLengthCriteria":
            lengths.append(each.max_length)
        else:  # Below the least length, a logits processor rules the end token out.
            lengths.append((config.min_length or 0) + 1 if name == "EosTokenCriteria" else 0)
    return int(min(lengths))


def is_idle_hook(hook: Any) -> bool:
    """Whether it only collects hidden states that are asked for, or asks for gradients."""
    module, name = (str(getattr(hook, each, "")) for each in ("__module__", "__name__"))
    is_theirs = module.startswith(("transformers.", "peft."))
    return is_theirs and name.startswith(("output_capturing_hook", "make_inputs_require_grad"))


def is_library(module: str | None) -> bool:
    return str(module).startswith("transformers.")


def position_limit(model: Any) -> int:
    """The length at which the model may run out of a table of positions."""
    config = model.config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions", "max_seq_len"
    limits = (getattr(config, name, None) for name in names)
    return min((each for each in limits if type(each) is int and each > 0), default=sys.maxsize)


def mask_name(model: Any) -> str | None:
    """The input that masks the decoder's own text, if the model has one."""
    name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    return name if name in _parameters(original_of(type(model), "forward")) else None


def may_be_read(output: str) -> bool:
    """Whether a loop that collects no hidden states may read this field of a step's outputs."""
    return "hidden_state" not in output and not output.startswith("encoder_")


def cache_among(inputs: Mapping[str, Any]) -> tuple[str, Any]:
    found = ((name, inputs[name]) for name in _CACHE_NAMES if inputs.get(name) is not None)
    return next(found, ("", None))


def is_cache_seen(config: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the caller gets the cache back, or passed it in."""
    return config.return_dict_in_generate or hasattr(cache_among(kwargs)[1], "_is_user_defined")


def cache_obstacle(cache: Any) -> str | None:
    if cache is None:
        return "it has no cache"
    for part in _parts_of(cache):
        layers = getattr(part, "layers", ())
        if _stock_name(part) != "DynamicCache":
            return f"its cache is a {type(part).__name__}"
        if odd := [each for each in layers if _stock_name(each) not in _CACHE_LAYERS]:
            return f"its cache has a {type(odd[0]).__name__}"
        if part.offloading or any(getattr(each, "record_past", False) for each in layers):
            return "its cache is offloaded, or records its past"
    return None


def cache_layers(cache: Any) -> tuple[list[Any], list[Any]]:
    """The decoder's own layers, and those that hold what an encoder made."""
    own, cross, *_ = *(each.layers for each in _parts_of(cache)), []
    return own, cross


def cache_with(cache: Any, own: list[Any], cross: list[Any]) -> Any:
    """A cache like this one, with other layers."""
    twin = copy.copy(cache)
    vars(twin).pop("_is_user_defined", None)
    if len(parts := _parts_of(cache)) == 1:
        twin.layers, twin.layer_class_to_replicate = own, None
    else:
        twin.self_attention_cache = cache_with(parts[0], own, [])
        twin.cross_attention_cache = cache_with(parts[1], cross, [])
        twin.is_updated = dict(cache.is_updated)
    return twin


def is_state(name: str) -> bool:
    """Whether a step may change this attribute of a cache's layer in place."""
    return name in ("conv_states", "recurrent_states", "cumulative_length_linear")


@contextmanager
def told_of_capture() -> Iterator[None]:
    """In this thread, transformers then builds its masks without reading any tensor's values."""
    token = _is_capturing.set(True)
    try:
        yield
    finally:
        _is_capturing.reset(token)


@functools.cache
def listen_for_captures() -> None:
    """Makes `told_of_capture` work, and changes nothing outside it."""

    # A fixed mask is long enough for any window, but a window's offset is a tensor.
    def padding_mask(mask: Any, length: int, offset: Any) -> Any:
        return mask

    answers: dict[tuple[str, str], Callable[..., Any]] = {
        (_UTILITIES, "is_cuda_stream_capturing"): lambda: True,
        (_MASKS, "prepare_padding_mask"): padding_mask,
    }
    for (module, name), answer in answers.items():
        if function := getattr(sys.modules.get(module), name, None):
            setattr(sys.modules[module], name, _during_captures(function, answer))


def _during_captures(function: Any, answer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_ours = not is_dynamo_compiling() and _is_capturing.get()
        return (answer if is_ours else function)(*args, **kwargs)

    return either


@functools.lru_cache(maxsize=64)
def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _parts_of(cache: Any) -> list[Any]:
    if _stock_name(cache) == "EncoderDecoderCache":
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _stock_name(value: Any) -> str | None:
    return type(value).__name__ if type(value).__module__ == _CACHES else None
