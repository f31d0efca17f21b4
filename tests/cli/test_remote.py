"""The remote cache in `prewarm`, `explain`, `run` and `doctor`."""

import shutil

import pytest
import remotes

from dsl_kernels.cache import Key
from dsl_kernels.cli import remote, summary
from dsl_kernels.runtime.reporting import stats

PREWARM = "prewarm --import hostop --op shrink --dtype fp32 --jobs 1"


def test_prewarm_fills_the_remote_and_draws_from_it(cli, cold, remote_server, restart):
    def prewarm():
        restart()
        stats.reset()
        result = cli(PREWARM, "--json")
        assert result.status == 0 and result.json["remote"]["url"] == remote_server.url
        counts = result.json | result.json["remote"]
        names = "compiled", "cached", "fetched", "uploaded", "fault"
        return {name: counts[name] for name in names if counts[name]}

    assert prewarm() == {"compiled": 2, "uploaded": 2}
    assert prewarm() == {"cached": 2}
    remote_server.files.popitem()
    assert prewarm() == {"cached": 2, "uploaded": 1}

    shutil.rmtree(cold)
    explained = cli("explain shrink --import hostop --n 8 --json").json
    assert explained["reason"] == f"the kernel is in the remote cache {remote_server.url}"
    assert prewarm() == {"cached": 2, "fetched": 2}
    assert len(list(cold.rglob("*.kernel"))) == 2

    remote_server.refused = {"GET": 503}
    assert prewarm() == {"cached": 2, "fault": "HTTP status 503"}
    assert cli(PREWARM).out.endswith("0 fetched, 0 uploaded, and a fault: HTTP status 503\n")


def test_run_reports_the_remote_only_if_it_was_used():
    stats.tally("shrink", "jit").count += 1
    assert "remote" not in "".join(summary.lines(stats.snapshot(), {}))
    stats.hits["remote"].count += 2
    line = "remote cache: hits 2, misses 0, rejected 0, uploads 0, faults 0"
    assert summary.lines(stats.snapshot(), {})[-1] == line


def test_doctor_shows_the_remote_without_its_credentials(cli, remote_server, monkeypatch):
    monkeypatch.setattr("dsl_kernels.cli.doctor._trial_compile", lambda ops, target: [])
    monkeypatch.setenv("DSL_KERNELS_REMOTE", remote_server.url.replace("//", "//me:hunter2@"))
    result = cli("doctor --json")
    detail = f"{remote_server.url} can be read and written"
    assert {"name": "remote", "status": "ok", "detail": detail} in result.json["checks"]
    assert "hunter2" not in result.out + result.err and remotes.SECRET not in result.out


@pytest.mark.parametrize(
    ("refused", "status", "detail"),
    [({"PUT": 403}, "warning", "takes no uploads"), ({"GET": 401}, "error", "HTTP status 401")],
)
def test_doctor_tells_read_only_from_broken(remote_server, refused, status, detail):
    remote_server.refused = refused
    (finding,) = remote.diagnose()
    assert finding[0] == status and detail in finding[1]


def test_doctor_finds_a_wrong_short_or_missing_key(remote_folder, monkeypatch):
    assert [status for status, _ in remote.diagnose()] == ["ok"]
    (probe,) = remote_folder.iterdir()
    monkeypatch.setenv("DSL_KERNELS_REMOTE_KEY", "short")
    short, wrong = remote.diagnose()
    assert (short[0], wrong[0]) == ("warning", "error")
    assert "another DSL_KERNELS_REMOTE_KEY" in wrong[1] and probe.name in wrong[1]
    monkeypatch.delenv("DSL_KERNELS_REMOTE_KEY")
    (missing,) = remote.diagnose()
    assert missing[0] == "error" and "DSL_KERNELS_REMOTE_KEY is not set" in missing[1]


def test_doctor_takes_a_missing_bucket_for_an_error(remote_folder, tmp_path, monkeypatch):
    with remotes.s3_server(tmp_path / "server.log") as (_, variables):
        for name, value in (variables | {"DSL_KERNELS_REMOTE": "s3://flet/kernels"}).items():
            monkeypatch.setenv(name, value)
        detail = "s3://flet/kernels is not working: its bucket or folder does not exist"
        assert list(remote.diagnose()) == [("error", detail)]


@pytest.mark.parametrize("url", ["s3:/fleet/kernels", "s3:fleet", "http:/me:hunter2@127.0.0.1/k"])
def test_a_mistyped_url_does_not_become_a_folder(remote_folder, monkeypatch, url):
    monkeypatch.chdir(remote_folder)
    monkeypatch.setenv("DSL_KERNELS_REMOTE", url)
    ((status, detail),) = remote.diagnose()
    assert status == "error" and "neither a URL" in detail and "hunter2" not in detail
    assert not list(remote_folder.iterdir())
    monkeypatch.setenv("DSL_KERNELS_REMOTE", "./run:1")
    assert list(remote.diagnose()) == [("ok", "./run:1 can be read and written")]


@pytest.mark.parametrize(
    "url", ["{}#hunter2", "{}/#", "{}#part?token=hunter2", "simplecache::{}#a"]
)
def test_a_fragment_that_would_hide_each_file_name_is_refused(remote_server, monkeypatch, url):
    monkeypatch.setenv("DSL_KERNELS_REMOTE", url.format(remote_server.url))
    ((status, detail),) = remote.diagnose()
    assert status == "error" and "has a #fragment" in detail and "hunter2" not in detail
    assert remote_server.methods == []


@pytest.mark.parametrize(
    ("tail", "folder", "query"),
    [("?t=1", "/kernels", "t=1"), ("/?t=1#part", "/kernels", "t=1"), ("%23a", "/kernels%23a", "")],
)
def test_a_query_or_an_escaped_hash_keeps_file_names(
    remote_server, monkeypatch, tail, folder, query
):
    monkeypatch.setenv("DSL_KERNELS_REMOTE", remote_server.url + tail)
    assert [status for status, _ in remote.diagnose()] == ["ok"]
    assert list(remote_server.files) == [f"{folder}/{Key('doctor', {}).digest}.signed-v1"]
    assert remote_server.credentials == {(None, query)}


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_folder_may_have_a_hash_in_its_name(remote_folder, monkeypatch, scheme):
    monkeypatch.setenv("DSL_KERNELS_REMOTE", f"{scheme}{remote_folder}/run#1")
    assert [status for status, _ in remote.diagnose()] == ["ok"]
    assert len(list((remote_folder / "run#1").iterdir())) == 1
