"""A formula is fused however it is spelt, and what only resembles one is left alone."""

import math
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusion_cases import WIDTH, Mlp, Norm, assert_like_original, rms, swiglu, tokens, turn, variant
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsl_kernels

NUMPY_EPS = np.float32(1e-6)
KEPT, CALLS, SETTINGS = deque(), [], SimpleNamespace(eps=1e-6)


def in_place(self, x):
    scale = x.square().mean(-1, keepdim=True)
    scale += self.eps
    return (x * scale.rsqrt_()).mul_(self.weight)


def flattened(self, x):
    batch, length, width = x.shape
    return (rms(x.reshape(batch * length, width)) * self.weight).view(batch, length, width)


def sliced(self, x):
    both = self.gate(x)
    half = both.shape[-1] // 2
    return F.gelu(both[..., :half]) * both[..., half:]


def sigmoid_by_hand(self, x):
    gate = self.gate(x)
    return self.down(self.up(x) * gate * torch.sigmoid(gate))


def erf_by_hand(self, x):
    gate = self.gate(x)
    return self.down(gate * 0.5 * (1 + torch.erf(gate / math.sqrt(2))) * self.up(x))


def keeps_its_variance(self, x):
    KEPT.append(x.pow(2).mean(-1, keepdim=True))
    return x * torch.rsqrt(KEPT[-1] + self.eps) * self.weight


def counts_its_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return rms(x) * self.weight


def reuses_its_gate(self, x):
    gate = self.gate(x)
    return self.down(F.silu(gate) * self.up(x) + gate)


def scales_without_gradients(self, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return x * scale * self.weight


def quick_gelu(self, x):
    gate = self.gate(x)
    return self.down(gate * torch.sigmoid(1.702 * gate) * self.up(x))


def offloads(self, x):
    with torch.autograd.graph.save_on_cpu():
        return Mlp.forward(self, x)


def survives_a_lack_of_memory(self, x):
    try:
        return Mlp.forward(self, x)
    except torch.OutOfMemoryError:
        return x


def widens_without_autocast(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return Norm.forward(self, x)


NORMS = {
    "weight": [
        Norm.forward,
        in_place,
        flattened,
        widens_without_autocast,
        torch.autocast("cpu", enabled=False)(Norm.forward),
        lambda self, x: rms(x, NUMPY_EPS) * self.weight,
        lambda self, x: x * torch.rsqrt(input=(x * x).mean(-1, True) + self.eps) * self.weight,
        lambda self, x: self.weight * x / torch.sqrt((x * x).mean(-1, True) + self.eps),
        lambda self, x: x * ((x**2).sum(-1, True) / x.size(-1) + 1e-5) ** -0.5 * self.weight,
        lambda self, x: x / x.norm(dim=-1, keepdim=True) * math.sqrt(WIDTH) * self.weight,
        lambda self, x: super(self.__class__, self).forward(x),
    ],
    "1 + weight": [lambda self, x: (rms(x.float()) * (1 + self.weight.float())).type_as(x)],
    "no weight": [lambda self, x: rms(x)],
}
MLPS = {
    "silu": [
        Mlp.forward,
        swiglu,
        sigmoid_by_hand,
        lambda self, x: x + self.down(F.silu(self.gate(x), inplace=True) * self.up(x)),
        lambda self, x: F.silu(F.linear(x, self.gate.weight)) * (x @ self.up.weight.T),
        lambda self, x: self.down(swiglu(self, x.flatten(0, 1))).view(x.shape),
    ],
    "gelu": [sliced, erf_by_hand],
    "gelu_tanh": [lambda self, x: self.up(x) * F.gelu(self.gate(x), approximate="tanh")],
}
NEAR_NORMS = [
    ("values", lambda self, x: rms(x - x.mean(-1, keepdim=True)) * self.weight),
    ("values", lambda self, x: x / (x.pow(2).mean(-1, True).sqrt() + self.eps) * self.weight),
    ("values", lambda self, x: x * (x.pow(2).mean(1, True) + self.eps).rsqrt() * self.weight),
    ("values", lambda self, x: x * (x.pow(2).sum(-1, True) + self.eps).rsqrt() * self.weight),
    ("values", lambda self, x: rms(x.unflatten(-1, (4, -1))).flatten(-2) * self.weight),
    ("values", lambda self, x: rms(x) * self.weight * 1.00001),
    ("values", lambda self, x: rms(x) + self.weight),
    ("uses clamp", lambda self, x: rms(x.clamp(-6e4, 6e4)) * self.weight),
    ("uses detach", lambda self, x: x * (x.detach().pow(2).mean(-1, True)).rsqrt()),
    ("float64", lambda self, x: (rms(x.double()) * self.weight).to(x.dtype)),
    ("float16", lambda self, x: rms(x.half().float()) * self.weight),
    ("overwrites", lambda self, x: x.mul_(x.pow(2).mean(-1, True).rsqrt())),
    ("size of the batch", lambda self, x: rms(x) if x.shape[1] < 4096 else x),
    ("part of the batch", lambda self, x: rms(x[:, :4096])),
    ("tensor's values", lambda self, x: x if x.isnan().any() else rms(x)),
    ("uses a list", lambda self, x: CALLS.append(1) or rms(x)),
    ("keeps a tensor", keeps_its_variance),
    ("sets the attribute calls", counts_its_calls),
    ("without gradients", scales_without_gradients),
]
NEAR_MLPS = [
    ("uses relu", lambda self, x: self.down(F.relu(self.gate(x)) * self.up(x))),
    ("uses clamp", lambda self, x: self.down(F.silu(self.gate(x).clamp(max=7)) * self.up(x))),
    ("values", lambda self, x: self.down(torch.sigmoid(self.gate(x)) * self.up(x))),
    ("values", lambda self, x: self.down(F.silu(self.gate(x)) * (self.up(x) + 1))),
    ("values", lambda self, x: self.down(F.silu(self.gate(x) * self.up(x)))),
    ("values", lambda self, x: F.silu(self.gate(x)) * (self.up(x) / 1e4).tanh() * 1e4),
    ("values", quick_gelu),
    ("exact type", lambda self, x: swiglu(self, x) if type(self.act) is not nn.SiLU else x),
    ("again", reuses_its_gate),
    ("a with", offloads),
    ("a try", survives_a_lack_of_memory),
]


def cases(base, name, by_form):
    return [(base, name, form, each) for form, forwards in by_form.items() for each in forwards]


@pytest.mark.parametrize(
    ("base", "name", "form", "forward"), cases(Norm, "norm", NORMS) + cases(Mlp, "gated", MLPS)
)
def test_any_spelling_is_fused(base, name, form, forward, device, launches):
    model = variant(base, forward).to(device)
    report = dsl_kernels.fuse(model)
    assert [layer.detail for layer in report.fused] == [form], report
    for shape in (2, 9, WIDTH), (1, 1, WIDTH), (4, 4, WIDTH):
        assert_like_original(model, tokens(device, shape=shape))
    assert launches() == {name: 3}


@pytest.mark.parametrize(
    ("base", "reason", "forward"),
    [(Norm, *each) for each in NEAR_NORMS] + [(Mlp, *each) for each in NEAR_MLPS],
)
def test_a_look_alike_is_left_alone(base, reason, forward):
    model = variant(base, forward)
    before = dict(vars(model))
    report = dsl_kernels.fuse(model)
    assert not report.fused and reason in report.near_misses[0].detail, report
    assert vars(model) == before and not CALLS


def halves(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cos", torch.randn(40, WIDTH))
        self.register_buffer("sin", torch.randn(40, WIDTH))

    def tables(self, x, width=WIDTH):
        return [each[None, : x.size(1), None, :width] for each in (self.cos, self.sin)]


def by(partner):
    def forward(self, x):
        cos, sin = self.tables(x)
        return x * cos + partner(x) * sin

    return forward


def partial(self, x):
    cos, sin = self.tables(x, 16)
    return torch.cat([turn(x[..., :32], cos, sin), x[..., 32:]], -1)


def by_pairs(self, x):
    cos, sin = self.tables(x, WIDTH // 2)
    a, b = x.float().reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3).type_as(x)


def rotates_the_end(self, x):
    (cos, sin), end = self.tables(x, 32), x[..., 32:]
    return torch.cat([x[..., :32], end * cos + halves(end) * sin], -1)


@pytest.mark.parametrize(
    ("form", "forward"),
    [
        ("halves", by(halves)),
        ("halves", partial),
        ("halves, opposite sign", by(lambda x: -halves(x))),
        ("interleaved", by(neighbours)),
        ("interleaved", by_pairs),
    ],
)
def test_a_rotation_is_fused(form, forward, device, launches):
    model = variant(Rotation, forward).to(device, torch.bfloat16)
    report = dsl_kernels.fuse(model)
    assert [layer.detail for layer in report.fused] == [form], report
    for x in (
        tokens(device, torch.bfloat16, (2, 9, 3, WIDTH)),
        tokens(device, torch.bfloat16, (2, 3, 20, WIDTH)).transpose(1, 2),
    ):
        assert_like_original(model, x, 0.01)
    assert launches() == {"rotary": 2}


@pytest.mark.parametrize(
    "forward",
    [
        by(lambda x: -2 * halves(x)),
        by(lambda x: halves(x).flip(-1)),
        by(lambda x: halves(x).detach()),
        rotates_the_end,
    ],
)
def test_another_rotation_is_left_alone(forward):
    report = dsl_kernels.fuse(variant(Rotation, forward))
    assert not report.fused and report.near_misses[0].formula == "rotary embedding", report


def test_a_call_that_takes_another_branch_runs_the_original(device, launches):
    model = variant(Norm, lambda self, x: rms(x) if x.dim() == 3 else 2 * rms(x)).to(device)
    dsl_kernels.fuse(model)
    for shape in (5, WIDTH), (2, 9, WIDTH), (5, WIDTH):
        assert_like_original(model, tokens(device, shape=shape))
    reasons = dsl_kernels.cutedsl.stats()["reasons"]["general_rms_norm"]
    assert [count for why, count in reasons.items() if "its values are not" in why] == [2]
    assert launches() == {"norm": 1}


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda self, x: rms(x, 1e-24), 1),
        (lambda self, x: rms(x, torch.finfo(x.dtype).tiny), 1),
        (lambda self, x: x / (x.norm(dim=-1, keepdim=True) / 8 + 1e-15), 0),
    ],
)
def test_the_smallest_eps_keeps_a_row_of_zeros_finite(forward, count, device, launches):
    model, x = variant(Norm, forward).to(device), torch.zeros(2, WIDTH, device=device)
    dsl_kernels.fuse(model)
    assert torch.equal(model(x), x) and launches().get("norm", 0) == count


def test_a_global_setting_is_followed(device, launches, monkeypatch):
    model = variant(Norm, lambda self, x: rms(x, SETTINGS.eps)).to(device)
    dsl_kernels.fuse(model)
    for eps in 1e-6, 0.5:
        monkeypatch.setattr(SETTINGS, "eps", eps)
        assert_like_original(model, tokens(device))
    assert launches() == {"norm": 2}


def test_a_layers_own_checkpoint_is_kept(device, launches):
    model = variant(Mlp, lambda self, x: checkpoint(Mlp.forward, self, x, use_reentrant=False))
    dsl_kernels.fuse(model.to(device))
    calls = []
    model.gate.register_forward_hook(lambda *_: calls.append(1))
    model(tokens(device)).sum().backward()
    assert len(calls) == 2


class Doubled(nn.SiLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_childs_own_call_is_run(device, launches):
    model = Mlp().to(device)
    model.act = Doubled()
    dsl_kernels.fuse(model)
    assert_like_original(model, tokens(device), 0)


def observed(self, x):
    if self.observer is not None:
        self.observer(x)
    return rms(x)


def test_a_child_whose_result_is_unused_is_run(device, launches):
    model = variant(Norm, observed).to(device)
    model.observer = None
    assert dsl_kernels.fuse(model).fused
    model.observer = nn.BatchNorm1d(9).to(device)
    model(tokens(device))
    assert model.observer.num_batches_tracked == 1


class WithMethods(Rotation):
    rotate_first = staticmethod(turn)

    def rotate_again(self, x, cos, sin):
        return x * cos + neighbours(x) * sin

    def forward(self, x):
        x = self.rotate_first(x, *self.tables(x, WIDTH // 2))
        return self.rotate_again(x, *self.tables(x)).cumsum(-1)


def test_a_rotation_may_be_a_method(device, launches):
    model = WithMethods().to(device, torch.bfloat16)
    report = dsl_kernels.fuse(model)
    assert [layer.code for layer in report.fused] == ["WithMethods.rotate_again", "turn"]
    assert_like_original(model, tokens(device, torch.bfloat16, (2, 9, 3, WIDTH)), 0.05)
    assert launches() == {"rotary": 2}


@pytest.mark.parametrize(
    ("forward", "layout"),
    [
        (Norm.forward, lambda x: x.transpose(0, 1)),
        (lambda self, x: rms(x.contiguous()), lambda x: x.transpose(0, 1)),
        (Norm.forward, lambda x: x[:, ::2]),
        (Norm.forward, lambda x: x[:0]),
        (Norm.forward, lambda x: x[..., :1]),
    ],
)
def test_a_result_has_the_originals_strides(forward, layout, device, launches):
    model, x = variant(Norm, forward).to(device), layout(tokens(device))
    expected = model(x)
    assert dsl_kernels.fuse(model).fused
    torch.testing.assert_close(model(x), expected, check_stride=True)


class Rotator(nn.Module):
    rotated = 96

    def forward(self, x, cos, sin):
        return torch.cat([turn(x[..., : self.rotated], cos, sin), x[..., self.rotated :]], -1)


class TakesItsWidth(nn.Module):
    width = 48

    def forward(self, x):
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / self.width + 1e-6)


def test_a_width_may_be_known_only_from_an_attribute():
    report = dsl_kernels.fuse(nn.ModuleList([Rotator(), TakesItsWidth()]))
    assert [layer.formula for layer in report.fused] == ["rotary embedding", "RMS norm"]


def test_a_lazy_module_is_left_alone():
    model = Norm()
    model.weight = nn.UninitializedParameter()
    assert not dsl_kernels.fuse(model).fused and "forward" not in vars(model)


POOLS = [
    lambda self, x: F.normalize(x.mean(1), dim=-1),
    lambda self, x: x.sum(1) / x.pow(2).sum((1, 2)).sqrt()[:, None],
    lambda self, x: F.normalize(x.mean(1).cumsum(1)),
    lambda self, x: F.avg_pool1d(x.pow(3), 2).pow(1 / 3).mean(-1),
    lambda self, x: x["tokens"].sum(1) / x["mask"].sum(1).sqrt(),
]


@pytest.mark.parametrize("forward", POOLS)
def test_a_layer_that_pools_is_not_like_a_norm(forward):
    report = dsl_kernels.fuse(variant(Norm, forward))
    assert report.passed_over and not (report.fused or report.near_misses)


def test_a_trace_lets_no_warning_out(device, launches):
    def forward(self, x):
        return rms(x.T.T)  # PyTorch warns that `T` of three dimensions is deprecated.

    model, filters = variant(Norm, forward).to(device), [*warnings.filters]
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert dsl_kernels.fuse(model).fused
            model(tokens(device))
            assert not caught and launches() == {"norm": 1}
            forward(model, tokens(device))
    finally:
        torch.set_warn_always(False)
    assert "deprecated" in str(caught[0].message) and warnings.filters == filters
