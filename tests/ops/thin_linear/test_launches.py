"""Which kernel serves a thin product, and what it is given. None of this needs a GPU."""

import itertools
from dataclasses import replace

import jobs
import pytest
import torch

from dsl_kernels import Buffer, Decline
from dsl_kernels.ops.thin_linear.binding import OP, Arguments
from dsl_kernels.policy import cards
from dsl_kernels.policy.arch import TARGETS
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.thin_linear import DTYPES, ThinCall
from dsl_kernels.policy.thin_linear.arguments import read_rung
from dsl_kernels.runtime.resolving.prewarm import prewarm

H100 = Card("sm_90a")
CALL = ThinCall(rows=1, k=2048, widths=(2048,))


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def arguments(**given):
    plain = Arguments(half(2, 1, 64), half(40, 64), *[None] * 7, 0.0, "none", None, True)
    return plain._replace(**given)


def record(**given):
    """The kernel's problem, and the results."""
    call = OP.describe(*arguments(**given))
    made = OP.launch_record(OP.decide(call, H100), call, None, *arguments(**given))
    return made.arguments[0], made.results


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": "float32"}, "bfloat16 and float16"),
        ({"rows": 65}, "at most 64 rows"),
        ({"rows": 33}, "nothing to fuse"),
        ({"rows": 0}, "empty"),
        ({"widths": (8, 0)}, "empty"),
        ({"k": 2044}, "multiple of 8"),
        ({"widths": (2**28 + 1,)}, "may exceed"),
        ({"activation": "relu"}, "not 'relu'"),
        ({"widths": ()}, "one to three weights"),
        ({"widths": (8, 8, 8), "activation": "silu"}, "at most two"),
        ({"widths": (8, 16), "activation": "silu"}, "one shape"),
        ({"widths": (8, 8), "residual": True}, "single result"),
    ],
)
def test_the_policy_says_why_it_declines(changes, reason):
    assert reason in OP.decide(replace(CALL, **changes), H100).reason


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"w2": half(8, 64)}, "w2 needs w1"),
        ({"b1": half(40)}, "a bias needs its weight"),
        ({"norm_weight": half(64)}, "needs eps"),
        ({"w0": half(40, 56)}, "each weight [n, k]"),
        ({"b0": half(1)}, "a bias must be [n]"),
        ({"residual": half(40)}, "the residual like the result"),
        ({"norm_weight": torch.ones(64), "eps": 1e-6}, "one dtype"),
        ({"w0": half(64, 40).T}, "contiguous"),
        ({"w0": half(2561)[1:].view(40, 64)}, "multiples of 16 bytes"),
    ],
)
def test_tensors_that_the_kernel_cannot_read_are_declined(given, reason):
    answer = OP.describe(*arguments(**given))
    assert isinstance(answer, Decline) and reason in answer.reason


@pytest.mark.parametrize("arch", TARGETS)
def test_the_grid_has_every_kernel_that_a_call_may_need(arch):
    sizes = (1, 8, 9, 16, 17, 32, 33, 64), (8, 896, 28672), (1, 896, 4096, 8192, 50257)
    for card in cards.known(arch):
        grid = set(OP.grid(card))
        for rows, k, n, dtype, norm in itertools.product(*sizes, DTYPES, (False, True)):
            call = ThinCall(rows, k, (n,), dtype, norm=norm, residual=True)
            assert OP.decide(call, card) in grid


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_fits_its_card(arch):
    for spec in OP.grid(card := Card(arch)):
        tiling, norm = read_rung(spec)
        assert tiling.stages * tiling.stage_bytes(tiling.rows, norm) <= card.gpu.shared_bytes
        assert tiling.splits == 1 or not arch.startswith("sm_8")


@pytest.mark.parametrize("rows", [1, 16, 32, 64])
@pytest.mark.parametrize(("hidden", "inner"), [(896, 4864), (2048, 6144), (8192, 28672)])
def test_a_model_needs_few_kernels(rows, hidden, inner):
    calls = [
        ThinCall(rows, hidden, (hidden, hidden // 4, hidden // 4), norm=True, bias=True),
        ThinCall(rows, hidden, (hidden,), residual=True),
        ThinCall(rows, hidden, (inner, inner), activation="silu", norm=True),
        ThinCall(rows, inner, (hidden,), residual=True),
        ThinCall(rows, hidden, (151936,), norm=True),
    ]
    assert len({OP.decide(call, H100) for call in calls}) <= (4 if rows == 1 else 5)


@pytest.mark.parametrize(
    ("rows", "k", "n", "splits"),
    [
        (1, 2048, 2048, 1),  # Half of k would not fill the stages.
        (32, 6144, 2048, 8),  # 256 blocks fit at once.
        (64, 6144, 2048, 4),  # 256 of these do not, in clusters of eight.
        (32, 4096, 28672, 2),  # The second wave would be nearly empty.
        (32, 8192, 57344, 2),  # The third wave would be long.
        (32, 2048, 151936, 1),
    ],
)
def test_splits_fill_the_card(rows, k, n, splits):
    tiling, _ = read_rung(OP.decide(ThinCall(rows, k, (n,), residual=True), H100))
    assert tiling.splits == splits


def test_each_weight_has_a_result_unless_it_gates_another():
    _, results = record(w1=half(8, 64), w2=half(3, 64))
    assert [each.shape for each in results] == [(2, 1, 40), (2, 1, 8), (2, 1, 3)]
    problem, results = record(w1=half(40, 64), activation="gelu")
    assert problem.is_gated and results[1:] == [None, None]


def test_only_x_and_the_residual_are_ever_copied():
    for x in half(2, 1, 128)[..., ::2], half(129)[1:].view(2, 1, 64):
        problem, _ = record(x=x, residual=half(2, 1, 80)[..., :40])
        assert isinstance(problem.x, Buffer) and isinstance(problem.residual, Buffer)
        assert isinstance(problem.first.weight, torch.Tensor)


def test_weights_are_loaded_early_only_if_they_are_constant():
    assert record()[0].are_weights_constant
    assert not record(are_weights_constant=False)[0].are_weights_constant


def test_each_kind_of_kernel_compiles():
    specs = [
        OP.decide(replace(CALL, norm=True), H100),
        OP.decide(replace(CALL, rows=64, dtype="float16", norm=True), H100),
        OP.decide(replace(CALL, rows=32), Card("sm_80")),
        OP.decide(replace(CALL, rows=16, norm=True), Card("sm_100f")),
    ]
    assert [outcome.error for outcome in prewarm(specs)] == [None] * len(specs)


@pytest.mark.no_profile
def test_the_native_hook_launches_as_python_does(hook_bundle):
    code = """
        import native_hook, stub_kernels, torch
        from dsl_kernels.ops.thin_linear.binding import thin_linear

        stub_kernels.install()
        half = lambda *shape: torch.zeros(shape, dtype=torch.bfloat16)
        found, in_python = [], []
        for n in 300, 310, 320, 330, 340, 350, 350, 350:
            x, w, b, scale = half(20, 1, 4096), half(n, 4096), half(n), half(4096)
            calls = [
                (x, w, w[:8], w[8:], b, None, b[8:], scale, 1e-5, 1.0, "none", None, True),
                (x, w, w, None, None, None, None, None, None, 0.0, "silu", half(20, 1, n), False),
            ]
            with native_hook.python_calls() as entered:
                for call in calls:
                    run = lambda: [each for each in thin_linear(*call) if each is not None]
                    found.append(stub_kernels.run(run))
            in_python.append(bool(entered))
        report(found=found, in_python=in_python)
    """
    python, native = (
        jobs.run(code, **environment).report
        for environment in (
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "1"},
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "", "DSL_KERNELS_AOT_PATH": hook_bundle},
        )
    )
    assert all(launches for launches, _ in python["found"])
    assert native["found"] == python["found"]
    assert not any(native["in_python"][-3:])
