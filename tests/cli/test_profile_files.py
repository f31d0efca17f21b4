"""Profiles in `aot build` and `doctor`."""

import json

import pytest

from dsl_kernels.runtime.dispatch import profiles


def write(path, card="Card A", **ops):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "card": card, "ops": ops}))
    return path


def reasons(bundle):
    """Why each of the bundle's profiles turns top-k off, by file name."""
    return {path.name: profiles.read(path).ops["topk"].off for path in bundle.glob("profiles/*")}


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "bundle"


@pytest.fixture
def build(cli, cold, bundle, workload):
    calls = workload({"op": "shrink", "n": 8})
    return lambda *more: cli("aot build --import hostop --workload", calls, "--out", bundle, *more)


def test_the_caches_profiles_keep_the_names_that_jobs_find_them_by(build, cold, bundle):
    names = "card-a.json", "card-a.old.json", "card-b.json"
    for name in names:
        write(cold / "profiles" / name, topk={"off": name})
    assert build().status == 0
    assert reasons(bundle) == {name: name for name in names}


def test_a_named_profile_overrides_the_cache_but_not_another(build, cold, bundle, tmp_path):
    write(cold / "profiles" / "card-a.json", topk={"off": "cached"})
    one, two = (write(tmp_path / f"{name}.json", topk={"off": name}) for name in ("one", "two"))
    assert build("--profile", one).status == 0
    result = build("--profile", one, "--profile", two)
    assert result.status == 2 and "are for the same card" in result.err
    assert reasons(bundle) == {"card-a.json": "one"}


@pytest.mark.parametrize("name", ["card-a.json", "card-b.json"], ids=["edited", "added"])
def test_a_rebuild_replaces_a_copy_and_never_loses_an_edit(build, cold, bundle, name):
    for reason in "first", "second":
        write(cold / "profiles" / "card-a.json", topk={"off": reason})
        assert build().status == 0 and reasons(bundle) == {"card-a.json": reason}
    assert (bundle / "profiles" / "card-a.json").stat().st_mode & 0o200
    edit = write(bundle / "profiles" / name, topk={"off": "mine"})
    for _ in "before it is carried over", "and after":
        result = build()
        assert result.status == 2 and f"{edit} was added or edited" in result.err
        assert build("--profile", edit).status == 0
        assert reasons(bundle) == {"card-a.json": "second", name: "mine"}


def test_a_rebuild_names_a_stray_file_and_takes_an_empty_folder(build, bundle):
    assert build().status == 0
    stray = write(bundle / "profiles" / "card-a.json~")
    assert "holds profiles/card-a.json~, which is no part" in build().err
    stray.unlink()
    assert build().status == 0


def test_doctor_says_what_jobs_would_ignore(
    cli, build, cold, bundle, tmp_path, monkeypatch, no_gpu
):
    assert build().status == 0
    off = {"off": "wrong"}
    cached = write(cold / "profiles" / "card-a.json", topk=off, top_k=off, attention_backward=off)
    (bundled := write(bundle / "profiles" / "card-b.json")).write_text("[]")
    monkeypatch.setenv("DSL_KERNELS_PROFILE", str(missing := tmp_path / "missing.json"))
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(bundle))
    monkeypatch.setenv("DSL_KERNELS_DISABLE_JIT", "1")
    result = cli("doctor --json")
    found = [each for each in result.json["checks"] if each["name"] == "profile"]
    assert result.status == 1
    assert [(each["status"], each["detail"].partition(": ")[0]) for each in found] == [
        ("error", f"jobs ignore {missing}"),
        ("warning", f"jobs ignore attention_backward in {cached}"),
        ("warning", f"jobs ignore top_k in {cached}"),
        ("error", f"jobs ignore {bundled}"),
    ]
    assert found[1]["detail"].endswith("it follows the rules of attention")
