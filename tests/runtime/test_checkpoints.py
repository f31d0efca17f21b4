"""A checkpoint recomputes a call by the route that it first took."""

import dataclasses
import functools
import itertools
from contextlib import nullcontext

import hostdrop
import hostpair
import jobs
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from dsl_kernels import Decline, cutedsl
from dsl_kernels.runtime.dispatch import checkpoints, switches
from dsl_kernels.runtime.resolving import layers

pytestmark = pytest.mark.usefixtures("each_hook")

plain = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def under_hooks(function, x):
    with saved_tensors_hooks(torch.detach, torch.detach):
        return function(x)


def nested(outer, inner):
    return lambda function, x: outer(lambda x: inner(function, x * 1).square(), x)


def unchecked(function, x):
    return function(x)


KINDS = {"plain": plain, "reentrant": reentrant, "hooks": under_hooks}
SWITCHES = [nullcontext, cutedsl.enabled, cutedsl.disabled]


def layer(x, p=0.5, drop=torch.alpha_dropout):
    return drop(drop(x.sin(), p, True).cos(), p, True).exp()


def gradient(wrap, function, first, second=None):
    """With the forward pass under one switch, and the backward under another."""
    torch.manual_seed(0)
    x = torch.linspace(-2, 2, 64).requires_grad_()
    with first():
        loss = wrap(function, x).sum()
    with (second or first)():
        loss.backward()
    return x.grad


def test_the_two_routes_differ():
    assert not torch.allclose(*(gradient(unchecked, layer, each) for each in SWITCHES[:2]))


@pytest.mark.parametrize("drop", [torch.alpha_dropout, hostdrop.drop], ids=["hook", "direct"])
@pytest.mark.parametrize("p", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["plain", "reentrant"])
def test_the_switches_may_move_between_the_passes(kind, p, drop):
    function = functools.partial(layer, p=p, drop=drop)
    for first, second in itertools.product(SWITCHES, repeat=2):
        expected = gradient(unchecked, function, first)
        assert torch.equal(gradient(KINDS[kind], function, first, second), expected)


@pytest.mark.parametrize("outer", ["plain", "reentrant"])
@pytest.mark.parametrize("inner", KINDS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpoints_may_nest(outer, inner):
    for first, second in itertools.permutations(SWITCHES[:2]):
        expected = gradient(nested(unchecked, unchecked), layer, first)
        actual = gradient(nested(KINDS[outer], KINDS[inner]), layer, first, second)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_calls_of_one_signature_may_take_both_routes(p, stops_early):
    def mixed(switch):
        pending = [switch]

        def function(x):
            x = layer(x, p)
            with pending.pop()() if pending else nullcontext():  # on the first pass alone
                return torch.alpha_dropout(x, p, True)

        return function

    for outside, inside in itertools.permutations(SWITCHES[1:]):
        with set_checkpoint_early_stop(stops_early):
            actual = gradient(plain, mixed(inside), outside)
        assert torch.equal(actual, gradient(unchecked, mixed(inside), outside))
    assert cutedsl.stats()["failures"] == 0


@pytest.mark.parametrize("kind", ["plain", "reentrant"])
def test_a_kernel_may_arrive_between_the_passes(cold, kind):
    def arrival():
        x = torch.ones(64)
        jobs.wait_until(lambda: torch.alpha_dropout(x, 1.0, True) is not None and served())
        return nullcontext()

    def served():
        return cutedsl.stats()["calls"]["clip_backward"]["jit"]

    expected = gradient(unchecked, layer, nullcontext)
    with cutedsl.enabled(compile="background"):
        assert torch.equal(gradient(KINDS[kind], layer, nullcontext, arrival), expected)
    assert (
        cutedsl.stats()["reasons"]["clip_backward"][checkpoints._FIRST_PASS_WAS_STOCK.reason] == 2
    )


def test_a_kernel_may_be_retired_between_the_passes():
    def retirement():
        layers.failed[hostpair.BACKWARD.specs("host")[0]] = Decline("it failed")
        switches.forget_routes()
        return cutedsl.enabled()

    expected = gradient(unchecked, layer, cutedsl.enabled)
    assert torch.equal(gradient(plain, layer, cutedsl.enabled, retirement), expected)


def test_random_numbers_that_cannot_be_drawn_again_are_an_error(monkeypatch):
    def describe(x, p, train):
        return Decline("no gradients") if x.requires_grad else hostpair.describe(x)

    op = dataclasses.replace(hostdrop.OP, describe=describe)
    monkeypatch.setattr(switches.router_of(hostdrop.OP), "op", op)
    with pytest.raises(cutedsl.KernelUnavailable, match="random numbers of its first pass"):
        gradient(reentrant, layer, cutedsl.enabled)


def test_the_first_pass_may_come_before_any_hook_and_notes_go_with_their_checkpoint():
    code = """
        import gc, hostdrop
        from torch.utils.checkpoint import checkpoint
        from dsl_kernels.runtime.dispatch import checkpoints

        x = torch.ones(64, requires_grad=True)
        step = lambda: checkpoint(torch.alpha_dropout, x, 0.5, True, use_reentrant=False).sum()
        loss = step()
        with cutedsl.enabled():
            loss.backward()
            loss = step()
        held = len(checkpoints._by_position)
        del loss
        gc.collect()
        report(held=[held, len(checkpoints._by_position)])
    """
    report = jobs.run(code).report
    assert report["calls"] == {"clip_backward": {"aot": 0, "jit": 1, "stock": 1}}
    assert report["held"] == [1, 0]


@pytest.mark.gpu
def test_a_cuda_generators_state_names_a_draw():
    device = torch.empty(1, device="cuda").device
    with torch.random.fork_rng([device]):
        first = checkpoints._generator_state(device)
        torch.rand(8, device=device)
        assert checkpoints._generator_state(device) != first
    assert checkpoints._generator_state(device) == first
