"""Writes the program for a step, and accepts it only if it gives what stock's step gives."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels import Decline
from dsl_kernels.fusion import foresight
from dsl_kernels.fusion.decoding import rewrites
from dsl_kernels.fusion.decoding.fixed import FixedInputs
from dsl_kernels.fusion.decoding.floorplan import Floorplan
from dsl_kernels.fusion.decoding.program import Operand, Passing, Program, Refusal
from dsl_kernels.fusion.decoding.scribe import Scribe
from dsl_kernels.fusion.decoding.survey import Survey
from dsl_kernels.fusion.foresight.calls import Call
from dsl_kernels.fusion.huggingface import generation
from dsl_kernels.runtime import registry

# Rounding moves a deep model's logits by a few percent in 16 bits. A fault moves them wholly.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.01, 0.15


@dataclass(frozen=True)
class Script:
    """All that a later call needs to capture a step."""

    facts: Hashable
    """Those of the fixed inputs."""
    output_class: type
    fields: Sequence[str]
    """The tensors among the outputs, in the order of the program's results."""
    results: Sequence[Tensor]
    """One like each of those, on the meta device."""
    cache_fields: Sequence[str]
    writes_to_model: bool
    """Whether the step overwrites one of the model's buffers."""
    program: Program | None = None
    """None if the step launches kernels past the dispatcher, so that its Python is captured."""
    share: float = 1.0
    """The instructions that are left after the rewrites, as a share of those that were written."""

    def runner(
        self, model: nn.Module, weights: Sequence[Tensor], fixed: FixedInputs
    ) -> Callable[[], list[Tensor]]:
        inputs, program = Survey(fixed.inputs), self.program
        if inputs.facts != self.facts:
            raise Passing("its cache is not like the one that its step was written for")
        if program is None:
            return lambda: [*map(_run_python(model, fixed).get, self.fields)]
        with _as_written():
            prepared = program.prepare([*weights, *inputs.tensors])

        def run() -> list[Tensor]:
            with _as_written():
                return program.run(prepared)

        return run


class Trial:
    """Runs the step on fixed inputs. It leaves the caller's cache as it was, for stock's step.

    A program lacks any kernel that the dispatcher did not see, so it must first repeat the step's
    own results. With `is_strict`, where there may be such a kernel, it must repeat every bit.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Tensor],
        plan: Floorplan,
        device: torch.device,
        *,
        is_strict: bool,
    ) -> None:
        self._plan, self._fixed = plan, FixedInputs(plan, device, is_trial=True)
        self._found: list[Tensor] = []
        try:
            self._fixed.load(plan.inputs)
            inputs = Survey(self._fixed.inputs)
            self._given = [*weights, *inputs.tensors]
            self._states = [each.clone() for each in self._fixed.states]
            self._script, program = self._write(model, inputs, device)
            again = self._rerun(model, program)
            if (
                all(map(torch.equal, again, self._found))
                if is_strict
                else _agree(again, self._found)
            ):
                short = rewrites.rewritten(program, device)
                share = len(short.instructions) / len(program.instructions)
                self._script = replace(self._script, program=short, share=share)
                with foresight.expecting(lambda: _calls_in(short), device):
                    self._found = self._rerun(model, short)
            if plan.growing and not any(each.slides for each in plan.frames.values()):
                self._check_short_text(model)
        finally:
            self._given = self._states = []
            self._fixed.release(compacts=False)

    def accepted(self, outputs: Any) -> Script:
        """The script, given what stock's step has since returned."""
        self._compare(self._found, outputs, self._plan.cache)
        return self._script

    def _check_short_text(self, model: nn.Module) -> None:
        """A step that takes its cache's capacity for its length errs most when that is emptiest."""
        with self._fixed.cut_short() as inputs:
            outputs = model(**inputs, return_dict=True)
            self._compare(
                self._rerun(model, self._script.program), outputs, inputs[self._plan.cache_name]
            )

    def _compare(self, found: list[Tensor], outputs: Any, cache: Any) -> None:
        pairs = zip(generation.cache_layers(cache)[0], self._plan.own, strict=True)
        layers = [layer for layer, own in pairs if own in self._plan.growing]
        newest = [x[..., -1:, :] for each in layers for x in (each.keys, each.values)]
        if not _agree(found, [*map(outputs.get, self._script.fields), *newest]):
            raise Refusal("with a cache of fixed size, its step gives other results")

    def _write(
        self, model: nn.Module, inputs: Survey, device: torch.device
    ) -> tuple[Script, Program]:
        fixed = self._fixed
        buffers = (each for layer in fixed.layers for each in (layer.keys, layer.values))
        scribe = Scribe(
            self._given, [*fixed.states, *buffers], len(self._given) - len(inputs.tensors)
        )
        with scribe.listening():
            outputs = _run_python(model, fixed)
        if any(layer.updates != 1 for layer in fixed.layers):
            raise Refusal("the step does not add one token to each layer of its cache")
        fixed.rewind()
        if not inputs.is_same(Survey(fixed.inputs)):
            raise Refusal("the step keeps state in its cache that is not a tensor's values")

        cache = fixed.inputs[self._plan.cache_name]
        cache_fields = [name for name, each in outputs.items() if each is cache]
        fields = [x for x in outputs if x not in cache_fields and generation.may_be_read(x)]
        if odd := [name for name in fields if not isinstance(outputs[name], Tensor)]:
            raise Refusal(f"the step returns {odd[0]}")
        results = [outputs[name] for name in fields]
        program = Program(scribe.instructions, scribe.operand(results))
        program.check_stays_on(device)
        self._found = self._with_cache(results)
        like = [torch.empty_like(each, device="meta") for each in results]
        script = Script(
            inputs.facts, type(outputs), fields, like, cache_fields, scribe.has_overwritten
        )
        del outputs
        scribe.check_nothing_is_kept(but=results)
        return script, program

    def _rerun(self, model: nn.Module, program: Program | None) -> list[Tensor]:
        for state, before in zip(self._fixed.states, self._states, strict=True):
            state.copy_(before)
        if program is None:
            return self._with_cache(
                [*map(_run_python(model, self._fixed).get, self._script.fields)]
            )
        with _as_written():
            return self._with_cache(program.run(program.prepare(self._given), spoils_blanks=True))

    def _with_cache(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [*results, *(each for layer in self._fixed.layers for each in layer.newest())]


def _calls_in(program: Program) -> Iterator[Call]:
    for each in program.instructions:
        if op := registry.ops.get(each.name):
            call = op.describe(*[x.example() if type(x) is Operand else x for x in each.args])
            if not isinstance(call, Decline):
                yield Call(op.name, call, is_direct=True)


def _run_python(model: nn.Module, fixed: FixedInputs) -> Any:
    fixed.rewind()
    with generation.told_of_capture():
        return model(**fixed.inputs, return_dict=True)


@contextmanager
def _as_written() -> Iterator[None]:
    """A program already holds the casts that autocast added."""
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        yield


def _agree(found: Sequence[Tensor], expected: Sequence[Any]) -> bool:
    pairs = [*zip(found, expected, strict=True)]
    if not all(isinstance(theirs, Tensor) and ours.shape == theirs.shape for ours, theirs in pairs):
        return False
    is_narrow = any(each.dtype.itemsize == 2 for each in expected)
    tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
    return bool(torch.stack([_is_close(*pair, tolerance) for pair in pairs]).all())


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    found, expected = found.float(), expected.float()
    is_masked = expected < -1e4  # Some models rule tokens out so.
    error = torch.where(found == expected, 0, found - expected).norm()
    return error <= tolerance * expected.masked_fill(is_masked, 0).norm()
