"""Whole functions are known by their results, and so are the kernels in their place."""

import sys
from collections import Counter
from types import MethodType, ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from transformers.integrations import hub_kernels

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.delta_rule import formula

CALLS = Counter()
WINDOW = 40
SETTINGS = SimpleNamespace(scale=1.0)


def delta_rule(q, k, v, beta, g, change=None, **options):
    """Its beta comes before g, it does not scale q, and its result has the heads first."""
    q, k, v, beta = (x.float() for x in (q, k, v, beta))
    state, rows = v.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3]), []
    for at in range(q.shape[1]):
        key, decay = k[:, at, ..., None], g[:, at, :, None, None].exp()
        state = state * (decay.clamp(min=1e-3) if change == "floor" else decay)
        is_due = change == "window" and at == 2 * WINDOW
        if is_due or (change == "period" and at % (2 * WINDOW) + 1 == q.shape[1] // 2):
            state = state * 0
        known = (state * key).sum(-2) * (1.001 if change == "nearly" else 1)
        state = state + key * (beta[:, at, :, None] * (v[:, at] - known))[..., None, :]
        rows.append((state * q[:, at, ..., None]).sum(-2))
    if change == "batch" and len(q) > 8:
        rows = rows[::-1]
    if change == "overwrites":
        g *= 2
    if change == "counts":
        CALLS["own"] += 1
    return torch.stack(rows, 2).transpose(1, 2)


def convolution(x, weight):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], groups=len(weight)))


scan = delta_rule


class Mixer(nn.Module):
    def forward(self, *inputs, **options):
        return scan(*inputs, **options)


class Filter(nn.Module):
    def forward(self, x, weight):
        return convolution(x, weight)


def inputs(device, length=50, batch=1):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(3, batch, length, 2, 16, generator=generator) / 5).bfloat16().to(device)
    beta, g = torch.rand(2, batch, length, 2, generator=generator).to(device)
    return q, k, v, beta, g / -10


def assert_close(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert (found.float() - expected.float()).norm() < 0.01 * expected.float().norm()


def reasons(op="gated_delta_rule"):
    return " ".join(cutedsl.stats()["reasons"].get(op, ()))


@pytest.fixture
def mixer():
    model = Mixer()
    (layer,) = dsl_kernels.fuse(model).fused
    assert layer.formula == "gated delta rule"
    return model


def test_a_loop_written_by_hand_is_one_launch_at_any_length(device, launches, mixer):
    for length, batch in (50, 2), (3, 3), (1, 2), (130, 1):
        given = inputs(device, length, batch)
        found, expected = mixer(*given), delta_rule(*given)
        assert_close(found, expected)
        assert found.transpose(1, 2).is_contiguous() and launches() == {"gated_delta_rule": 1}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("nearly", "its values are not"),
        ("window", "change course at a size of 80"),
        ("period", "depends on the sizes"),
        ("batch", "change course at a size of 8"),
        ("overwrites", "its values are not"),
        ("floor", "it uses clamp"),
        ("counts", "its own code"),
    ],
)
def test_a_loop_that_does_anything_else_runs_itself(change, reason, device, launches, mixer):
    found, expected = (each(*inputs(device, 50, 2), change=change) for each in (mixer, delta_rule))
    assert reason in reasons()
    assert torch.equal(found, expected) and launches() == {}


def test_a_length_too_great_to_try_is_a_reason(device, launches, mixer, monkeypatch):
    monkeypatch.setitem(globals(), "WINDOW", 4096)
    mixer(*inputs(device), change="period")
    assert "a long sequence" in reasons() and launches() == {}


def test_the_convolution_keeps_the_layout_and_no_more_than_the_code_does(device, launches):
    def passes(function):
        torch.manual_seed(0)
        x, weight = (torch.randn(each, device=device, requires_grad=True) for each in shapes)
        out = function(own := (x * 1).mT, weight)
        own.zero_()  # The code keeps a padded copy.
        return out, *torch.autograd.grad(out.square().sum(), (x, weight))

    model, shapes = Filter(), [(2, 30, 16), (16, 4)]
    dsl_kernels.fuse(model)
    found = passes(model)
    assert launches() == {"causal_conv1d": 1} and found[0].is_contiguous()
    torch.testing.assert_close(found, passes(convolution), atol=0.1, rtol=0.01)


def sized(q, k, v, beta, g, change=None):
    batch, length, heads, size = q.shape
    factor = change(batch, length, heads, size) if change else 1
    return delta_rule(q.float() * factor, k, v, beta, g), length if change is unscaled else None


def unscaled(*sizes):
    return 1


def fused_with(function, monkeypatch):
    monkeypatch.setitem(globals(), "scan", function)
    model = Mixer()
    assert dsl_kernels.fuse(model).fused
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda batch, length, heads, size: 1 / batch,
        lambda batch, length, heads, size: 1 / length,
        lambda batch, length, heads, size: (heads * size) ** -0.5,
        lambda batch, length, heads, size: 1 if length % 2 else 2,
        lambda batch, length, heads, size: 2 if length > 1e2 else 1,
        unscaled,
    ],
)
def test_the_trials_sizes_are_not_taken_for_the_calls(change, device, launches, monkeypatch):
    given = [torch.cat([x, x], 2) for x in inputs(device, 110, 4)]
    found, expected = (each(*given, change) for each in (fused_with(sized, monkeypatch), sized))
    assert torch.equal(found[0], expected[0]) and found[1] == expected[1]


def partly_activated(x, weight):
    out = F.conv1d(F.pad(x, (3, 0)), weight[:, None], groups=len(weight))
    return torch.cat([F.silu(out[:, :WINDOW]), out[:, WINDOW:]], 1)


def test_channels_beyond_the_trials_may_be_treated_differently(device, launches, monkeypatch):
    monkeypatch.setitem(globals(), "convolution", partly_activated)
    dsl_kernels.fuse(model := Filter())
    given = torch.randn(2, 64, 9, device=device), torch.randn(64, 4, device=device)
    assert torch.equal(model(*given), partly_activated(*given))


def mamba(x, dt, a, b, c, steps=lambda dt: (dt, dt)):
    b, c = (each.repeat_interleave(x.shape[2] // b.shape[2], 2) for each in (b, c))
    (fading, dt), state, rows = steps(dt), 0, []
    for at in range(x.shape[1]):
        news = (dt[:, at, :, None] * x[:, at])[..., None] * b[:, at, :, None]
        state = state * (fading[:, at] * a).exp()[..., None, None] + news
        rows.append((state * c[:, at, :, None]).sum(-1))
    return torch.stack(rows, 1)


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        (lambda dt: (F.softplus(dt).clamp(max=2),) * 2, 1),
        (lambda dt: (F.softplus(dt.clamp(-2, 2)),) * 2, 0),
        (lambda dt: (F.softplus(dt, threshold=1),) * 2, 0),
        (lambda dt: ((dt * 2).clamp(-1, 1) / 2,) * 2, 0),
        (lambda dt: (dt.clamp(max=1), dt), 0),
    ],
)
def test_a_kink_must_be_where_mamba_has_it(steps, count, device, launches, monkeypatch):
    c, b, x, dt, _ = inputs(device, 9)
    given = x, 8 * dt - 4, torch.full((2,), -0.1, device=device), b, c, steps
    assert_close(fused_with(mamba, monkeypatch)(*given), mamba(*given))
    assert launches().get("gated_delta_rule", 0) == count


def laid_out_like_v(q, k, v, beta, g):
    return torch.empty_like(v).copy_(delta_rule(q, k, v, beta, g))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_result_follows_the_layout_of_each_calls_input(
    is_compiled, device, launches, monkeypatch, fresh_compiler
):
    model, given = fused_with(laid_out_like_v, monkeypatch), inputs(device, 5)
    run = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    for each in given, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in given]:
        assert run(*each).stride()[1:] == each[2].stride()[1:]


def scaled(q, k, v, beta, g, settings=None):
    scale = getattr(settings, "scale", SETTINGS.scale) if torch.is_grad_enabled() else 1.0
    return delta_rule(q.float() * scale, k, v, beta, g)


def test_a_compiled_routine_follows_what_its_code_reads(
    device, launches, monkeypatch, fresh_compiler
):
    model, given = fused_with(scaled, monkeypatch), inputs(device, 5)
    counter = CompileCounterWithBackend("eager")
    run = torch.compile(torch.enable_grad()(lambda: model(*given)), backend=counter, fullgraph=True)
    for scale in 1.0, 1.0, 1.0, 2.0, 2.0:
        monkeypatch.setattr(SETTINGS, "scale", scale)
        with torch.no_grad():
            found = run()
        assert_close(found, scaled(*given))
    assert ["dsl_kernels" in str(each.graph) for each in counter.graphs] == [True, True]


def test_a_compiled_routine_does_not_guess_what_an_object_holds(
    device, launches, monkeypatch, fresh_compiler
):
    run = torch.compile(fused_with(scaled, monkeypatch), backend="eager", fullgraph=True)
    given, settings = inputs(device, 5), SimpleNamespace(scale=3.0)
    assert_close(run(*given, settings), scaled(*given, settings))
    assert_close(run(*given, settings=settings), scaled(*given, settings))


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x,))[1]


def by_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


@pytest.mark.parametrize("tangent", [by_jvp, by_duals])
def test_compiled_code_keeps_its_forward_derivatives(tangent, device, launches, fresh_compiler):
    dsl_kernels.fuse(model := Filter())
    x, weight = torch.randn(2, 16, 9, device=device), torch.randn(16, 4, device=device)
    run = torch.compile(lambda: tangent(lambda x: model(x, weight), x), backend="aot_eager")
    assert_close(run(), tangent(lambda x: convolution(x, weight), x))


class Switched(nn.Module):
    scan = True

    def forward(self, *inputs):
        return scan(*inputs) if self.scan else None


def test_an_attribute_may_have_the_functions_name(device, launches, fresh_compiler):
    model = Switched()
    assert dsl_kernels.fuse(model).fused
    run, given = torch.compile(model, backend="eager", fullgraph=True), inputs(device, 3)
    assert_close(run(*given), delta_rule(*given))


class Chooser(nn.Module):
    def forward(self, chosen, *inputs):
        if chosen is scan:
            return scan(*inputs)
        return None


def test_a_caller_that_asks_which_function_it_has_is_left_alone(device, launches):
    (miss,) = dsl_kernels.fuse(model := Chooser()).near_misses
    assert "which function" in miss.detail
    assert model(scan, *inputs(device, 3)) is not None


def test_one_tensor_in_two_roles_keeps_no_later_call_from_the_kernel(device, launches, mixer):
    q, k, *rest = inputs(device)
    assert torch.equal(mixer(q, q, *rest), delta_rule(q, q, *rest))
    mixer(q, k, *rest)
    assert launches() == {"gated_delta_rule": 1}


def with_scale(q, k, v, beta, g, scale=1.0):
    return delta_rule(q.float() * scale, k, v, beta, g)


def test_a_float_that_keeps_changing_compiles_no_more_graphs(
    device, launches, monkeypatch, fresh_compiler
):
    model, given = fused_with(with_scale, monkeypatch), inputs(device, 2)
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda scale: model(*given, scale), backend=counter, fullgraph=True)
    for scale in 0.1, 0.2, 0.3, 0.4:
        assert_close(run(scale), with_scale(*given, scale))
    assert ["dsl_kernels" in str(each.graph) for each in counter.graphs] == [True, False]


def apart(q, k, v, beta, g, cu_seqlens=None):
    CALLS["kernel"] += 1
    return formula.recurrence(q, k, v, g, beta, 1.0, None, False, False, cu_seqlens)[0]


def together(q, k, v, beta, g, cu_seqlens=None):
    return apart(q, k, v, beta, g)


def halved(q, k, v, beta, g, cu_seqlens=None):
    return apart(q, k, v / 2, beta, g)


def gated(q, k, v, beta, g, cu_seqlens=None, z=None):
    return apart(q, k, v, beta, g) * z


@pytest.fixture(params=["package", "hub"])
def replaced(request, monkeypatch):
    """Gives a fused mixer whose function has a kernel in its place, as transformers arranges it."""

    def build(kernel):
        if request.param == "package":
            monkeypatch.setitem(sys.modules, "a_package", package := ModuleType("a_package"))
            package.scan = kernel
        function = hub_kernels.use_kernel_func_from_hub_with_fallback("scan", "a_package")(
            delta_rule
        )
        if request.param == "hub":
            if not isinstance(function, nn.Module):
                pytest.skip("transformers does not accept this `kernels`")
            forward = lambda self, *args, **kwargs: kernel(*args, **kwargs)  # noqa: E731
            layer = type("Layer", (nn.Module,), {"forward": forward})
            loaded = sys.modules[type(function).forward.__module__]._CACHED_LAYER
            monkeypatch.setitem(loaded, "a repository", layer)
            function.forward = MethodType(forward, function)
        monkeypatch.setitem(globals(), "scan", function)
        model = Mixer()
        assert dsl_kernels.fuse(model).fused
        return model

    return build


@pytest.mark.parametrize("kernel", [apart, together])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_packing_means_what_it_meant_to_the_replaced_kernel(
    kernel, is_compiled, device, launches, replaced, fresh_compiler
):
    model, given = replaced(kernel), inputs(device)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    for offsets in None, torch.tensor([0, 7, 8, 50], device=device):
        expected = kernel(*given, offsets)
        for _ in range(3):
            CALLS.clear()
            assert_close(run(*given, cu_seqlens=offsets), expected)
        assert not CALLS
    assert (is_compiled and device == "cpu") or launches() == {"gated_delta_rule": 6}


def test_a_kernel_that_computes_something_else_keeps_running(device, launches, replaced):
    given = inputs(device)
    assert torch.equal(replaced(halved)(*given), halved(*given))
    assert "computes something else" in reasons() and launches() == {}


def test_a_kernel_that_reads_a_tensor_which_the_code_ignores_keeps_running(
    device, launches, replaced
):
    given, z = inputs(device), torch.arange(16, device=device)
    assert torch.equal(replaced(gated)(*given, z=z), gated(*given, z=z))
    assert launches() == {}
