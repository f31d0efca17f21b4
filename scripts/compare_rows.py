#!/usr/bin/env python3
"""Times the losses, softmaxes and norms beside stock, `torch.compile` and QuACK, if it imports.

Each figure is device microseconds: the median of five bursts of four eager calls on one input.
It prints JSON for scripts/figures.py.
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.bench import Case, timing
from dsl_kernels.bench.measure import cases_of
from dsl_kernels.ops.rowwise_cases import ForwardAndBackward

OPS = (
    *("cross_entropy", "rms_norm", "layer_norm", "softmax", "log_softmax", "logsumexp"),
    *("group_norm", "group_norm_channels_last"),
)
Function = Callable[..., Any]


@dataclass
class Contest:
    op: str
    case: Case
    peers: dict[str, Function]

    def compile_peers(self) -> None:
        inputs = self.case.inputs()
        for name, peer in list(self.peers.items()):
            try:
                peer(*inputs)
            except Exception as error:  # QuACK takes only some shapes.
                print(f"{name} is left out of {self.case.name}: {error!r:.100}", file=sys.stderr)
                del self.peers[name]

    def times(self) -> dict[str, float]:
        inputs = self.case.inputs()
        with cutedsl.enabled(ops=OPS, strict=True):
            ours = device_us(self.case.run, inputs)
        others = {"stock": self.case.run} | self.peers
        return {"ours": ours} | {name: device_us(each, inputs) for name, each in others.items()}


def contests(ops: list[str]) -> Iterator[Contest]:
    for op in ops:
        for case in cases_of(dsl_kernels.registered_ops()[op]):
            trains = isinstance(case.run, ForwardAndBackward)
            function = getattr(case.run, "function", case.run)
            peers = {"compiled": torch.compile(function, dynamic=False), "QuACK": quack().get(op)}
            found = {
                name: ForwardAndBackward(each) if trains else each
                for name, each in peers.items()
                if each
            }
            yield Contest(op, case, found)


@functools.cache
def quack() -> dict[str, Function]:
    try:
        from quack import cross_entropy, rmsnorm, softmax
    except Exception as error:
        print(f"QuACK is left out: {error!r}", file=sys.stderr)
        return {}
    return {"cross_entropy": cross_entropy, "rms_norm": rmsnorm, "softmax": softmax}


def device_us(function: Function, inputs: tuple[Any, ...]) -> float:
    function(*inputs)
    return statistics.median(timing.burst(function, [inputs], 4, 300).device for _ in range(5))


def report(ready: list[Contest]) -> None:
    results = []
    for contest in ready:
        case = contest.case
        times = {f"{name.lower()}_us": us for name, us in contest.times().items()}
        sizes = {"shape": case.shape, "dtype": case.dtype}
        results.append({"op": "rows", "name": f"{contest.op} {case.name}", **sizes, **times})
        print(results[-1], file=sys.stderr)
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(machine | {"results": results}, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS, help="by default, all")
    ready = list(contests(parser.parse_args().ops))
    with torch.compiler.config.patch(recompile_limit=len(ready)):
        for each in ready:
            each.compile_peers()
        report(ready)
