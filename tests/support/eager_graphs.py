"""Lets `generate` replay its programs on the CPU, with each kernel's formula in its place."""

import dataclasses

from dsl_kernels import Decline
from dsl_kernels.fusion import sites
from dsl_kernels.fusion.decoding import graphs
from dsl_kernels.fusion.decoding.rewrites import flow
from dsl_kernels.fusion.experts import site as experts
from dsl_kernels.fusion.experts.plan import Plan
from dsl_kernels.fusion.patterns import gated, gated_norm, norm, rotary
from dsl_kernels.fusion.routines import site
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.records import modes


class EagerGraph:
    """Runs the program anew at each launch. The model's Python stays out, as with a real graph."""

    def __init__(self, run, device, owner):
        self.launch = run

    def join(self):
        pass


def formula_of(op):
    def kernel(*args):
        listener = modes.listener.get()
        return listener.launch(op, op.stock, args) if listener else op.stock(*args)

    return kernel


def is_served(op, call, device):
    """As on an H100, and in float32 too, where a wrong rewrite cannot hide behind rounding."""
    if isinstance(call, Decline):
        return False
    changes = {name: "bfloat16" for name, value in vars(call).items() if value == "float32"}
    changes |= {"size": 64} if getattr(call, "size", 64) < 64 else {}
    kernels = op.kernels(dataclasses.replace(call, **changes), Card("sm_90a"))
    return not isinstance(kernels, Decline)


def install(setattr=setattr):
    for module in graphs, sites:
        setattr(module, "DEVICE_TYPE", "cpu")
    for module in gated, gated_norm, norm, rotary:
        setattr(module, "kernel", formula_of(module.PATTERN.op))
    setattr(experts, "kernel", formula_of(experts.OP))
    setattr(Plan, "obstacle", lambda *call: None)
    setattr(site, "kernel_for", formula_of)
    setattr(sites, "is_served", lambda tensor: True)
    setattr(flow, "is_served", is_served)
    setattr(graphs, "Graph", EagerGraph)
