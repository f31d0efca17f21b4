import json

import hostop
import pytest
import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.policy.workload import WorkloadError
from dsl_kernels.runtime.reporting import recording
from dsl_kernels.runtime.resolving.prewarm import prewarm

pytestmark = pytest.mark.usefixtures("each_hook")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "workload.json"


def sizes(file):
    return sorted(call["n"] for call in json.loads(file.read_text())["calls"])


def test_each_distinct_call_is_recorded_even_if_seen_before_or_declined(shrink, file):
    with cutedsl.enabled():
        shrink(3)
        with cutedsl.record(file):
            assert [shrink(3), shrink(3), shrink(5, torch.float16)] == ["jit", "jit", "stock"]
            shrink(6, function=dsl_kernels.direct(hostop.OP))
            with cutedsl.disabled():
                shrink(7)
        shrink(8)
    assert sizes(file) == [3, 5, 6]


def test_recording_with_routing_off_compiles_nothing_and_prewarms_the_job(
    cold, shrink, file, workers
):
    with cutedsl.record(file):
        assert shrink(5) is None
    assert workers() == []
    (call,) = json.loads(file.read_text())["calls"]
    del call["op"]
    list(prewarm([hostop.decide(hostop.ShrinkCall(**call), "host")]))
    with cutedsl.enabled(compile="never"):
        assert shrink(5) == "jit"


def test_blocks_nest_and_add_to_what_the_file_has(shrink, file, tmp_path):
    with cutedsl.record(file):
        shrink(1)
        with cutedsl.record(tmp_path / "inner.json"):
            shrink(2)
    with cutedsl.record(file):
        shrink(3)
    assert (sizes(file), sizes(tmp_path / "inner.json")) == ([1, 2, 3], [2])


def test_a_job_that_moves_and_fails_still_leaves_its_record(shrink, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    with pytest.raises(ZeroDivisionError), cutedsl.record(file.name):
        shrink(4)
        monkeypatch.chdir(file.parent.parent)
        raise ZeroDivisionError
    assert sizes(file) == [4]


def test_a_file_that_is_no_workload_is_refused_at_once_and_kept(file):
    file.write_text("my notes")
    with pytest.raises(WorkloadError), cutedsl.record(file):
        pytest.fail("the job must not start")
    assert file.read_text() == "my notes"


def test_recording_is_bounded(shrink, file, warned, monkeypatch):
    monkeypatch.setattr(recording, "MAX_CALLS", 2)
    with cutedsl.record(file):
        for n in range(1, 6):
            shrink(n)
    assert sizes(file) == [1, 2]
    assert len(warned()) == 1
