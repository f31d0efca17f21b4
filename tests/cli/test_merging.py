"""Several ranks record into one workload file."""

import subprocess
import sys
from dataclasses import dataclass

import pytest

from dsl_kernels.cache.locks import locked
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.workload import WorkloadError, read_records
from dsl_kernels.runtime.reporting import workload_file

RANK = """
import sys
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.runtime.reporting.workload_file import add_calls

print("ready", flush=True)
sys.stdin.read()
for step in range(10):
    own = TopKCall((int(sys.argv[2]), 64), step)
    add_calls(sys.argv[1], [("topk", own), ("topk", TopKCall((99, 64), 1))])
"""
CALL = ("topk", TopKCall((2, 64), 4))
RECORD = {"op": "topk", "shape": [2, 64], "k": 4, "dtype": "float32"}


def test_no_rank_s_call_is_lost_or_repeated(tmp_path):
    path, pipes = tmp_path / "job.json", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, path, str(rank)], **pipes)
        for rank in range(6)
    ]
    assert [rank.stdout.readline() for rank in ranks] == [b"ready\n"] * 6
    for rank in ranks:
        rank.stdin.close()
    for rank in ranks:
        with rank:
            assert rank.wait(timeout=60) == 0
    found = sorted((record["shape"][0], record["k"]) for record in read_records(path))
    assert found == [(rank, step) for rank in range(6) for step in range(10)] + [(99, 1)]


def test_entries_of_unknown_ops_the_file_s_mode_and_a_link_to_it_are_kept(workload, tmp_path):
    path = workload({"op": "theirs", "n": 1}, RECORD)
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    workload_file.add_calls(tmp_path / "link", [CALL, ("topk", TopKCall((2, 64), 5))])
    assert read_records(path) == [{"op": "theirs", "n": 1}, RECORD, RECORD | {"k": 5}]
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_empty_file_or_a_new_folder_will_do_but_a_folder_itself_will_not(tmp_path):
    (tmp_path / "empty").touch()
    for path in tmp_path / "empty", tmp_path / "new/job.json":
        workload_file.check(path)
        workload_file.add_calls(path, [CALL])
        assert read_records(path) == [RECORD]
    for path in tmp_path, tmp_path / "empty/job.json":
        with pytest.raises(WorkloadError):
            workload_file.check(path)


def test_calls_are_saved_beside_a_file_that_is_broken_or_stays_locked(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(workload_file, "_LOCK_TIMEOUT", 0.1)
    (tmp_path / "broken.json").write_text("{half an edit")
    workload_file.add_calls(tmp_path / "broken.json", [CALL])
    with locked(tmp_path / ".busy.json.lock", timeout=0):
        workload_file.add_calls(tmp_path / "busy.json", [CALL])
    assert (tmp_path / "broken.json").read_text() == "{half an edit"
    for name in "broken", "busy":
        [spare] = tmp_path.glob(f"{name}.*.json")
        assert read_records(spare) == [RECORD] and str(spare) in caplog.text


def test_a_call_that_is_not_plain_data_costs_only_itself(tmp_path, caplog):
    @dataclass(frozen=True)
    class Odd:
        dtype: str
        blob: bytes

    workload_file.add_calls(tmp_path / "job.json", [("odd", Odd("float32", b"")), CALL])
    assert read_records(tmp_path / "job.json") == [RECORD]
    assert "odd could not be recorded" in caplog.text
