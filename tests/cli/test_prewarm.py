import os
import pty
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from jobs import is_running, wait_until

from dsl_kernels import Spec
from dsl_kernels.cli.selection import select
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.compiling import toolchain
from dsl_kernels.runtime.dispatch import devices

PREWARM = "prewarm --import hostop --op shrink"


def counts(result):
    return tuple(result.json[name] for name in ("compiled", "cached", "failed"))


def test_prewarm_compiles_what_is_asked_for_and_skips_what_is_cached(cli, cold):
    first = cli(PREWARM, "--dtype torch.double -j 1 --json")
    assert (first.status, counts(first), first.err) == (0, (2, 0, 0), "")
    assert [each["kernel"] for each in first.json["kernels"]] == [
        "shrink[float64,width=16,host]",
        "shrink[float64,width=8,host]",
    ]
    second = cli(PREWARM, "--dtype fp32,fp64 --arch 9.0;10.0 -j 1")
    assert second.status == 0 and second.out.startswith("2 compiled, 2 cached, 0 failed in ")
    assert second.err.count("compiled shrink[float32") == 2
    assert counts(cli(PREWARM, "--json")) == (0, 4, 0)


def test_a_dtype_filter_keeps_kernels_that_serve_any_dtype(monkeypatch):
    import hostop

    grid = [Spec.of("shrink", dtype, "host") for dtype in ("any", "float32", "float64")]
    monkeypatch.setitem(registry.ops, "shrink", replace(hostop.OP, grid=lambda arch: grid))
    chosen = select(
        modules=None,
        op_names=["shrink"],
        dtype_names=["fp64", "int8"],
        arch_names=None,
        workloads=None,
        only_common=False,
    )
    assert chosen.specs == [grid[0], grid[2]]


def test_a_workload_gets_its_own_kernels_and_no_others(cli, workload):
    calls = [{"op": "shrink", "n": n} for n in (7, 8, 0)]
    path = workload(*calls, {"op": "topk", "shape": [8, 4096], "k": 64})
    report = cli(PREWARM, "--json --workload", path).json
    assert [each["kernel"] for each in report["kernels"]] == ["shrink[float32,width=8,host]"]
    assert report["declined"] == {"shrink: 0 elements is outside 1 to 65536": 1}
    assert counts(cli(PREWARM, "--json --dtype fp64 --workload", path)) == (0, 0, 0)


def test_a_workload_is_covered_on_each_known_card_and_on_this_machines(workload, monkeypatch):
    def families(heads, archs):
        call = {"op": "attention", "heads": heads, "q_len": 32, "kv_len": 4096, "head_dim": 128}
        unset = dict.fromkeys(["modules", "op_names", "dtype_names", "only_common"])
        chosen = select(**unset, arch_names=archs, workloads=[workload(call)])
        return sorted(dict(spec.rung)["family"] for spec in chosen.specs)

    assert families(48, ["sm_90"]) == ["long", "short"]  # An H100 PCIe needs the first.
    assert families(8, ["sm_90"]) == ["short"]
    monkeypatch.setattr(devices, "local_cards", lambda: [Card("sm_90a", "slice", Gpu(16, 0))])
    assert families(8, None) == ["long", "short"]


def test_a_mistake_in_a_workload_stops_before_any_compile(cli, cold, workload):
    path = workload({"op": "shrink", "n": 8}, {"op": "shrink", "n": "8"})
    result = cli(PREWARM, "--workload", path)
    assert result.status == 2 and not cold.exists()
    assert result.err.endswith('entry 2 (shrink): n must be an integer, not "8"\n')


def test_a_failed_compile_gives_status_1_and_the_compiler_s_words_once(cli, cold, monkeypatch):
    monkeypatch.setenv("HOSTOP_FAULT", "raise")
    result = cli(PREWARM, "--dtype fp32")
    assert result.status == 1 and "0 compiled, 0 cached, 2 failed" in result.out
    assert result.err.count("ValueError: the tile does not fit") == 1


def test_a_kernel_that_the_cache_did_not_keep_is_a_failure(cli, cold, monkeypatch, workload):
    monkeypatch.setenv("DSL_KERNELS_CACHE_SIZE", "1k")
    result = cli(PREWARM, "--json --workload", workload({"op": "shrink", "n": 8}))
    assert (result.status, counts(result)) == (1, (0, 0, 1))
    assert "DSL_KERNELS_CACHE_SIZE" in result.json["kernels"][0]["error"]


def test_a_cache_that_cannot_be_used_is_one_error(cli, cold):
    cold.mkdir()
    cold.chmod(0o777)
    result = cli(PREWARM)
    assert result.status == 1 and result.err.count("\n") == 1 and "not trusted" in result.err


def test_a_missing_compiler_is_one_error(cli, monkeypatch):
    def missing():
        raise toolchain.Missing("nvidia-cutlass-dsl is not installed")

    toolchain.toolchain.cache_clear()
    monkeypatch.setattr(toolchain, "runtime_library", missing)
    result = cli(PREWARM)
    assert result.status == 1
    assert result.err == "dsl-kernels: error: nvidia-cutlass-dsl is not installed\n"


@pytest.mark.parametrize(
    ("line", "stop", "status"),
    [
        ("prewarm", signal.SIGINT, 130),
        ("aot build --out bundle", signal.SIGINT, 130),
        ("prewarm", signal.SIGKILL, -signal.SIGKILL),
    ],
    ids=["Ctrl-C", "Ctrl-C in aot build", "kill"],
)
def test_stopping_leaves_no_worker_and_a_cache_that_verifies(
    cli, cold, tmp_path, line, stop, status
):
    log = tmp_path / "log"
    log.touch()
    terminal, screen = pty.openpty()
    arguments = f"-m dsl_kernels {line} --import hostop --op shrink -j 2".split()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"HOSTOP_LOG": str(log), "HOSTOP_FAULT": "hang", "TERM": "xterm"},
        cwd=tmp_path,
        stderr=screen,
        start_new_session=True,
    ) as process:
        os.close(screen)
        try:
            wait_until(lambda: len(log.read_text().splitlines()) == 2)
            os.killpg(process.pid, stop)
            assert process.wait(timeout=60) == status
        finally:
            process.kill()
    with open(terminal, "rb", buffering=0) as shown:
        text = shown.read(2**16)
    assert b"Compiling" in text and b"Traceback" not in text
    workers = [line.split()[0] for line in log.read_text().splitlines()]
    wait_until(lambda: not any(map(is_running, workers)))
    assert cli("cache verify").status == 0
    assert sorted(os.listdir(tmp_path)) == ["cache", "log"]


def test_ops_are_found_through_an_entry_point_or_a_file(command, cli, tmp_path):
    metadata = tmp_path / "site/plugin-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[dsl_kernels.ops]\nshrink = hostop:OP\n")
    path = f"{metadata.parent}{os.pathsep}{os.environ['PYTHONPATH']}"
    result = command("explain shrink --n 8 --json", PYTHONPATH=path)
    assert result.json["kernel"] == "shrink[float32,width=8,host]"

    (tmp_path / "noisy_ops.py").write_text("print('imported')")
    result = cli("explain topk --shape 8,64 --k 4 --json --import", tmp_path / "noisy_ops.py")
    assert (result.json["call"]["k"], result.err) == (4, "imported\n")
