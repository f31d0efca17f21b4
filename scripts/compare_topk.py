#!/usr/bin/env python3
"""Times top-k beside stock and whichever of QuACK, FlashInfer and PyTorch's own kernels import.

Prints JSON in the form of `dsl-kernels bench --json`, which scripts/plot.py draws.
"""

import argparse
import dataclasses
import importlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

import dsl_kernels
from dsl_kernels.bench import Case, timing
from dsl_kernels.bench.measure import cases_of, measure

Peer = Callable[..., Any]


def installed_peers() -> Iterator[tuple[str, Peer]]:
    if hasattr(torch.backends, "python_native"):
        yield f"torch {torch.__version__}", torch.topk  # With no switch set, its overrides serve.
    for name, module, adapt in (
        ("QuACK", "quack.topk", lambda found: found.topk),
        ("FlashInfer", "flashinfer", lambda found: lambda x, k: found.top_k(x, k, sorted=True)),
    ):
        try:
            yield name, adapt(importlib.import_module(module))
        except Exception as error:
            print(f"{name} is left out: {error!r}", file=sys.stderr)


def time_peer(peer: Peer, case: Case) -> dict[str, Any]:
    sets = timing.rotation(case.inputs)
    try:
        values = peer(*sets[0])[0]
    except Exception as error:  # Most take only some shapes.
        return {"declined": repr(error)[:100]}
    with dsl_kernels.cutedsl.disabled():
        exact = torch.equal(values, torch.topk(*sets[0]).values)
    return {"us": timing.device_us(peer, sets), "exact": exact}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases; by default, all")
    names = parser.parse_args().cases
    op, peers = dsl_kernels.registered_ops()["topk"], dict(installed_peers())
    results = [
        dataclasses.asdict(measure(op, case))
        | {"peers": {name: time_peer(peer, case) for name, peer in peers.items()}}
        for case in cases_of(op)
        if case.name in names or not names
    ]
    report = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(report | {"results": results}, indent=1))


if __name__ == "__main__":
    main()
