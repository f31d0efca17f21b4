"""A weight may be computed, or carry more than its values, and a fused layer sees it as it is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import Mlp, Norm, assert_like_original, rms, swiglu, tokens, variant
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import dsl_kernels


def like_t5(self, x):
    return self.down(swiglu(self, x).to(self.down.weight.dtype))


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_a_parametrization_runs_as_often_as_it_did(is_fused_first, device, launches):
    model, x = variant(Mlp, like_t5).to(device), tokens(device)
    if is_fused_first:
        dsl_kernels.fuse(model)
        model(x)
    parametrizations.spectral_norm(model.down)  # Each read of the weight updates two buffers.
    original = copy.deepcopy(model)
    if not is_fused_first:
        assert "down.weight is parametrized" in dsl_kernels.fuse(model).near_misses[0].detail
    assert torch.equal(model(x), original(x))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_parametrized_norm_draws_the_same_numbers(device, launches):
    model, x = Norm().to(device), tokens(device)
    weight = model.weight
    dsl_kernels.fuse(model)
    parametrize.register_parametrization(model, "weight", nn.Dropout())
    torch.manual_seed(1)
    expected = rms(x) * F.dropout(weight)
    torch.manual_seed(1)
    torch.testing.assert_close(model(x), expected)


class WithGain(Norm):
    @property
    def gain(self):
        return self.weight.exp()

    @property
    def shifted(self):
        return 1 + self.weight


@pytest.mark.parametrize(("name", "count"), [("gain", 0), ("shifted", 2)])
def test_a_computed_weight_survives_a_checkpoint(name, count, device, launches):
    model = variant(WithGain, lambda self, x: rms(x) * getattr(self, name)).to(device)
    x = tokens(device)

    def loss(x):
        # A recomputation stops at its last saved tensor, and a call that it cuts is not counted.
        return model(x).sin().sum()

    expected = torch.autograd.grad(loss(x), model.weight)
    dsl_kernels.fuse(model)
    found = torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), model.weight)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert launches().get("norm", 0) == count


def test_a_weights_own_attribute_is_seen(device, launches):
    def forward(self, x):
        return rms(x) * self.weight * getattr(self.weight, "scale", 1)

    model, x = variant(Norm, forward).to(device), tokens(device)
    dsl_kernels.fuse(model)
    torch.testing.assert_close(model(x), rms(x) * model.weight)
    model.weight.scale = 2
    torch.testing.assert_close(model(x), 2 * rms(x) * model.weight)
    assert launches() == {"norm": 1}


def test_a_weights_class_is_seen(device, launches):
    def forward(self, x):
        return rms(x) * (1 + self.weight if isinstance(self.weight, nn.Parameter) else self.weight)

    model, x = variant(Norm, forward).to(device), tokens(device)
    dsl_kernels.fuse(model)
    assert_like_original(model, x)
    weight = model.weight.detach()
    del model.weight
    model.register_buffer("weight", weight)
    assert_like_original(model, x)
    assert launches() == {"norm": 2}
