"""`dsl_kernels.mamba2_scan`, against its recurrence written out."""

import pytest
import torch
import torch.nn.functional as F
from witness import served

from dsl_kernels import mamba2_scan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def recurrence(x, dt, a, b, c, d, bias, state, seq_idx):
    dt, rows = F.softplus(dt + bias).clamp(0.05, 2), []
    b, c = (each.repeat_interleave(x.shape[2] // b.shape[2], 2) for each in (b, c))
    for at in range(x.shape[1]):
        goes_on = (seq_idx[:, at] == seq_idx[:, max(at - 1, 0)])[:, None]
        state = state * ((a * dt[:, at]).exp() * goes_on)[..., None, None]
        state = state + torch.einsum("bh,bhp,bhn->bhpn", dt[:, at], x[:, at], b[:, at])
        rows.append(torch.einsum("bhpn,bhn->bhp", state, c[:, at]) + d[:, None] * x[:, at])
    return torch.stack(rows, 1), state


def scan(x, dt, a, b, c, d, bias, state, seq_idx):
    options = {"dt_softplus": True, "dt_limit": (0.05, 2), "return_final_states": True}
    return mamba2_scan(
        x, dt, a, b, c, 256, d, dt_bias=bias, initial_states=state, seq_idx=seq_idx, **options
    )


def inputs(device):
    torch.manual_seed(0)
    x, b, c = (torch.randn(2, 150, *each).bfloat16() for each in [(4, 64), (2, 32), (2, 32)])
    dt, a, (d, bias) = torch.randn(2, 150, 4), -torch.logspace(-2, 0, 4), torch.randn(2, 4)
    given = x, dt, a, b, c, d, bias, torch.randn(2, 4, 64, 32)
    return [each.to(device) for each in given], torch.arange(150, device=device).expand(
        2, -1
    ) // 100


def passes(function, given, seq_idx):
    given = [each.detach().requires_grad_() for each in given]
    results = function(*given, seq_idx)
    torch.manual_seed(1)
    grads = [torch.randn(each.shape).bfloat16().to(each) for each in results]
    return [*results, *torch.autograd.grad(results, given, grads)]


def assert_accurate(found, given, seq_idx):
    exact = passes(recurrence, [each.double() for each in given], seq_idx)
    errors = [((x - y).norm() / y.norm()).item() for x, y in zip(found, exact, strict=True)]
    of_a = errors.pop(4)  # It is a sum over all tokens, which mostly cancels.
    assert max(errors) < 0.01 and of_a < 0.03, (errors, of_a)


def test_the_fallback_is_the_recurrence():
    given = inputs("cpu")
    assert_accurate(passes(scan, *given), *given)


@pytest.mark.gpu
def test_the_kernels_give_the_recurrence():
    given = inputs("cuda")
    with served("gated_delta_rule_backward"):
        found = passes(scan, *given)
    assert found[0].dtype == torch.bfloat16
    assert_accurate(found, *given)


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_call_is_one_graph_with_our_op(device, fresh_compiler):
    given = inputs(device)
    compiled = torch.compile(scan, backend="aot_eager", fullgraph=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = passes(compiled, *given)
    assert "dsl_kernels::gated_delta_rule_backward" in {each.name for each in profile.events()}
    assert_accurate(found, *given)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[0], "x must be"),
        (2, lambda a: a[:, None], "one number for each head"),
        (3, lambda b: b[:, 1:], "B and C must"),
        (7, lambda state: state.mT, "value size, key size"),
    ],
)
def test_shapes_that_mean_nothing_are_refused(place, change, message):
    given, seq_idx = inputs("cpu")
    given[place] = change(given[place])
    with pytest.raises(ValueError, match=message):
        scan(*given, seq_idx)
