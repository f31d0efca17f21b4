"""Each test runs on the GPU's kernels, and on the CPU with each kernel's formula in its place."""

from collections import Counter, OrderedDict

import pytest
import simulated_attention
import torch

from dsl_kernels import cutedsl
from dsl_kernels.fusion import automatic, patterns, sites
from dsl_kernels.fusion.experts import site as experts
from dsl_kernels.fusion.experts.plan import Plan
from dsl_kernels.fusion.patterns import gated, gated_norm, grouped, loss, norm, rotary
from dsl_kernels.fusion.routines import ROUTINES, compiled, site
from dsl_kernels.runtime.dispatch import switches

PATTERNS = {"norm": norm, "rotary": rotary, "gated": gated, "loss": loss, "gated norm": gated_norm}
OPS = {name: module.PATTERN.op for name, module in PATTERNS.items()}
OPS |= {each.op.name: each.op for each in ROUTINES} | {"experts": experts.OP}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def every_model(monkeypatch):
    """Does what `run --fuse` does, and gives the function that reports on it."""
    for kind in "module", "parameter", "buffer":
        monkeypatch.setattr(
            torch.nn.modules.module, f"_global_{kind}_registration_hooks", OrderedDict()
        )
    return automatic.fuse_every_model()


@pytest.fixture
def launches(device, monkeypatch):
    """A function that counts the forward kernels that have run since it was last called."""
    counts = Counter()

    def in_place_of(name, op):
        def kernel(*args):
            if switches.router_of(op).off:
                return None
            counts[name] += 1
            return op.stock(*args)

        return kernel

    def taken():
        if device == "cuda":
            calls = cutedsl.stats(reset=True)["calls"]
            for name, op in OPS.items():
                counts[name] = calls.get(op.name, {}).get("jit", 0)
        found = dict(+counts)
        counts.clear()
        return found

    if device == "cpu":
        monkeypatch.setattr(sites, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(sites, "is_served", lambda tensor: True)
        monkeypatch.setattr(site, "kernel_for", lambda op: in_place_of(op.name, op))
        monkeypatch.setattr(compiled, "is_served", lambda op, *call: not switches.router_of(op).off)
        monkeypatch.setattr(experts, "kernel", in_place_of("experts", experts.OP))
        monkeypatch.setattr(Plan, "obstacle", lambda *call: None)
        for name, module in PATTERNS.items():
            monkeypatch.setattr(module, "kernel", in_place_of(name, module.PATTERN.op))
    return taken


@pytest.fixture
def attended(device, launches, monkeypatch):
    """Like `launches`, for attention's kernels in both passes."""

    def taken():
        if device == "cpu":
            found = dict(simulated_attention.launches)
            simulated_attention.launches.clear()
            return found
        calls = cutedsl.stats(reset=True)["calls"]
        counts = {name.replace("_back", " back"): each["jit"] for name, each in calls.items()}
        return {name: count for name, count in counts.items() if count and "attention" in name}

    if device == "cpu":
        simulated_attention.install(monkeypatch.setattr)
    return taken


@pytest.fixture
def ungrouping():
    """Has `fuse` look for keys that are repeated for `scaled_dot_product_attention`."""
    yield patterns.register(grouped.PATTERN)
    patterns.unregister(grouped.PATTERN)
