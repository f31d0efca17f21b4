import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from dsl_kernels.cache import Bundle, BundleError, Entry, Key
from dsl_kernels.cache.bundle import write_bundle

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def bundle(tmp_path, entry):
    return write_bundle(tmp_path / "bundle", [entry("a", cuda="cu13"), entry("b", cuda="cu13")])


def overwrite(path, data):
    path.unlink()
    path.write_bytes(data)


def edit_manifest(bundle, change):
    """Change the first kernel's record and mend the checksum, as a careful editor would."""
    path = bundle.folder / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["kernels"][0] |= change
    content = json.dumps(manifest["kernels"], sort_keys=True).encode()
    manifest["sha256"] = hashlib.sha256(content).hexdigest()
    overwrite(path, json.dumps(manifest).encode())


def test_a_bundle_is_read_only_files_that_work_wherever_they_are_moved(bundle, entry, tmp_path):
    files = sorted(bundle.folder.iterdir())
    assert [file.suffix for file in files] == [".so", ".so", ".json"]
    assert not any(file.stat().st_mode & 0o222 for file in files)
    moved = Bundle.open(bundle.folder.rename(tmp_path / "elsewhere"))
    assert moved.get(entry("a", cuda="cu13").key) == entry("a", cuda="cu13")
    assert moved.get(entry("c", cuda="cu13").key) is None
    assert moved.verify() == {}


def test_the_same_kernels_give_the_same_bytes_in_any_order(bundle, entry, tmp_path):
    again = write_bundle(tmp_path / "again", [entry("b", cuda="cu13"), entry("a", cuda="cu13")])
    for file in bundle.folder.iterdir():
        assert file.read_bytes() == (again.folder / file.name).read_bytes()


def test_the_bundle_of_format_1_still_opens():
    key = Key("sample[float32,n=8,sm_90a]", {"arch": "sm_90a", "compiler": "4.8.1"})
    assert Bundle.open(SAMPLES / "bundle-v1").get(key) == Entry(key, b"\x7fELF\n\x00sample", True)


def test_other_facts_are_named(bundle, entry):
    with pytest.raises(BundleError, match=r"built with cuda cu13, where this process has cu12$"):
        bundle.get(entry("a", cuda="cu12").key)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: overwrite(path, b"x" + path.read_bytes()[1:]),
        lambda path: overwrite(path, path.read_bytes()[:-1]),
        lambda path: overwrite(path, path.read_bytes() + b"x"),
        lambda path: path.unlink(),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: path.symlink_to(path.rename(path.parent.parent / "outside.so")),
    ],
    ids=["changed", "truncated", "extended", "missing", "a pipe", "a link to the outside"],
)
def test_a_damaged_kernel_is_named_and_the_others_still_serve(bundle, entry, damage):
    file = bundle.kernels["a"].file
    damage(bundle.folder / file)
    with pytest.raises(BundleError, match=file):
        bundle.get(entry("a", cuda="cu13").key)
    assert list(bundle.verify()) == [file]
    assert bundle.get(entry("b", cuda="cu13").key) == entry("b", cuda="cu13")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: b"\xff\xfe\xfd", "is damaged"),
        (lambda text: b"[" * 100_000, "is damaged"),
        (lambda text: b"[]", "not the manifest of a dsl-kernels bundle"),
        (lambda text: text.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        (lambda text: text.replace(b'"name": "a"', b'"name": "c"'), "checksum does not match"),
    ],
)
def test_a_damaged_manifest_is_refused_with_the_cause(bundle, damage, cause):
    path = bundle.folder / "manifest.json"
    overwrite(path, damage(path.read_bytes()))
    with pytest.raises(BundleError, match=rf"manifest\.json .*{cause}"):
        Bundle.open(bundle.folder)


def test_a_checkout_may_change_the_manifest_s_line_endings(bundle):
    path = bundle.folder / "manifest.json"
    overwrite(path, path.read_bytes().replace(b"\n", b"\r\n"))
    assert Bundle.open(bundle.folder) == bundle


@pytest.mark.parametrize("place", ["../{}", "{outside}/{}", "sub/../../{}", "{}\0", ""])
def test_a_manifest_cannot_point_outside_its_folder(bundle, tmp_path, place):
    file = bundle.kernels["a"].file
    shutil.copy(bundle.folder / file, tmp_path)
    edit_manifest(bundle, {"file": place.format(file, outside=tmp_path)})
    with pytest.raises(BundleError, match="not a kernel in the bundle's folder"):
        Bundle.open(bundle.folder)


@pytest.mark.parametrize("change", [{"size": "big"}, {"facts": {"arch": 90}}, {"name": None}])
def test_a_malformed_record_is_refused(bundle, change):
    edit_manifest(bundle, change)
    with pytest.raises(BundleError, match="malformed"):
        Bundle.open(bundle.folder)


def test_a_new_bundle_replaces_an_old_one_or_an_empty_folder(bundle, entry, tmp_path):
    (tmp_path / "empty").mkdir()
    for folder in bundle.folder, tmp_path / "empty":
        assert list(write_bundle(folder, [entry("c")]).kernels) == ["c"]
        assert len(list(folder.iterdir())) == 2
    assert sorted(os.listdir(tmp_path)) == ["bundle", "empty"]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "libmine.so"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, entry, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(BundleError, match=f"holds {name}"):
        write_bundle(tmp_path, [entry()])
    assert os.listdir(tmp_path) == [name]


def test_a_failed_build_leaves_what_was_there(bundle, entry, tmp_path):
    unlinked = Entry(entry("z").key, b"object", linked=False)
    for folder in bundle.folder, tmp_path / "new":
        with pytest.raises(BundleError, match="no C compiler"):
            write_bundle(folder, [entry("c"), unlinked])
    assert os.listdir(tmp_path) == ["bundle"]
    assert Bundle.open(bundle.folder) == bundle


def test_a_kill_at_any_line_leaves_a_whole_bundle_or_none(spawn, tmp_path):
    process = spawn(
        """
        import itertools, signal
        from dsl_kernels.cache import Bundle, bundle

        def write_and_die_at(line, folder):
            lines = itertools.count(1)
            def trace(frame, event, argument):
                if frame.f_code.co_name not in ("write_bundle", "write_whole"):
                    return None
                if next(lines) == line:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
            sys.settrace(trace)
            bundle.write_bundle(folder, [entry("b"), entry("c")])
            os._exit(0)

        for line in itertools.count(1):
            folder = pathlib.Path(sys.argv[1], str(line))
            bundle.write_bundle(folder, [entry("a")])
            if not (child := os.fork()):
                write_and_die_at(line, folder)
            survived = os.waitpid(child, 0)[1] == 0
            if folder.exists():
                assert Bundle.open(folder).verify() == {}
                print("".join(Bundle.open(folder).kernels))
            if survived:
                break
        """,
        tmp_path,
    )
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    assert set(output.split()) == {"a", "bc"}
