"""`explain` knows each way to spell these calls."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from dsl_kernels import cutedsl
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.dispatch import devices


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "kernel"),
    [
        (torch.sort, (0, True), {}, "sort[float32,family=network"),
        (torch.argsort, (), {"stable": True}, "sort[float32,family=block"),
        (torch.kthvalue, (3,), {"keepdim": True}, "kthvalue[float32"),
        (torch.median, (), {}, "median[float32"),
        (torch.Tensor.nanmedian, (0,), {}, "nanmedian[float32"),
        (torch.cumsum, (), {"dim": 1}, "cumsum[float32,out=float32"),
    ],
)
@pytest.mark.no_profile
def test_a_call_on_a_fake_gpu(function, args, kwargs, kernel, monkeypatch):
    monkeypatch.setattr(devices, "card", lambda device: Card("sm_90a"))
    with FakeTensorMode():
        x = torch.empty(8, 1000, device="cuda")
    assert str(cutedsl.explain(function, x, *args, **kwargs).kernel).startswith(kernel)
