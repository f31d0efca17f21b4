"""The account of a GPU's time. The host's events are real, and the GPU's are made up for them."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import Norm, tokens
from torch import nn

from dsl_kernels import installed
from dsl_kernels.cli.compare import gpu_time, profiling, side
from dsl_kernels.cli.compare.gpu_time import DeviceEvent, Hooked
from dsl_kernels.cli.compare.messages import Course, Plan, Source

ELEMENTWISE = (
    "void at::native::(anonymous namespace)::vectorized_elementwise_kernel<4, "
    "at::native::FillFunctor<float>, std::array<char*, 1ul> >(int, at::native::FillFunctor<float>)"
)
LAST_OF_THREE = Course(Source("optimizer", "SGD"), steps=3, profiled=1, stops=True)
HOOKED = {
    "aten::scaled_dot_product_attention": Hooked("it is float32", False, True),
    "aten::mm": Hooked("the rows are aligned", True, False),
    "aten::addmm": Hooked("the rows are aligned", True, False),
    "aten::softmax": Hooked("it converts nothing", True, True),
    "aten::_softmax": Hooked("the rows are short", False, False),
}


def profiled(watch, script, course=LAST_OF_THREE):
    return watch(script, is_stock=False, course=course).profiler


@pytest.fixture
def host(watch):
    """The events of one step, from the end of an optimizer's step to the end of its next."""

    def script():
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(9):
            q = model(torch.ones(1, 2, 4, 8))
            F.scaled_dot_product_attention(q, q, q).softmax(-1).sin().sum().backward()
            optimizer.step()

    return profiled(watch, script).host


def test_each_kernel_that_is_left_has_its_op_and_a_reason(host):
    def cause(op, kernel="kernel"):
        launcher = max((each for each in host if each.name == op), key=lambda each: each.start)
        device = [DeviceEvent(kernel, 0, 10, 0, launcher.id)]
        [left] = gpu_time.analyse(host, device, HOOKED, 1).left
        return left.op, left.why

    flash = "aten::_scaled_dot_product_flash_attention_for_cpu"
    expected = {
        flash: "it is float32",
        f"{flash}_backward": "it is float32",
        "aten::mm": "the rows are aligned",
        "aten::_softmax": "the rows are short",
        "aten::sin": "we have no kernel for it",
        "aten::cos": "we have no kernel for it",
        "aten::sum": "we have no kernel for it",  # The last is the bias's gradient.
    }
    assert dict(map(cause, expected)) == expected
    assert cause("aten::add_") == ("the optimizer", "we have no kernels for optimizers")
    assert cause("aten::sin", "triton_poi_fused_0") == ("compiled code", "Inductor generated it")
    assert cause("aten::sin", "Memcpy HtoD (Pageable -> Device)")[0] == "transfers"


def test_shares_count_every_kernel_and_busy_time_counts_no_overlap(host):
    [mm, *_] = (each.id for each in host if each.name == "aten::mm")
    device = [
        DeviceEvent("dsl_kernels_Attention_forward", 0, 400, 0, 0),
        DeviceEvent("nvjet_small", 300, 400, 0, mm),
        DeviceEvent("nvjet_large", 350, 650, 0, mm),
        DeviceEvent(ELEMENTWISE, 900, 1050, 0, 0),
        DeviceEvent(ELEMENTWISE, 0, 50, 1, 0),
    ]
    time = gpu_time.analyse(host, device, HOOKED, steps=2)
    assert (time.busy_seconds, time.our_share, time.optimizer_share) == (400e-9, 0.4, 0)
    assert [(each.op, each.kernel, each.share) for each in time.left] == [
        ("aten::mm", "nvjet_large", 0.4),
        ("vectorized_elementwise_kernel", "vectorized_elementwise_kernel", 0.2),
    ]


def test_with_no_gpu_there_is_no_account(host):
    assert gpu_time.analyse(host, [], HOOKED, 1) is None


def test_the_passes_in_an_optimizer_s_closure_are_not_the_optimizer_s(watch):
    def script():
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(9):
            optimizer.step(lambda: model(torch.ones(2, 8)).sin().sum().backward())

    host = profiled(watch, script).host
    last = {each.name: each.id for each in sorted(host, key=lambda each: each.start)}
    device = [DeviceEvent("kernel", 0, 1, 0, last[f"aten::{x}"]) for x in ("sin", "cos", "add_")]
    left = gpu_time.analyse(host, device, HOOKED, 1).left
    assert [each.op for each in left] == ["aten::sin", "aten::cos", "the optimizer"]


@pytest.mark.parametrize("wait", [0, 1, 2, 3])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_script_s_own_profiler_is_left_alone(watch, wait):
    seen = []

    def script():
        model, schedule = nn.Linear(8, 8), torch.profiler.schedule(wait=wait, warmup=1, active=1)
        ready = lambda theirs: seen.append({each.name for each in theirs.events()})  # noqa: E731
        with torch.profiler.profile(schedule=schedule, on_trace_ready=ready) as theirs:
            for _ in range(9):
                model(torch.ones(8)).sin()
                theirs.step()

    ours = profiled(watch, script, Course(Source("module", "Linear"), 7, 5, True))
    assert ours.host == [] and "aten::sin" in seen[0]


def test_steps_that_no_one_profiler_could_span_are_not_profiled(watch):
    model = nn.Linear(8, 8, bias=False)

    def on_many_threads():
        for _ in range(4):
            with ThreadPoolExecutor() as pool:
                pool.submit(model, torch.ones(8))

    def within_the_backward():
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        for _ in range(2):
            model(torch.ones(8)).sum().backward()

    profiled(watch, on_many_threads, Course(Source("module", "Linear"), 9, 6, True))
    assert not torch.autograd.profiler._is_profiler_enabled
    profiled(watch, within_the_backward)
    assert not torch.autograd.profiler._is_profiler_enabled


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_side_accounts_for_a_step_and_advises_fuse_for_eager_code(
    watch, fresh_compiler, is_compiled
):
    model = torch.compile(Norm(), backend="eager") if is_compiled else Norm()
    course = Course(Source("module", type(model).__name__), steps=4, profiled=2, stops=True)
    timer = watch(lambda: [model(tokens("cpu")) for _ in range(9)], is_stock=False, course=course)
    timer.profiler.device.append(DeviceEvent("dsl_kernels_Norm", 0, 100, 0, 0))
    outcome = SimpleNamespace(steps=timer.chosen().steps())
    side.add_what_is_left(outcome, Plan(job=None, course=course), timer)
    assert (outcome.gpu_time.busy_seconds, outcome.may_fuse) == (50e-9, not is_compiled)


def test_an_overridden_op_has_the_commonest_reason_of_ours():
    stats = {
        "calls": {"mm": {}, "attention": {}},
        "reasons": {"mm": {"it is small": 2, "it is aligned": 9}},
    }
    assert profiling.hooked(installed.load_all_ops(), stats, {"mm": ["it is aligned"]}) == {
        "aten::mm": Hooked("it is aligned", True, False),
        "aten::addmm": Hooked("it is aligned", True, False),
        "aten::scaled_dot_product_attention": Hooked("it is a part of our attention", False, True),
    }
