"""Tells whether a trace of a small batch also describes the large ones that it stands for."""

from __future__ import annotations

from dsl_kernels.fusion.sizes import DEPENDS
from dsl_kernels.fusion.tape import Mismatch, Step, Tape
from dsl_kernels.fusion.vocabulary import CUTS, SPLITS


def cuts_the_batch(step: Step) -> bool:
    """Whether the step slices a batch dimension.

    A bound such as `x[:, :4096]` has no effect on a small example, so no probe would detect it.
    """
    if step.name not in CUTS:
        return False
    rank = len(step.sources[0].result.shape)
    if step.name != "getitem":
        return _cut_dimension(step) % rank != rank - 1
    given = step.args[1] if isinstance(step.args[1], tuple) else step.args[1:]
    index = [each for each in given if each is not None]
    reaches_the_end = Ellipsis in index or len(index) == rank
    leading = index[:-1] if reaches_the_end else index
    return any(isinstance(each, slice) and each != slice(None) for each in leading)


def check_against(tape: Tape, resized: Tape) -> None:
    """Raises `Mismatch` if the function learnt anything that differs for a batch of other sizes."""
    if resized.refusal or resized.widths != tape.widths or len(resized.steps) != len(tape.steps):
        raise Mismatch(DEPENDS)
    for ours, theirs in zip(tape.steps, resized.steps, strict=True):
        if ours.name in SPLITS and _cut_size(ours) != _cut_size(theirs):
            raise Mismatch("it takes its batch in pieces")


def _cut_dimension(step: Step) -> int:
    place = 1 if step.name in ("unbind", "narrow", "select") else 2
    return step.args[place] if len(step.args) > place else step.kwargs.get("dim", 0)


def _cut_size(step: Step) -> int:
    return step.sources[0].result.shape[_cut_dimension(step)]
