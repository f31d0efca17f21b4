"""Logits that are computed only if something other than a cross-entropy needs them.

An op that moves whole rows is done to the projection's input. One that treats each logit alone is
noted, and is done to each chunk of the loss. Any other op has all the logits computed as the code
asked for them, and gets those.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dsl_kernels.fusion import vocabulary
from dsl_kernels.fusion.heads import dropped
from dsl_kernels.fusion.simulation import autocast_dtype
from dsl_kernels.ops.linear_cross_entropy.formula import Loss
from dsl_kernels.ops.linear_cross_entropy.function import reduced
from dsl_kernels.policy.rows.arguments import REDUCTIONS
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import tensors

Step = Callable[[Tensor], Tensor]

_FACTS = {"shape", "size", "ndim", "dim", "numel", "len"}
_FACTS |= {"dtype", "device", "is_cuda", "requires_grad"}
_ELEMENTWISE = {"add", "sub", "mul", "rmul", "div", "truediv", "tanh", "sigmoid"}
_CASTS = {"float", "to", "type"}
_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_LOSS = inspect.signature(F.cross_entropy)


class Projection:
    """One call of the output projection, and all that has been made of its result."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self.has_loss = self.is_dropped = False
        self.needed_by: str | None = None
        """What had the logits computed, if anything has."""
        kind, dtype = x.device.type, autocast_dtype(x.device.type)
        self.autocast = functools.partial(torch.autocast, kind, dtype, enabled=dtype is not None)
        self._hooks = compat.saved_tensor_hooks(False)
        self._x = x.clone()  # The code may change its own.
        self._steps: list[tuple[int, Step]] = []
        """How each stand-in but the first comes from an earlier one."""
        self._values: list[Tensor] = []

    def logits(self) -> Deferred:
        with torch.no_grad():  # It gives the dtype, or stock's error, and has nothing to compute.
            like = F.linear(self._x[None][:0], self.weight[:0])
        return Deferred.of(_Recipe(self, 0, self._x, (), 0), like.dtype)

    def may_wait(self) -> bool:
        """The second pass of a checkpoint that began after the projection would come too late."""
        is_as_it_was = torch.is_grad_enabled() and compat.saved_tensor_hooks(False) == self._hooks
        return is_as_it_was and not self.is_dropped

    def note(self, source: int, step: Step) -> int:
        self._steps.append((source, step))
        return len(self._steps)

    def value(self, number: int, needed_by: str) -> Tensor:
        """All are computed at once, since the op that needs one may change it in place.

        They are computed in the modes of the projection's call, and not in those of that op.
        """
        if self.is_dropped:
            dropped.refuse()
        if self.needed_by is None:
            with torch.inference_mode(False), torch.enable_grad(), self.autocast(), self._saved():
                values = [F.linear(self._x, self.weight, self.bias)]
                for source, step in self._steps:
                    values.append(step(values[source]))
            self._values, self.needed_by = values, needed_by
        return self._values[number]

    def _saved(self) -> AbstractContextManager[Any]:
        """Any hooks turn autograd's version check off, so none are set unless they must be."""
        if compat.saved_tensor_hooks(False) == self._hooks:
            return nullcontext()
        return saved_tensors_hooks(*self._hooks or [Tensor.detach] * 2)


class _Recipe(NamedTuple):
    projection: Projection
    number: int
    """Its place among the projection's values."""
    rows: Tensor
    """The projection's input, with its rows where these logits have theirs."""
    steps: tuple[Step, ...]
    """What has been done to each logit."""
    widenings: int
    """How many of the last steps only cast to float32, which the loss does with no copy."""


class Deferred(Tensor):
    """It has the shape and the dtype of the logits, and one element, which is NaN."""

    recipe: _Recipe

    @staticmethod
    def of(recipe: _Recipe, dtype: torch.dtype) -> Deferred:
        rows, weight, bias = recipe.rows, recipe.projection.weight, recipe.projection.bias
        element = _Unreachable.apply(dtype, rows, weight, bias)
        made: Deferred = element.expand(*rows.shape[:-1], len(weight)).as_subclass(Deferred)
        made.recipe = recipe
        return made

    def computed(self, needed_by: str) -> Tensor:
        return self.recipe.projection.value(self.recipe.number, needed_by)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if compat.is_compiling():  # Dynamo is taking the stand-in's own measure, for its guards.
            with compat.DisableTorchFunction():
                return function(*args, **kwargs)
        if args and type(args[0]) is Deferred and args[0].recipe.projection.needed_by is None:
            with compat.DisableTorchFunction():
                if (answer := _without_logits(name, function, args, kwargs)) is not None:
                    return answer
        args, kwargs = compat.map_only(Deferred, lambda x: x.computed(name), (args, kwargs))
        return function(*args, **kwargs)


class _Unreachable(torch.autograd.Function):
    """An autograd function is handed the stand-in itself, so its gradient would come here."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, rows: Tensor, *parameters: Any) -> Tensor:
        return rows.new_full((), torch.nan, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError(
            "this model hands its logits to a torch.autograd.Function, so it cannot be fused with"
            " keep_logits=False"
        )


def _name_of(function: Any) -> str:
    """An op that works in place keeps its underscore."""
    if function.__name__ == "__get__":
        return str(function.__self__.__name__)
    return vocabulary.name_of(function) + "_" * vocabulary.is_in_place(function, {})


def _without_logits(name: str, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """The call's result, or None if it needs the logits."""
    logits, *others = args
    if name in _FACTS:
        return function(*args, **kwargs)
    if not logits.recipe.projection.may_wait():
        return None
    if function is F.cross_entropy:
        return _loss(logits, **_LOSS.bind(*args, **kwargs).arguments)
    if name == "getitem":
        return _indexed(logits, *others)
    given = tensors.among(others, kwargs)
    if given and not (name in _ELEMENTWISE and not kwargs and _is_same_for_all_rows(given, logits)):
        return None
    others = _copied(others)

    def step(x: Tensor) -> Any:
        return function(x, *others, **kwargs)

    if name in _RESHAPES:
        return _reshaped(logits, step)
    return _mapped(logits, step, is_cast=name in _CASTS) if name in _CASTS | _ELEMENTWISE else None


def _is_same_for_all_rows(given: Sequence[Tensor], logits: Deferred) -> bool:
    """Whether these are constants, such as a buffer with a bias for each class."""
    shapes = (), logits.shape[-1:], (1, logits.shape[-1])
    fit = all(each.shape in shapes and not each.requires_grad for each in given)
    return fit and logits.ndim > 1 and tensors.are_plain(given)


def _copied(arguments: Sequence[Any]) -> list[Any]:
    """The code may change its own tensors before a step that has them is run."""
    return [each.clone() if isinstance(each, Tensor) else each for each in arguments]


def _next(logits: Deferred, step: Step, dtype: torch.dtype, **changes: Any) -> Deferred:
    recipe = logits.recipe
    number = recipe.projection.note(recipe.number, step)
    return Deferred.of(recipe._replace(number=number, **changes), dtype)


def _reshaped(logits: Deferred, step: Step) -> Deferred | None:
    like, rows = step(torch.empty_like(logits, device="meta")), logits.recipe.rows
    if (like.shape[-1:], like.dtype) != (logits.shape[-1:], logits.dtype):
        return None
    return _next(logits, step, like.dtype, rows=rows.reshape(*like.shape[:-1], rows.shape[-1]))


def _indexed(logits: Deferred, index: Any) -> Deferred | None:
    parts = index if type(index) is tuple else (index,)
    if not all(each is ... or type(each) in (int, slice, Tensor) for each in parts):
        return None
    takes_all_classes = any(type(each) is slice and each == slice(None) for each in parts[-1:])
    if not takes_all_classes and sum(_dims_taken(x, logits.ndim) for x in parts) >= logits.ndim:
        return None
    step = operator.itemgetter(tuple(_copied(parts)))
    return _next(logits, step, logits.dtype, rows=step(logits.recipe.rows))


def _dims_taken(part: Any, ndim: int) -> int:
    if type(part) is Tensor and part.dtype in (torch.bool, torch.uint8):
        return int(part.ndim)
    return ndim if part is ... else 1


def _mapped(logits: Deferred, step: Step, *, is_cast: bool) -> Deferred | None:
    recipe = logits.recipe
    like = step(recipe.rows.new_empty(0, logits.shape[-1], dtype=logits.dtype))
    if not (type(like) is Tensor and like.is_floating_point() and like.device == logits.device):
        return None
    widens = is_cast and like.dtype == torch.float32 and logits.dtype != torch.float64
    changes = {"steps": (*recipe.steps, step), "widenings": (recipe.widenings + 1) * widens}
    return _next(logits, step, like.dtype, **changes)


def _loss(
    logits: Deferred,
    /,
    target: Any,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    projection, _, rows, steps, widenings = logits.recipe
    is_usual = rows.ndim == 2 and all(x is None or x is logits for x in others.values())
    if not (is_usual and reduction in REDUCTIONS and tensors.are_plain([target])):
        return None
    if (target.shape, target.dtype, target.device) != (rows.shape[:1], torch.int64, rows.device):
        return None
    loss = Loss(None, ignore_index, label_smoothing, steps[: len(steps) - widenings])
    with projection.autocast():
        out = reduced(rows, projection.weight, projection.bias, target, loss, reduction)
    projection.has_loss = True
    return out if torch.is_autocast_enabled(rows.device.type) else out.to(logits.dtype)
