"""Ours is not the only override of an op. These run in new processes, as hooks never come out."""

import importlib.util

import jobs
import pytest

NATIVE = """
    import random
    from torch._native import registry

    theirs = torch.backends.python_native.cutedsl
    registry.register_op_override(
        "cutedsl", "aten", "hardshrink", "CPU", lambda *_: True, lambda x, *_: x * 0 + 7
    )
    direct = dsl_kernels.direct(hostop.OP)

    def server(function=torch.hardshrink, dtype=torch.float32):
        before = cutedsl.stats()["calls"].get("shrink", {}).get("jit", 0)
        value = function(torch.full((8,), 2, dtype=dtype))[0].item()
        ours = cutedsl.stats()["calls"].get("shrink", {}).get("jit", 0) > before
        return {(2, True): "ours", (2, False): "stock", (7, False): "theirs"}[value, ours]

    theirs.enable()
    assert server() == "theirs"
    with cutedsl.disabled():
        assert server() == "stock"

    choices, blocks, checked = random.Random(0), [], set()
    for _ in range(200):
        action = choices.choice(["enabled", "disabled", "close", "close", "flip", "flip"])
        if action == "flip":
            theirs.enabled = not theirs.enabled
        elif action != "close":
            blocks.append((action, getattr(cutedsl, action)()))
            blocks[-1][1].__enter__()
        elif blocks:
            blocks.pop(choices.randrange(len(blocks)))[1].__exit__(None, None, None)

        state = blocks[-1][0] if blocks else "default"
        if state == "disabled" or not theirs.enabled:
            expected = ["stock", "stock", "stock"]
        else:
            expected = ["ours" if state == "enabled" else "theirs", "ours", "theirs"]
        assert [server(), server(direct), server(dtype=torch.float16)] == expected
        explained = cutedsl.explain(torch.hardshrink, torch.ones(8)).route
        assert (explained == "stock") == (expected[0] == "stock")
        checked.add((state, theirs.enabled))
    report(states=len(checked))
"""


@pytest.mark.skipif(
    not importlib.util.find_spec("torch._native"), reason="this torch has no native overrides"
)
def test_ours_and_torchs_own_switches_in_any_order(entries):
    result = jobs.run(NATIVE, TORCH_NATIVE_SKIP_VERSION_CHECK=1)
    assert result.report["states"] == 6
    assert "dsl" not in result.stderr


def test_another_librarys_override_serves_what_we_decline_until_it_is_removed(entries):
    code = """
        half = torch.full((8,), 2.0).half()
        library = torch.library.Library("aten", "IMPL")
        library.impl("hardshrink", lambda x, *_: x * 0 + 7, "CPU")
        with cutedsl.enabled():
            shrink()
            before = torch.hardshrink(half)[0].item()
            library._destroy()
            after = torch.hardshrink(half)[0].item()
            shrink()
        with cutedsl.disabled():
            shrink()
        report(values=[before, after])
    """
    report = jobs.run(code).report
    assert report["values"] == [7, 2]
    assert report["calls"]["shrink"] == {"aot": 0, "jit": 2, "stock": 2}
