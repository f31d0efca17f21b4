"""`dsl-kernels bench`."""

from __future__ import annotations

import dataclasses
import statistics
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import track

from dsl_kernels.cli import options
from dsl_kernels.cli.output import BadInput, complain, print_json, print_table
from dsl_kernels.policy import dtypes
from dsl_kernels.runtime.op import Op

if TYPE_CHECKING:
    from dsl_kernels.bench import Case
    from dsl_kernels.bench.measure import Result

Names = Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Only this case.")]


def bench(
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    case: Names = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> int:
    """Time our kernels beside stock and the floor, checking results.

    A time is device microseconds a call, from the median replay of a CUDA graph whose calls rotate
    over enough inputs to overflow L2. The floor is an H100's: 3.0 TB/s or 800 TFLOP/s.
    """
    wanted_dtypes = {options.parsed(dtypes.parse, word) for word in options.words(dtype)}
    ops = options.load_ops(modules, options.words(op))
    chosen = _choose(list(ops.values()), wanted_dtypes, options.words(case))

    import torch

    from dsl_kernels.bench.measure import measure

    if not torch.cuda.is_available():
        complain("bench needs a CUDA device, and PyTorch finds none")
        return 1
    console = Console(stderr=True)
    quiet = as_json or not console.is_terminal
    torch.manual_seed(0)
    progress = track(chosen, "Timing", console=console, transient=True, disable=quiet)
    results = [measure(*each) for each in progress]

    device = torch.cuda.get_device_name()
    if as_json:
        rows = [dataclasses.asdict(result) for result in results]
        print_json({"device": device, "torch": torch.__version__, "results": rows})
    else:
        _print_results(results, device)
    return 0 if all(result.correct for result in results) else 1


def _choose(ops: list[Op], wanted_dtypes: set[str], names: list[str]) -> list[tuple[Op, Case]]:
    from dsl_kernels.bench.measure import cases_of

    chosen = [(op, case) for op in ops for case in cases_of(op)]
    known = list(dict.fromkeys(case.name for _, case in chosen))
    for name in names:
        if name not in known:
            raise BadInput(f"unknown case {name!r}; the valid ones are {', '.join(known)}")
    chosen = [
        (op, case)
        for op, case in chosen
        if (not names or case.name in names) and (not wanted_dtypes or case.dtype in wanted_dtypes)
    ]
    if not chosen:
        raise BadInput("no benchmark case matches these options")
    return chosen


def _print_results(results: list[Result], device: str) -> None:
    header = (
        "op",
        "case",
        "dtype",
        "shape",
        "route",
        "ours",
        "stock",
        "floor",
        "speed-up",
        "check",
    )
    rows = [
        (
            *(result.op, result.name, result.dtype, result.shape, result.route),
            *(f"{us:8.1f}" for us in (result.ours_us, result.stock_us, result.floor_us)),
            f"{result.stock_us / result.ours_us:7.1f}x",
            "ok" if result.correct else "WRONG",
        )
        for result in results
    ]
    print_table([header, *rows])
    mean = statistics.geometric_mean(result.stock_us / result.ours_us for result in results)
    print(f"Microseconds on {device}. Geometric mean: {mean:.1f}x stock.")
