"""The ways in which models hold a rotation's tables, and how each becomes the kernel's cos and sin.

Each conversion only moves and negates numbers, so it is exact whatever the tables hold.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Tables(NamedTuple):
    name: str
    number: int
    """How many tensors the model multiplies by."""
    convert: Callable[..., tuple[Tensor, ...]]
    launches: int
    """How many small kernels the conversion takes."""


def _packed(cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The kernel reads whole rows, so it cannot take `cos[..., ::2]`."""
    return _in_rows(cos), _in_rows(sin)


def _in_rows(table: Tensor) -> Tensor:
    return table if table.stride(-1) == 1 else table.contiguous()


def _opposite(cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return _packed(cos, -sin)


def _of_complex(table: Tensor) -> tuple[Tensor, ...]:
    parts = torch.view_as_real(table.resolve_conj() if table.is_conj() else table)
    return parts.movedim(-1, 0).contiguous().unbind()


def _of_matrices(table: Tensor) -> tuple[Tensor, ...]:
    """The kernel takes any matrix [[a, b], [c, d]] as the cosines (a, d) and the sines (-b, c)."""
    numbers = table.flatten(-2)
    sin = numbers[..., 1:3].clone(memory_format=torch.contiguous_format).flatten(-2)
    sin[..., ::2].neg_()
    return numbers[..., ::3].flatten(-2), sin


PLAIN = Tables("", 2, _packed, 0)
ALL = (
    PLAIN,
    Tables("opposite sign", 2, _opposite, 1),
    Tables("complex numbers", 1, _of_complex, 1),
    Tables("2 x 2 matrices", 1, _of_matrices, 3),
)
