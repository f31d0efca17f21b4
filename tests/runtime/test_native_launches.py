"""The native hook runs an op's kernel from a launch record, with no Python."""

import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import hostop
import hostpair
import hostscan
import pytest
import torch
import torch.nn.functional as F
from native_hook import python_calls
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from dsl_kernels import Buffer, LaunchRecord, cutedsl
from dsl_kernels.runtime.dispatch import switches

pytestmark = pytest.mark.usefixtures("native")

X = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.dtype == b.dtype and a.stride() == b.stride() and a.equal(b) for a, b in pairs)


def like(x):
    return Buffer(x.shape, x.stride(), x.dtype)


def shrink_record(spec, call, device, x, threshold=0.5, *, out=None):
    result = like(x)
    return LaunchRecord(arguments=(x, result, call.n, float(threshold)), results=[result])


def test_new_sizes_get_the_kernel_without_python():
    sizes = itertools.product(range(2, 40, 3), range(4, 50, 4), (0, 1, -1))
    calls = [(X[:rows, :columns], dim) for rows, columns, dim in sizes]
    expected = [torch.cummax(*call) for call in calls]
    with cutedsl.enabled(strict=True), python_calls() as entered:
        actual = [torch.cummax(*call) for call in calls]
    assert all(map(same, actual, expected))
    assert len(entered) == 3  # The first call, and one for each dimension's bracket.
    assert cutedsl.stats()["calls"] == {"scan": {"aot": 0, "jit": len(calls), "stock": 0}}


def test_a_record_stops_where_the_policy_or_the_switch_does():
    x = torch.rand(2, hostscan.LONGEST + 4)
    with cutedsl.enabled():
        for n in range(hostscan.LONGEST - 3, hostscan.LONGEST + 4):
            torch.cummax(x[:, :n], 1)
        with cutedsl.disabled():
            torch.cummax(x[:, :8], 1)
    torch.cummax(x[:, :8], 1)
    assert cutedsl.stats()["calls"] == {"scan": {"aot": 0, "jit": 4, "stock": 3}}


def test_each_size_gets_its_own_kernel_and_each_float_its_own_launch(change_op):
    change_op(transparent=True, launch_record=shrink_record)
    x = torch.linspace(-2, 2, 16)
    calls = list(itertools.product([x[:n] for n in (6, 7, 8, 9, 16, 5)], (0.5, 1.5)))
    expected = [torch.hardshrink(*call) for call in calls]
    with cutedsl.enabled(strict=True):
        assert same([torch.hardshrink(*call) for call in calls], expected)
        with python_calls() as entered:
            assert same([torch.hardshrink(*call) for call in calls], expected)
            torch.hardshrink(x, out=torch.empty(16))
    assert len(entered) == 1


def test_a_record_that_cannot_be_traced_serves_each_signature_that_repeats(change_op):
    asked = []

    def launch_record(spec, call, device, x, *args):
        asked.append(x.real)
        return None if x.real is None else shrink_record(spec, call, device, x, *args)

    change_op(transparent=True, launch_record=launch_record)
    inputs = [X[0, :8], X[0, :16]]
    expected = [torch.hardshrink(x, 0.25) for x in inputs]
    with cutedsl.enabled(strict=True):
        for _ in range(3):
            assert same([torch.hardshrink(x, 0.25) for x in inputs], expected)
        with python_calls() as entered:
            assert same([torch.hardshrink(x, 0.25) for x in inputs], expected)
    assert entered == []
    assert sorted(len(x) for x in asked if x is not None) == [8, 16]
    assert cutedsl.stats()["calls"]["shrink"] == {"aot": 0, "jit": 8, "stock": 0}


def test_a_signature_that_never_repeats_gets_no_record_of_its_own(monkeypatch):
    asked = []
    op = dataclasses.replace(hostscan.OP, launch_record=lambda *args: asked.append(args[3].real))
    monkeypatch.setattr(switches.router_of(hostscan.OP), "op", op)
    with cutedsl.enabled(strict=True):
        for n in range(2, 40):
            X[:n].cummax(1)
    assert asked == [None]


def test_autograd_inference_mode_and_copy_on_write_work_as_with_stock():
    tracked, lazy = X.clone().requires_grad_(), X.clone()._lazy_clone()
    (expected,) = torch.autograd.grad(tracked.cummax(1).values.sum(), tracked)
    with cutedsl.enabled(strict=True):
        for _ in range(3):
            with python_calls() as entered:
                values = tracked.cummax(1).values
                assert torch.inference_mode()(torch.cummax)(X, 1).values.is_inference()
                assert lazy.cummax(1).values.equal(values)
    assert entered == [] and torch._C._is_cow_tensor(lazy)
    assert torch.autograd.grad(values.sum(), tracked)[0].equal(expected)


def test_threads_launch_at_once_while_all_is_forgotten():
    expected = {n: X[:n].cummax(1) for n in range(2, 40)}

    def scan(n):
        if n == 2:
            switches.forget_routes()
        return same(X[:n].cummax(1), expected[n])

    with cutedsl.enabled(strict=True), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(scan, list(expected) * 20))
    assert cutedsl.stats()["calls"]["scan"]["jit"] == 20 * len(expected)


def changed(**fields):
    def launch_record(*args):
        record = shrink_record(*args)
        return dataclasses.replace(record, **{k: v(record) for k, v in fields.items()})

    return launch_record


@pytest.mark.parametrize(
    "launch_record",
    [
        lambda *_: None,
        lambda *_: 1 / 0,
        changed(arguments=lambda record: record.arguments[:-1]),
        changed(arguments=lambda record: (*record.arguments[:-1], "wide")),
        changed(results=lambda record: [*record.results, like(X)]),
        changed(results=lambda _: [Buffer([2**59], [1], torch.float32)]),
    ],
    ids=["none", "raises", "kernel refuses", "odd argument", "too many results", "no memory"],
)
def test_python_launches_what_a_record_cannot(shrink, change_op, warned, launch_record):
    change_op(transparent=True, launch_record=launch_record)
    with cutedsl.enabled(strict=True), python_calls() as entered:
        assert [shrink() for _ in range(4)] == ["jit"] * 4
    assert (len(entered), warned()) == (4, [])


def test_above_autograd_a_record_serves_only_calls_that_autograd_has_no_part_in(monkeypatch):
    def launch_record(spec, call, device, x):
        result = like(x)
        return LaunchRecord(arguments=(x, x, result, call.n), results=[result])

    op = dataclasses.replace(hostpair.FORWARD, transparent=True, launch_record=launch_record)
    monkeypatch.setattr(switches.router_of(hostpair.FORWARD), "op", op)
    x, tracked = torch.ones(8), torch.ones(8, requires_grad=True)
    with cutedsl.enabled(strict=True):
        for _ in range(3):
            with python_calls() as entered:
                F.relu6(x), torch.no_grad()(F.relu6)(tracked), torch.inference_mode()(F.relu6)(x)
            assert type(F.relu6(tracked).grad_fn).__name__ == "ClipBackward"
            with python_calls() as checkpointed:
                checkpoint(F.relu6, x, use_reentrant=False)
            with forward_ad.dual_level():
                assert forward_ad.unpack_dual(F.relu6(forward_ad.make_dual(x, x))).tangent.equal(x)
    assert (len(entered), len(checkpointed)) == (0, 1)


def test_a_record_is_for_a_transparent_op():
    with pytest.raises(ValueError, match="launch_record needs transparent=True"):
        dataclasses.replace(hostop.OP, launch_record=shrink_record)
