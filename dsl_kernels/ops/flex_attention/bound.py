"""A traced function, detached from the user's code so that a backward or a graph can keep it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from dsl_kernels.policy.expression import Node
from dsl_kernels.policy.expression.text import parse
from dsl_kernels.runtime.handles import address


class Bound(NamedTuple):
    """An expression with its tensors and its numbers, each in the expression's order."""

    expression: str
    tensors: tuple[Tensor, ...]
    numbers: tuple[int | float, ...]
    """A divisor takes three entries: itself, a multiplier and a shift."""

    def arguments(self) -> tuple[int | float, ...]:
        """What the kernel takes at run time."""
        scalars: tuple[int | float, ...] = ()
        for node, value in self.by_node():
            scalars += scalars_of(value) if node.op == "tensor" else value
        return scalars or (0,)

    def by_node(self) -> Iterator[tuple[Node, Any]]:
        """Yields each argument node with its tensor, or with a tuple of its scalars."""
        tensors, start = iter(self.tensors), 0
        for node in parse(self.expression).arguments:
            if node.op == "tensor":
                yield node, next(tensors)
            else:
                end = start + len(node.scalars)
                yield node, self.numbers[start:end]
                start = end


def scalars_of(tensor: Tensor) -> tuple[int, ...]:
    return address(tensor), *tensor.shape, *tensor.stride()
