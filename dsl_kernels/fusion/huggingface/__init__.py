"""All that fusion knows of the names in transformers and in its `kernels` package.

Neither is imported. If one of these names goes, what needs it is left alone. This module is about
layers, `implementations` about the ways to run experts, and `generation` about `generate`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

from dsl_kernels.fusion.patches import FunctionPatch, unpatched
from dsl_kernels.fusion.slots import original_of

_LAYER_MODULES = "kernels._internals.layer.layer", "kernels.layer.layer"
_HUB_WRAPPERS = "transformers.integrations.hub_kernels"
_WRAPPERS = "accelerate.hooks"
_UTILITIES = "transformers.utils.import_utils"
_FLAGS = "is_torchdynamo_compiling", "is_torchdynamo_exporting"
_CAPTURES, _MODELS = "transformers.utils.output_capturing", "transformers.modeling_utils"
_KERNELIZES, _CHOSEN, _ACTIVE = "set_use_kernels", "implementation", "_ACTIVE_KERNEL_FUNCS"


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


def is_switch(function: Any) -> bool:
    """Whether it is the wrapper that runs a package's kernel if it can, or else PyTorch code."""
    is_theirs = (
        type(function) is FunctionType and function.__globals__.get("__name__") == _HUB_WRAPPERS
    )
    return is_theirs and _CHOSEN in function.__code__.co_freevars


def has_package(switch: Any) -> bool:
    cell = switch.__closure__[switch.__code__.co_freevars.index(_CHOSEN)]
    return cell.cell_contents is not switch.__wrapped__


def function_in(value: Any) -> Any:
    """The function that `kernels` has wrapped in this module, or else the value itself."""
    forward = getattr(type(value), "forward", None)
    if not (type(forward) is FunctionType and only_forwards(forward)):
        return value
    return inspect.getclosurevars(forward).nonlocals.get("func", value)


def hub_finder(value: Any) -> Callable[[], Any]:
    """A function, which Dynamo can trace, for the Hub kernel that a call of `value` would run."""
    if function_in(value) is value:
        return lambda: None
    own = type(value).forward
    chosen = own.__globals__.get(_ACTIVE)  # Older releases have no such choice for each layer.

    def find() -> Any:
        active = None if chosen is None else chosen.get()
        forward = getattr(value.forward, "__func__", value.forward)
        forward = active[id(value)][1] if active and id(value) in active else forward
        return None if forward is own else forward

    return find


def with_forward(wrapper: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    twin = type(wrapper)()
    twin.forward = MethodType(forward, twin)
    return twin


def is_fallback_notice(name: str, callers: list[FunctionType]) -> bool:
    """Whether this is transformers' warning that it runs its slow code, which a kernel replaces."""
    is_wrapper = bool(callers) and callers[-1].__globals__.get("__name__") == _HUB_WRAPPERS
    return is_wrapper and name == "warning_once"


def in_use(module: nn.Module, named: dict[str, Any]) -> dict[str, Any]:
    """A method's globals, where the module's own attention function stands for their registry."""
    kind = getattr(sys.modules.get(_MODELS), "AttentionInterface", ())
    registries = {word: each for word, each in named.items() if isinstance(each, kind)}
    chosen = registries and getattr(getattr(module, "config", None), "_attn_implementation", None)
    if not chosen or chosen == "eager":
        return named
    others = {word: each for word, each in named.items() if "eager_attention" not in word}
    return others | {word: each.get(chosen) for word, each in registries.items()}


class RegistryPatch(FunctionPatch):
    """Takes the place of the registry of attention functions, and patches one of them."""

    def __init__(self, registry: Any, patch: FunctionPatch) -> None:
        super().__init__(registry, patch.find)
        self._patch = patch

    def get_interface(self, /, *args: Any, **kwargs: Any) -> Any:
        found = self._registry.get_interface(*args, **kwargs)
        return self._patch if found is self._patch.__wrapped__ else found

    def __getitem__(self, name: str) -> Any:
        found = self._registry[name]
        return self._patch if found is self._patch.__wrapped__ else found

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry)

    @property
    def _registry(self) -> Any:
        return self.__wrapped__


def is_idle_collector(hook: Any) -> bool:
    """Whether it is the hook behind `output_attentions` and the like, with nothing to collect."""
    if getattr(hook, "__module__", None) != _CAPTURES or "key" not in hook.__code__.co_freevars:
        return False
    key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    collector = hook.__globals__.get("_active_collector")
    return collector is not None and key not in (collector.get() or ())


def only_moves_results(frame: FrameType) -> bool:
    """Whether it is accelerate's wrapper of a `forward`, with the hook that `device_map` adds."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != (_WRAPPERS, "new_forward"):
        return False
    hook = getattr(frame.f_locals.get("module"), "_hf_hook", None)
    return type(hook) is frame.f_globals.get("AlignDevicesHook")


def _bound(module: nn.Module, value: Any) -> Any:
    is_bound = type(value) is MethodType and value.__self__ is module
    return unpatched(value.__func__) if is_bound else None


def _is_from_the_hub(function: Any) -> bool:
    loaded = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _LAYER_MODULES)
    return any(layer.forward is function for layers in loaded for layer in layers.values())
