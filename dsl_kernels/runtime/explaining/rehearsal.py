"""Runs a model's forward pass in stock, shows each op's call, and leaves the model as it was."""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import bypass, tensors
from dsl_kernels.runtime.stack import module_calls

Visit = Callable[[nn.Module | None, Any, tuple[Any, ...], dict[str, Any]], bool]
"""`visit(layer, overload, args, kwargs)` says whether to skip the calls that the op is made of."""

_NEEDS_GRADIENT = "needs_gradient"


def rehearse(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: set[str], visit: Visit
) -> None:
    """Visits the calls of the `wanted` ops, such as `aten::sort`, as a hook would get them."""
    state = [*model.parameters(), *model.buffers()]
    _check(model, state)
    given = tensors.among(args, kwargs)
    args, kwargs = copy.deepcopy((args, kwargs), {id(each): _copy_of(each) for each in given})
    gpus = {each.device.index for each in (*state, *given) if each.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            _protect(module, stack)
        stack.enter_context(bypass.hooks_bypassed())
        # Autograd would take composite ops apart before the mode saw them, and keep activations.
        stack.enter_context(compat.BelowAutograd())
        with _Visitor(set(map(id, model.modules())), wanted, visit):
            model(*args, **kwargs)


def _check(model: nn.Module, state: list[Tensor]) -> None:
    """Refuses a model whose forward pass changes it in a way that cannot be undone."""
    if any(map(nn.parameter.is_lazy, state)):
        raise ValueError("the model has lazy layers, so call it once before explaining it")
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        sharded = fsdp.FSDPModule, fsdp.FullyShardedDataParallel
        if any(isinstance(each, sharded) for each in model.modules()):
            raise ValueError("the model is sharded, so explain it before FSDP wraps it")


def _copy_of(tensor: Tensor) -> Tensor:
    """A copy with the same strides, on which a route may depend."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.detach().clone()
    if 0 in tensor.stride():  # Nothing can write to it.
        return tensor
    twin = tensor.detach().new_empty_strided(tensor.shape, tensor.stride())
    return twin.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _protect(module: nn.Module, stack: ExitStack) -> None:
    """When the stack closes, the module's attributes and buffers are as they are now."""
    for each in vars(module), *vars(module).values():
        if type(each) in (dict, OrderedDict, list, set):
            stack.callback(_refill, each, each.copy())
    for name, buffer in [*module.named_buffers(recurse=False)]:
        stack.callback(setattr, module, name, buffer)
        setattr(module, name, buffer.clone())


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)


class _Visitor(compat.TorchDispatchMode):
    def __init__(self, layers: set[int], wanted: set[str], visit: Visit) -> None:
        super().__init__()
        self._layers, self._wanted, self._visit = layers, wanted, visit

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs, overload, is_whole = kwargs or {}, function.name(), False
        inputs = tensors.among(args, kwargs)
        if overload.partition(".")[0] in self._wanted:
            is_whole = self._visit(self._layer(), function, tuple(map(_as_hooked, args)), kwargs)
        backend = "CUDA" if any(each.is_cuda for each in inputs) else "CPU"
        has_parts = overload.startswith("aten::") and compat.is_composite(overload, backend)
        if has_parts and not is_whole:
            with self:
                return compat.run_composite(function, *args, **kwargs)
        result = function(*args, **kwargs)
        if torch.is_grad_enabled() and overload != "aten::detach" and any(map(_is_tracked, inputs)):
            for each in tensors.among([result], {}):
                vars(each)[_NEEDS_GRADIENT] = each.is_floating_point()
        return result

    def _layer(self) -> nn.Module | None:
        """The model's innermost running module."""
        return next((x.module for x in module_calls() if id(x.module) in self._layers), None)


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad or vars(tensor).get(_NEEDS_GRADIENT, False)


def _as_hooked(value: Any) -> Any:
    """With autograd on, this argument would need a gradient."""
    is_tracked = isinstance(value, Tensor) and _is_tracked(value)
    return value.detach().requires_grad_() if is_tracked else value
