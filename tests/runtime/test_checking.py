"""A kernel's check on a card that was never run. The host stands for such a card."""

import json
import signal
import threading

import hostop
import hostpair
import hostscan
import jobs
import pytest
import torch
import torch.nn.functional as F

from dsl_kernels import cutedsl
from dsl_kernels.cache import maintenance
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.cache.store import Store
from dsl_kernels.ops.group_norm.channels_last import LAST_RELEASE
from dsl_kernels.policy import arch
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import checking, devices, direct
from dsl_kernels.runtime.dispatch.checking import comparing, process, verdicts
from dsl_kernels.runtime.packages import calls
from dsl_kernels.runtime.resolving import background, remote

CHECKED = "import hostop_checked\n"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A function that returns the pid of each launch so far, in any process but this one."""
    log = tmp_path / "runs.log"
    log.touch()
    monkeypatch.setenv("HOSTOP_RUNS", str(log))
    return lambda: [int(line.split()[0]) for line in log.read_text().splitlines()]


@pytest.fixture
def new_job(restart):
    def forget():
        verdicts._dismiss()
        verdicts._known.clear()
        verdicts._refusals.clear()
        restart()

    yield forget
    forget()


@pytest.fixture
def untried(cold, entries, new_job, monkeypatch):
    """This process is a job on such a card, whose cache has two kernels and no verdict."""
    monkeypatch.setattr(arch, "PROVEN", (arch.HOPPER,))
    monkeypatch.setitem(vars(hostop.OP), "trials", "hostop_checked:SHRINK")
    monkeypatch.setitem(vars(hostpair.FORWARD), "trials", "hostop_checked:CLIP")
    for entry in entries.values():
        Store(cold).put(entry)
    return lambda: [x for x in maintenance.contents(Store(cold)) if x.kind == maintenance.VERDICT]


def reasons(op="shrink"):
    return list(cutedsl.stats()["reasons"].get(op, ()))


def test_one_process_checks_each_kernel_once_and_later_jobs_need_none(
    untried, shrink, runs, new_job, warned
):
    with cutedsl.enabled():
        assert (
            "once it has passed a check" in cutedsl.explain(torch.hardshrink, torch.ones(8)).reason
        )
        assert not runs() and not untried()
        assert [shrink(n) for n in (8, 8, 8, 8, 7, 16)] == ["jit"] * 6
        assert cutedsl.explain(torch.hardshrink, torch.ones(8)).reason == "the kernel is cached"
    assert len(set(runs())) == 1 and len(runs()) == 2 * comparing.CASES
    new_job()
    with cutedsl.enabled(compile="never"):
        assert (shrink(8), shrink(16)) == ("jit", "jit")
    assert len(runs()) == 2 * comparing.CASES and len(untried()) == 2 and not warned()


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("wrong", "a result was wrong, for ShrinkCall(n=8"),
        ("raise", "a call raised RuntimeError: CUDA error: an illegal memory access"),
        ("illegal", "a call crashed its process (Illegal instruction)"),
        ("hang", "a call took over 1 s"),
    ],
)
def test_a_kernel_that_fails_stays_off_for_later_jobs_too(
    untried, shrink, runs, new_job, warned, monkeypatch, fault, why
):
    monkeypatch.setenv("HOSTOP_LAUNCH", f"{fault} width=8")
    monkeypatch.setenv("DSL_KERNELS_CHECK_TIMEOUT", "1" if fault == "hang" else "120")
    with cutedsl.enabled():
        assert [shrink(n) for n in (8, 8, 5)] == ["stock"] * 3
    (reason,), (warning,), (pid,) = reasons(), warned(), runs()
    assert f"failed its check on this card: {why}" in reason and reason in warning
    assert cutedsl.stats()["failures"] == 1 and not jobs.is_running(pid)
    new_job()
    assert cutedsl.explain(torch.hardshrink, torch.ones(8)).reason == reason
    with cutedsl.enabled(strict=True), pytest.raises(cutedsl.KernelUnavailable, match="its check"):
        shrink()
    as_fused_layers_call = direct.for_plain_calls(hostop.OP, lambda x: "its own code")
    assert as_fused_layers_call(torch.ones(8)) == "its own code" and runs() == [pid]


def test_a_job_outlives_a_kernel_that_would_have_crashed_it(untried, runs):
    code = "cutedsl.enable(); shrink(8); shrink(16); report(pid=os.getpid())"
    result = jobs.run(CHECKED + code, HOSTOP_LAUNCH="crash width=8")
    assert result.report["calls"]["shrink"] == {"aot": 0, "jit": 1, "stock": 1}
    (line,) = result.stderr.splitlines()
    assert "crashed its process (Segmentation fault)" in line
    assert runs().count(result.report["pid"]) == 1


@pytest.mark.parametrize(
    ("variable", "fault", "why"),
    [
        ("HOSTOP_LAUNCH", "memory", "memory"),
        ("HOSTOP_LAUNCH", "killed", "the checker ended (Killed)"),
        ("HOSTOP_CASE", "illegal", "the checker ended (Illegal instruction)"),
    ],
)
def test_what_is_not_the_kernels_doing_is_not_stored(
    untried, shrink, warned, monkeypatch, variable, fault, why
):
    monkeypatch.setenv(variable, fault)
    with cutedsl.enabled():
        assert (shrink(8), shrink(7)) == ("stock", "stock")
    (reason,), (warning,) = reasons(), warned()
    assert "could not be checked" in reason and why in reason and reason in warning
    assert cutedsl.explain(torch.hardshrink, torch.ones(8)).reason == reason
    assert not untried()


def test_a_device_that_the_checker_cannot_use_is_tried_once(untried, shrink, warned, monkeypatch):
    started = []
    monkeypatch.setattr(devices, "card", lambda device: Card(arch.HOST, "another"))
    monkeypatch.setattr(
        verdicts, "Process", lambda *a, **k: started.append(a) or process.Process(*a, **k)
    )
    with cutedsl.enabled():
        assert (shrink(8), shrink(16)) == ("stock", "stock")
    (warning,) = warned()
    assert "finds another card" in warning and len(started) == 1 and not untried()


def test_a_kernel_that_no_draw_needs_is_tried_on_the_jobs_call(untried, shrink, runs):
    with cutedsl.enabled():
        assert shrink(1000, torch.float64) == "jit"
    assert len(runs()) == 1


@pytest.mark.parametrize("mode", ["background", "never"])
def test_no_call_waits_where_none_waits_for_a_compile(untried, shrink, runs, native, mode):
    with cutedsl.enabled(compile=mode, strict=mode == "background"):
        with verdicts._turn:  # No check can start.
            assert [shrink() for _ in range(4)] == ["stock"] * 4
        assert reasons() == [checking.PENDING.reason]
        jobs.wait_until(lambda: shrink() == "jit")
    assert len(runs()) == comparing.CASES and not background.pending


def test_a_bundle_serves_with_jit_off_and_nothing_is_written(
    untried, shrink, entries, runs, tmp_path, monkeypatch, warned
):
    monkeypatch.setenv(
        "DSL_KERNELS_AOT_PATH", str(write_bundle(tmp_path / "b", [entries[8]]).folder)
    )
    monkeypatch.setenv("DSL_KERNELS_CACHE_DIR", str(tmp_path / "none"))
    monkeypatch.setenv("DSL_KERNELS_DISABLE_JIT", "1")
    with cutedsl.enabled(compile="never", strict=True):
        assert shrink() == "aot"
    assert runs() and not (tmp_path / "none").exists() and not warned()


def test_without_a_cache_each_job_checks_for_itself(untried, shrink, runs, monkeypatch):
    monkeypatch.setenv("DSL_KERNELS_CACHE_DIR", "/proc/no-cache")
    with cutedsl.enabled():
        assert (shrink(8), shrink(7)) == ("jit", "jit")
    assert len(runs()) == comparing.CASES


def test_a_kernel_from_the_remote_cache_is_checked(
    untried, remote_folder, entries, cold, shrink, monkeypatch
):
    remote.current().upload(entries[8])
    maintenance.clear(Store(cold))
    monkeypatch.setenv("HOSTOP_LAUNCH", "wrong")
    with cutedsl.enabled():
        assert shrink() == "stock"
    assert cutedsl.stats()["hits"]["remote"] == 1 and "a result was wrong" in reasons()[0]


def test_a_wrong_backward_costs_only_the_calls_that_need_it(untried, monkeypatch, fresh_compiler):
    monkeypatch.setenv("HOSTOP_LAUNCH", "wrong clip_backward")
    x = torch.linspace(-8, 8, 16)
    with cutedsl.enabled():
        compiled = torch.compile(F.relu6)
        for function in F.relu6, hostpair.clip, compiled:
            cutedsl.stats(reset=True)
            function(leaf := x.clone().requires_grad_()).sum().backward()
            assert torch.equal(leaf.grad, ((x > 0) & (x < 6)).float())
            assert cutedsl.stats()["calls"]["clip"]["jit"] == 0
            assert reasons("clip")[0].startswith("clip_backward[float32,host] failed its check")
            assert torch.equal(function(x), x.clamp(0, 6))
            assert cutedsl.stats()["calls"]["clip"]["jit"] == 1
        assert "for the backward" in cutedsl.explain(F.relu6, leaf).reason
        with torch.profiler.profile() as profile:
            compiled(leaf)
    assert not [event for event in profile.events() if "hostpair" in event.name]


@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_a_package_holds_only_kernels_that_passed(untried, monkeypatch, outcome):
    class Scan(torch.nn.Module):
        def forward(self, x):
            return x.cummax(1).values

    monkeypatch.setitem(vars(hostscan.OP), "trials", "hostop_checked:SHRINK")
    monkeypatch.setattr(verdicts, "_ask", lambda *_: verdicts.Verdict(outcome, "why"))
    (served,), _ = calls.route(torch.export.export(Scan(), (torch.ones(6, 40),)), [hostscan.OP])
    failure = "scan[float32,host] failed its check on this card: why"
    expected = (1, []) if outcome == "passed" else (0, [failure])
    assert (len(served.tree.specs), served.tree.reasons) == expected


@pytest.mark.parametrize("exemption", ["proven", "no trials", "turned off"])
def test_some_kernels_need_no_check(untried, shrink, monkeypatch, exemption):
    if exemption == "proven":
        monkeypatch.setattr(arch, "PROVEN", (arch.HOST,))
    elif exemption == "no trials":
        monkeypatch.setitem(vars(hostop.OP), "trials", None)
    else:
        monkeypatch.setenv("DSL_KERNELS_DISABLE_CHECKS", "1")
    with cutedsl.enabled(strict=True):
        assert shrink() == "jit"
    assert verdicts._checker is None and not untried()


def test_a_job_on_a_proven_card_imports_none_of_it():
    result = jobs.run("cutedsl.enable(); shrink(); report(modules=list(sys.modules))")
    assert not [name for name in result.report["modules"] if ".checking." in name]


def test_a_verdict_is_for_one_kernel_on_one_kind_of_card(untried, monkeypatch):
    def digest(n=8, name="a", gpu=None):
        spec, card = hostop.decide(hostop.ShrinkCall(n), arch.HOST), Card(arch.HOST, name, gpu)
        return verdicts._key(verdicts.Subject(spec, card, verdicts.Environment.read())).digest

    digests = [digest(), digest(n=16), digest(name="b"), digest(gpu=Card("sm_89").gpu)]
    assert digest(n=7) == digests[0]
    for name in "driver", "torch":
        monkeypatch.setitem(verdicts._versions(), name, "later")
        digests.append(digest())
    monkeypatch.setitem(vars(hostop.OP), "trials", "hostop_trials:TRIALS")
    assert len({*digests, digest()}) == 7


def test_ranks_that_meet_one_kernel_check_it_once(untried, runs):
    code = CHECKED + "cutedsl.enable(); shrink(); report(pid=os.getpid())"
    ranks = [jobs.start("-c", jobs.script(code), DSL_KERNELS_LOCK_TIMEOUT=170) for _ in range(3)]
    reports = [jobs.finish(rank).report for rank in ranks]
    assert [report["calls"]["shrink"]["jit"] for report in reports] == [1] * 3
    assert len(set(runs()) - {report["pid"] for report in reports}) == 1


def test_a_killed_job_leaves_no_checker_and_no_verdict(untried, runs):
    code = jobs.script(CHECKED + "cutedsl.enable(); shrink()")
    job = jobs.start("-c", code, HOSTOP_LAUNCH="hang", DSL_KERNELS_CHECK_TIMEOUT=600)
    jobs.wait_until(runs)
    job.kill()
    job.communicate()
    jobs.wait_until(lambda: not jobs.is_running(runs()[0]))
    assert not untried()


def test_the_jobs_own_exception_stops_a_check(untried, shrink, runs, monkeypatch):
    def interrupt():
        jobs.wait_until(runs)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setenv("HOSTOP_LAUNCH", "hang")
    threading.Thread(target=interrupt).start()
    with cutedsl.enabled(), pytest.raises(KeyboardInterrupt):
        shrink()
    jobs.wait_until(lambda: not jobs.is_running(runs()[0]))
    assert not untried() and not verdicts._known


def test_an_idle_checker_ends_and_the_next_check_starts_another(untried, shrink, runs, monkeypatch):
    monkeypatch.setenv("HOSTOP_IDLE", "0.1")
    previous = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A careless write would kill us.
    try:
        with cutedsl.enabled():
            assert shrink(8) == "jit"
            jobs.wait_until(lambda: not jobs.is_running(runs()[0]))
            assert shrink(16) == "jit"
    finally:
        signal.signal(signal.SIGPIPE, previous)
    assert len(set(runs())) == 2


def test_prewarm_and_doctor_check_ahead_of_time(untried, runs, tmp_path, monkeypatch):
    def command(*words):
        started = jobs.start("-m", "dsl_kernels", *words, "--json")
        return json.loads(started.communicate(timeout=jobs.TIMEOUT)[0])

    monkeypatch.setenv("HOSTOP_LAUNCH", "wrong width=16")
    (tmp_path / "job.json").write_text('{"version": 1, "calls": [{"op": "shrink", "n": 8}]}')
    report = command("prewarm", "--import", "hostop_checked", "--workload", tmp_path / "job.json")
    assert [(each["card"], each["outcome"]) for each in report["verdicts"]] == [("host", "passed")]
    checks = command("doctor", "--import", "hostop_checked")["checks"]
    summary, failure = (each for each in checks if each["name"] == "verdicts")
    assert summary["detail"].endswith("1 failed, 1 passed") and failure["status"] == "warning"
    assert len(runs()) == comparing.CASES + 1
    code = "cutedsl.enable(compile='never'); shrink(8); shrink(16); report()"
    assert jobs.run(CHECKED + code).report["calls"]["shrink"] == {"aot": 0, "jit": 1, "stock": 1}
    assert len(runs()) == comparing.CASES + 2
    listed = command("cache", "list")
    assert (len(listed["kernels"]), len(listed["verdicts"])) == (2, 2)
    assert command("cache", "clear")["removed"] == 4


@pytest.mark.no_profile
def test_each_built_in_kernel_has_a_small_call_that_runs_it():
    script = jobs.start("-m", "checked_specs", "sm_100f", "sm_89", DSL_KERNELS_DISABLE_CHECKS=1)
    report = jobs.finish(script).report
    assert report["specs"] > 500 and report["no call"] == []
    # On the CPU, stock takes other paths than those that these ops hook.
    others = {"rms_norm", "rms_norm_backward", "layer_norm_backward", "softmax", "log_softmax"}
    if compat.RELEASE > LAST_RELEASE:  # No call needs these there.
        others |= {"group_norm_channels_last", "group_norm_channels_last_backward"}
    assert set(report["not run"]) <= others


@pytest.fixture
def untried_gpu(cold, new_job, monkeypatch):
    monkeypatch.setattr(arch, "PROVEN", (arch.HOST,))
    monkeypatch.delenv("DSL_KERNELS_DISABLE_CHECKS", raising=False)
    return lambda: {subject.spec.op: verdict for subject, verdict in verdicts._known.items()}


@pytest.mark.gpu
def test_a_check_can_run_during_a_capture_and_then_frees_its_memory(untried_gpu):
    x, graph = torch.randn(256, 4096, device="cuda"), torch.cuda.CUDAGraph()
    with cutedsl.enabled(ops="topk", strict=True), torch.cuda.graph(graph):
        values = torch.topk(x, 64).values
    graph.replay()
    assert torch.equal(values, torch.topk(x, 64).values)
    assert cutedsl.stats()["calls"]["topk"]["jit"] == 1
    assert untried_gpu() == {"topk": verdicts.Verdict("passed")}
    jobs.wait_until(lambda: verdicts._checker is None or verdicts._checker[1].status is not None)


@pytest.mark.gpu
def test_a_call_that_would_not_fit_twice_is_checked_on_smaller_ones(untried_gpu):
    logits = torch.randn(16384, 65536, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with cutedsl.enabled(ops="cross_entropy", strict=True):
        F.cross_entropy(logits, torch.zeros(16384, dtype=torch.int64, device="cuda")).backward()
    passed = verdicts.Verdict("passed")
    assert untried_gpu() == {"cross_entropy": passed, "cross_entropy_backward": passed}
