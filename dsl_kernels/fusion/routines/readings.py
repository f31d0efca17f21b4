"""The ways in which a call's floating-point tensors could fill a routine's roles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.routines.routine import BATCH, LENGTH, Place, Role, Sizes

_MOST_READINGS = 12


class Reading(NamedTuple):
    roles: dict[Place, Role]
    sizes: Sizes

    def shapes(self, sizes: Sizes) -> dict[Place, tuple[int, ...]]:
        return {at: tuple(map(sizes.__getitem__, role.dims)) for at, role in self.roles.items()}

    def guard(self, guards: Guards) -> None:
        """Requires these sizes, but for a batch and a length that are both 1 or both more."""
        first: dict[str, str] = {}
        for place, role in self.roles.items():
            tensor = f"{'args' if isinstance(place, int) else 'kwargs'}[{place!r}]"
            names = guards.unpack(f"{tensor}.shape", len(role.dims))
            for dim, (letter, name) in enumerate(zip(role.dims, names, strict=True)):
                if letter not in (BATCH, LENGTH) or self.sizes[letter] == 1:
                    guards.require(f"{name} == {self.sizes[letter]}")
                elif first.setdefault(letter, name) == name:
                    guards.require(f"{name} > 1")
                else:
                    guards.require(f"{name} == {first[letter]}")
                if letter in role.repeats and self.sizes[letter] > 1:
                    guards.require(f"{tensor}.stride({dim})", False)


def by_place(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Place, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def readings(roles: Sequence[Role], given: Mapping[Place, Any]) -> list[Reading]:
    """The first has the tensors in the order of the roles, if they fit so."""
    tensors = [
        (at, x) for at, x in given.items() if isinstance(x, Tensor) and x.is_floating_point()
    ]
    return [*itertools.islice(_extended(Reading({}, {}), tensors, roles), _MOST_READINGS)]


def _extended(
    reading: Reading, tensors: list[tuple[Place, Tensor]], free: Sequence[Role]
) -> Iterator[Reading]:
    if not tensors:
        yield from [reading] * all(role.is_optional for role in free)
        return
    (place, tensor), *rest = tensors
    for role in free:
        sizes = dict(zip(role.dims, tensor.shape, strict=False)) | reading.sizes
        if _fits(role, tensor, sizes):
            longer = Reading(reading.roles | {place: role}, sizes)
            yield from _extended(longer, rest, [each for each in free if each is not role])


def _fits(role: Role, tensor: Tensor, sizes: Sizes) -> bool:
    if tensor.shape != tuple(sizes.get(letter, -1) for letter in role.dims) or not tensor.numel():
        return False
    return all(sizes[x] == 1 or tensor.stride(role.dims.index(x)) == 0 for x in role.repeats)
