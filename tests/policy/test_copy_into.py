import math
import random

import pytest
import torch
from layouts import INTEGERS, divide, random_shape, random_view, sweep_offsets, walk_offsets, whole

from dsl_kernels.policy import copy_into as policy
from dsl_kernels.policy.copy_into import CopyCall, Rows, Tiles
from dsl_kernels.policy.copy_into.tiles import Cell
from dsl_kernels.policy.spec import Decline
from dsl_kernels.policy.workload.fields import from_json, to_json

ARCH = "sm_90a"


def call_of(dst, src):
    offsets = (x.storage_offset() * x.element_size() for x in (dst, src))
    dtype = str(dst.dtype).removeprefix("torch.")
    return CopyCall(tuple(dst.shape), dtype, dst.stride(), src.stride(), math.gcd(16, *offsets))


def permuted(shape, order, dtype):
    src = torch.empty(shape, dtype=dtype, device="meta").permute(order)
    return call_of(src.contiguous(), src)


def moves(plan):
    """The size of what is moved, and where each goes and comes from, as the kernel has it."""
    if isinstance(plan, Rows):
        return plan.item_size, *sweep_offsets(plan.sweep, plan.item_size)
    cell, tiling = plan
    assert tiling.reading.steps == tiling.writing.steps <= cell.per_tile
    assert divide(cell.per_tile - 1, tiling.skew) < cell.per_tile // cell.banks
    (read,), (written, slots) = walk_offsets(tiling.reading), walk_offsets(tiling.writing)
    dst_corners, src_corners = walk_offsets(tiling.tiles)
    row, column = torch.arange(cell.side)[:, None], torch.arange(cell.side)
    dst_cells = (dst_corners[:, None] + written).view(-1, 1, 1)
    src_cells = (src_corners[:, None] + read[slots]).view(-1, 1, 1)
    to = (dst_cells + row * tiling.dst_pitch) * cell.side + column
    origin = (src_cells + column * tiling.src_pitch) * cell.side + row
    return cell.item_size, to.flatten(), origin.flatten()


def test_every_plan_moves_the_right_bytes_and_no_others():
    rng, specs = random.Random(0), set()
    for _ in range(700):
        shape = random_shape(rng, rng.choice((1000, 1000, 10_000)))
        dtype = rng.choice([*INTEGERS.values(), torch.complex128])
        dst = random_view(rng, shape, dtype, "cpu")
        src = random_view(rng, shape, dtype, "cpu", broadcast=True)
        call = call_of(dst, src)
        specs.add(policy.decide(call, ARCH))

        size, to, origin = moves(policy.plan(call))
        assert call.alignment % size == 0
        to, origin = (
            at[:, None] * size + torch.arange(size) + x.storage_offset() * dtype.itemsize
            for at, x in ((to, dst), (origin, src))
        )
        result = whole(dst).view(torch.uint8).clone()
        result[to] = whole(src).view(torch.uint8)[origin]
        dst.copy_(src)
        assert torch.equal(result, whole(dst).view(torch.uint8)), call
    assert specs == set(policy.grid(ARCH))


def test_matching_strides_are_one_run_of_vectors():
    x = torch.empty(5, 7, 9, 11, dtype=torch.float16).permute(2, 0, 3, 1)
    sweep = policy.plan(call_of(x, x)).sweep
    assert (sweep.by_vectors, sweep.walk.rank) == (1, 1)
    assert sweep.walk.steps * 8 + sweep.tail == x.numel()


def test_long_shared_rows_need_no_tiles():
    assert policy.plan(permuted((8, 4096, 32, 128), (0, 2, 1, 3), torch.bfloat16)).sweep.by_vectors


@pytest.mark.parametrize(
    ("shape", "order", "dtype", "cell"),
    [
        ((8192, 8192), (1, 0), torch.float32, Cell(4, 4)),
        ((8191, 8193), (1, 0), torch.bfloat16, Cell(2, 1)),
        ((64, 256, 56, 56), (0, 2, 3, 1), torch.float16, Cell(2, 8)),
        ((64, 3, 224, 224), (0, 2, 3, 1), torch.uint8, Cell(1, 1)),
        ((999, 999, 4), (1, 0, 2), torch.float32, Cell(16, 1)),
        ((999, 999, 3), (1, 0, 2), torch.float32, Cell(4, 1)),
        ((9, 10, 11, 12, 13, 15), (5, 4, 3, 2, 1, 0), torch.float64, Cell(8, 1)),
    ],
)
def test_tiles_are_coalesced_on_both_sides(shape, order, dtype, cell):
    plan = policy.plan(permuted(shape, order, dtype))
    assert isinstance(plan, Tiles) and plan.cell == cell
    for walk in (plan.tiling.reading, plan.tiling.writing):
        offsets = walk_offsets(walk)[0]
        runs = 1 + (offsets.diff() != 1).sum().item()
        assert walk.steps / runs * cell.row_bytes >= 64
    moved = plan.tiling.tiles.steps * plan.tiling.reading.steps * cell.side * cell.row_bytes
    assert moved <= 1.25 * math.prod(shape) * dtype.itemsize


def test_item_sizes_are_pytorchs():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        assert policy.item_size_of(str(dtype).removeprefix("torch.")) == dtype.itemsize, dtype


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (CopyCall((4, 0)), "empty"),
        (CopyCall((4, 4), src_strides=(1,)), "differ in length"),
        (CopyCall((4, 4), src_strides=(1, -4)), "negative"),
        (CopyCall((4, 4), alignment=2), "multiple of the element size"),
        (CopyCall((4, 4), alignment=0), "power of two"),
        (CopyCall((2,) * 9, src_strides=tuple(2**i for i in range(9))), "do not merge"),
        (CopyCall((2**16 + 1,) * 2, src_strides=(1, 2**16 + 1)), "2**31"),
        (CopyCall((8, 8), "int16", src_strides=(1, 2**33)), "2**31"),
    ],
)
def test_declines_say_why(call, words):
    decline = policy.decide(call, ARCH)
    assert isinstance(decline, Decline) and words in decline.reason


def test_a_call_survives_a_workload_file():
    call = permuted((5, 7), (1, 0), torch.complex64)
    assert from_json(type(call), to_json(call)) == call
