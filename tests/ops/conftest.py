import pytest

from dsl_kernels.ops import host
from dsl_kernels.policy.gpu import Gpu


@pytest.fixture(params=["this card", "a small card"])
def each_card(request, monkeypatch):
    """Plans for a small card give a few rows the teams that this one gives to many."""
    if request.param == "a small card":
        monkeypatch.setattr(host, "gpu", lambda device: Gpu(8, 99 << 10))
