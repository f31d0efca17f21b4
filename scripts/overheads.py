#!/usr/bin/env python3
"""Measures what routing costs on the host, beside a process that never imports dsl-kernels.

Each column is a process of its own. They take turns on one core, so a drift reaches all alike.
The table is printed as JSON for scripts/figures.py.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection

COLUMNS = "stock", "on", "off", "python"
"""After stock: routing on, routing off again, and routing on with only the Python hook."""
FEWEST_TURNS, MOST_TURNS = 7, 101
SECONDS_A_CASE = 2
CALLS_A_BURST = 50  # More would fill the GPU's queue, and time the GPU.
LONGEST_BURST = 0.05  # seconds; cuDNN may take that long to plan a single new shape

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


def serve(column: str, requests: Connection) -> None:
    """Answers each case's name with the microseconds that a call took in one burst."""
    import host_cases
    import torch

    if column != "stock":
        route(column)
    cases = {case.name: case for case in host_cases.calls()}
    for case in cases.values():
        if case.layer and column in ("on", "python"):
            from dsl_kernels import fuse

            assert fuse(case.layer).fused
        for _ in range(5):
            case.run()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    requests.send(list(cases))
    while name := requests.recv():
        run, count = cases[name].run, cases[name].count
        start = time.perf_counter()
        run()  # Another process has had the core's caches.
        calls = min(
            CALLS_A_BURST // count, math.ceil(LONGEST_BURST / (time.perf_counter() - start))
        )
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        requests.send(1e6 * seconds / calls / count)


def route(column: str) -> None:
    from dsl_kernels import cutedsl
    from dsl_kernels.runtime import settings
    from dsl_kernels.runtime.native import supply

    if column == "python":
        os.environ[settings.NO_NATIVE_HOOK] = "1"
    else:
        supply.prewarm()
    if column == "off":
        with cutedsl.enabled():
            pass
    else:
        cutedsl.enable(strict=True)
    assert (supply.library is None) == (column == "python")


def table() -> None:
    context, servers = multiprocessing.get_context("spawn"), []
    for column in COLUMNS:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(column, theirs), daemon=True).start()
        theirs.close()
        servers.append(ours)
    names, *_ = [server.recv() for server in servers]
    results = []
    for name in names:
        turns, deadline = [], time.monotonic() + SECONDS_A_CASE
        while len(turns) < (MOST_TURNS if time.monotonic() < deadline else FEWEST_TURNS):
            turns.append([ask(server, name) for server in servers])
        medians = map(statistics.median, zip(*turns, strict=True))
        times = {f"{column}_us": us for column, us in zip(COLUMNS, medians, strict=True)}
        results.append({"op": "host_calls", "name": name, **times})
        print(results[-1], file=sys.stderr)
    print(json.dumps({"results": results}, indent=1))
    for server in servers:
        server.send(None)


def ask(server: Connection, name: str) -> float:
    server.send(name)
    return server.recv()


def first_calls() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"DSL_KERNELS_CACHE_DIR": cache, "DSL_KERNELS_AOT_PATH": ""}
        for state in ("cold", "warm"):
            report = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment)
            print(f"first call, {state} cache: {report.decode().strip()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", default="calls", choices=["calls", "first"])
    first_calls() if parser.parse_args().what == "first" else table()
