"""What FlexAttention adds to attention's kernels, as far as it can be checked with no GPU."""

from types import SimpleNamespace

import cutlass
import pytest
import torch
from attention_cases import H100
from cutlass import Int32, Int64, Uint32, cute

import dsl_kernels
from dsl_kernels.ops.attention.kernels.backward import capture_gradients
from dsl_kernels.ops.attention.kernels.backward.tiling import Tiling
from dsl_kernels.ops.attention.kernels.call import Query, Variant
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL, SHOWS, Place
from dsl_kernels.ops.attention.kernels.masks.blocks import BlockMask
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.flex_attention import blocks
from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction
from dsl_kernels.policy.attention.arguments import COUNTER_BYTES, BlockLayout, Rung
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.runtime.resolving.prewarm import prewarm

SIZES = {"heads": 8, "q_len": 4096, "kv_len": 4096}
DOT = "n0:i32; t0:f32[_,_]; add(score,sum(i0,n0,mul(t0[q,i0],t0[kv,i0])))"
TABLE = "t0:f32[_]; t1:f32[]; add(mul(score,t1[]),t0[sub(q,kv)])"


def test_both_passes_compile_unrolled_and_in_loops():
    op = dsl_kernels.registered_ops()["flex_attention"]
    looped = FlexCall(
        **SIZES, head_dim=256, score_mod=DOT, mask_mod="le(kv,q)", odd_blocks=True, learned=(0,)
    )
    unrolled = FlexCall(**SIZES, head_dim=64, score_mod=TABLE, gradients="qkv", learned=(0, 1))
    specs = [spec for _, spec in (*op.kernels(looped, H100), op.kernels(unrolled, H100)[1])]
    assert [outcome.error for outcome in prewarm(specs)] == [None] * 3


@pytest.mark.parametrize("columns", [32, 64])
def test_a_warp_sums_its_diagonals(columns, monkeypatch):
    """Runs the kernel's own code, with a tensor of 32 lanes for each value."""
    monkeypatch.setattr(capture_gradients, "choose", torch.where)
    monkeypatch.setattr(capture_gradients, "Float32", float)
    monkeypatch.setattr(capture_gradients, "Int32", int)
    monkeypatch.setattr(capture_gradients.warp, "from_lane", lambda values, lanes: values[lanes])
    tile, lane = torch.randn(16, columns), torch.arange(32)
    offsets = [8 * (number >> 1) + (number & 1) for number in range(columns // 4)]
    terms = [tile[(lane >> 2) + down, 2 * (lane & 3) + i] for i in offsets for down in (0, 8)]
    found = torch.zeros(200)
    for distances, sums in capture_gradients.diagonal_sums(terms, lane):
        found.index_add_(0, distances + 100, sums)
    expected = torch.stack([tile.diagonal(distance).sum() for distance in range(-100, 100)])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ((48, 16), "eq(mod(add(q,kv),3),0)"),
        ((7, 5), "eq(mod(add(q,kv),3),0)"),
        ((32, 80), "any(i0,1,eq(mod(add(add(q,kv),i0),3),0))"),
    ],
    ids=["unrolled", "odd blocks", "in a loop"],
)
def test_a_block_masks_bits_in_every_layout(size, text):
    """Runs the kernels' own code on the host, for one thread of each kernel."""
    length, row, key = 400, 130, 128
    shape = [-(-length // each) for each in size]
    states = torch.tensor([SHOWS, HIDES, PARTIAL], dtype=torch.uint8)[
        torch.randint(3, shape, generator=torch.Generator().manual_seed(0))
    ]
    scratch = torch.cat([states.new_zeros(COUNTER_BYTES), states.flatten()])
    lists = torch.empty(1, 1, shape[0]), torch.empty(1, 1, *shape), None, None
    described = blocks.Blocks((length, length), size, *lists)
    function = DeviceFunction(text, portable=True)
    forward, backward = (
        Variant(
            cutlass.BFloat16,
            Rung(family, 64, "blocks", odd_blocks=blocks.is_odd(described)),
            function,
        )
        for family in ("long", "backward")
    )

    def look_up(layout, scratch, words):
        call = SimpleNamespace(scratch=scratch, mask=SimpleNamespace(layout=layout, captured=()))
        query, tile = Query(Int32(0), Int32(0), Int32(row)), Int32(key // 128)
        first = query._replace(row=Int32(128))
        place = Place(query, Int32(key + 19), None, None, None)
        results = [
            BlockMask(forward, call).run_bits(query, Int32(key + 16)),
            BlockMask(backward, call).transposed_bits(place, Uint32(0)),
            BlockMask(forward, call).tile_state(first, tile),
            *BlockMask(forward, call).tile_bits(query, tile, Int32(6)),
        ]
        for i, result in enumerate(results):
            words[i] = Int64(Uint32(result))

    @cute.jit
    def run(layout, scratch: Int64, address: Int64):
        look_up(
            layout, scratch, cute.make_tensor(cute.make_ptr(Int64, address), cute.make_layout(7))
        )

    fake = placeholder(BlockLayout), Int64(0), Int64(0)
    compiled = cute.compile(run, *fake, options="--enable-tvm-ffi --gpu-arch sm_90a")
    words = torch.empty(7, dtype=torch.int64)
    layout = blocks.masking(described, (), length, length).arguments[4]
    compiled(layout, scratch.data_ptr(), words.data_ptr())
    in_run, transposed, state, *in_tile = words.tolist()

    def shown(q, kv):
        own = states[q // size[0], kv // size[1]]
        return own == SHOWS or (own == PARTIAL and (q + kv) % 3 == 0)

    assert state == PARTIAL
    assert [in_run >> i & 1 for i in range(16)] == [shown(row, key + 16 + i) for i in range(16)]
    for position in range(64):
        column = fragment.column_of(position)
        assert in_tile[column // 32] >> column % 32 & 1 == shown(row, key + 6 + column)
        if position < 32:
            expected = shown(row + column, key + 19 + 8 * fragment.row_of(position))
            assert transposed >> Tiling(backward).bit_of(position) & 1 == expected
