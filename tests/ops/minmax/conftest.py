import pytest

from dsl_kernels.policy import minmax


@pytest.fixture
def any_size(monkeypatch):
    """Lets the hook take small tensors, which it leaves to stock only for the sake of speed."""
    monkeypatch.setattr(minmax, "LEAST_GRADIENT_BYTES", 0)
