"""A direct function that a user puts in its stock function's place."""

import jobs
import pytest

SCRIPT = """
    import json, sys, torch, dsl_kernels
    import torch.nn.functional as F

    def run():
        x = torch.linspace(-1, 1, 64).sin().view(1, 2, 4, 8)
        return [
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
            torch.topk(x, 2).values,
            torch.topk(x, 2, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long))).values,
            x.topk(3, dim=2).indices,
            torch.topk(x.clone().requires_grad_(), 2).values,
            torch.empty_like(x).copy_(x),
        ]

    def direct(name):
        def imported_at_first_call(*args, **kwargs):
            return getattr(dsl_kernels, name)(*args, **kwargs)

        return getattr(dsl_kernels, name) if sys.argv[1] == "after" else imported_at_first_call

    expected = run()
    F.scaled_dot_product_attention = direct("attention")
    torch.topk = torch.Tensor.topk = direct("topk")
    torch.Tensor.copy_ = direct("copy_into")
    assert ("dsl_kernels.runtime.compat" in sys.modules) == (sys.argv[1] == "after")
    assert all(map(torch.equal, run(), expected))
    print(json.dumps(dsl_kernels.cutedsl.stats()))
    with dsl_kernels.cutedsl.disabled():
        assert all(map(torch.equal, run(), expected))
    assert all(map(torch.equal, torch.compile(run, backend="aot_eager")(), expected))
"""


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_declined_call_reaches_stock_whether_patched_before_or_after_import(order):
    report = jobs.finish(jobs.start("-c", jobs.script(SCRIPT, preamble=""), order)).report
    counts = {op: routes["stock"] for op, routes in report["calls"].items()}
    assert counts == {"attention": 1, "topk": 3, "copy_into": 1}
