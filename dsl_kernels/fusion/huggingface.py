"""All that fusion knows of the names in transformers and in its `kernels` package.

Neither is imported here. If one of these names goes, the layers that need it are left alone.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from dsl_kernels.fusion.patches import unpatched
from dsl_kernels.fusion.slots import original_of

_LAYER_MODULES = "kernels._internals.layer.layer", "kernels.layer.layer"
_HUB_WRAPPERS = "transformers.integrations.hub_kernels"
_UTILITIES = "transformers.utils.import_utils"
_FLAGS = "is_torchdynamo_compiling", "is_torchdynamo_exporting"
_KERNELIZES = "set_use_kernels"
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


def takes_hub_kernels(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def hub_forwards(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """The Hub kernels that are bound to the module, whether as its `forward` or under a wrapper."""
    if takes_hub_kernels(module):
        yield from filter(
            _is_from_the_hub, (_bound(module, each) for each in vars(module).values())
        )


def standing_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The function of the module's own `forward`, if it is the class's or stands in for that."""
    function = _bound(module, vars(module).get("forward"))
    return (
        function
        if function is original_of(type(module), "forward") or _is_from_the_hub(function)
        else None
    )


def hub_forward(module: nn.Module) -> Callable[..., Any] | None:
    function = standing_forward(module)
    return None if function is original_of(type(module), "forward") else function


def kernelizing_method(module: nn.Module) -> str | None:
    """The method with which a model binds its Hub kernels anew. `train` and `eval` call it."""
    method = original_of(type(module), _KERNELIZES)
    return _KERNELIZES if "kernels" in sys.modules and type(method) is FunctionType else None


def is_flag(function: Any) -> bool:
    """Whether it is transformers' way to read one of PyTorch's modes."""
    utilities = sys.modules.get(_UTILITIES)
    return any(function is getattr(utilities, name, ...) for name in _FLAGS)


def only_forwards(function: FunctionType) -> bool:
    """Whether it is the `kernels` package's own routing, which does not look at its arguments."""
    return function.__globals__.get("__name__") in _LAYER_MODULES


def is_fallback_notice(name: str, callers: list[FunctionType]) -> bool:
    """Whether this is transformers' warning that it runs its slow code, which a kernel replaces."""
    is_wrapper = bool(callers) and callers[-1].__globals__.get("__name__") == _HUB_WRAPPERS
    return is_wrapper and name == "warning_once"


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


def _bound(module: nn.Module, value: Any) -> Any:
    is_bound = type(value) is MethodType and value.__self__ is module
    return unpatched(value.__func__) if is_bound else None


def _is_from_the_hub(function: Any) -> bool:
    loaded = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _LAYER_MODULES)
    return any(layer.forward is function for layers in loaded for layer in layers.values())
