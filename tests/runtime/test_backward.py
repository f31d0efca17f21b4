"""A forward op and the backward op that it declares."""

import dataclasses
import json

import hostpair
import jobs
import pytest
import torch
from torch.nn.functional import relu6

from dsl_kernels import Backward, Decline, Spec, cutedsl, registered_ops
from dsl_kernels.cli import main
from dsl_kernels.cli.selection import select
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.reporting import recording
from dsl_kernels.runtime.resolving import background, jit, layers

pytestmark = pytest.mark.usefixtures("each_hook")

FORWARD, BACKWARD = (Spec.of(name, "float32", "host") for name in ("clip", "clip_backward"))
BOTH_SERVED = {"clip": "jit", "clip_backward": "jit"}


def leaf(n=8):
    return torch.linspace(-2, 9, n).requires_grad_()


def step(function=relu6, n=8):
    """Run a forward and its backward, check both, and return the route that each op took."""
    before, x = cutedsl.stats()["calls"], leaf(n)
    result = function(x)
    result.sum().backward()
    assert torch.equal(result, x.clamp(0, 6)) and torch.equal(x.grad, ((x > 0) & (x < 6)).float())
    return {
        op: route
        for op, counts in cutedsl.stats()["calls"].items()
        for route, count in counts.items()
        if count > before.get(op, {}).get(route, 0)
    }


def selected(names, workload=None, arch="sm_90"):
    unset = {"modules": None, "dtype_names": None, "only_common": False}
    workloads = workload and [workload]
    return select(op_names=names, arch_names=[arch], workloads=workloads, **unset).specs


@pytest.mark.parametrize("ops", [None, "clip", "clip_backward"])
def test_naming_either_op_routes_both(ops):
    with cutedsl.enabled(ops=ops, strict=True):
        assert step() == BOTH_SERVED
    with cutedsl.enabled(ops="shrink"):
        assert step() == {}


def test_a_direct_call_is_differentiable_twice():
    assert step(hostpair.clip) == BOTH_SERVED
    x = leaf()
    (grad,) = torch.autograd.grad(hostpair.clip(x).square().sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(grad.sum(), x)[0], 2.0 * ((x > 0) & (x < 6)))


def test_a_backward_that_declines_leaves_its_forward_to_stock():
    n = hostpair.LARGEST_BACKWARD + 1
    with cutedsl.enabled(strict=True):
        assert step(n=n) == {"clip": "stock"}
        (reason,) = cutedsl.stats()["reasons"]["clip"]
        assert reason.startswith("for the backward, needs 1 to")
        assert cutedsl.explain(relu6, leaf(n)).reason == reason
        relu6(leaf(n).detach())
    assert cutedsl.stats()["calls"]["clip"]["jit"] == 1


def test_a_forward_needs_its_backwards_kernel_too(cold):
    hostpair.clip(leaf().detach())
    assert not jit.is_built(hostpair.BACKWARD, BACKWARD)
    with cutedsl.enabled(compile="never"):
        assert step() == {"clip": "stock"}
        assert "for the backward" in cutedsl.explain(relu6, leaf()).reason
    with cutedsl.enabled(compile="background"):
        hostpair.clip_backward(torch.ones(8), torch.ones(8))  # Another router asks for it first.
        assert step() == {"clip": "stock"}
        jobs.wait_until(lambda: step() == BOTH_SERVED)


def test_both_kernels_are_queued_at_once(cold, monkeypatch):
    queued = []
    monkeypatch.setattr(background, "submit", lambda spec, *_, **__: queued.append(spec))
    with cutedsl.enabled(compile="background"):
        assert step() == {"clip": "stock"}
    assert queued == [FORWARD, BACKWARD]


def test_a_forward_stops_counting_on_a_backward_that_failed(monkeypatch):
    def launch(*_):
        raise RuntimeError("no kernel image is available")

    broken = dataclasses.replace(hostpair.BACKWARD, bind=lambda *_: launch)
    monkeypatch.setattr(switches.router_of(hostpair.BACKWARD), "op", broken)
    with cutedsl.enabled():
        assert step() == {"clip": "jit", "clip_backward": "stock"}
        assert step() == {"clip": "stock"}
    assert list(layers.failed) == [BACKWARD]


def test_a_job_recorded_with_routing_off_selects_its_backward(tmp_path):
    training, serving = tmp_path / "training.json", tmp_path / "serving.json"
    with cutedsl.record(training):
        step()
    with cutedsl.record(serving), torch.no_grad():
        relu6(leaf())
    assert selected(None, training) == selected(["clip"], training) == [FORWARD, BACKWARD]
    assert selected(["clip_backward"], training) == [BACKWARD]
    assert selected(None, serving) == [FORWARD]


def test_a_forwards_name_selects_its_backwards_grid():
    assert selected(["clip"]) == [FORWARD, BACKWARD]
    assert selected(["clip_backward"]) == [BACKWARD]


def test_explain_names_both_kernels(capsys):
    explanation = cutedsl.explain(relu6, leaf())
    assert (explanation.kernel, explanation.backward.kernel) == (str(FORWARD), str(BACKWARD))
    assert cutedsl.explain(relu6, leaf().detach()).backward is None
    command = ["explain", "clip", "--n", "8", "--needs-gradient"]
    main(command)
    assert str(BACKWARD) in capsys.readouterr().out
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["backward"]["kernel"] == str(BACKWARD)


def test_a_forward_with_no_kernel_goes_by_its_backwards_name(tmp_path):
    assert "minimum_forward" not in registered_ops()
    forward, router = registry.ops["minimum_forward"], switches.router_of
    call = MinMaxCall((1 << 24,), awaited_gradients=2)
    ((op, spec),) = forward.kernels(call, "sm_90a")
    assert op.name == spec.op == forward.public_name == "minimum_backward"
    assert isinstance(forward.kernels(dataclasses.replace(call, shape=(0,)), "sm_90a"), Decline)
    with cutedsl.enabled(ops="minimum_backward"):
        assert router(forward).hooked and not router(registry.ops["maximum_forward"]).hooked
    with cutedsl.record(tmp_path / "job.json"):
        recording.note(forward, call)
    (entry,) = json.loads((tmp_path / "job.json").read_text())["calls"]
    assert (entry["op"], entry["awaited_gradients"]) == ("minimum_backward", 2)
    assert selected(["minimum_backward"], tmp_path / "job.json") == [spec]


def test_a_forward_with_no_kernel_is_bound_to_none(monkeypatch):
    def bind(kernel, spec, call, device):
        assert kernel is None and spec is None
        return lambda x: hostpair.Clip.apply(x, lambda x: x.clamp(0, 6))

    forward = dataclasses.replace(hostpair.FORWARD, decide=None, builder="", bind=bind)
    monkeypatch.setattr(switches.router_of(hostpair.FORWARD), "op", forward)
    with cutedsl.enabled(strict=True):
        assert step() == {"clip_backward": "jit"}
        relu6(leaf().detach())
    assert cutedsl.stats()["calls"] == {"clip_backward": {"aot": 0, "jit": 2, "stock": 1}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backward": hostpair.BACKWARD}, "must be a Backward"),
        ({"backward": Backward(op="clip_backward", call=id)}, "must be a Backward"),
        ({"device": "cuda"}, "same device"),
        ({"dispatch_keys": ()}, "AutogradCPU"),
        ({"decide": None}, "both decide and builder"),
        ({"decide": None, "builder": "", "backward": None}, "both decide and builder"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataclasses.replace(hostpair.FORWARD, **fields)
