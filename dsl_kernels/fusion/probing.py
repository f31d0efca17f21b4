"""Tells whether some actions compute a formula, however they spell it.

The actions may only move elements, cast them, and do arithmetic with no kinks or jumps. Two such
functions that agree in float64 at hundreds of random points, large and small, are the same
function, and so have the same gradients.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import code, vocabulary
from dsl_kernels.fusion.examples import MOST_ELEMENTS
from dsl_kernels.fusion.tape import Action, Kind, Layout, Mismatch, Tape

SERVED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SCALES = (1.0, 1e-3, 1e-7, 30.0, 1e5, 1e-45)
"""The last is float32's smallest number, beside which any eps shows, as on a row of zeros."""
_TRIALS = (
    *(("result", scale, 1.0) for scale in _SCALES),
    ("result", 1.0, 1e4),
    ("resized", 1.0, 1.0),
)
"""Which batch to try, the scale of the first input, and that of the others."""
_TOLERANCE = 1e-7
"""Finer than float32, and coarse enough for a constant that is written to eight digits."""
ANY_STRIDES: dict[str, Any] = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}
_IN_PROBES = ANY_STRIDES | {"empty_like": lambda x: torch.full_like(x, math.nan)}
"""An element that the code leaves unwritten must agree with nothing."""
SMOOTH = Kind.CAST, Kind.MOVE, Kind.ANALYTIC, Kind.MATMUL


class Probe:
    """The values of `outputs`, for random values of `inputs`."""

    def __init__(self, tape: Tape, inputs: Sequence[Action], outputs: Sequence[Action]) -> None:
        self.actions = tape.between(inputs, outputs)
        self._inputs, self._outputs = inputs, outputs
        self._samples: dict[tuple[str, float, float], tuple[list[Tensor], list[Tensor]]] = {}
        dtypes = {torch.float32, *(each.result.dtype for each in (*inputs, *outputs))}
        paired = {torch.complex64 for each in self.actions if each.name == "view_as_complex"}
        for action in self.actions:
            _check(action, dtypes | paired)
            tape.assumed.update(each for each in action.inputs if each.kind is Kind.NUMBER)
        if unserved := dtypes.difference(SERVED_DTYPES, paired):
            raise Mismatch(f"it computes in {unserved.pop()}")
        if sum(math.prod(each.result.shape) for each in inputs) > MOST_ELEMENTS // 4:
            raise Mismatch("its tensors are too large to probe")

    def constants(self) -> list[float]:
        """The numbers in the arithmetic, among which a formula's constants may be."""
        return constants_in(self.actions)

    def agrees_with(self, formula: Callable[..., Sequence[Tensor]]) -> bool:
        """Whether `formula(*inputs)` gives the outputs."""
        for trial in _TRIALS:
            inputs, outputs = self._samples.get(trial) or self._sample(*trial)
            for found, wanted in zip(outputs, formula(*inputs), strict=True):
                if not are_equal(found, wanted):
                    return False
        vocabulary.check_unreplaced(code.words(getattr(formula, "func", formula)))
        return True

    def _sample(self, batch: str, scale: float, rest: float) -> tuple[list[Tensor], list[Tensor]]:
        """Returns random inputs, and the outputs that the actions give for them.

        The first input has a scale of its own, so that no term stays hidden behind a larger one.
        """
        options: Any = {"dtype": torch.float64, "device": "cpu"}
        generator = torch.Generator().manual_seed(len(self._samples))
        inputs = [_random(getattr(each, batch), generator) for each in self._inputs]
        inputs = [each * (rest if place else scale) for place, each in enumerate(inputs)]
        values = dict(zip(self._inputs, inputs, strict=True))

        def look_up(leaf: Any) -> Any:
            if type(leaf) is not Action:
                return torch.float64 if isinstance(leaf, torch.dtype) else leaf
            if leaf.kind is Kind.NUMBER:
                return getattr(leaf, batch)
            if leaf in values:
                return values[leaf]
            return torch.empty((), **options).expand(getattr(leaf, batch).shape)

        for action in self.actions:
            if action.kind is Kind.CAST:
                values[action] = values[action.operands[0]]
                continue
            args, kwargs = action.arguments(look_up)
            if action.is_in_place:
                args = args[0].clone(), *args[1:]
            values[action] = _IN_PROBES.get(action.name, action.function)(*args, **kwargs)
        outputs = [values[each] for each in self._outputs]
        return self._samples.setdefault((batch, scale, rest), (inputs, outputs))


def constants_in(actions: Sequence[Action]) -> list[float]:
    leaves = (leaf for each in actions if each.kind is Kind.ANALYTIC for leaf in each.leaves)
    values = (each.result if type(each) is Action else each for each in leaves)
    return list(dict.fromkeys(float(each) for each in values if isinstance(each, numbers.Real)))


def are_equal(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool((found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max())


def _random(layout: Layout, generator: torch.Generator) -> Tensor:
    dtype = torch.complex128 if layout.dtype.is_complex else torch.float64
    return torch.randn(layout.shape, generator=generator, dtype=dtype, device="cpu")


def _check(action: Action, dtypes: set[torch.dtype]) -> None:
    if action.kind in (Kind.ARGUMENT, Kind.HELD):
        raise Mismatch("it has another input")
    if action.kind not in SMOOTH:
        raise Mismatch(f"it also uses {action.name}")
    if action.result and action.result.dtype not in dtypes:
        raise Mismatch(f"it computes in {action.result.dtype}")
    if action.name == "view" and action.result.dtype != action.operands[0].result.dtype:
        raise Mismatch("it reads one dtype's bits as another's")
    cast = (action, *action.operands) if action.kind is Kind.CAST else ()
    if len({each.result.dtype.is_complex for each in cast}) > 1:
        raise Mismatch("it casts between real and complex numbers")
    if action.name == "empty_like" and action.kwargs:
        raise Mismatch("it gives empty_like options")
