"""The sizes, strides and integers that vary between runs of a call, and their possible values."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.runtime.graphs.sites import Site, SiteNumber, SiteTensor

_LARGEST_SIZE = 1 << 27
_LARGEST_TENSOR = 1 << 36  # elements; no card holds more
_BATCH, _BATCHES = 1 << 17, 2
_MOST_FOR_SYMPY = 2000
_NO_RUN = _LARGEST_TENSOR + 1

_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "Max": torch.maximum,
    "Min": torch.minimum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // (b + (b == 0))),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % (b + (b == 0))),
}


class Sizes:
    """A call's numbers, in the order in which `serve.h` reads them.

    Each tensor gives its sizes, its strides and its misalignment. Dynamic integers follow.
    """

    def __init__(self, site: Site, ranges: Mapping[Any, Any]) -> None:
        arguments = [*site.args, *site.kwargs.values()]
        self.tensors = [each for each in arguments if isinstance(each, SiteTensor)]
        self.integers = [each for each in arguments if isinstance(each, SiteNumber)]
        layouts = (number for x in self.tensors for number in (*x.shape, *x.strides))
        self._dynamic = {n for n in (*layouts, *self.integers) if isinstance(n, SiteNumber)}
        symbols = {symbol for each in self._dynamic for symbol in each.expression.free_symbols}
        self._ranges = {each: _values(ranges.get(each)) for each in sorted(symbols, key=str)}

    def runs(self) -> Iterator[Tensor]:
        """Yield batches of numbers, with a column per run. The exported example comes first."""
        yield self._numbers({each: torch.tensor([each.hint]) for each in self._dynamic})
        for values in self._choices() if self._ranges else ():
            bindings = dict(zip(self._ranges, values, strict=True))
            yield self._numbers({n: _evaluate(n.expression, bindings) for n in self._dynamic})

    def _choices(self) -> Iterator[list[Tensor]]:
        """Every combination of the symbols' values, or random ones if those are too many."""
        ranges = list(self._ranges.values())
        if (count := math.prod(map(len, ranges))) <= _BATCH * _BATCHES:
            for batch in torch.arange(count).split(_BATCH):
                places = torch.unravel_index(batch, list(map(len, ranges)))
                yield [values.start + place for values, place in zip(ranges, places, strict=True)]
            return
        generator = torch.Generator().manual_seed(0)
        for _ in range(_BATCHES):
            yield [_draw(generator, values) for values in ranges]

    def _numbers(self, known: Mapping[Any, Tensor]) -> Tensor:
        def row(number: Any) -> Tensor:
            return known[number] if number in known else torch.tensor([number])

        rows, fits = [], torch.tensor([True])
        for tensor in self.tensors:
            shape = list(map(row, tensor.shape))
            # Inductor gives a dimension of size 1 any stride.
            pairs = zip(shape, map(row, tensor.strides), strict=True)
            rows += [*shape, *(step.where(size != 1, 1) for size, step in pairs), row(0)]
            fits = fits & (math.prod(size.double() for size in shape) <= _LARGEST_TENSOR)
        *rows, fits = torch.broadcast_tensors(*rows, *map(row, self.integers), fits)
        return torch.stack(rows)[:, fits]


def _values(bounds: Any) -> range:
    """The values that a dynamic size may take.

    Export assumes that a dynamic size is at least 2, but the package still runs at 1.
    """
    if bounds is None:
        return range(1, _LARGEST_SIZE + 1)
    least = int(bounds.lower) if bounds.lower > 2 else 1
    return range(least, max(least, int(min(bounds.upper, _LARGEST_SIZE))) + 1)


def _draw(generator: torch.Generator, values: range) -> Tensor:
    """A batch of log-uniform random sizes, biased to round sizes and the maximum, as in jobs."""
    place, roundness, kind = torch.rand(3, _BATCH, dtype=torch.float64, generator=generator)
    sizes = values.start * (values.stop / values.start) ** place
    spare_bits = (sizes.log2() * roundness).ceil().where(kind < 0.3, 0).long()
    sizes = sizes.long() >> spare_bits << spare_bits
    return sizes.clamp(values[0], values[-1]).where(kind < 0.98, values[-1])


def _evaluate(expression: Any, bindings: Mapping[Any, Tensor]) -> Tensor:
    """Evaluate a SymPy expression for a batch of runs.

    Common functions run as tensor ops. Rare ones go to SymPy, which takes about a millisecond per
    run, so it evaluates only a sample of the runs. The others get `_NO_RUN`.
    """
    if expression.is_Symbol:
        return bindings[expression]
    if expression.is_Integer:
        return torch.tensor([int(expression)])
    function = _FUNCTIONS.get(type(expression).__name__)
    if function and all(each.is_integer for each in expression.args):
        return functools.reduce(function, (_evaluate(each, bindings) for each in expression.args))
    runs = torch.stack(list(bindings.values()), dim=1)
    values = torch.full_like(runs[:, 0], _NO_RUN)
    for place in range(0, len(runs), len(runs) // _MOST_FOR_SYMPY + 1):
        run = dict(zip(bindings, runs[place].tolist(), strict=True))
        with contextlib.suppress(ArithmeticError, TypeError):  # The program would fail too.
            values[place] = min(int(expression.xreplace(run)), _NO_RUN)
    return values
