"""Tells whether some steps compute a formula, however they spell it.

The steps may only move elements, cast them, and do arithmetic with no kinks or jumps. Two such
functions that agree in float64 at hundreds of random points, large and small, are the same
function, and so have the same gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion.batches import cuts_the_batch
from dsl_kernels.fusion.tape import Kind, Mismatch, Step, Tape

SERVED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SCALES = (1.0, 1e-3, 1e-7, 30.0, 1e5, 1e-45)
"""The last is float32's smallest number, beside which any eps shows, as on a row of zeros."""
_TOLERANCE = 1e-7
"""Finer than float32, and coarse enough for a constant that is written to eight digits."""


class Probe:
    """The values of `outputs`, for random values of `inputs`."""

    def __init__(self, tape: Tape, inputs: Sequence[Step], outputs: Sequence[Step]) -> None:
        self.steps = tape.between(inputs, outputs)
        self._inputs, self._outputs = inputs, outputs
        self._samples: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
        dtypes = {torch.float32, *(step.result.dtype for step in (*inputs, *outputs))}
        for step in self.steps:
            _check(step, dtypes)
        if unserved := dtypes.difference(SERVED_DTYPES):
            raise Mismatch(f"it computes in {unserved.pop()}")

    def constants(self) -> list[float]:
        leaves = (leaf for step in self.steps if step.kind is Kind.ANALYTIC for leaf in step.leaves)
        return list(dict.fromkeys(float(each) for each in leaves if isinstance(each, (int, float))))

    def agrees_with(self, formula: Callable[..., Sequence[Tensor]]) -> bool:
        for scale in _SCALES:
            inputs, outputs = self._samples.get(scale) or self._sample(scale)
            for found, wanted in zip(outputs, formula(*inputs), strict=True):
                if found.shape != wanted.shape:
                    return False
                if not (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
                    return False
        return True

    def _sample(self, scale: float) -> tuple[list[Tensor], list[Tensor]]:
        """Returns random inputs, and the outputs that the steps give for them.

        Only the first input is scaled, so that no term stays hidden behind a larger one.
        """
        options: Any = {"dtype": torch.float64, "device": "cpu"}
        generator = torch.Generator().manual_seed(len(self._samples))
        inputs = [
            torch.randn(step.result.shape, generator=generator, **options) for step in self._inputs
        ]
        inputs[0] *= scale
        values = dict(zip(self._inputs, inputs, strict=True))

        def look_up(leaf: Any) -> Any:
            if type(leaf) is not Step:
                return torch.float64 if isinstance(leaf, torch.dtype) else leaf
            if leaf.kind is Kind.SIZE:
                return leaf.result
            return values[leaf] if leaf in values else torch.empty(leaf.result.shape, **options)

        for step in self.steps:
            if step.kind is Kind.CAST:
                values[step] = values[step.sources[0]]
            else:
                function = Tensor.reshape if step.name == "view" else step.function
                values[step] = Step(step.kind, "", function, step.args, step.kwargs).run(look_up)
        return self._samples.setdefault(scale, (inputs, [values[step] for step in self._outputs]))


def _check(step: Step, dtypes: set[torch.dtype]) -> None:
    if step.kind is Kind.ARGUMENT:
        raise Mismatch("it has another input")
    if step.kind not in (Kind.CAST, Kind.MOVE, Kind.ANALYTIC):
        raise Mismatch(f"it also uses {step.name}")
    if step.result and step.result.dtype not in dtypes:
        raise Mismatch(f"it computes in {step.result.dtype}")
    if step.name == "view" and step.result.dtype != step.sources[0].result.dtype:
        raise Mismatch("it reads one dtype's bits as another's")
    if step.name != "chunk" and cuts_the_batch(step):
        raise Mismatch("it treats a part of the batch differently")
