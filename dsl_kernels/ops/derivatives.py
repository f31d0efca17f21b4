"""Gradients of a formula, for a backward's fallback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from dsl_kernels.runtime import compat


def pull_back(function: Callable[..., Any], inputs: tuple[Any, ...], grads: Any) -> tuple[Any, ...]:
    """The inputs' gradients. `grads(results)` gives those of the function's results.

    It uses `torch.func`, which works inside a custom op, where autograd does not. That refuses to
    run under saved-tensor hooks, so they are suspended.
    """
    with ExitStack() as suspended:
        while innermost := compat.saved_tensor_hooks(True):
            hooks = torch.autograd.graph.saved_tensors_hooks(*innermost)
            hooks.__exit__()
            suspended.callback(hooks.__enter__)
        results, pull, *_ = torch.func.vjp(function, *inputs)
        return tuple(pull(grads(results)))
