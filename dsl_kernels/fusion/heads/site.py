"""Has a model's output projection give a stand-in for its logits, during one training call."""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels import Decline
from dsl_kernels.fusion import code, patches, sites
from dsl_kernels.fusion.guards import DECLINED
from dsl_kernels.fusion.heads.deferred import Deferred, Projection
from dsl_kernels.fusion.heads.dropped import DroppedLogits
from dsl_kernels.fusion.patches import Patch
from dsl_kernels.fusion.report import Layer
from dsl_kernels.fusion.slots import original_of
from dsl_kernels.ops.cross_entropy.binding import OP
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import switches, tensors

TITLE = "an output projection with its loss"
_LABELS = "labels", "label", "targets", "target"


def drop_logits(model: nn.Module) -> list[Layer]:
    """Patches each module that takes labels and has a linear layer of its own."""
    found = [_patched(*each) for each in model.named_modules() if _is_candidate(each[1])]
    reason = f"no module with an nn.Linear of its own takes {' or '.join(_LABELS[::2])}"
    return found or [Layer("", type(model).__name__, TITLE, False, reason)]


def _is_candidate(module: nn.Module) -> bool:
    return bool(code.has_users_forward(module) and _head_of(module) and _labels_of(type(module)))


def _head_of(module: nn.Module) -> nn.Linear | None:
    """Only a child will do. A module in between might free the weight before the loss is taken."""
    layers = (each for each in module.children() if isinstance(each, nn.Linear))
    return max(layers, key=lambda each: each.out_features, default=None)


def _labels_of(kind: type) -> tuple[int, str] | None:
    """The place and the name of that argument of `forward`."""
    _, *names = inspect.signature(original_of(kind, "forward")).parameters
    return next(((at, name) for at, name in enumerate(names) if name in _LABELS), None)


def _patched(name: str, module: nn.Module) -> Layer:
    kind, reason = type(module), None
    forward = original_of(kind, "forward")
    if obstacle := compat.obstacle(OP, compat.FUNCTION_MODES):
        reason = obstacle.reason
    elif patches.current(module, forward) is not forward:
        reason = "another formula in its forward is fused"
    elif patches.is_replaced(module, "forward", forward):
        reason = "other code has replaced its forward"
    else:
        serve = functools.partial(_serve, _labels_of(kind))
        patches.patch_method(module, "forward", Patch(forward, serve))
    return Layer(name, kind.__name__, TITLE, reason is None, reason or "no logits are kept")


def _serve(labels: Any, patch: Patch, module: nn.Module, args: Any, kwargs: Any) -> Any:
    place, name = labels
    has_labels = (args[place] if place < len(args) else kwargs.get(name)) is not None
    is_training = has_labels and module.training and torch.is_grad_enabled()
    if not (is_training and sites.is_ordinary_thread()) or switches.router_of(OP).off:
        return DECLINED
    head, call = _head_of(module), _Call()
    # The attribute stays for this call alone, so no other layer's class or guards are touched.
    own = functools.partial(call.project, head)
    if not (head and _is_bare(head) and vars(head).setdefault("forward", own) is own):
        _count_kept("other code hooks, wraps or has replaced the output projection")
        return DECLINED
    try:
        outputs = patch.__wrapped__(module, *args, **kwargs)
    finally:
        del vars(head)["forward"]
    return call.finish(outputs)


def _is_bare(head: nn.Linear) -> bool:
    return type(head).forward is nn.Linear.forward and not any(compat.hook_tables(head))


class _Call:
    def __init__(self) -> None:
        self._thread, self._projections = threading.get_ident(), list[Projection]()
        self._saving = compat.saved_tensor_hooks(False)

    @torch.compiler.disable
    def project(self, head: Any, input: Tensor) -> Tensor:
        operands = input, head.weight, head.bias
        is_ours = threading.get_ident() == self._thread and torch.is_grad_enabled()
        # The second pass of a checkpoint round the projection would come after the call.
        is_checkpointed = compat.saved_tensor_hooks(False) != self._saving
        if is_ours and not is_checkpointed and tensors.are_plain(tensors.among(operands, {})):
            self._projections.append(projection := Projection(*operands))
            return projection.logits()
        return nn.functional.linear(*operands)

    def finish(self, outputs: Any) -> Any:
        for each in self._projections:
            each.is_dropped = each.has_loss and each.needed_by is None
            if each.needed_by:
                _count_kept(f"the model's own code needs them for {each.needed_by}")
            elif not each.has_loss:
                _count_kept("the model took no cross-entropy of them")
        return compat.map_only(Deferred, _for_the_caller, outputs)


def _for_the_caller(logits: Deferred) -> Any:
    return DroppedLogits() if logits.recipe.projection.is_dropped else logits.computed("the caller")


def _count_kept(reason: str) -> None:
    why = Decline(f"a model's logits were kept, because {reason}")
    switches.router_of(OP).decline(why).tally.count += 1
