"""What a routine states, and the plan that one call of a function is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import Op
from dsl_kernels.fusion.tape import Action, Tape

BATCH, LENGTH = "b", "l"
"""The letters of the two sizes that may change from call to call."""

Place = int | str
"""An argument's position or keyword."""
Sizes = dict[str, int]


class Role(NamedTuple):
    name: str
    dims: str
    """A letter for each dimension. Dimensions with one letter have one size."""
    draw: Callable[[Tensor], Tensor] = Tensor.clone
    """Turns normal random numbers into values that the role may have."""
    is_optional: bool = False
    repeats: str = ""
    """The dimensions along which the tensor must be an expanded one."""


class Clues(NamedTuple):
    """What a trace tells of the constants in a function."""

    tape: Tape
    actions: Mapping[str, Action]
    """The arguments, by role."""
    sizes: Sizes


class Launch(NamedTuple):
    run: Callable[..., Any]
    """The op. It returns None if it declines."""
    form: Any
    dtypes: Sequence[torch.dtype]
    """Those of the tensors that the function returns."""
    packing: Tensor | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Routine:
    title: str
    op: Op
    is_hinted: Callable[[set[str]], bool]
    examples: Iterable[tuple[Any, ...]]
    """Guessed calls, from which the report is made."""
    roles: Sequence[Role]
    shrink: Callable[[Sizes, int], Sizes]
    """Smaller sizes for a trial, for the letters that the formula's constants cannot depend on.

    `shrink(sizes, 2)` and `shrink(sizes, 3)` must differ in each letter that both make smaller.
    """
    vocabulary: Collection[str]
    """What the code may call besides smooth arithmetic and views."""
    forms: Callable[[Clues], Iterable[Any]]
    """The varieties of the formula to try."""
    compute: Callable[..., Sequence[Tensor | None] | None]
    """`compute(launch, **tensors)` gives the results in order, or None if the op declines."""
    packing: tuple[str, Callable[[int], Tensor]] | None = None
    """The keyword that tells of packed sequences, and a value for it at a given length."""
    traced: Callable[..., Any] | None = None
    """The op under `torch.compile`. Without it, Inductor gets the function's own code."""


class Plan(NamedTuple):
    """How a routine serves the calls of a function that are like one that was tried."""

    routine: Routine
    places: tuple[tuple[str, Place], ...]
    """Where the call has each role's tensor."""
    form: Any
    packing: str | None
    """The keyword, if the function heeds it."""
    structure: Any
    """None for one tensor. Otherwise the result's items, with `...` for each tensor."""
    dtypes: tuple[torch.dtype, ...]
    orders: tuple[tuple[int, ...], ...] | None
    """Each result's dimensions, slowest first. None if the callers accept any layout."""

    def serve(self, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The function's result, or None if `run` declines."""
        tensors = {name: argument(at, args, kwargs) for name, at in self.places}
        launch = Launch(run, self.form, self.dtypes, kwargs[self.packing] if self.packing else None)
        if (found := self.routine.compute(launch, **tensors)) is None:
            return None
        pairs: Any = zip(found, self.dtypes, strict=False)
        results = [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]
        if self.orders is not None:
            results = [_laid_out(x, order) for x, order in zip(results, self.orders, strict=True)]
        if self.structure is None:
            return results[0]
        return type(self.structure)([results.pop(0) if x is ... else x for x in self.structure])


def argument(place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[place] if isinstance(place, int) else kwargs[place]


def few_heads(sizes: Sizes, few: int) -> Sizes:
    """At most a few groups `h`, each of at most a few of the heads `H`."""
    groups = min(sizes["h"], few)
    return {"h": groups, "H": groups * min(sizes["H"] // sizes["h"], few) or 1}


def _laid_out(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
