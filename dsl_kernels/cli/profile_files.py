"""The profiles that `aot build` carries, and that `aot verify` and `doctor` check."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from dsl_kernels.bench.tuning import choosing
from dsl_kernels.cache.files import PROFILES
from dsl_kernels.cli.output import BadInput
from dsl_kernels.policy.arch import HOPPER
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Edges, ProfileError, file_name
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.settings import NO_PROFILE, Environment


def within(root: Path | str | None) -> list[Path]:
    """The profiles of a cache or a bundle."""
    return sorted(Path(root, PROFILES).glob("*.json")) if root else []


def carried(named: list[Path], bundle: Path) -> dict[str, bytes]:
    """The profiles to put in `bundle`, by file name. `named` overrides the cache.

    Jobs find a profile by its file's name, whatever card it says that it was made on. So one from
    the cache or from the earlier bundle keeps its name, and any other is named after its card.
    """
    cache = Environment.read().cache
    searched = [(root / PROFILES).resolve() for root in (cache, bundle) if root]
    chosen: dict[str, Path] = {}
    for path in named:
        try:
            card = profiles.read(path).card
        except ProfileError as error:
            raise BadInput(f"{path} is not a profile: {error}") from None
        name = path.name if path.parent.resolve() in searched else file_name(card)
        if not chosen.setdefault(name, path).samefile(path):
            raise BadInput(f"{chosen[name]} and {path} are for the same card, so give only one")
    for path in within(cache):
        try:
            profiles.read(path)
        except ProfileError as error:
            print(f"Leaving out the profile {path}: {error}.", file=sys.stderr)
        else:
            chosen.setdefault(path.name, path)
    return {name: path.read_bytes() for name, path in sorted(chosen.items())}


def damaged(bundle: Path) -> dict[str, str]:
    """The bundle's profiles that do not parse. People may edit them, so no checksum applies."""
    problems = {}
    for path in within(bundle):
        try:
            profiles.read(path)
        except ProfileError as error:
            problems[f"{PROFILES}/{path.name}"] = f"{path} is damaged: {error}"
    return problems


def diagnose(
    ops: Iterable[Op], environment: Environment
) -> Iterator[tuple[Literal["warning", "error"], str]]:
    """What jobs would ignore in this environment's own profiles, whichever card each is for."""
    if environment.profile == NO_PROFILE:
        return
    paths = [Path(environment.profile)] if environment.profile else []
    for root in environment.cache, *(environment.bundles if environment.aot else ()):
        paths += within(root)
    judged = {op.name: registry.forward_of(op) for op in ops}
    valid = {op.public_name: op for op in reversed(judged.values()) if op.features}
    for path in paths:
        try:
            entries = profiles.read(path).ops
        except ProfileError as error:
            yield "error", f"jobs ignore {path}: {error}"
            continue
        for name in sorted(entries.keys() - valid.keys()):
            if name not in judged:
                why = "no op has that name (--import MODULE adds your own)"
            elif judged[name].features:
                why = f"it follows the rules of {judged[name].public_name}"
            else:
                why = "it has no features, so no profile applies to it"
            yield "warning", f"jobs ignore {name} in {path}: {why}"
        for name in sorted(entries.keys() & valid.keys()):
            if misfit := _misfit(valid[name], entries[name]):
                yield "warning", f"jobs ignore {name} in {path}: {misfit}"


def _misfit(op: Op, edges: Edges) -> ProfileError | None:
    """What is wrong with the rules, going by the features of a call that `tune` might draw."""
    if edges.off or not op.trials:
        return None
    try:
        for trial in choosing.drawn(op, Card(HOPPER), seed=0, count=2):
            edges.check(profiles.features_of(op, trial.call) or {})
    except ProfileError as error:
        return error
    return None
