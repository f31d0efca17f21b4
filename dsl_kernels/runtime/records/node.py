"""The autograd node of every op whose launch record says how its backward is called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.launch_record import Buffer, Computed, Gradient, Gradients, Spare
from dsl_kernels.runtime.op import CallerError
from dsl_kernels.runtime.records.frames import Frame, Held, getter, nest
from dsl_kernels.runtime.records.traced_calls import Passed, TracedTensor


class Edges(NamedTuple):
    """What a node joins in the autograd graph."""

    inputs: dict[int, TracedTensor]
    """The inputs that need gradients, by their place among the backward's results."""
    outputs: list[Any]
    """The results that have gradients, and then the kept buffers that stand for an input."""
    stand_for: dict[int, int]
    """For the place of each such buffer among the outputs, its input's place in `inputs`."""

    @classmethod
    def of(cls, gradients: Gradients) -> Edges:
        inputs = {i: x for i, x in enumerate(gradients.of) if x is not None and x.requires_grad}
        named = [*leaves(gradients.arguments)]
        outputs = [each.result for each in named if isinstance(each, Gradient)]
        places, stand_for = {each: place for place, each in inputs.items()}, {}
        for each in named:
            if isinstance(each, Buffer) and each.stands_for in places and each not in outputs:
                stand_for[len(outputs)] = places[each.stands_for]
                outputs.append(each)
        return cls(inputs, outputs, stand_for)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for each in value:
            yield from leaves(each)
    else:
        yield value


class Recipe:
    """Puts the node into the graph after a launch, and later calls the backward."""

    def __init__(
        self, name: str, gradients: Gradients, slot_of: Callable[[Any], int], backward: Any
    ) -> None:
        """`slot_of` finds a value in the launch's frame, and `backward` is a direct function."""
        self._edges = edges = Edges.of(gradients)
        self._apply, self._backward = _node_class(name), backward
        self._frame = Frame()  # The backward has a frame of its own.
        self._tensors = {each: self._frame.add() for each in gradients.order}
        self._numbers: list[tuple[Passed, int]] = []
        self._gradients: list[tuple[int, int]] = []
        self._spares: list[tuple[int, int]] = []
        self._arguments = nest(self._frame, gradients.arguments, self._variable)

        self._output_slots = [*map(slot_of, edges.outputs)]
        self._inputs = getter([*map(slot_of, edges.inputs.values())])
        self._outputs = getter(self._output_slots)
        self._kept = getter([*map(slot_of, self._tensors)])
        self._passed = getter([slot_of(number) for number, _ in self._numbers])

    def attach(self, held: Held) -> None:
        """Replaces the results in `held` with tensors that autograd tracks."""
        if torch.is_inference_mode_enabled():  # It overrides `enable_grad`.
            return
        try:
            outputs = self._apply(self, held, *self._inputs(held))
        except Exception as error:
            # The error comes from the caller's saved-tensor hooks, and not from our kernel. A
            # checkpoint stops its recomputation early by raising in such a hook.
            raise CallerError from error
        for slot, output in zip(self._output_slots, outputs, strict=True):
            held[slot] = output

    def forward(self, ctx: Any, held: Held) -> tuple[Tensor, ...]:
        kept = self._kept(held)
        # Autograd refuses to save a tensor that was made in inference mode.
        ctx.save_for_backward(*[each.clone() if each.is_inference() else each for each in kept])
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.numbers, ctx.dtypes = self, self._passed(held), [x.dtype for x in kept]
        ctx.owns_kept = bool(self._spares) and not _hook_may_keep()
        return tuple(self._outputs(held))

    def backward(self, ctx: Any, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        found: dict[int, Any] = dict.fromkeys(self._edges.inputs)
        saved = ctx.saved_tensors
        if any(grads[place] is not None for _, place in self._gradients):
            results = self._backward(*self._arguments(self._filled(ctx, saved, grads)))
            results = results if isinstance(results, (tuple, list)) else [results]
            found = {place: results[place] for place in found}
        for output, place in self._edges.stand_for.items():
            if (more := grads[output]) is not None:
                own = found[place]
                found[place] = more if own is None else own.sum_to_size(more.shape) + more
        return [*found.values()]

    def _filled(self, ctx: Any, saved: Any, grads: tuple[Tensor | None, ...]) -> Held:
        held = self._frame.blank.copy()
        # A saved-tensor hook may give back another dtype.
        for slot, tensor, dtype in zip(self._tensors.values(), saved, ctx.dtypes, strict=True):
            held[slot] = tensor if tensor.dtype is dtype else tensor.to(dtype)
        for (_, slot), number in zip(self._numbers, ctx.numbers, strict=True):
            held[slot] = number
        for slot, place in self._gradients:
            held[slot] = grads[place]
        if ctx.owns_kept and not (compat.is_graph_retained() or torch.is_grad_enabled()):
            for slot, kept in self._spares:
                held[slot] = held[kept].detach()
        return held

    def _variable(self, value: Any) -> int | None:
        if isinstance(value, (TracedTensor, Buffer, Computed)):
            if value not in self._tensors:
                self._tensors[value] = self._frame.add()
            return self._tensors[value]
        if not isinstance(value, (Passed, Gradient, Spare)):
            return None
        slot = self._frame.add()
        if isinstance(value, Gradient):
            self._gradients.append((slot, self._edges.outputs.index(value.result)))
        elif isinstance(value, Spare):
            self._spares.append((slot, self._variable(value.buffer) or 0))
        else:
            self._numbers.append((value, slot))
        return slot


def _hook_may_keep() -> bool:
    """Whether a saved-tensor hook may hold on to what it is given. A checkpoint's does not."""
    saving = compat.saved_tensor_hooks(False)
    return saving is not None and compat.checkpoint_position(saving[0]) is None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, held: Held, *inputs: Tensor) -> tuple[Tensor, ...]:
        return recipe.forward(ctx, held)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recipe.backward(ctx, grads)


@functools.cache
def _node_class(op: str) -> Callable[..., Any]:
    """The `apply` of a node that has the op's name, for profiles and error messages.

    It skips the handling of `torch.func`, which costs microseconds. Those calls never get here.
    """
    named = type(op.title().replace("_", ""), (_Node,), {})
    apply: Callable[..., Any] = super(torch.autograd.Function, named).apply  # type: ignore[misc]
    return apply
