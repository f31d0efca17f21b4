import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels.cache import Entry, Key, maintenance
from dsl_kernels.cache.entry import DamagedEntry
from dsl_kernels.cache.store import Store
from dsl_kernels.cache.units import parse_duration, parse_size

SAMPLES = Path(__file__).parent / "samples"
KIB = 1024


def names(store):
    return {stored.key.name for stored in maintenance.contents(store)}


def test_an_entry_is_built_once_and_then_found_by_another_store(store, entry, warned):
    kernel, builds = entry(), []

    def build():
        builds.append(kernel)
        return kernel

    assert store.get(kernel.key) is None
    assert store.get_or_build(kernel.key, build) == kernel
    assert Store(store.root).get_or_build(kernel.key, build) == kernel
    assert (len(builds), warned) == (1, [])


def test_every_fact_is_part_of_the_key_and_their_order_is_not(store):
    store.put(Entry(Key("k", {"a": "1", "b": "2"}), b"code", linked=False))
    assert store.get(Key("k", {"b": "2", "a": "1"})).payload == b"code"
    for other in Key("j", {"a": "1", "b": "2"}), Key("k", {"a": "2", "b": "1"}), Key("k", {}):
        assert store.get(other) is None


def test_put_replaces_and_discard_removes(store, entry):
    linked = entry()
    store.put(Entry(linked.key, b"object", linked=False))
    store.put(linked)
    assert store.get(linked.key) == linked
    store.discard(linked.key)
    assert store.get(linked.key) is None


def test_a_failed_build_reaches_the_caller_and_frees_the_lock(store, entry, warned):
    def fail():
        raise OSError("the compiler said no")

    store.lock_timeout = 0
    with pytest.raises(OSError, match="the compiler said no"):
        store.get_or_build(entry().key, fail)
    assert store.get_or_build(entry().key, entry) == entry()
    assert warned == []


def test_a_miss_creates_nothing(store, entry):
    assert store.get(entry().key) is None
    assert not store.root.exists()


def test_the_store_of_format_1_still_opens(tmp_path, warned):
    root = shutil.copytree(SAMPLES / "store-v1", tmp_path / "cache")
    for path in root, *root.rglob("*"):
        path.chmod(0o700)
    store = Store(root, warn=warned.append)
    key = Key("sample[float32,n=8,sm_90a]", {"arch": "sm_90a", "compiler": "4.8.1"})
    assert store.get(key) == Entry(key, b"\x7fELF\n\x00sample", linked=True)
    assert (maintenance.verify(store), warned) == ((1, {}), [])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text(), st.dictionaries(st.text(), st.text()), st.binary(), st.booleans(), st.data())
def test_bytes_read_back_and_no_flipped_bit_or_cut_passes(name, facts, payload, linked, data):
    entry = Entry(Key(name, facts), payload, linked)
    stored = entry.to_bytes()
    assert Entry.from_bytes(stored) == entry
    at = data.draw(st.integers(0, len(stored) - 1))
    flipped = bytearray(stored)
    flipped[at] ^= 1 << data.draw(st.integers(0, 7))
    for damaged in bytes(flipped), stored[:at], stored + b"\0":
        with pytest.raises(DamagedEntry):
            Entry.from_bytes(damaged)


def test_the_size_limit_holds_and_the_least_recently_used_goes(store, entry):
    store.size_limit = 450 * KIB
    for name in "abcd":
        store.put(entry(name, 100 * KIB))
    store.get(entry("a").key)
    store.peek(entry("b").key)
    for name, kept in ("e", "acde"), ("f", "adef"), ("g", "aefg"):
        store.put(entry(name, 100 * KIB))
        assert names(store) == set(kept)
        assert sum(file.stat().st_size for file in store.folder.iterdir()) <= store.size_limit


def test_an_entry_over_the_limit_is_returned_but_not_kept(store, entry):
    store.size_limit = 100 * KIB
    huge = entry("huge", 200 * KIB)
    assert store.get_or_build(huge.key, lambda: huge) == huge
    assert names(store) == set()


def test_a_hit_does_the_same_work_among_10_000_entries_as_among_100(store, entry, monkeypatch):
    def work_of_a_hit_among(count):
        store.create()
        for number in range(count):
            store.path(f"{number:064x}").touch()
        store.put(entry())
        assert len(store.index().last_used()) == count + 1
        steps, connect = [], sqlite3.connect

        def counting_connect(*args, **kwargs):
            database = connect(*args, **kwargs)
            database.set_progress_handler(lambda: steps.append(1), 1)
            return database

        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting_connect)
            patch.setattr(os, "scandir", None)
            patch.setattr(os, "listdir", None)
            assert store.get(entry().key) == entry()
        return len(steps)

    assert 0 < work_of_a_hit_among(100) == work_of_a_hit_among(10_000)


def test_prune_removes_the_damaged_the_old_and_the_excess(store, entry):
    for name in "abcd":
        store.put(entry(name, 100 * KIB))
    assert maintenance.prune(store).entries == 0
    store.path(entry("d").key.digest).write_bytes(b"garbage")
    assert maintenance.prune(store) == maintenance.Removed(entries=1, size=7, kinds=("kernel",))

    month_ago = time.time() - 30 * 86400
    os.utime(store.path(entry("b").key.digest), (month_ago, month_ago))
    with sqlite3.connect(store.index().path) as database:
        query = "UPDATE Cache SET access_time = ? WHERE key = ?"
        database.execute(query, (month_ago, entry("b").key.digest))
    database.close()
    maintenance.prune(store, unused_for=7 * 86400)
    assert names(store) == {"a", "c"}

    store.get(entry("a").key)
    maintenance.prune(store, size=200 * KIB)
    assert names(store) == {"a"}


def test_clear_in_a_home_folder_removes_only_our_files(tmp_path, entry):
    store = Store(tmp_path)
    store.put(entry())
    theirs = [
        tmp_path / "cache.db",
        tmp_path / f"{'0' * 64}.kernel",
        tmp_path / "ab/cd/thesis.val",
        store.folder / "notes.kernel",
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    leftovers = [
        store.folder / f"{'1' * 64}.lock",
        store.folder / f".{'1' * 64}.kernel.0123456789abcdef.tmp",
    ]
    for path in leftovers:
        path.touch()
        os.utime(path, (0, 0))

    assert maintenance.clear(store).entries == 1
    assert store.get(entry().key) is None
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert not any(path.exists() for path in leftovers)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HOME": "/home/u"}, "/home/u/.cache/dsl-kernels"),
        ({"HOME": "/home/u", "XDG_CACHE_HOME": "/xdg"}, "/xdg/dsl-kernels"),
        ({"HOME": "/home/u", "XDG_CACHE_HOME": "relative"}, "/home/u/.cache/dsl-kernels"),
        ({"HOME": "/home/u", "DSL_KERNELS_CACHE_DIR": ""}, "/home/u/.cache/dsl-kernels"),
        ({"XDG_CACHE_HOME": "/xdg", "DSL_KERNELS_CACHE_DIR": "/chosen"}, "/chosen"),
        ({"HOME": "/home/u", "DSL_KERNELS_CACHE_DIR": "~/k"}, "/home/u/k"),
        ({"SCRATCH": "/scratch", "DSL_KERNELS_CACHE_DIR": "$SCRATCH/k"}, "/scratch/k"),
    ],
)
def test_the_environment_chooses_the_folder(monkeypatch, variables, expected):
    for name in "XDG_CACHE_HOME", "DSL_KERNELS_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Store.from_environment().root == Path(expected)


def test_a_bad_setting_gets_a_warning_and_the_default(monkeypatch, warned):
    monkeypatch.setenv("DSL_KERNELS_CACHE_SIZE", "lots")
    monkeypatch.setenv("DSL_KERNELS_LOCK_TIMEOUT", "2m")
    store = Store.from_environment(warned.append)
    assert (store.size_limit, store.lock_timeout) == (2**30, 120)
    assert warned == [
        "Ignoring DSL_KERNELS_CACHE_SIZE: 'lots' is not a size such as 500MB or 2GiB."
    ]


def test_sizes_and_durations_read_as_people_write_them():
    sizes = {
        "0": 0,
        "123": 123,
        "2k": 2048,
        "500MB": 500_000_000,
        " 1.5 GiB": 3 << 29,
        "1Gi": 2**30,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"0.5": 0.5, "90s": 90, "15m": 900, "12H": 43200, "30d": 2592000}
    assert {text: parse_duration(text) for text in durations} == durations
    for bad in "", "-1", "inf", "nan", "1,5", "3 parsecs", "9" * 400:
        for parse in parse_size, parse_duration:
            with pytest.raises(ValueError, match="is not a"):
                parse(bad)


def test_a_folder_named_like_an_entry_does_not_stop_eviction(store, entry, warned):
    store.size_limit = 200 * KIB
    store.create()
    store.path("0" * 64).mkdir()
    for name in "old", "new":
        store.put(entry(name, size=100 * KIB))
    assert (list(store.scan()), warned) == ([entry("new").key.digest], [])


@pytest.mark.parametrize("suffix", [".kernel", ".lock"])
def test_a_folder_in_a_kernels_place_is_named(store, entry, warned, suffix):
    store.create()
    (folder := store.path(entry().key.digest).with_suffix(suffix)).mkdir()
    assert store.get_or_build(entry().key, entry) == entry()
    (warning,) = warned
    assert str(folder) in warning
