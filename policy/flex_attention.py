"""Which kernels serve a call to `flex_attention`, and its backward."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dsl_kernels.policy import attention, wording
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.expression import ExpressionError, Node
from dsl_kernels.policy.expression import cost as expression_cost
from dsl_kernels.policy.expression.gradient import differentiate, simplified
from dsl_kernels.policy.expression.text import parse, write
from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.spec import Decline, RungValue, Spec
from dsl_kernels.policy.wording import described


@dataclass(frozen=True, kw_only=True)
class FlexCall(attention.Shape):
    score_mod: str | None = None
    mask_mod: str | None = None
    """Expressions, as text. There is a `mask_mod` exactly where there is a block mask."""
    odd_blocks: bool = False
    """Whether the block mask's BLOCK_SIZE is not a multiple of 16."""
    gradients: str = ""
    """Which of q, k and v need a gradient, as letters such as "qkv"."""
    learned: tuple[int, ...] = ()
    """The numbers of the score_mod's tensors that need gradients: 1 for t1."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="qkv")


def decide(call: FlexCall, card: Card) -> Spec | Decline:
    rung = _rung(call, card)
    return (
        rung if isinstance(rung, Decline) else Spec.of("flex_attention", call.dtype, card, **rung)
    )


@described(scores=wording.SCORES, products=wording.PRODUCTS)
def features(call: FlexCall) -> dict[str, int] | None:
    """What a profile's rules can test, or None for a call that no rule may leave to stock.

    That is a call whose captured tensors need gradients, since Inductor may fail to compile it.
    """
    if call.learned:
        return None
    scores = call.batch * call.heads * call.q_len * call.kv_len
    return {"scores": scores, "products": scores * call.head_dim}


def backward_call(call: FlexCall) -> FlexCall | None:
    return call if call.gradients or call.learned else None


def decide_backward(call: FlexCall, card: Card) -> Spec | Decline:
    rung = _rung(call, card)
    if isinstance(rung, Decline):
        return rung
    if backward_call(call) is None:
        return Decline("the call needs no gradient")
    rung = attention.backward_rung(call, rung, call.gradients)
    if call.learned and (not call.score_mod or list(call.learned) != sorted(set(call.learned))):
        raise ValueError("learned must list some of the score_mod's tensors, in order")
    if call.score_mod:
        if why := _too_costly(call.score_mod, call.mask_mod, call.learned):
            return why
        rung["score_mod"] = write(parse(call.score_mod))
    if call.learned:
        rung["learned"] = " ".join(f"t{number}" for number in call.learned)
    return Spec.of("flex_attention_backward", call.dtype, card, **rung)


def grid(card: Card) -> Iterator[Spec]:
    """The specs with no score_mod or mask_mod. Any others must come from a workload file."""
    specs = (decide(call, card) for call in _plain_calls())
    return (spec for spec in specs if isinstance(spec, Spec))


def backward_grid(card: Card) -> Iterator[Spec]:
    specs = (decide_backward(call, card) for call in _plain_calls())
    return (spec for spec in specs if isinstance(spec, Spec))


def _plain_calls() -> Iterator[FlexCall]:
    for dtype, q_len, size in itertools.product(attention.DTYPES, (1, 1024), (64, 128)):
        yield FlexCall(
            heads=32, q_len=q_len, kv_len=1024, head_dim=size, dtype=dtype, gradients="qkv"
        )


def _rung(call: FlexCall, card: Card) -> dict[str, RungValue] | Decline:
    score_mod = _canonical(call.score_mod, is_mask=False)
    mask_mod = _canonical(call.mask_mod, is_mask=True)
    rung = attention.rung_of(call, card)
    if isinstance(rung, Decline):
        return rung
    if score_mod and mask_mod and (why := _too_costly(score_mod, mask_mod)):
        return why
    rung["mask"] = "blocks" if mask_mod else "none"
    extras: dict[str, RungValue | None] = {
        "odd_blocks": bool(mask_mod and call.odd_blocks),
        "score_mod": score_mod,
        "mask_mod": mask_mod,
    }
    return rung | {name: value for name, value in extras.items() if value}


@functools.lru_cache(maxsize=256)
def _canonical(text: str | None, *, is_mask: bool) -> str | None:
    """The simplified, canonical form of `text`. Raises ValueError if it is malformed."""
    if text is None:
        return None
    expression = parse(text)
    if expression.is_mask != is_mask:
        raise ValueError("a mask_mod must give a bool, and a score_mod a float32")
    return write(simplified(expression))


@functools.lru_cache(maxsize=256)
def _too_costly(
    score_mod: str, mask_mod: str | None, learned: tuple[int, ...] | None = None
) -> Decline | None:
    """A `Decline` if the two functions, which share a kernel, would take too long to compile.

    `learned` is None for the forward.
    """
    extra = expression_cost.total([parse(mask_mod).result]) if mask_mod else 0
    roots: Iterable[Node] = [parse(score_mod).result]
    others = ["the mask_mod"] if mask_mod else []
    if learned is not None:
        derivatives = differentiate(parse(score_mod), learned)
        extra += expression_cost.of_learning(derivatives)
        roots, others = derivatives.outputs, ["its derivatives", *others]
    try:
        expression_cost.check(roots, extra)
    except ExpressionError as error:
        return Decline(f"with {' and '.join(others)}, {error}")
    return None
