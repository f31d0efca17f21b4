#!/usr/bin/env python3
"""Times the gated delta rule beside FLA, and compares the errors of both. It needs `fla-core`.

A time is device microseconds: the median of five bursts of four eager calls on one input. An error
is in thousandths of the norm of the token-by-token recurrence in float64. FLA first tunes itself
for some minutes. It prints JSON for scripts/figures.py.
"""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from compare_rows import device_us
from fla.ops.common import chunk_o
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.delta_rule.benchmarks import CALLS, both_passes
from dsl_kernels.ops.delta_rule.formula import Arguments

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import delta_cases

SIDES = {"ours": dsl_kernels.gated_delta_rule, "fla": chunk_gated_delta_rule}
TIMED = "prompt", "prompts-4", "training", "training-4"
CHECKED = "usual", "large-beta", "repeated-keys", "reflecting-keys", "steep"
Row = dict[str, Any]


def called(function: Callable[..., Any], *args: Any) -> Any:
    given = Arguments(*args)
    names = "scale", "initial_state", "output_final_state"
    options = {name: getattr(given, name) for name in names}
    return function(*given[:5], **options, use_qk_l2norm_in_kernel=given.normalises)


def times() -> Iterator[Row]:
    for name in TIMED:
        call = CALLS[name]
        given = delta_cases.make(call, delta_cases.stateless, gradients=call.gradients)
        passes = "Both" if call.gradients else "Forward"
        row: Row = {"name": name, "shape": f"{call.batch} x {call.length:,}", "passes": passes}
        for side, function in SIDES.items():
            row[f"{side}_us"] = device_us(both_passes, (functools.partial(called, function), given))
        yield row


def errors() -> Iterator[Row]:
    for name in CHECKED:
        call, change = delta_cases.CASES[name]
        given = delta_cases.make(replace(call, key_heads=32, heads=32), change, gradients=True)
        for side, function in SIDES.items():
            results = delta_cases.passes(functools.partial(called, function), given)
            found = delta_cases.errors(results, given)
            yield {"name": f"{name}, {side}"} | {key: 1000 * x for key, x in found.items()}


if __name__ == "__main__":
    # FLA refuses its backward on older Tritons. Its errors here show that it is right.
    chunk_o.TRITON_ABOVE_3_7_1 = True
    with cutedsl.enabled(ops=["gated_delta_rule"], strict=True):
        rows = [{"op": "delta-rule"} | each for each in times()]
        rows += [{"op": "delta-rule-errors"} | each for each in errors()]
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(machine | {"results": rows}, indent=1))
