"""Compiles the calls in quickstart.json, then checks and times each beside stock PyTorch."""

import sys
import time
from pathlib import Path

import torch

from dsl_kernels import cli, cutedsl
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.workload import read_calls
from dsl_kernels.runtime.dispatch.devices import local_targets

WORKLOAD = Path(__file__).with_name("quickstart.json")


def main() -> int:
    gpus = local_targets()
    options = ["--workload", str(WORKLOAD), "--arch", gpus[0] if gpus else "sm_90"]
    print("$ dsl-kernels prewarm", *options, flush=True)
    if status := cli.main(["prewarm", *options]):
        return status
    print("\n$ dsl-kernels cache list")
    cli.main(["cache", "list"])
    if not gpus:
        print("\nThese kernels are for an H100. No supported GPU is visible here, so none was run.")
        return 0
    print(f"\ntorch.topk on {torch.cuda.get_device_name()}, in eager mode:")
    inputs = {
        call: torch.randn(call.shape, dtype=getattr(torch, call.dtype), device="cuda")
        for _, call in read_calls(WORKLOAD, {"topk": TopKCall})
    }
    # Stock comes first: our hook stays in the dispatcher, and would slow it down.
    stock = {call: microseconds(x, call.k) for call, x in inputs.items()}
    for call, x in inputs.items():
        rows, n = call.shape
        print(f"  {rows} x {n} {call.dtype}, k={call.k}: {compare(call, x, stock[call])}")
    return 0


def compare(call: TopKCall, x: torch.Tensor, stock: float) -> str:
    explanation = cutedsl.explain(torch.topk, x, call.k)
    if explanation.route == "stock":
        return f"left to stock PyTorch: {explanation.reason}"
    with cutedsl.disabled():
        expected = torch.topk(x, call.k)
    with cutedsl.enabled(strict=True):
        (values, indices), ours = torch.topk(x, call.k), microseconds(x, call.k)
    if not (torch.equal(values, expected.values) and torch.equal(x.gather(-1, indices), values)):
        sys.exit(f"{call} gave a wrong result. Please report this.")
    return f"{stock:.0f} us -> {ours:.0f} us ({stock / ours:.1f}x), same values"


def microseconds(x: torch.Tensor, k: int, repeats: int = 200) -> float:
    torch.topk(x, k)  # The first call loads the kernel.
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        torch.topk(x, k)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


if __name__ == "__main__":
    sys.exit(main())
