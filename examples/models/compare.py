"""Runs unchanged PyTorch code with routing off and on, checks it, and reports the times."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsl_kernels import cutedsl

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOY = DEVICE.type == "cpu"
"""With no GPU the examples shrink, and stock PyTorch serves every call."""

ROUNDS = 1 if TOY else 7

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class Example:
    title: str
    run: Callable[[], Any]
    check: Callable[[Any, Any], str]
    """Takes stock's output and the routed one. Says how they agree, or raises AssertionError."""


@torch.inference_mode()
def compare(*examples: Example) -> None:
    # Once routing has been on its hooks stay in the dispatcher, so true stock must come first.
    baselines = [_baseline(example.run) for example in examples]
    for example, (expected, stock_first, stock) in zip(examples, baselines, strict=True):
        cutedsl.stats(reset=True)
        with cutedsl.enabled():
            output, first = _timed(example.run)
        stats = cutedsl.stats()
        agreement = example.check(expected, output)
        off, on = _interleaved(example.run)

        print(f"{example.title}\n  {agreement}")
        print(f"  stock        {stock:9.2f} ms   first run {stock_first:,.0f} ms")
        print(f"  routing off  {off:9.2f} ms")
        print(f"  routing on   {on:9.2f} ms   first run {first:,.0f} ms")
        print(f"  speed-up     {stock / on:9.2f}x over stock, {off / on:.2f}x over routing off")
        _print_calls(stats)


def in_float32(model: Model) -> Model:
    return copy.deepcopy(model).float()


def relative_errors(rows: Tensor, exact: Tensor) -> Tensor:
    return (rows - exact).norm(dim=-1) / exact.norm(dim=-1)


def as_accurate(measure: str, stock: Tensor, routed: Tensor) -> str:
    """Two right bfloat16 runs round differently, so each is held against float32, not the other."""
    words = f"{measure} against float32: {stock:.2%} stock, {routed:.2%} routed"
    assert routed <= 2 * stock, words
    return words


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    """The output, and the milliseconds until the GPU had finished it."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    output = run()
    synchronize()
    return output, 1000 * (time.perf_counter() - start)


def _baseline(run: Callable[[], Any]) -> tuple[Any, float, float]:
    output, first = _timed(run)
    return output, first, statistics.median(_timed(run)[1] for _ in range(ROUNDS))


def _interleaved(run: Callable[[], Any]) -> tuple[float, float]:
    """Taking turns spreads any drift in the GPU's clock over both sides."""
    off, on = [], []
    for _ in range(ROUNDS):
        off.append(_timed(run)[1])
        with cutedsl.enabled():
            on.append(_timed(run)[1])
    return statistics.median(off), statistics.median(on)


def _print_calls(stats: cutedsl.Stats) -> None:
    for op, routes in stats["calls"].items():
        print(f"  {op}: {', '.join(f'{count} {route}' for route, count in routes.items())}")
        for reason, count in stats["reasons"].get(op, {}).items():
            print(f"    {count} stock: {reason}")
    print(f"  compiles: {stats['compiles']}, in {stats['compile_seconds']:.1f} s\n")
