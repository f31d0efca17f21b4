"""`dsl-kernels prewarm`."""

from __future__ import annotations

import dataclasses

from dsl_kernels.cache.store import Store
from dsl_kernels.cli import options, remote, verdicts
from dsl_kernels.cli.building import build
from dsl_kernels.cli.selection import select
from dsl_kernels.runtime.resolving.prewarm import Outcome


def prewarm(
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    arch: options.Archs = None,
    workload: options.Workloads = None,
    jobs: options.Jobs = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> int:
    """Compile kernels into the cache, so that no job waits.

    Builds every kernel for this machine's GPUs, or with --workload only those that a job needs.
    With --arch it needs no GPU. Kernels that are cached are skipped. Options can be repeated. If
    DSL_KERNELS_REMOTE names a remote cache, kernels are also fetched from it and uploaded to it.
    On a kind of card that we have never run, each is also compared with stock.
    """
    selection = select(
        modules=modules,
        op_names=op,
        dtype_names=dtype,
        arch_names=arch,
        workloads=workload,
        only_common=False,
    )
    store = Store.from_environment()
    store.create()
    result = build(selection, jobs, quiet=as_json)
    result.outcomes = [_as_kept(outcome, store) for outcome in result.outcomes]
    traffic = remote.traffic()
    reports = verdicts.of_selection(selection)
    checks = [each for report in reports for each in report.as_data()]
    result.report(as_json, remote=traffic and dataclasses.asdict(traffic), verdicts=checks)
    if traffic and not as_json:
        print(traffic)
    for report in () if as_json else reports:
        print(*report.objections, report, sep="\n")
    return 1 if result.failures else 0


def _as_kept(outcome: Outcome, store: Store) -> Outcome:
    """Marks the outcome as failed if the cache did not keep the kernel, which is prewarm's job."""
    if outcome.entry is None or store.peek(outcome.entry.key):
        return outcome
    error = f"not kept in {store.root}: check its free space, rights and DSL_KERNELS_CACHE_SIZE"
    return dataclasses.replace(outcome, status="failed", error=error)
