"""Compiling a selection of kernels, with progress on the way and a report at the end."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from dsl_kernels.cli import hook
from dsl_kernels.cli.output import BadInput, counted, print_json
from dsl_kernels.cli.selection import Selection
from dsl_kernels.runtime.compiling.toolchain import toolchain
from dsl_kernels.runtime.progress import HOOK, waiting
from dsl_kernels.runtime.resolving.prewarm import Outcome, prewarm

_REASONS_SHOWN = 10


@dataclass
class Build:
    selection: Selection
    outcomes: list[Outcome]
    seconds: float
    hook: hook.Prewarmed

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    def report(self, as_json: bool, **more: object) -> None:
        statuses = [outcome.status for outcome in self.outcomes]
        counts = {status: statuses.count(status) for status in ("compiled", "cached", "failed")}
        if as_json:
            kernels = [
                {"kernel": str(outcome.spec), "status": outcome.status, "error": outcome.error}
                for outcome in sorted(self.outcomes, key=lambda outcome: str(outcome.spec))
            ]
            native = {"status": self.hook.status, "reason": self.hook.reason}
            details = {"hook": native, "kernels": kernels, "declined": self.selection.declined}
            print_json(counts | {"seconds": round(self.seconds, 2)} | more | details)
            return
        # Print each distinct error once: a broken helper fails every kernel with the same message.
        for error, spec in {failure.error: failure.spec for failure in self.failures}.items():
            print(f"{spec}: {error}", file=sys.stderr)
        for reason, count in self.selection.declined.most_common(_REASONS_SHOWN):
            print(f"Stock PyTorch serves {counted(count, 'call')} of {reason}")
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"{summary} in {self.seconds:.1f} s")
        print(self.hook)


def build(selection: Selection, jobs: int | None, quiet: bool) -> Build:
    if jobs is not None and jobs < 1:
        raise BadInput(f"--jobs must be 1 or more, not {jobs}")
    toolchain()  # Report a missing compiler once, and not once per kernel.
    console = Console(stderr=True)
    columns = "Compiling", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    start, outcomes, total = time.perf_counter(), [], len(selection.specs)
    await_hook = hook.prewarm if jobs == 1 else _hook_meanwhile()
    with closing(prewarm(selection.specs, jobs)) as results, progress:
        for outcome in progress.track(results, total):
            outcomes.append(outcome)
            # Without a terminal there is no progress bar, so print a line per kernel.
            if progress.disable and not quiet and outcome.status != "cached":
                print(f"[{len(outcomes)}/{total}] {outcome.status} {outcome.spec}", file=sys.stderr)
    seconds = time.perf_counter() - start
    with nullcontext() if quiet else waiting(HOOK):
        return Build(selection, outcomes, seconds, await_hook())


def _hook_meanwhile() -> Callable[[], hook.Prewarmed]:
    """Starts the native hook's build, on a thread that Ctrl-C does not wait for."""
    built = Future[hook.Prewarmed]()

    def build_hook() -> None:
        try:
            built.set_result(hook.prewarm())
        except Exception as error:
            built.set_exception(error)

    threading.Thread(target=build_hook, daemon=True).start()
    return built.result
