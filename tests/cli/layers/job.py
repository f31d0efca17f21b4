"""Makes top-k calls on the GPU, checks each result, and prints what served it."""

import json
import sys

import torch
from profiling import kernel_names

from dsl_kernels import cutedsl


def distinct(*shape):
    """With no ties there is one right answer, indices included."""
    return torch.rand(shape, device="cuda").argsort().float()


def observe(x, k, **options):
    results = []
    torch.topk(x, k, **options)  # Any compile happens here, outside the profiler.
    for buffer in options.get("out", ()):
        buffer.fill_(-1)
    cutedsl.stats(reset=True)
    names = kernel_names(lambda: results.append(torch.topk(x, k, **options)))
    routes = cutedsl.stats()["calls"].get("topk", {})
    for got, expected in zip(options.get("out", results[0]), torch.topk(x.cpu(), k), strict=True):
        assert torch.equal(got.cpu(), expected)
    assert names, "the profiler saw no kernel at all"
    is_ours = any("dsl_kernels" in name and "TopK" in name for name in names)
    route = "+".join(name for name in ("aot", "jit") if routes.get(name)) or "stock"
    assert is_ours == (route != "stock"), (routes, names)
    return route


covered, uncovered = distinct(2048, 4096), distinct(8192, 256)
out = covered.new_empty(2048, 64), covered.new_empty(2048, 64, dtype=torch.int64)
seen = {}
with cutedsl.enabled():
    torch.topk(covered, 64)
    seen["imported the compiler"] = "cutlass" in sys.modules
    seen["covered"] = observe(covered, 64)
    seen["out"] = observe(covered, 64, out=out)
    seen["uncovered"] = observe(uncovered, 16)
    with cutedsl.disabled():
        seen["disabled"] = [observe(covered, 64), observe(uncovered, 16)]
    seen["enabled again"] = [observe(covered, 64), observe(uncovered, 16)]
    torch.use_deterministic_algorithms(True)
    seen["deterministic"] = observe(covered, 64)
print(json.dumps(seen))
