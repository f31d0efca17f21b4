#!/usr/bin/env python3
"""Times attention's forward and backward beside cuDNN, FlexAttention and FlashAttention-4.

The cases are those of `dsl-kernels bench --op attention_backward --op flex_attention_backward`.
FlashAttention-4 takes part where it imports, and has an argument for the case's mask.
It prints JSON for scripts/figures.py.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.bench import timing
from dsl_kernels.bench.measure import cases_of
from dsl_kernels.ops.attention import training_benchmarks as dense
from dsl_kernels.ops.attention.accuracy import gradients
from dsl_kernels.ops.flex_attention import training_benchmarks as flex

try:
    from flash_attn import cute as flash
except ImportError as error:
    print(f"FlashAttention-4 is left out: {error!r}", file=sys.stderr)
    flash = None

WINDOW = {"causal": True, "window_size": (1023, 0)}
FLASH_OPTIONS = {
    "causal": {"causal": True},
    "causal-as-mask": {"causal": True},
    "window": WINDOW,
    "documents": {"causal": True},
    "window-256": WINDOW,
    "local-64": {"window_size": (64, 64)},
    "softcap-window": WINDOW | {"softcap": 30.0},
}


def flash_attention(name: str, step: dense.TrainingProblem) -> Callable[..., Tensor]:
    options = FLASH_OPTIONS[name]
    if name != "documents":
        return lambda *qkv: flash.flash_attn_func(*qkv, **options)[0]
    starts = [
        row * step.length + n for row in range(step.batch) for n in range(0, step.length, 1000)
    ]
    edges = torch.tensor([*starts, step.batch * step.length], dtype=torch.int32, device="cuda")
    sizes = {
        "cu_seqlens_q": edges,
        "cu_seqlens_k": edges,
        "max_seqlen_q": 1000,
        "max_seqlen_k": 1000,
    }

    def packed(*qkv: Tensor) -> Tensor:
        out, _ = flash.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), **sizes, **options)
        return out.view(qkv[0].shape)

    return packed


def in_flash_layout(function: Callable[..., Tensor], grad_out: Tensor, *inputs: Tensor) -> Any:
    return gradients(function, [x.transpose(1, 2) for x in inputs[:3]], grad_out.transpose(1, 2))


def deterministic(run: Callable[..., Any], *inputs: Any) -> Any:
    torch.use_deterministic_algorithms(True)
    try:
        return run(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)


def contenders(name: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    if case := flex.STEPS.get(name):
        step, ours = case.step, functools.partial(case.run, dsl_kernels.flex_attention)
        others = {"stock": case.run_stock}
    else:
        step = dense.STEPS[name]
        ours, others = cutedsl.enabled(strict=True)(step.run), {"stock": step.run}
        if step.kind != "bias" and not step.dropout_p:
            as_flex = flex.FlexProblem(step, lambda: None)
            others["flex"] = lambda *inputs: as_flex.run_stock(*inputs[:4])
    yield "ours", ours
    yield "deterministic", functools.partial(deterministic, ours)
    yield from others.items()
    if flash and name in FLASH_OPTIONS:
        yield "flash", functools.partial(in_flash_layout, flash_attention(name, step))


def compare(name: str, before_timing: Callable[[], None] = lambda: None) -> dict[str, Any]:
    runs, sets = dict(contenders(name)), timing.rotation((dense.STEPS | flex.STEPS)[name].inputs)
    for run in runs.values():
        run(*sets[0])
    before_timing()
    times = {f"{each}_us": timing.device_us(run, sets, replays=3) for each, run in runs.items()}
    print(name, times, file=sys.stderr)
    op = "flex_attention" if name in flex.STEPS else "attention"
    cases = cases_of(dsl_kernels.registered_ops()[f"{op}_backward"])
    shape = next(case.shape for case in cases if case.name == name)
    return {"op": f"{op}_training", "name": name, "shape": shape, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*dense.STEPS, *flex.STEPS])
    results = [compare(name) for name in parser.parse_args().cases]
    print(cutedsl.stats()["calls"], file=sys.stderr)
    report = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(report | {"results": results}, indent=1))


if __name__ == "__main__":
    main()
