"""A fused layer follows the state that its code reads, and skips none of its side effects."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import Mlp, Norm, assert_like_original, rms, tokens, variant
from torch import nn

import dsl_kernels


class Defaults:
    eps, calls = 1e-6, 0

    def epsilon(self):
        return self.eps

    def count(self):
        self.calls += 1


CONFIG, NESTED = Defaults(), SimpleNamespace(model=SimpleNamespace(eps=1e-6))
BETA, SEEN = 1.0, []
HERE = sys.modules[__name__]


@pytest.mark.parametrize(
    ("forward", "change"),
    [
        (lambda self, x: rms(x, CONFIG.eps), (CONFIG, "eps", 0.5)),
        (lambda self, x: rms(x, CONFIG.eps), (HERE, "CONFIG", SimpleNamespace(eps=0.5))),
        (lambda self, x: rms(x, CONFIG.epsilon()), (CONFIG, "eps", 0.5)),
        (lambda self, x: rms(x, NESTED.model.eps), (NESTED.model, "eps", 0.5)),
        (lambda self, x: rms(x, self.config.eps), (Defaults, "eps", 0.5)),
    ],
)
def test_a_setting_is_followed_wherever_it_is_kept(forward, change, device, launches, monkeypatch):
    model, x = variant(Norm, forward).to(device), tokens(device)
    model.config = Defaults
    dsl_kernels.fuse(model)
    torch.testing.assert_close(model(x), rms(x))
    monkeypatch.setattr(*change)
    torch.testing.assert_close(model(x), rms(x, 0.5))
    assert launches() == {"norm": 2}


def swish(x):
    return x * torch.sigmoid(BETA * x)


class Swish(nn.Module):
    def forward(self, x):
        return swish(x)


class ScaledSwish:
    scale = 1.0

    def __call__(self, x):
        return self.scale * swish(x)


ACTIVATION, SCALED = nn.SiLU(), ScaledSwish()


@pytest.mark.parametrize(
    ("activation", "change"),
    [
        (swish, (HERE, "BETA", 2.0)),
        (Swish(), (HERE, "BETA", 2.0)),
        (lambda x: ACTIVATION(x), (HERE, "ACTIVATION", nn.ReLU())),
        (lambda x: SCALED(x), (SCALED, "scale", 2.0)),
    ],
)
def test_an_activations_setting_is_followed(activation, change, device, launches, monkeypatch):
    model, x = Mlp().to(device), tokens(device)
    del model.act
    model.act = activation
    dsl_kernels.fuse(model)
    assert_like_original(model, x)
    assert launches() == {"gated": 1}
    monkeypatch.setattr(*change)
    assert_like_original(model, x)


def counts(self, x):
    CONFIG.calls += 1
    return rms(x)


@pytest.mark.parametrize("forward", [counts, lambda self, x: CONFIG.count() or rms(x)])
def test_a_global_counter_counts_only_real_calls(forward, device, launches, monkeypatch):
    monkeypatch.setattr(CONFIG, "calls", 0)
    model = variant(Norm, forward).to(device)
    assert "sets the attribute calls" in dsl_kernels.fuse(model).near_misses[0].detail
    model(tokens(device))
    assert CONFIG.calls == 1


class Logged(nn.Module):
    def forward(self, x):
        SEEN.append(1)
        return F.silu(x)


def test_an_activations_side_effect_happens_once_a_call(device, launches):
    model = Mlp().to(device)
    model.act = Logged()
    SEEN.clear()
    dsl_kernels.fuse(model)
    for _ in range(5):
        model(tokens(device))
    assert len(SEEN) == 5
