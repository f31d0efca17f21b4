"""Routes PyTorch's own `flex_attention`, which is plain Python that the dispatcher never sees.

Programs import the function by name, often before routing is on, so replacing the module's
attribute would miss them. The function's code is replaced instead. Like a hook in the dispatcher,
the new code is never removed, and passes calls to the original while routing is off.
"""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.flex_attention import blocks, original
from dsl_kernels.ops.flex_attention.binding import OP, autocast
from dsl_kernels.ops.flex_attention.mods import Mods
from dsl_kernels.runtime.dispatch import checkpoints, hooks, switches
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.reporting import recording

_router, _run = switches.router_of(OP), direct(OP)


def install(module: ModuleType) -> None:
    function = module.flex_attention
    if not original.is_intact(module):
        return
    if list(inspect.signature(function).parameters) != list(inspect.signature(_body).parameters):
        warn_once(__name__, "This PyTorch's flex_attention has new parameters, and is not routed.")
        return
    original.keep(module)
    vars(module)[_dsl_kernels_route.__name__] = _dsl_kernels_route
    function.__code__ = _body.__code__.replace(co_name=function.__name__)


def _body(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    *,
    return_aux: Any,
) -> Any:
    """The code that replaces PyTorch's. It runs with that function's defaults and globals."""
    options = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    return _dsl_kernels_route(query, key, value, options, return_aux)


def _dsl_kernels_route(
    query: Tensor, key: Tensor, value: Tensor, options: tuple[Any, ...], return_aux: Any
) -> Any:
    if not torch.compiler.is_compiling():
        is_on = checkpoints.was_on(_router, _router.hooked)
        is_recorded = recording.active and not _router.off
        if (is_on or is_recorded) and _is_valid(query, key, value, options[1]):
            arguments = *autocast(query, key, value), *options, return_aux, Mods(raises=False)
            if is_on:
                return _run(*arguments)
            hooks.record(OP, arguments, {})
    return original.flex_attention(query, key, value, *options, return_aux=return_aux)


def _is_valid(query: Any, key: Any, value: Any, block_mask: Any) -> bool:
    """Whether PyTorch's function accepts these arguments.

    Our direct function accepts more, but a call that PyTorch rejects must fail with routing on too.
    """
    if not all(isinstance(each, Tensor) and each.dim() == 4 for each in (query, key, value)):
        return False
    is_longer = block_mask is not None and blocks.is_longer(block_mask, query, key)
    return not (is_longer or blocks.needs_expanding(query, key, block_mask))
