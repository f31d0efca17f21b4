"""`dsl-kernels tune`, on a host op that loses to its stock function up to 100 elements."""

import importlib
import json
import lzma
from pathlib import Path

import pytest

from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import profiles, switches

TUNE = "tune --import hostop_trials --op tuned --jobs 1 --json"
EXPLAIN = "explain tuned --import hostop_trials --json --n"


@pytest.fixture(scope="module", autouse=True)
def op():
    yield registry.register(importlib.import_module("hostop_trials").OP)
    del registry.ops["tuned"], switches._routers["tuned"]


@pytest.fixture(scope="module")
def tuned(command, tmp_path_factory):
    """The report, the profile and the measurements of one real run."""
    out, saved = (tmp_path_factory.mktemp("tuned") / name for name in ("p.json", "m.jsonl"))
    result = command(TUNE, "--out", out, "--save", saved)
    assert result.status == 0, result.err
    return result.json, out, saved


@pytest.fixture
def route(cli, monkeypatch):
    monkeypatch.delenv("DSL_KERNELS_PROFILE", raising=False)

    def explain(n):
        profiles.sources.cache_clear()
        return cli(EXPLAIN, str(n)).json["route"]

    return explain


def test_it_finds_the_edge(tuned, route, monkeypatch):
    report, out, _ = tuned
    (found,) = report["ops"]
    assert found["routed"] + found["declined"] == 30 and found["saved_us"] > 0
    assert (found["slower"], found["missed"], found["fault"]) == (0, 0, None)
    assert route(150) == "stock"
    monkeypatch.setenv("DSL_KERNELS_PROFILE", str(out))
    assert [route(n) for n in (8, 100, 150, 5000)] == ["stock", "stock", "jit", "jit"]


def test_saved_measurements_give_the_same_profile_and_jobs_find_it(tuned, cli, cold, route):
    _, out, saved = tuned
    (cold / "profiles").mkdir(parents=True)
    earlier = {"version": 1, "card": "host", "ops": {"other": {"stock_where": ["n > 1"]}}}
    (cold / "profiles" / "host.json").write_text(json.dumps(earlier))
    written = profiles.read(cli(TUNE, "--from", saved).json["profile"])
    assert written.ops["tuned"] == profiles.read(out).ops["tuned"] and "other" in written.ops
    assert (route(50), route(150)) == ("stock", "jit")


@pytest.mark.parametrize(
    ("rule", "status", "column"),
    [("n <= 100", 0, None), ("n <= 50", 1, "slower"), ("n <= 150", 1, "missed")],
)
def test_a_check_fails_an_edge_that_errs_either_way(tuned, cli, profile, rule, status, column):
    profile(tuned=[rule])
    result = cli(TUNE, "--check --from", tuned[2])
    assert result.status == status and result.json["profile"] is None
    (found,) = result.json["ops"]
    assert [name for name in ("slower", "missed") if found[name]] == [column] * status


def test_a_workload_turns_on_just_its_own_calls_that_gain(cli, workload, route, profile, tmp_path):
    calls = workload(*({"op": "tuned", "n": n} for n in (40, 60, 140, 160)))
    path = profile(tuned=["n > 50"])
    path.write_text(path.read_text().replace("a test", "host"))
    (found,) = cli(TUNE, "--workload", calls, "--out", path).json["ops"]
    assert (found["routed"], found["declined"]) == (2, 2)
    routes = [route(n) for n in (40, 41, 60, 140, 150, 160)]
    assert routes == ["stock", "jit", "stock", "jit", "stock", "jit"]


@pytest.mark.parametrize(
    ("fault", "words"), [("wrong", "wrong"), ("raises", "raised"), ("crashes", "crashed")]
)
def test_a_faulty_kernel_is_turned_off(cli, workload, monkeypatch, tmp_path, fault, words):
    monkeypatch.setenv("HOSTOP_FAULT", fault)
    out = tmp_path / "out.json"
    result = cli(TUNE, "--workload", workload({"op": "tuned", "n": 141}), "--out", out)
    assert result.status == 1
    why = profiles.read(out).ops["tuned"].off
    assert words in why and "n=141" in why


def test_a_bundle_carries_the_profile(tuned, cli, route, workload, tmp_path, monkeypatch):
    bundle, calls = tmp_path / "bundle", workload({"op": "tuned", "n": 50})
    for _ in "it can be", "built again":
        build = cli("aot build --workload", calls, "--profile", tuned[1], "--out", bundle)
        assert build.status == 0 and "1 profile" in build.out
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(bundle))
    assert (route(50), route(150)) == ("stock", "aot")
    assert cli("aot list --json", bundle).json["profiles"] == ["host.json"]
    (carried := bundle / "profiles" / "host.json").unlink()
    carried.write_text("{")
    (damaged,) = cli("aot verify --json", bundle).json["damaged"]
    assert damaged["file"] == "profiles/host.json"


def test_bad_input_is_refused_before_anything_is_measured_or_lost(tuned, cli, tmp_path):
    _, out, saved = tuned
    (other := tmp_path / "other.jsonl").write_text(
        saved.read_text().replace('"host"', '"other"', 1)
    )
    (cut := tmp_path / "cut.jsonl").write_text(saved.read_text()[:-9])
    before = saved.read_bytes()
    for arguments, words in [
        (("--out", saved), "is not a profile"),
        (("--out", out, "--save", saved), "exists"),
        (("--from", saved, "--from", other), "give --card"),
        (("--from", saved, "--seed 0"), "measures nothing"),
        (("--from", cut), "line 31"),
        (("--from", out), "line 1"),
        (("--from", tmp_path / "none"), "cannot be read"),
        (("--check --out", out), "writes no profile"),
        (("--calls 0",), "--calls"),
        (("--import hostop --op shrink",), "no trials"),
    ]:
        result = cli(TUNE, *arguments)
        assert result.status == 2 and words in result.err, arguments
    assert saved.read_bytes() == before


def test_without_a_gpu_it_says_so(cli, no_gpu):
    result = cli("tune --op topk")
    assert result.status == 1 and "needs a CUDA device" in result.err


def test_a_stand_ins_measurements_give_a_profile_with_a_margin(cli, tmp_path):
    """The H100's own times take the place of a stand-in's."""
    shipped = Path(__file__).parents[2] / "scripts" / "h100-measurements.jsonl.xz"
    first, *lines = map(json.loads, lzma.decompress(shipped.read_bytes()).splitlines())
    first |= {"card": f"{first['card']} as NVIDIA L4", "arch": "sm_89"}
    kept = [first, *(line for line in lines if line.get("op") == "cross_entropy")]
    (saved := tmp_path / "saved.jsonl").write_text("\n".join(map(json.dumps, kept)))
    out = tmp_path / "untested.json"
    (found,) = cli("tune --json --margin 1.5 --card others --from", saved, "--out", out).json["ops"]
    assert found["least"] >= 1.5 and found["routed"] > 100 and found["declined"]
    assert profiles.read(out).card == "others"
