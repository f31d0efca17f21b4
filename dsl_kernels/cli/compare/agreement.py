"""Whether the two sides computed the same losses or outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dsl_kernels.cli.compare.messages import Outcome, Sample

Values = Literal["losses", "outputs", "tokens"]
Verdict = Literal["identical", "close", "different", "other inputs"]

# These allow for the rounding of a deep model in bfloat16, much of which a loss averages out.
_TOLERANCES = {"losses": 0.02, "outputs": 0.05, "tokens": 0.0}


@dataclass(frozen=True)
class Agreement:
    of: Values
    verdict: Verdict
    difference: float | None
    """The largest relative error, or the share of tokens that differ. None if it has no bound."""


def judge(stock: Outcome, ours: Outcome) -> Agreement | None:
    """None if the script computed nothing that was seen."""
    kind = stock.source.kind if stock.source else None
    of: Values = "tokens" if kind == "generate" else "outputs"
    pairs = list(zip(stock.outputs, ours.outputs, strict=False))
    if stock.losses and ours.losses and kind not in ("generate", "module"):
        # They are judged together, since one loss may be near zero.
        count = min(len(stock.losses), len(ours.losses))
        losses = (Sample(True, [x.values[0] for x in s.losses[:count]]) for s in (stock, ours))
        of, pairs = "losses", [(next(losses), next(losses))]
    if not pairs:
        return None
    error = _error(pairs)
    start = _error(list(zip(stock.start, ours.start, strict=False)), is_strict=True)
    verdict: Verdict = "close" if error <= _TOLERANCES[of] else "different"
    if not error:
        verdict = "identical"
    elif start > _TOLERANCES["outputs"]:
        verdict = "other inputs"
    return Agreement(of, verdict, error if math.isfinite(error) else None)


def _error(pairs: Sequence[tuple[Sample, Sample]], *, is_strict: bool = False) -> float:
    """Beside floats, integers are likely indices of them, which may list ties in any order."""
    floats = [_relative(a.values, b.values) for a, b in pairs if a.is_float]
    integers = [(a.values, b.values) for a, b in pairs if not a.is_float]
    if not integers or (floats and not is_strict):
        return max(floats, default=0.0)
    equal = sum(x == y for a, b in integers for x, y in zip(a, b, strict=False))
    return max([1 - equal / sum(max(len(a), len(b)) for a, b in integers), *floats])


def _relative(stock: list[float], ours: list[float]) -> float:
    if len(stock) != len(ours):
        return math.inf
    pairs = list(zip(stock, ours, strict=True))
    finite = [(a, b) for a, b in pairs if math.isfinite(a) and math.isfinite(b)]
    if any(str(a) != str(b) for a, b in pairs if not (math.isfinite(a) and math.isfinite(b))):
        return math.inf
    error, size = math.hypot(*(a - b for a, b in finite)), math.hypot(*(a for a, _ in finite))
    return error and error / (size or error)
