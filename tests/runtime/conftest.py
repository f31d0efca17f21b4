import dataclasses
import logging

import hostop
import pytest
import torch

from dsl_kernels import cutedsl, registered_ops
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.fixture
def shrink():
    """Call `torch.hardshrink` on `n` elements, check the result, and return the route it took."""

    def call(n=8, dtype=torch.float32, function=torch.hardshrink):
        before = cutedsl.stats()["calls"].get("shrink", {})
        x = torch.linspace(-2, 2, n).to(dtype)
        assert torch.equal(function(x), x * (x.abs() > 0.5))
        after = cutedsl.stats()["calls"].get("shrink", {})
        routes = [route for route in after for _ in range(after[route] - before.get(route, 0))]
        return ",".join(routes) or None

    return call


@pytest.fixture
def warned(caplog):
    """A function that returns our warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "dsl_kernels" and record.levelno >= logging.WARNING
    ]


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """A function that returns the worker's pid for each compile started so far, in any process."""
    log = tmp_path / "compiles.log"
    log.touch()
    monkeypatch.setenv("HOSTOP_LOG", str(log))
    return lambda: [int(line.split()[0]) for line in log.read_text().splitlines()]


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """Compiles start, then wait until this path is touched."""
    monkeypatch.setenv("HOSTOP_GATE", str(tmp_path / "gate"))
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def change_op(monkeypatch):
    """Replace fields of the host op for one test."""
    router = switches.router_of(hostop.OP)
    return lambda **fields: monkeypatch.setattr(
        router, "op", dataclasses.replace(hostop.OP, **fields)
    )


@pytest.fixture
def scratch_registry():
    """Forget the ops that a test registers. They must override nothing."""
    registered_ops()
    before = set(registry.ops)
    yield
    for name in set(registry.ops) - before:
        del registry.ops[name]
        switches._routers.pop(name, None)


@pytest.fixture(scope="session")
def entries():
    """The host op's float32 kernels by width, from the cache that the whole run shares."""
    specs = [hostop.decide(hostop.ShrinkCall(n), "host") for n in (8, 16)]
    return {dict(done.spec.rung)["width"]: done.entry for done in prewarm(specs, jobs=1)}
