"""Which kernel serves a call to `scaled_dot_product_attention`, and which its backward."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from dsl_kernels.policy import wording
from dsl_kernels.policy.attention.arguments import QUERY_TILE, SHORT_ROWS, WINDOW, Rung
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.profile import Word
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.spec import Decline, RungValue, Spec
from dsl_kernels.policy.wording import Meaning, described

ARCH = "sm_90a"
DTYPES = ("bfloat16", "float16")
WIDTHS = {"long": (64, 96, 128, 192, 256), "short": (64, 128, 256), "window": (32, 64)}
"""For each kernel family, the head sizes that it is compiled for. Others are padded up."""

_SHORT_TILES_A_LONG_TILE = 0.76
"""How many of the short-query kernel's row tiles an SM computes in the time of one long tile."""
_PRODUCTS_AN_ELEMENT = 150
"""About how many multiply-adds each of the two products does while one element crosses the bus."""
_MOST_LENGTH = 1 << 24
_MOST_ROWS = (1 << 31) - 1

MaskGradient = Literal["full", "summed"]
MaskLayout = Literal["shared", "keys", "heads", "strided"]

# The values of the features that are words.
_MASKS = ("none", "causal", "bool", "additive")
_MASK_LAYOUTS = ("none", *get_args(MaskLayout))
_KERNELS = (*WIDTHS, "packed")


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What attention and FlexAttention calls have in common."""

    batch: int = 1
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str = "bfloat16"
    kv_heads: int | None = None
    """None where it equals `heads`."""
    value_dim: int | None = None
    """None where it equals `head_dim`."""


@dataclass(frozen=True, kw_only=True)
class AttentionCall(Shape):
    mask_dtype: str | None = None
    mask_layout: MaskLayout = "shared"
    """How the mask is laid out.

    "shared" is one mask for all heads, "keys" is one row for all queries, "heads" is a mask per
    head, and "strided" is a mask that is not contiguous along the keys.
    """
    expanded_keys: bool = False
    """Whether the key heads are views of a single one."""
    causal: bool = False
    dropout: bool = False
    gradients: str = ""
    """Which of q, k and v need a gradient, as letters such as "qkv"."""
    mask_gradient: MaskGradient | None = None
    """If an additive mask needs a gradient: "full" if it has the scores' shape, else "summed"."""
    dims: int = 4
    """The query's rank. If it is not 4, the sizes above are those after folding to rank 4."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="qkv")


def decide(call: AttentionCall, card: Card) -> Spec | Decline:
    """The choice ignores `gradients`, so results are bit-identical with and without autograd."""
    rung = _servable_rung(call, card)
    if isinstance(rung, Decline):
        return rung
    return Spec.of("attention", call.dtype, card, **rung)


def backward_call(call: AttentionCall) -> AttentionCall | None:
    """The backward call that `call` needs a kernel for, or None.

    A call with dropout always needs one. A reentrant checkpoint first runs without gradients, and
    its second run, with gradients, must reproduce the same dropout mask.
    """
    if call.gradients or call.mask_gradient:
        return call
    return dataclasses.replace(call, gradients="qkv") if call.dropout else None


def decide_backward(call: AttentionCall, card: Card) -> Spec | Decline:
    rung = _servable_rung(call, card)
    if isinstance(rung, Decline):
        return rung
    if not (call.gradients or call.mask_gradient):
        return Decline("the call needs no gradient")
    rung = backward_rung(call, rung, call.gradients)
    if call.mask_gradient:
        if call.mask_gradient not in ("full", "summed") or call.mask_dtype in (None, "bool"):
            raise ValueError('mask_gradient must be "full" or "summed", with an additive mask')
        rung["mask_gradient"] = call.mask_gradient
    return Spec.of("attention_backward", call.dtype, card, **rung)


def backward_rung(
    shape: Shape, forward: dict[str, RungValue], gradients: str
) -> dict[str, RungValue]:
    """The backward kernel's rung.

    The "long" and "short" forward families share one backward kernel.
    """
    letters = "".join(name for name in "qkv" if name in gradients)
    if forward["family"] == "window":
        return forward | {"gradients": letters}
    rung = {name: value for name, value in forward.items() if name != "family"}
    return rung | {"width": _width(shape, "long"), "gradients": letters}


def _servable_rung(call: AttentionCall, card: Card) -> dict[str, RungValue] | Decline:
    rung = rung_of(call, card)
    if isinstance(rung, Decline):
        return rung
    if call.mask_dtype not in (None, "bool", "float32", call.dtype):
        return Decline("attn_mask must be bool, float32 or of the query's dtype")
    if call.mask_dtype and call.causal:
        return Decline("attn_mask and is_causal are both given; put the two in one mask")
    rung["mask"] = call.mask_dtype or "none"
    if call.dropout:  # Only the long-query kernel implements dropout.
        rung |= {"family": "long", "width": _width(call, "long"), "dropout": True}
    elif _fits_a_window(call):
        rung |= {"family": "window", "width": _width(call, "window")}
    elif (as_rows := _packed(call)) and _family(as_rows, card) == "long":
        rung |= {"family": "long", "width": _width(call, "long")}
    return rung


def packed(call: AttentionCall, spec: Spec) -> AttentionCall | None:
    """The call that the kernel of `spec` runs in the place of `call`, if it packs the heads."""
    return _packed(call) if Rung.of(spec).family in ("long", "backward") else None


def _packed(call: AttentionCall) -> AttentionCall | None:
    """`call` with each GQA group of query heads packed into one long head, or None.

    Packing is used where it fills query tiles that would otherwise be at least half empty.

    It changes the queries' positions, so the call must have no mask and no dropout.
    """
    if call.kv_heads is None or call.mask_dtype or call.causal or call.dropout:
        return None
    rows = call.q_len * (call.heads // call.kv_heads)
    if not 1 < call.q_len <= QUERY_TILE // 2 or rows < QUERY_TILE:
        return None
    return dataclasses.replace(call, heads=call.kv_heads, kv_heads=None, q_len=rows)


def _fits_a_window(call: AttentionCall) -> bool:
    """Whether the window kernels, for short sequences and narrow heads, serve the call.

    A single query is excluded, because a decoding loop's keys would soon outgrow the window.
    """
    is_narrow = max(call.head_dim, call.value_dim or 0) <= WIDTHS["window"][-1]
    is_grouped = call.kv_heads not in (None, call.heads)
    return is_narrow and not is_grouped and 1 < call.q_len <= WINDOW and call.kv_len <= WINDOW


@described(
    mask=Meaning("the mask", none="absent", bool="boolean"),
    mask_layout=Meaning(
        "the mask tensor",
        none="absent",
        shared="shared by all heads",
        keys="one row for all queries",
        heads="one for each head",
    ),
    dropout=Meaning("dropout", true="on", false="off"),
    kernel=Meaning(
        "our kernel",
        long="the one for many queries",
        short="the one for few queries",
        window="the one for small windows",
        packed="the one that packs grouped heads",
    ),
    head_dim=wording.HEAD_SIZE,
    padded_heads=Meaning("the head size", true="in need of padding"),
    q_len="the query length",
    kv_len="the key length",
    group=wording.GROUP,
    group_rows="the number of queries per key head",
    key_heads="the number of key heads in the batch",
    keys="the number of keys in all heads",
    rows="the number of queries in all heads",
    scores=wording.SCORES,
    products=wording.PRODUCTS,
    visible_products=Meaning("the product of queries and visible keys", "multiply-add"),
    elements="the number of elements in the queries and keys",
    work="the work in multiply-adds, counting memory traffic,",
    more_queries_than_keys=Meaning("the query length", true="over the key length"),
    expanded_keys=Meaning("each key head", true="a view of the same one", false="its own"),
    four_dims=Meaning("the query", true="four-dimensional"),
)
def features(call: AttentionCall) -> dict[str, int | bool | str] | None:
    """What a profile's rules can test, or None for a call that no rule may leave to stock.

    `gradients` is not a feature, so a call takes the same route, and gives the same bits, with and
    without autograd. A call with a float32 mask gives None, since stock may misread such a mask.

    Rules and measurements are shared between cards, so `kernel` is the usual card's choice.
    """
    if call.mask_dtype == "float32":
        return None
    rung = _servable_rung(call, Card(ARCH))
    assert not isinstance(rung, Decline)
    kv_heads = call.kv_heads or call.heads
    rows = call.batch * call.heads * call.q_len
    elements = (rows + call.batch * kv_heads * call.kv_len) * call.head_dim
    visible_products = call.batch * call.heads * _visible_scores(call) * call.head_dim
    mask = "bool" if call.mask_dtype == "bool" else "additive"
    kernel = "packed" if rung["family"] == "long" and _packed(call) else rung["family"]
    return {
        "mask": Word.of(mask if call.mask_dtype else "causal" if call.causal else "none", _MASKS),
        "mask_layout": Word.of(call.mask_layout if call.mask_dtype else "none", _MASK_LAYOUTS),
        "dropout": call.dropout,
        "kernel": Word.of(kernel, _KERNELS),
        "head_dim": call.head_dim,
        "padded_heads": call.head_dim < rung["width"],  # type: ignore[operator]
        "q_len": call.q_len,
        "kv_len": call.kv_len,
        "group": call.heads // kv_heads,
        "group_rows": call.heads // kv_heads * call.q_len,
        "key_heads": call.batch * kv_heads,
        "keys": call.batch * kv_heads * call.kv_len,
        "rows": rows,
        "scores": rows * call.kv_len,
        "products": rows * call.kv_len * call.head_dim,
        "visible_products": visible_products,
        "elements": elements,
        "work": visible_products + _PRODUCTS_AN_ELEMENT * elements,
        "more_queries_than_keys": call.q_len > call.kv_len,
        "expanded_keys": call.expanded_keys,
        "four_dims": call.dims == 4,
    }


def _visible_scores(call: AttentionCall) -> int:
    """How many of one head's scores `is_causal` leaves. Its triangle starts at the top left."""
    if not call.causal:
        return call.q_len * call.kv_len
    side = min(call.q_len, call.kv_len)
    return side * (side + 1) // 2 + (call.q_len - side) * call.kv_len


def rung_of(shape: Shape, card: Card) -> dict[str, RungValue] | Decline:
    """The kernel family and padded head size."""
    kv_heads = shape.heads if shape.kv_heads is None else shape.kv_heads
    sizes = (shape.head_dim, shape.head_dim if shape.value_dim is None else shape.value_dim)
    if card != ARCH:
        return Decline("attention's kernels need a Hopper GPU (sm_90)")
    if shape.dtype not in DTYPES:
        return Decline(f"attention serves bfloat16 and float16, not {shape.dtype}")
    if min(shape.batch, shape.heads, kv_heads, shape.q_len, shape.kv_len, *sizes) <= 0:
        return Decline("a tensor is empty")
    if shape.heads % kv_heads:
        return Decline("the number of key heads does not divide that of query heads")
    if any(size % 8 or size > 256 for size in sizes):
        return Decline("head sizes must be multiples of 8, up to 256")
    rows = shape.batch * shape.heads * shape.q_len
    tiles = rows * shape.kv_len >> 11
    if max(shape.q_len, shape.kv_len) > _MOST_LENGTH or max(rows, tiles >> 3) > _MOST_ROWS:
        return Decline("the call is too large for 32-bit tile numbers; split its batch")

    family = _family(shape, card)
    return {"family": family, "width": _width(shape, family)}


def _width(shape: Shape, family: str) -> int:
    size = max(shape.head_dim, shape.value_dim or 0)
    return next(width for width in WIDTHS[family] if width >= size)


def _family(shape: Shape, card: Card) -> str:
    """Chooses between the short-query and the long-query kernel.

    The long-query kernel cannot split the keys among blocks. So it loses not only for few queries,
    but also where it would leave SMs idle.
    """
    kv_heads, multiprocessors = shape.kv_heads or shape.heads, card.gpu.multiprocessors
    packed_tiles = ceil_div(shape.q_len * shape.heads // kv_heads, SHORT_ROWS)
    waves = ceil_div(shape.batch * shape.heads * ceil_div(shape.q_len, QUERY_TILE), multiprocessors)
    short_tiles_a_wave = int(_SHORT_TILES_A_LONG_TILE * multiprocessors)
    few = shape.batch * kv_heads * packed_tiles <= waves * short_tiles_a_wave
    return "short" if shape.q_len <= SHORT_ROWS or few else "long"


def grid(arch: str) -> Iterator[Spec]:
    if arch != ARCH:
        return
    for dtype, (family, widths) in itertools.product(DTYPES, WIDTHS.items()):
        for width, mask in itertools.product(widths, ("bool", "none", dtype, "float32")):
            rung: dict[str, RungValue] = {"family": family, "width": width, "mask": mask}
            yield Spec.of("attention", dtype, arch, **rung)
            if family == "long":
                yield Spec.of("attention", dtype, arch, **rung, dropout=True)


def backward_grid(arch: str) -> Iterator[Spec]:
    """Specs for gradients of q, k and v but not the mask. Others need a workload file."""
    for spec in grid(arch):
        rung = dict(spec.rung)
        if rung["family"] == "long":
            del rung["family"]
        if rung.get("family") != "short":
            yield Spec.of("attention_backward", spec.dtype, arch, **rung, gradients="qkv")


def common(spec: Spec) -> bool:
    rung = Rung.of(spec)
    return rung.width <= 128 and rung.mask != "float32" and not rung.dropout
