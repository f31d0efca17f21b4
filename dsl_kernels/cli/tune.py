"""`dsl-kernels tune`."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from dsl_kernels.bench.tuning import choosing, judging, measurements
from dsl_kernels.bench.tuning.choosing import Trial
from dsl_kernels.bench.tuning.judging import Summary
from dsl_kernels.bench.tuning.measurements import Measurement, Origin
from dsl_kernels.cache.files import PROFILES, write_whole
from dsl_kernels.cli import measuring, options
from dsl_kernels.cli.output import BadInput, complain, counted, print_json, print_table
from dsl_kernels.cli.selection import read_workloads
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Edges, Profile, ProfileError, file_name
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.settings import Environment


def _option(name: str, metavar: str, text: str, least: int | None = None) -> object:
    return typer.Option(name, metavar=metavar, help=text, min=least)


def tune(
    op: options.Ops = None,
    workload: options.Workloads = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test the profile in use, and write none.")
    ] = False,
    out: Annotated[
        Path | None, _option("--out", "FILE", "Write the profile here, and not into the cache.")
    ] = None,
    calls: Annotated[int | None, _option("--calls", "N", "Calls to time per op.", least=1)] = None,
    seed: Annotated[
        int | None, _option("--seed", "N", "Chooses the calls. Default: 0, or 1 with --check.")
    ] = None,
    seconds: Annotated[
        float | None, _option("--seconds", "S", "Measure no more calls after this long.", least=1)
    ] = None,
    margin: Annotated[
        float, _option("--margin", "X", "The least speed-up that is worth routing.", least=1)
    ] = 1.0,
    save: Annotated[Path | None, _option("--save", "FILE", "Keep the measurements.")] = None,
    saved: Annotated[
        list[Path] | None, _option("--from", "FILE", "Use saved measurements. Needs no GPU.")
    ] = None,
    card: Annotated[
        str | None, _option("--card", "NAME", "With --from, the card that the profile is for.")
    ] = None,
    jobs: options.Jobs = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> int:
    """Measure where our kernels beat stock on this GPU.

    Times random calls of each op, or with --workload a job's own, checks their results, and writes
    a profile that jobs with this cache then route by. It needs an idle GPU for a few minutes.
    """
    deadline = time.monotonic() + (seconds or math.inf)
    ops = _tunable(modules, options.words(op))
    if check and out:
        raise BadInput("--check writes no profile, so it takes no --out")
    if saved and (save or workload):
        raise BadInput("--from measures nothing, so it takes neither --save nor --workload")
    if saved and (calls or seconds or seed is not None):
        raise BadInput("--from measures nothing, so it takes no --calls, --seconds or --seed")
    if card and not saved:
        raise BadInput("--card is for use with --from")

    if saved:
        origin, found = _pooled(saved, ops, card)
        measured = Card(origin.arch, origin.card)
    else:
        measured = measuring.this_card(ops.values())
        origin, found = measuring.origin_of(measured), []
    environment = Environment.read()
    sources = profiles.sources(measured, environment)
    path = None if check else _destination(out, origin, environment)
    if not saved:
        seed = int(check) if seed is None else seed
        trials = _trials(ops, measured, workload, seed, calls)
        found = measuring.measure(trials, origin, modules, jobs, deadline, save)
    if not found:
        complain("no call was measured")
        return 1

    by_op = measurements.by_op(found)
    if path:
        edges = (
            {each.public_name: judging.amended(own, sources, margin) for each, own in by_op.items()}
            if workload
            else _fitted(by_op, measured, margin)
        )
        sources = (profiles.Source(path, _write(path, origin, edges), is_own=True),)
    summaries = [judging.summary(own, sources) for own in by_op.values()]
    _report(summaries, origin, path, as_json)
    failed = (each.fault or (check and not each.meets_the_standard) for each in summaries)
    return int(any(failed))


def _tunable(modules: list[str] | None, names: list[str]) -> dict[str, Op]:
    """The ops to tune, with their companions. A backward op is measured as part of its forward."""
    ops = [registry.forward_of(op) for op in options.load_ops(modules, names).values()]
    for op in ops if names else ():
        if not op.trials:
            raise BadInput(f"{op.public_name} declares no trials, so it cannot be tuned")
    related = (registry.forward_of(each) for op in ops for each in op.with_backward())
    return {op.name: op for op in related if op.trials}


def _trials(
    ops: Mapping[str, Op], card: Card, workloads: list[Path] | None, seed: int, count: int | None
) -> list[Trial]:
    ops = {name: op for name, op in ops.items() if op.target(card.arch) == card}
    if not workloads:
        return choosing.interleaved(choosing.drawn(op, card, seed, count) for op in ops.values())
    lists: dict[str, list[Trial]] = {name: [] for name in ops}
    for call in read_workloads(workloads, options.load_ops(None)):
        if (op := registry.as_called(call.op, call.fields)).name in ops:
            with call.blamed():
                lists[op.name] += choosing.servable(op, [call.fields], card, seed)
    return choosing.interleaved(list(dict.fromkeys(each))[:count] for each in lists.values())


def _pooled(
    paths: list[Path], ops: Mapping[str, Op], card: str | None
) -> tuple[Origin, list[Measurement]]:
    try:
        files = [measurements.read(path, ops) for path in paths]
    except measurements.MeasurementsError as error:
        raise BadInput(str(error)) from None
    if len(cards := {origin.card for origin, _ in files}) > 1 and not card:
        raise BadInput(f"the files are from {' and '.join(sorted(cards))}, so give --card")
    origin = files[0][0]
    return origin._replace(card=card or origin.card), [m for _, found in files for m in found]


def _fitted(by_op: Mapping[Op, list[Measurement]], card: Card, margin: float) -> dict[str, Edges]:
    edges = {}
    for number, (op, found) in enumerate(by_op.items(), start=1):
        calls = counted(len(found), "call")
        print(f"[{number}/{len(by_op)}] Fitting {op.public_name} to {calls}", file=sys.stderr)
        edges[op.public_name] = judging.fitted(found, card, margin)
    return edges


def _destination(out: Path | None, origin: Origin, environment: Environment) -> Path:
    """Where to write the profile. It is checked up front, and not after minutes of measuring."""
    if out is None:
        if environment.cache is None:
            raise BadInput("there is no cache folder; set DSL_KERNELS_CACHE_DIR or give --out")
        environment.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        out = environment.cache / PROFILES / file_name(origin.card)
    _earlier(out, origin.card)
    folder = Path(os.path.realpath(out)).parent
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return out


def _earlier(path: Path, card: str) -> Mapping[str, Edges]:
    """The rules already in the file at `path`. Refuses a file that a new profile would spoil."""
    if not path.exists():
        return {}
    try:
        profile = profiles.read(path)
    except ProfileError as error:
        raise BadInput(f"{path} is not a profile, and will not be replaced: {error}") from None
    if file_name(card) not in (path.name, file_name(profile.card)):
        raise BadInput(
            f"{path} is the profile for {profile.card}, and will not be replaced with one for "
            f'{card}; name another file, or change its "card"'
        )
    return profile.ops


def _write(path: Path, origin: Origin, edges: Mapping[str, Edges]) -> Profile:
    """Puts `edges` into the profile at `path`. The other ops there keep their rules."""
    profile = Profile(origin.card, {**_earlier(path, origin.card), **edges}, origin.made_with)
    write_whole(Path(os.path.realpath(path)), profile.render(), mode=0o666)
    return profile


def _report(summaries: list[Summary], origin: Origin, path: Path | None, as_json: bool) -> None:
    if as_json:
        ops = [dataclasses.asdict(each) for each in summaries]
        print_json({"card": origin.card, "profile": path, "ops": ops})
        return
    rows = [
        (
            *(each.op, each.routed),
            *(f"{ratio:.2f}x" if ratio else "" for ratio in (each.least, each.mean)),
            *(each.slower, f"{each.saved_us:,.0f}", each.declined, each.missed, each.fault or "ok"),
        )
        for each in summaries
    ]
    header = "op", "routed", "least", "mean", "slower", "us saved", "declined", "missed", "results"
    print_table([header, *rows])
    print(
        f"\nOn {origin.card}. The time saved counts each routed call once.\n"
        f"Slower: routed, and under {judging.SLOWER}x stock. "
        f"Missed: declined, and would have gained {judging.CLEAR_GAIN}x."
    )
    if path:
        print(f"Wrote {path}")
