import dataclasses

import hostop
import jobs
import pytest
import torch

import dsl_kernels
from dsl_kernels import Decline, cutedsl


@dataclasses.dataclass
class Mutable:
    dtype: str


@dataclasses.dataclass(frozen=True)
class Untyped:
    n: int


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "my op"}, "identifier"),
        ({"call": dict}, "frozen dataclass"),
        ({"call": Mutable}, "frozen dataclass"),
        ({"call": Untyped}, "dtype field"),
        ({"builder": print}, "module:function"),
        ({"builder": "__main__:build"}, "module of its own"),
        ({"overrides": "aten::relu"}, "must be a tuple"),
        ({"overrides": ("relu",)}, "aten::relu"),
        ({"device": "mps"}, "'cuda' or 'cpu'"),
        ({}, "already registered"),
        ({"name": "twin"}, "shrink already overrides aten::hardshrink"),
    ],
)
def test_a_mistake_is_named_and_registers_nothing(fields, message):
    before = dsl_kernels.registered_ops()
    with pytest.raises((TypeError, ValueError), match=message):
        dsl_kernels.register(dataclasses.replace(hostop.OP, **fields))
    assert dsl_kernels.registered_ops() == before


def test_an_overload_that_this_torch_lacks_costs_one_warning(scratch_registry, shrink, warned):
    dsl_kernels.register(dataclasses.replace(hostop.OP, name="new", overrides=("aten::no_such",)))
    for _ in range(2):
        with cutedsl.enabled():
            assert shrink() == "jit"
    (warning,) = warned()
    assert "aten::no_such" in warning


def test_a_direct_only_op_counts_its_declined_calls_and_explains_itself(scratch_registry):
    op = dataclasses.replace(
        hostop.OP, name="own", overrides=(), stock=torch.sin, describe=lambda x: Decline("no")
    )
    function, x = dsl_kernels.direct(op), torch.ones(2)
    with cutedsl.enabled():
        assert torch.equal(function(x), x.sin())
    assert cutedsl.stats()["reasons"] == {"own": {"no": 1}}
    assert cutedsl.explain(function, x).reason == "no"
    assert "only by its direct function" in cutedsl.explain(torch.sin, x).reason


def test_entry_points_and_ops_registered_inside_a_block_are_served(tmp_path, entries):
    (metadata := tmp_path / "plugins-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugins\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[dsl_kernels.ops]\nbroken = absent_plugin:OP\nshrink = hostop\n"
    )
    code = """
        import dataclasses, json, sys, torch, dsl_kernels
        sys.path.append(sys.argv[1])
        with dsl_kernels.cutedsl.enabled():
            torch.hardshrink(torch.ones(8))
            late = dataclasses.replace(
                dsl_kernels.registered_ops()["shrink"],
                name="late",
                overrides=("aten::softshrink",),
                describe=lambda *_: dsl_kernels.Decline("seen"),
            )
            dsl_kernels.register(late)
            torch.nn.functional.softshrink(torch.ones(8))
        print(json.dumps(dsl_kernels.cutedsl.stats()))
    """
    result = jobs.finish(jobs.start("-c", jobs.script(code, preamble=""), tmp_path))
    assert result.report["calls"]["shrink"]["jit"] == 1
    assert result.report["reasons"] == {"late": {"seen": 1}}
    (warning,) = result.stderr.splitlines()
    assert "absent_plugin" in warning
