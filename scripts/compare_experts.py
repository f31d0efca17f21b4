#!/usr/bin/env python3
"""Times layers of experts beside SonicMoE and `grouped_mm`. It needs `sonic-moe`.

A time is device microseconds: the median of five bursts of four eager calls on one input, with the
sort of the router's choices. SonicMoE first tunes itself for some minutes. It has no clamp, so it
runs gpt-oss's layer with a plain SiLU. This prints JSON for scripts/figures.py.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sonicmoe
import torch
from compare_rows import device_us
from sonicmoe.enums import ActivationType

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.experts.benchmarks import LAYERS, both_passes, grouped, random_arguments
from dsl_kernels.ops.experts.formula import Arguments
from dsl_kernels.policy.experts import ExpertsCall

FEW_TOKENS = 1, 8, 16, 128, 512, 2048


def sonic(*args: Any) -> torch.Tensor:
    given = Arguments(*args)
    choices = torch.arange(given.ids.numel(), dtype=torch.int32, device="cuda")
    routing = given.weights.flatten(), choices // given.ids.shape[1], given.ids.flatten().int()
    up, down = (each.permute(1, 2, 0) for each in (given.up, given.down))
    out, _ = sonicmoe.moe_general_routing_inputs(
        given.x,
        *routing,
        *(up, given.up_bias, down, given.down_bias),
        E=len(given.up),
        stream_id=None,
        activation_type=ActivationType.SWIGLU,
        is_inference_mode_enabled=not given.x.requires_grad,
        concat_layout=given.gate == "halves",
    )
    return out


def calls() -> Iterator[tuple[str, ExpertsCall, float]]:
    for name, call in LAYERS.items():
        for gradients in "", "xwud" + "bc" * call.bias:
            yield from ((name, replace(call, gradients=gradients), skew) for skew in (0, 1))
    yield from (("qwen3", replace(LAYERS["qwen3"], tokens=each), 0) for each in FEW_TOKENS)


def timed(layer: str, call: ExpertsCall, skew: float) -> dict[str, Any]:
    passes, routing = "both" if call.gradients else "forward", "skewed" if skew else "even"
    row: dict[str, Any] = {"op": "experts", "name": f"{layer}, {call.tokens}, {passes}, {routing}"}
    given = random_arguments(call, skew=skew)
    for side, function in ("ours", dsl_kernels.experts), ("sonic", sonic), ("stock", grouped):
        row[f"{side}_us"] = device_us(both_passes, (function, given))
    return row


if __name__ == "__main__":
    with cutedsl.enabled(ops=["experts"], strict=True):
        rows = [timed(*each) for each in calls()]
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(machine | {"results": rows}, indent=1))
