"""One graph and its fixed inputs, which serve a call's steps until the cache is full."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.decoding import graphs
from dsl_kernels.fusion.decoding.fixed import FixedInputs
from dsl_kernels.fusion.decoding.floorplan import Floorplan, Inputs
from dsl_kernels.fusion.decoding.trial import Script


class Replay:
    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Tensor],
        plan: Floorplan,
        script: Script,
        device: torch.device,
        owner: object,
    ) -> None:
        self.fixed = fixed = FixedInputs(plan, device)
        self.script, self.is_running = script, False
        self._cache_fields = dict.fromkeys(script.cache_fields, plan.cache)
        run = script.runner(model, weights, fixed)
        self._results = results = [torch.empty_like(each, device=device) for each in script.results]

        def step() -> None:
            for target, result in zip(results, run(), strict=True):
                target.copy_(result)
            fixed.count()

        self.graph = graphs.Graph(step, device, owner)
        # The graph has only addresses, and a callback could free what they point to.
        self._held = run, [each.untyped_storage() for each in weights]

    def start(self, inputs: Inputs) -> bool:
        """Launches a step, and returns whether these inputs allowed that."""
        if self.fixed.load(inputs):
            self.graph.launch()
            self.is_running = True
        return self.is_running

    def finish(self) -> Any:
        """The outputs of the step that was started. The next one overwrites its logits."""
        self.graph.join()
        self.is_running = False
        self.fixed.advance()
        pairs = zip(self.script.fields, self._results, strict=True)
        fields = {name: each if name == "logits" else each.clone() for name, each in pairs}
        return self.script.output_class(**fields, **self._cache_fields)

    def close(self, *, compacts: bool) -> None:
        """A step that was started and not finished leaves no trace in keys and values."""
        self.graph.join()
        del self._held
        self.fixed.release(compacts=compacts)
