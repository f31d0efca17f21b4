#!/usr/bin/env python3
"""Measures what routing costs on the host: for each eager call, and for a process's first."""

import os
import subprocess
import sys
import tempfile

import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.bench.timing import host_us

FIRST_CALL = """
import gc, sys, time, torch
x = torch.randn(256, 4096, device="cuda")
torch.cuda.synchronize()
gc.collect()  # Importing torch leaves a full collection due, which is not our cost.
start = time.perf_counter()
from dsl_kernels import cutedsl
with cutedsl.enabled(strict=True):
    torch.topk(x, 64)
torch.cuda.synchronize()
print(f"{time.perf_counter() - start:.2f} s, compiler imported: {'cutlass' in sys.modules}")
"""


def eager_calls() -> None:
    calls = {
        "256 x 4096, k=64": (torch.randn(256, 4096, device="cuda"), 64),
        "64 x 256, k=8": (torch.randn(64, 256, device="cuda"), 8),
        "64 x 256, k=8, unsorted": (torch.randn(64, 256, device="cuda"), 8, -1, True, False),
        "1 x 128256, k=50": (torch.randn(1, 128256, device="cuda"), 50),
        "64 x 256, k=8, float64 (declined)": (torch.randn(64, 256, device="cuda").double(), 8),
    }
    # Stock comes first, since a hook stays in the dispatcher once it is there.
    stock = {name: host_us(torch.topk, arguments) for name, arguments in calls.items()}
    with cutedsl.enabled(strict=True):
        for name, arguments in calls.items():
            routed, direct = (host_us(each, arguments) for each in (torch.topk, dsl_kernels.topk))
            print(f"{name}: stock {stock[name]:.1f} us, enabled {routed:.1f}, direct {direct:.1f}")


def first_calls() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"DSL_KERNELS_CACHE_DIR": cache, "DSL_KERNELS_AOT_PATH": ""}
        for state in ("cold", "warm"):
            report = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)
            print(f"first call, {state} cache: {report.decode().strip()}")


if __name__ == "__main__":
    eager_calls()
    first_calls()
