"""The name under which a kernel is cached and bundled."""

from __future__ import annotations

import ast
import dataclasses

from dsl_kernels.cache import Key
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import settings
from dsl_kernels.runtime.compiling import sources
from dsl_kernels.runtime.compiling.toolchain import toolchain
from dsl_kernels.runtime.op import Op


def key(op: Op, spec: Spec) -> Key:
    # The facts repeat the spec, because its name is ambiguous: 1 and "1" print alike, and so can
    # rungs whose strings hold commas.
    facts = {"op": spec.op, "dtype": spec.dtype, "arch": spec.arch, "rung": repr(spec.rung)}
    return Key(str(spec), facts | provenance(op))


def spec_of(key: Key) -> Spec:
    facts = key.facts
    return Spec(facts["op"], facts["dtype"], ast.literal_eval(facts["rung"]), facts["arch"])


def provenance(op: Op) -> dict[str, str]:
    """What all of an op's kernels depend on."""
    facts = dataclasses.asdict(toolchain()) | {"sources": sources.digest(op.builder)}
    if settings.stand_in():  # Such a kernel bears the other card's name, and runs only on Hopper.
        facts["options"] += f" for a stand-in ({settings.STAND_IN})"
    return facts
