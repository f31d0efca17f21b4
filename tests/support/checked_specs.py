"""Prints the kernels of some cards' grids that the checker would find no way to run.

Each op's cases run on the CPU, with kernels that do nothing. It is for a process of its own.
"""

import dataclasses
import json
import sys

import stub_kernels
import torch

from dsl_kernels import installed
from dsl_kernels.ops import host
from dsl_kernels.ops.mm import binding as mm
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime import compat, registry
from dsl_kernels.runtime.dispatch import devices, switches
from dsl_kernels.runtime.dispatch.checking import comparing
from dsl_kernels.runtime.settings import Switch

FACTORIES = "arange empty linspace logspace rand randint randn randperm tensor zeros"


def on_the_cpu(name):
    make = getattr(torch, name)
    setattr(torch, name, lambda *args, **kwargs: make(*args, **kwargs | {"device": "cpu"}))


def small_cases(spec, card):
    cases = (case for _, case in comparing.cases_for(spec, card))
    return sorted((x for x in cases if x.bytes <= comparing.SMALL_BYTES), key=lambda x: x.bytes)


def runs(case, spec):
    op = registry.ops[spec.op]
    with switches.block(Switch("disabled")):
        arguments = case.inputs()
    switches.forget_routes()
    try:
        with switches.block(Switch("enabled", frozenset([registry.forward_of(op).name]))):
            case.run(*arguments)
    except NotImplementedError:  # Stock has no CPU kernel, so there is nothing to hook.
        return False
    return switches.router_of(op).has_run(spec)


def main(archs):
    ops = [op for op in installed.load_all_ops() if op.grid]
    stub_kernels.install()
    registry.ops |= {op.name: op for op in ops}
    for name in FACTORIES.split():
        on_the_cpu(name)
    compat.cuda_sleep = mm.stream = lambda number: 0
    torch.set_num_threads(1)
    seen, report = set(), {"no call": [], "not run": []}
    for card in map(Card, archs):
        devices.card = lambda device, card=card: card
        host.gpu.cache_clear()
        for spec in (spec for op in ops for spec in op.grid(card)):
            if (alike := dataclasses.replace(spec, arch="")) not in seen:
                seen.add(alike)
                if not (cases := small_cases(spec, card)):
                    report["no call"].append(str(spec))
                elif not any(runs(case, spec) for case in cases):
                    report["not run"].append(spec.op)
    print(json.dumps({"specs": len(seen), **report}))


if __name__ == "__main__":
    main(sys.argv[1:])
