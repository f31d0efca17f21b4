"""Which kernels the options of `prewarm` and `aot build` ask for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsl_kernels.cli import options
from dsl_kernels.cli.output import BadInput
from dsl_kernels.policy import arch, cards, dtypes, workload
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime.op import Op


@dataclass(frozen=True)
class Call:
    """One call of an op. `origin` says where the call came from, for error messages."""

    op: Op
    fields: Any
    origin: str

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an error in a policy into `BadInput` that names this call.

        A policy expects calls that PyTorch made, and may fail on one that a person wrote.
        """
        try:
            yield
        except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
            raise BadInput(f"{self.origin} is not a valid call: {error}") from None


@dataclass(frozen=True)
class Selection:
    specs: list[Spec]
    declined: Counter[str] = field(default_factory=Counter)  # workload calls, by reason
    calls: Sequence[Call] = ()


def read_workloads(paths: Iterable[Path], ops: Mapping[str, Op]) -> list[Call]:
    kinds = {name: op.call for name, op in ops.items()}
    return [
        Call(ops[name], fields, f"{path}, entry {number} ({name})")
        for path in paths
        for number, (name, fields) in enumerate(workload.read_calls(path, kinds), start=1)
    ]


def select(
    *,
    modules: list[str] | None,
    op_names: list[str] | None,
    dtype_names: list[str] | None,
    arch_names: list[str] | None,
    workloads: list[Path] | None,
    only_common: bool,
) -> Selection:
    named = options.load_ops(modules, options.words(op_names))
    ops = {op.name: op for each in named.values() for op in each.with_backward()}
    if workloads:
        calls = read_workloads(workloads, options.load_ops(None))
        wanted = {options.parsed(dtypes.parse, word) for word in options.words(dtype_names)}
        calls = [call for call in calls if any(op.name in ops for op in call.op.with_backward())]
        calls = [call for call in calls if not wanted or call.fields.dtype in wanted]
        archs = _required_targets(arch_names, [call.op for call in calls])
        visible = [] if arch_names else options.visible_cards([call.op for call in calls])
        return _for_calls(calls, archs, visible, ops)
    archs = _required_targets(arch_names, ops.values())
    grid = [
        spec
        for op in ops.values()
        for target in archs
        for spec in op.specs(target, only_common=only_common)
    ]
    if not grid:
        raise BadInput("; ".join(_why_no_grid(op, archs) for op in ops.values()))
    if dtype_names:
        valid = list(dict.fromkeys(spec.dtype for spec in grid))
        wanted = {_dtype_among(valid, word) for word in options.words(dtype_names)}
        grid = [spec for spec in grid if spec.dtype in wanted or spec.dtype == dtypes.ANY]
    return Selection(list(dict.fromkeys(grid)))


def _required_targets(spellings: list[str] | None, ops: Iterable[Op]) -> list[str]:
    if archs := options.targets(spellings, ops):
        return archs
    raise BadInput(f"no supported GPU is visible, so give --arch: {', '.join(arch.TARGETS)}")


def _why_no_grid(op: Op, archs: list[str]) -> str:
    served = [target for target in arch.TARGETS if op.specs(target)]
    if served and not set(served) & set(archs):
        return f"{op.name} has no kernels for {', '.join(archs)}, only for {', '.join(served)}"
    return f"{op.name} has no list of kernels to build; give --workload FILE"


def _dtype_among(valid: list[str], spelling: str) -> str:
    if dtypes.ANY in valid:
        return options.parsed(dtypes.parse, spelling)
    with suppress(ValueError):
        if (name := dtypes.parse(spelling)) in valid:
            return name
    raise BadInput(f"no kernels for dtype {spelling!r}; the valid ones are {', '.join(valid)}")


def _for_calls(
    calls: list[Call], archs: list[str], visible: list[Card], op_names: Container[str]
) -> Selection:
    """The kernels that the calls need on this machine's cards, and on each known one."""
    expected = {
        op.name: [
            *(card for target in archs for card in cards.known(op.target(target))),
            *(visible if op.device == "cuda" else ()),
        ]
        for op in {call.op.name: call.op for call in calls}.values()
    }
    specs: list[Spec] = []
    declined: Counter[str] = Counter()
    for call in calls:
        with call.blamed():
            answers = [call.op.kernels(call.fields, card) for card in expected[call.op.name]]
        needed = [kernel for each in answers if not isinstance(each, Decline) for kernel in each]
        specs += [spec for op, spec in needed if op.name in op_names]
        declined.update({f"{call.op.name}: {a.reason}" for a in answers if isinstance(a, Decline)})
    return Selection(list(dict.fromkeys(specs)), declined, calls)
