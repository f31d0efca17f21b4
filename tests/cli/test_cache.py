import os

import pytest

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.entry import HOOK_NAME
from dsl_kernels.cache.store import Store

OLD, NEW = Key("old[float32,host]", {"op": "old"}), Key("new[float32,host]", {"op": "new"})


@pytest.fixture
def store(cold):
    store = Store(cold)
    for key in OLD, NEW:
        store.put(Entry(key, bytes(100_000), linked=True))
    return store


def listed(cli):
    return [each["kernel"] for each in cli("cache list --json").json["kernels"]]


@pytest.mark.parametrize("name", ["list", "verify", "prune", "clear"])
def test_a_cache_that_does_not_exist_is_empty_and_is_not_created(cli, cold, name):
    result = cli("cache", name)
    assert result.status == 0 and "0 kernels" in result.out
    assert not cold.exists()


def test_list_shows_the_most_recently_used_first(cli, store):
    assert listed(cli) == [NEW.name, OLD.name]
    store.get(OLD)
    lines = cli("cache list").out.splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["KERNEL", OLD.name, NEW.name]
    assert lines[3] == f"2 kernels (195.6 KiB of 1.0 GiB) in {store.root}"


def test_a_very_long_name_is_whole_and_widens_no_other_row(cli, store):
    before = cli("cache list").out.splitlines()[:3]
    name = f"flex[{'neg(' * 100}score{')' * 100}]"
    store.put(Entry(Key(name, {}), b"", linked=True))
    header, newest, *others, _ = cli("cache list").out.splitlines()
    assert newest.startswith(f"{name}  ") and [header, *others] == before


def test_verify_names_damage_and_prune_mends_it(cli, store):
    assert cli("cache verify --json").json == {"ok": True, "checked": 2, "damaged": []}
    damaged = [store.path(OLD.digest), store.index().path]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:5000])
    result = cli("cache verify --json")
    assert result.status == 1
    assert [each["file"] for each in result.json["damaged"]] == list(map(str, damaged))
    again = cli("cache verify")
    assert again.status == 1 and all(f"{path} is damaged" in again.out for path in damaged)
    assert "(damaged)" in cli("cache list").out

    assert cli("cache prune --json").json == {"removed": 1, "freed": 5000}
    assert (cli("cache verify").status, listed(cli)) == (0, [NEW.name])


def test_prune_takes_an_age_and_a_size(cli, store):
    assert cli("cache prune --older-than 1d --max-size 1MB --json").json["removed"] == 0
    assert cli("cache prune --max-size 150kB").out == "Removed 1 kernel (97.8 KiB)\n"
    assert listed(cli) == [NEW.name]
    cli("cache prune --older-than 0s")
    assert listed(cli) == []


def test_clear_works_even_on_a_garbage_database(cli, store):
    store.index().path.write_text("garbage" * 1000)
    assert cli("cache clear --json").json["removed"] == 2
    assert (cli("cache verify").status, listed(cli)) == (0, [])


@pytest.mark.parametrize("name", ["{}.kernel", "{}.lock", ".{}.kernel.0123456789abcdef.tmp"])
@pytest.mark.parametrize("action", ["prune --max-size 0", "clear"])
def test_a_folder_named_like_one_of_our_files_is_left_alone(cli, store, action, name):
    folder = store.folder / name.format("0" * 64)
    folder.mkdir()
    (folder / "notes").write_text("mine")
    os.utime(folder, (0, 0))
    result = cli(f"cache {action}")
    assert (result.status, result.out) == (0, "Removed 2 kernels (195.6 KiB)\n")
    assert (folder / "notes").read_text() == "mine"
    assert cli("cache verify --json").json == {"ok": True, "checked": 0, "damaged": []}


@pytest.mark.parametrize("action", ["prune --max-size 0", "clear"])
def test_the_native_hook_is_counted_apart_from_kernels(cli, store, action):
    store.put(Entry(Key(f"{HOOK_NAME}[torch=2.9]", {}), b"", linked=True))
    assert cli("cache verify").out == "2 kernels and 1 native hook checked, none damaged\n"
    assert cli("cache verify --json").json["checked"] == 3
    assert cli("cache prune").out == "Removed 0 kernels (0 B)\n"
    assert cli(f"cache {action}").out == "Removed 2 kernels and 1 native hook (195.8 KiB)\n"
