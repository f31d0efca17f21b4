"""Finds the profiles that apply to a card, and declines the calls that they rule out."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dsl_kernels import policy
from dsl_kernels.cache.files import PROFILES, open_regular
from dsl_kernels.policy import arch as archs
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import (
    COMPILED,
    MAX_BYTES,
    Edges,
    Features,
    Profile,
    ProfileError,
    file_name,
)
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import registry, signals
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.settings import NO_PROFILE, Environment

SHIPPED = Path(policy.__file__).with_name(PROFILES)


class Source(NamedTuple):
    path: Path
    profile: Profile
    is_own: bool
    """Whether the profile was made or chosen for this card, as opposed to being a default."""


def kernels(
    op: Op, call: Any, card: Card, environment: Environment, *, use_rules: bool = True
) -> list[tuple[Op, Spec]] | Decline:
    """Every kernel that a call needs, if they can serve it and are worth it on this card."""
    judged = registry.forward_of(op)
    name, found = judged.public_name, sources(card, environment)
    if not any(source.is_own and name in source.profile.ops for source in found):
        opted_in = archs.routed(card.arch, environment.extra_archs)
        if isinstance(opted_in, Decline):
            return opted_in
    needed = op.kernels(call, card)
    if isinstance(needed, Decline) or not judged.features or environment.profile == NO_PROFILE:
        return needed
    # A backward skips the rules: they were applied to its forward, which now depends on it.
    features = features_of(op, call) if use_rules and judged is op else None
    return objection(name, features, found) or needed


def features_of(op: Op, call: Any, *, compiled: bool = False) -> Features | None:
    """The op's features, plus `compiled`: whether the kernel competes with Inductor's code."""
    features = op.features(call) if op.features else None
    return None if features is None else {**features, COMPILED: compiled}


@functools.cache
def sources(card: Card, environment: Environment) -> tuple[Source, ...]:
    """The card's profiles, in order of precedence. Each process reads them once.

    The first profile that lists an op applies to that op.
    """
    return signals.sheltered(lambda: tuple(_sources(card, environment)))


def folders(environment: Environment) -> list[Path]:
    """Where a card's own profile is looked for, in order."""
    roots = [environment.cache, *(environment.bundles if environment.aot else ())]
    return [*(Path(root, PROFILES) for root in roots if root), SHIPPED]


def read(path: Path) -> Profile:
    try:
        with open_regular(path) as file:
            return Profile.parse(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise ProfileError(f"it cannot be read: {error.strerror}") from None


def _sources(card: Card, environment: Environment) -> Iterator[Source]:
    if environment.profile == NO_PROFILE:
        return
    own = [Path(environment.profile)] if environment.profile else []
    if card.name:
        paths = (folder / file_name(card.name) for folder in folders(environment))
        own += filter(os.path.lexists, paths)
    default = SHIPPED / ("hopper.json" if card.arch == archs.HOPPER else "untested.json")
    for path in (*own, default):
        try:
            yield Source(path, read(path), is_own=path != default)
        except ProfileError as error:
            warn_once(("profile", path), f"Ignoring the profile {path}: {error}.")


def objection(op: str, features: Features | None, found: Iterable[Source]) -> Decline | None:
    """Why the profiles decline a call of `op` with these features, or None if they allow it."""
    if not (spoken := speaker(op, features, found)):
        return Decline(
            f"{op} has not been run on this card; `dsl-kernels tune` checks and enables it"
        )
    source, edges = spoken
    whose = f"the profile for {source.profile.card}"
    if edges.off:
        return Decline(f"{whose} turns {op} off: {edges.off}")
    if features is not None and (rule := edges.rule_for(features)):
        return Decline(f"stock can be as fast where {rule}, by {whose}")
    return None


def speaker(
    op: str, features: Features | None, found: Iterable[Source]
) -> tuple[Source, Edges] | None:
    """The first profile that lists the op, with rules that suit its features."""
    for source in found:
        if (edges := source.profile.ops.get(op)) and _fits(op, edges, features, source):
            return source, edges
    return None


def _fits(op: str, edges: Edges, features: Features | None, source: Source) -> bool:
    try:
        if features is not None and not edges.off:
            edges.check(features)
    except ProfileError as error:
        message = f"Ignoring {op} in the profile {source.path}: {error}."
        warn_once(("profile", source.path, op), message)
        return False
    return True
