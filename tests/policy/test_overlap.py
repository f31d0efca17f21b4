import itertools
import random

from dsl_kernels.policy.overlap import Footprint, overlap, overlaps_itself


def random_footprint(rng):
    rank = rng.randint(0, 3)
    shape = tuple(rng.randint(0, 12) % 5 for _ in range(rank))
    return Footprint(shape, tuple(rng.randint(0, 14) for _ in range(rank)), rng.choice((1, 2, 4)))


def bytes_of(tensor, address=0):
    return [
        address + tensor.item_size * sum(map(int.__mul__, index, tensor.strides)) + byte
        for index in itertools.product(*map(range, tensor.shape))
        for byte in range(tensor.item_size)
    ]


def test_answers_equal_those_of_listing_every_byte():
    rng = random.Random(0)
    for _ in range(5000):
        first, second, distance = random_footprint(rng), random_footprint(rng), rng.randint(-40, 40)
        covered = bytes_of(first)
        assert overlaps_itself(first) == (len(set(covered)) < len(covered)), first
        shared = bool(set(covered) & set(bytes_of(second, distance)))
        assert overlap(first, second, distance) == shared, (first, second, distance)


def test_large_interleaved_slices_are_told_apart():
    evens = Footprint((10**9,), (2,), 4)
    assert not overlap(evens, evens, 4)
    assert overlap(evens, evens, 8)
    left = Footprint((64, 10**5, 4096), (10**5 * 8192, 8192, 1), 2)
    assert not overlap(left, left, 4096 * 2)
    assert overlap(left, left, 4095 * 2)


def test_a_search_that_would_take_too_long_errs_towards_overlap():
    # Any k of these strides add up to a little over k million, so nothing lies at a half.
    tangle = Footprint((2,) * 30, tuple(10**6 + i for i in range(30)), 1)
    assert not overlap(tangle, Footprint((), (), 1), 500_000)
    assert overlap(tangle, Footprint((), (), 1), 15_500_000)
