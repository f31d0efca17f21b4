"""Routing for tests of compiled code, with or without a GPU.

With none, a copy of the op routes CPU tensors. The graph then holds our custom ops as it would on a
GPU, and they run their fallbacks, because their kernels are for ever "being compiled".
"""

import dataclasses
from contextlib import contextmanager

import pytest
import torch

from dsl_kernels import cutedsl
from dsl_kernels.runtime.dispatch import devices, switches
from dsl_kernels.runtime.graphs import stand_ins
from dsl_kernels.runtime.resolving import background, jit, layers

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@contextmanager
def routed(original, device, monkeypatch):
    """On the CPU, Inductor's own code generation is left out, to save time."""
    if device == "cuda":
        with cutedsl.enabled(strict=True):
            yield
        return
    cutedsl.enable(ops=original.name)  # The hooks go in while the op is still the GPU's.
    on_cpu = dataclasses.replace(original.backward.op, device="cpu")
    declared = dataclasses.replace(original.backward, op=on_cpu)
    unset = {"overrides": (), "compiled": None, "packaged": None}
    op = dataclasses.replace(original, device="cpu", backward=declared, **unset)
    for field in unset:
        object.__setattr__(op, field, getattr(original, field))
    monkeypatch.setattr(switches.router_of(original.backward.op), "op", on_cpu)
    monkeypatch.setattr(switches.router_of(original), "op", op)
    monkeypatch.setattr(stand_ins.of(original), "op", op)
    monkeypatch.setattr(devices, "target", lambda *_: "sm_90a")
    monkeypatch.setattr(jit, "built_kernel", lambda *_: None)
    monkeypatch.setattr(background, "submit", lambda *_, **__: None)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", without_code_generation)
    with cutedsl.enabled(compile="background"):
        yield


def without_code_generation(module, inputs, **_):
    return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(module, inputs)


def calls_to(op):
    """How many reached our kernels, or would have."""
    stats = cutedsl.stats()
    waiting = stats["reasons"].get(op, {}).get(layers.COMPILING.reason, 0)
    return stats["calls"].get(op, {}).get("jit", 0) + waiting


def our_ops(counter):
    """Those in the graphs that a `CompileCounterWithBackend` has seen."""
    parts = (part for graph in counter.graphs for part in graph.modules())
    targets = (str(node.target) for part in parts for node in part.graph.nodes)
    return sorted(each for each in targets if "dsl_kernels" in each)
