"""From the two sides' outcomes to the report."""

import math

import pytest

from dsl_kernels.cli.compare import advice, agreement, findings, text
from dsl_kernels.cli.compare.gpu_time import GpuTime, Left
from dsl_kernels.cli.compare.messages import Outcome, Sample, Source, Step
from dsl_kernels.runtime.reporting import stats

ADAM, GENERATE, MODULE = (
    Source("optimizer", "AdamW"),
    Source("generate", "M"),
    Source("module", "M"),
)
COLD = [Step(9.0, compiled=True), Step(5.0), Step(5.0)]


def outcome(steps=(1.0,), source=ADAM, **fields):
    steps = [each if isinstance(each, Step) else Step(each) for each in steps]
    defaults = {"gpu": None, "start": [], "losses": [], "outputs": [], "stats": stats.snapshot()}
    return Outcome(source=source, steps=steps, **defaults | fields)


def floats(*values):
    return [Sample(True, [each]) for each in values]


def test_the_whole_report_of_a_gpu_job(capsys):
    stats.tally("attention", "jit").count += 40
    left = [
        Left("aten::mm", "nvjet_tst_128x256", 0.5, "the rows are aligned"),
        Left(
            "the optimizer", "multi_tensor_apply_kernel", 0.08, "we have no kernels for optimizers"
        ),
    ]
    shared = {"gpu": "NVIDIA H200", "was_stopped": True, "has_slow_optimizer": True}
    stock = outcome(
        [*COLD, 0.060, 0.062, 0.061, 0.064, 0.060, 0.060, 0.060],
        losses=floats(4.0, 3.0),
        peak_bytes=3 << 30,
        **shared,
    )
    ours = outcome(
        [*COLD, 0.040, 0.041, Step(7.0, compiled=True), 0.044, 0.5, 0.5, 0.5],
        losses=floats(4.0, 3.005),
        peak_bytes=2 << 30,
        may_fuse=True,
        gpu_time=GpuTime(0.0205, 0.25, 0.08, left),
        **shared,
    )
    found = findings.compare(stock, ours)
    tries = advice.advise(found, ours)
    assert list(tries) == ["fuse", "fused optimizer", "host"]
    text.show(found, ours, ["Try this."])
    assert capsys.readouterr().out.splitlines() == [
        "With us, a step is 1.51 times as fast as stock's on the NVIDIA H200.",
        "",
        "                 Stock               With us",
        "Step             62.0 ms             41.0 ms",
        "Middle half      61.0 ms to 63.0 ms  40.5 ms to 42.5 ms",
        "Peak GPU memory  3.0 GiB             2.0 GiB",
        "",
        "A step lasts from one step of AdamW to the next.",
        "Each time is the median of the same 3 steps.",
        "Compiles ruled out 1 more step.",
        "The losses agree to within 0.1%.",
        "",
        "Our kernels served:",
        "  attention: 40 calls",
        "The job compiled nothing.",
        "",
        "The GPU is busy for 50% of a step, so the job waits for the host.",
        "Our kernels take 25% of the GPU's time.",
        "The longest that are left:",
        "   50%  aten::mm (nvjet_tst_128x256): the rows are aligned.",
        "    8%  the optimizer (multi_tensor_apply_kernel): we have no kernels for optimizers.",
        "",
        "What to try next:",
        "  Try this.",
    ]


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([0.5, 1.0, 1.5, 2.0], "faster"),
        ([1.2, 2.4, 3.6, 4.8], "slower"),
        ([0.99, 1.98, 2.97, 3.96], "no clear difference"),
        ([1.5, 1.5, 2.0, 6.0], "no clear difference"),
    ],
)
def test_steps_of_many_sizes_are_compared_in_pairs(ours, verdict):
    found = findings.compare(outcome([*COLD, 1.0, 2.0, 3.0, 4.0]), outcome([*COLD, *ours]))
    assert (found.verdict, found.steps.timed) == (verdict, 4)


def test_texts_of_other_lengths_are_compared_by_the_token():
    stock, ours = (outcome([Step(*step)], GENERATE) for step in [(2.0, 20), (2.0, 80)])
    found = findings.compare(stock, ours)
    assert (found.speed_up, found.steps.include_warm_up) == (4, True)


def test_a_time_that_holds_a_compile_gives_no_speed_up():
    stats.compile_seconds.append(8.0)
    ours = outcome([Step(9.0, compiled=True)], GENERATE)
    found = findings.compare(outcome([1.0], GENERATE), ours)
    assert (found.verdict, found.speed_up) == ("unknown", None)
    assert "again" in advice.advise(found, ours)


@pytest.mark.parametrize(("steps", "profiled"), [(2, 0), (3, 1), (6, 2), (26, 3)])
def test_profiling_leaves_a_warm_step_to_time(steps, profiled):
    stock = outcome([1.0] * steps, gpu="a GPU")
    assert findings.course_of(stock).profiled == profiled
    assert not findings.compare(stock, stock).steps.include_warm_up


@pytest.mark.parametrize(
    ("why", "share", "is_advised"),
    [
        ("topk has not been run on this card; `dsl-kernels tune` checks it", 0.01, True),
        ("stock can be as fast where k is over 8, by the profile for a card", 0.2, True),
        ("stock can be as fast where k is over 8, by the profile for a card", 0.01, False),
    ],
)
def test_tune_is_advised_where_a_profile_holds_us_back(why, share, is_advised):
    stats.tally("topk", "stock", why).count += 1
    time = GpuTime(1.0, 0.0, 0.0, [Left("aten::topk", "kernel", share, why)])
    ours = outcome([1.0] * 9, gpu="a GPU", gpu_time=time, has_slow_optimizer=True)
    assert list(advice.advise(findings.compare(ours, ours), ours)) == ["tune"] * is_advised


@pytest.mark.parametrize(
    ("stock", "ours", "verdict", "difference"),
    [
        ([3.0, math.nan, -math.inf], [3.0, math.nan, -math.inf], "identical", 0),
        ([4.0, 0.0], [4.0, 0.04], "close", 0.01),
        ([4.0, 3.0], [4.0, 2.0], "different", 0.2),
        ([4.0, 3.0], [4.0, math.nan], "different", None),
        ([0.0], [1.0], "different", 1),
    ],
)
def test_losses(stock, ours, verdict, difference):
    found = agreement.judge(outcome(losses=floats(*stock)), outcome(losses=floats(*ours)))
    assert (found.of, found.verdict, found.difference) == ("losses", verdict, difference)


@pytest.mark.parametrize(
    ("loss", "said"),
    [(1.0000001, "within 0.00001%."), (2.1, "differ by 110%."), (31.0, "differ by 3,000%.")],
)
def test_a_difference_is_written_in_plain_figures(loss, said, capsys):
    stock, ours = (outcome(losses=floats(each)) for each in (1.0, loss))
    text.show(findings.compare(stock, ours), ours, [])
    assert said in capsys.readouterr().out


def test_tokens_count_a_longer_text_s_rest_as_different():
    texts = [1, 2, 3], [1, 2, 3, 4]
    found = agreement.judge(*(outcome(source=GENERATE, outputs=[Sample(False, x)]) for x in texts))
    assert (found.of, found.verdict, found.difference) == ("tokens", "different", 0.25)


def test_indices_of_equal_values_may_be_in_another_order():
    results = ([Sample(True, [7.0, 7.0]), Sample(False, order)] for order in ([0, 1], [1, 0]))
    assert agreement.judge(*(outcome(source=MODULE, outputs=x) for x in results)).difference == 0


def test_other_inputs_are_not_blamed_on_us():
    sides = (outcome(start=[Sample(False, [n])], losses=floats(float(n))) for n in (1, 2))
    assert agreement.judge(*sides).verdict == "other inputs"
