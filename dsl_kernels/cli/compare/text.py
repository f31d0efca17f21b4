"""Puts a comparison's findings into words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from decimal import Decimal

from dsl_kernels.cli import summary
from dsl_kernels.cli.compare.agreement import Agreement
from dsl_kernels.cli.compare.findings import Findings, Side, Steps
from dsl_kernels.cli.compare.messages import Outcome
from dsl_kernels.cli.output import counted, print_table, size_text

_STEPS = {
    "optimizer": "A step lasts from one step of {name} to the next.",
    "backward": "A step lasts from one backward pass to the next.",
    "module": "A step lasts from one call of {name} to the next.",
    "generate": "A step is a call of {name}.generate, and its time is for each new token.",
}


def show(found: Findings, ours: Outcome, advice: Iterable[str]) -> None:
    assert ours.stats
    served = sum(each["aot"] + each["jit"] for each in ours.stats["calls"].values())
    print(_headline(found, is_routed=served > 0), end="\n\n")
    what = {"script": "Whole script", "generate": "Token"}.get(found.steps.kind, "Step")
    sides = found.stock, found.ours
    spread = [("Middle half", *map(_spread, sides))] if found.steps.timed > 1 else []
    memory = f"Peak {'GPU' if found.gpu else 'host'} memory"
    print_table(
        [
            ("", "Stock", "With us"),
            (what, *(_duration(each.seconds) for each in sides)),
            *spread,
            (memory, *(size_text(each.peak_bytes) for each in sides)),
        ]
    )
    fusion = ours.fusion.lines() if ours.fusion else ()
    tries = [f"  {each}" for each in advice]
    for paragraph in (
        [*_method(found.steps), _agreement(found.agreement, is_routed=served > 0)],
        [*fusion, *summary.lines(ours.stats, ours.moot)] if found.gpu or served else [*fusion],
        [*_gpu_time(found)],
        tries and ["What to try next:", *tries],
    ):
        if paragraph:
            print("", *paragraph, sep="\n")


def _headline(found: Findings, *, is_routed: bool) -> str:
    if not is_routed and found.steps.kind == "script":
        return "Nothing was routed in the script's own process, which is the only one that is seen."
    if not is_routed:
        why = "" if found.gpu else ", since the script used no GPU"
        return f"Nothing was routed{why}. Both sides ran PyTorch's kernels."
    where = f" on the {found.gpu}" if found.gpu else ""
    match found.verdict:
        case "faster":
            return f"With us, a step is {found.speed_up:.2f} times as fast as stock's{where}."
        case "slower":
            return f"With us, a step is slower{where}, at {found.speed_up:.2f} times stock's speed."
        case "no clear difference":
            return f"There is no clear difference{where}: {found.speed_up:.2f} times stock's speed."
    return "These times do not show whether we help."


def _method(steps: Steps) -> Iterator[str]:
    if steps.kind == "script":
        yield "No steps were found, so each time is of the whole script, with its start-up."
    else:
        yield _STEPS[steps.kind].format(name=steps.name)
        if steps.timed > 1:
            yield f"Each time is the median of the same {steps.timed:,} steps."
        else:
            yield f"Only one step was timed{', with its warm-up' if steps.include_warm_up else ''}."
    if steps.include_compiles:
        yield "The times include compiles."
    elif steps.left_out:
        yield f"Compiles ruled out {counted(steps.left_out, 'more step')}."


def _agreement(agreement: Agreement | None, *, is_routed: bool) -> str:
    if agreement is None:
        return "The script has no losses or outputs that could be compared."
    of, difference = agreement.of, agreement.difference
    if agreement.verdict == "identical":
        return f"The {of} are identical."
    if agreement.verdict == "other inputs":
        return (
            f"The {of} cannot be compared, since the two runs began with other inputs or weights."
        )
    amount = "" if difference is None else _percentage(difference)
    if agreement.verdict == "close":
        return f"The {of} agree to within {amount}."
    if not is_routed:
        cause = "We served no call, so the script itself does not repeat."
    elif of == "tokens":
        cause = "Rounding can change one token, and the text goes its own way from there."
    else:
        cause = (
            "Our attention's dropout draws other numbers, and some scripts do not repeat as stock "
            "either. If neither is the cause, please report this."
        )
    if of == "tokens":
        return f"Of the tokens, {amount} differ. {cause}"
    return f"The {of} differ{f' by {amount}' if amount else ' in shape or in NaNs'}. {cause}"


def _gpu_time(found: Findings) -> Iterator[str]:
    if (time := found.gpu_time) is None:
        if found.gpu:
            yield "No step was profiled, so there is no account of the GPU's time."
        return
    if found.gpu_busy is not None:
        limit = "waits for the host" if found.waits_for_host else "does not wait for the host"
        yield f"The GPU is busy for {found.gpu_busy:.0%} of a step, so the job {limit}."
    yield f"Our kernels take {time.our_share:.0%} of the GPU's time."
    if time.left:
        yield "The longest that are left:"
    for each in time.left:
        kernel = "" if each.kernel == each.op else f" ({each.kernel})"
        yield f"  {each.share:4.0%}  {each.op}{kernel}: {each.why}."


def _percentage(share: float) -> str:
    """Two digits, and never an exponent."""
    return f"{Decimal(f'{share * 100:.2g}'):,f}%"


def _spread(side: Side) -> str:
    return " to ".join(map(_duration, side.spread))


def _duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1000, "ms")
    return f"{value:,.0f} {unit}" if value >= 99.95 else f"{value:#.3g} {unit}"
