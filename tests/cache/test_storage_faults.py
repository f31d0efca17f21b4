"""A fault in storage costs a compile and one warning, never an error or a wrong kernel."""

import errno
import fcntl
import os
import pickle
import pwd
import random
import shutil
import sqlite3
import stat
import subprocess
import tempfile
from contextlib import closing

import diskcache
import pytest

from dsl_kernels.cache import folder, maintenance
from dsl_kernels.cache.locks import locked
from dsl_kernels.cache.store import Store

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def builds_needed(store, kernel, calls=3):
    builds = []
    for _ in range(calls):
        assert store.get_or_build(kernel.key, lambda: builds.append(1) or kernel) == kernel
    return len(builds)


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 4]) + data[-8:]


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"entry 1 ", b"entry 2 "),
    ],
    ids=["bit flipped", "truncated", "emptied", "another version"],
)
def test_a_damaged_entry_is_reported_and_rebuilt_once(store, entry, warned, damage):
    store.put(entry())
    path = store.path(entry().key.digest)
    path.write_bytes(damage(path.read_bytes()))
    assert list(maintenance.verify(store)[1]) == [path]
    assert builds_needed(store, entry()) == 1
    assert len(warned) == 1 and "needs compiling again" in warned[0]
    assert maintenance.verify(store) == (1, {})


def test_a_sound_entry_under_another_name_is_not_served(store, entry):
    store.put(entry("a"))
    shutil.copy(store.path(entry("a").key.digest), store.path(entry("b").key.digest))
    assert builds_needed(store, entry("b")) == 1


@pytest.mark.parametrize(
    "name", ["cache.db", "cache.db-journal", "cache.db-wal", "cache.db-shm", "index.lock", "lock"]
)
def test_a_pipe_in_place_of_any_other_file_does_not_block(store, entry, spawn, name):
    store.put(entry())
    is_entrys = name == "lock"
    path = (
        store.path(entry("new").key.digest).with_suffix(".lock")
        if is_entrys
        else store.folder / name
    )
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    job = spawn("""
        from dsl_kernels.cache import maintenance
        assert len(maintenance.contents(store)) == maintenance.verify(store)[0] == 1
        assert store.get(entry().key) == entry()
        new = entry("new")
        assert store.get_or_build(new.key, lambda: new) == store.get(new.key)
    """)
    _, stderr = job.communicate(timeout=60)
    assert job.returncode == 0, stderr
    assert maintenance.verify(store) == (2, {})


def test_a_pipe_in_place_of_an_entry_does_not_block(store, entry):
    store.create()
    os.mkfifo(store.path(entry().key.digest))
    assert builds_needed(store, entry()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: random.Random(0).randbytes(len(data)),
        lambda data: data[: len(data) // 2],
        lambda data: data[:50],
        lambda data: b"",
        lambda data: data[:4096] + bytes(len(data) - 4096),
    ],
    ids=["garbage", "halved", "header only", "emptied", "zeroed pages"],
)
def test_a_damaged_database_is_reported_and_heals_with_no_kernel_lost(store, entry, warned, damage):
    store.put(entry("a"))
    store.put(entry("b"))
    path = store.index().path
    path.write_bytes(damage(path.read_bytes()))
    assert list(maintenance.verify(store)[1]) == [path]
    assert builds_needed(store, entry("a")) == 0
    assert len(warned) == 1 and "cache.db is damaged" in warned[0]
    assert maintenance.verify(store) == (2, {})
    store.put(entry("c"))
    assert len(store.index().last_used()) == 3


def test_a_database_whose_header_now_forbids_writing_heals_too(store, entry, warned):
    store.put(entry("a"))
    with store.index().path.open("r+b") as file:
        file.seek(18)  # SQLite's write version
        file.write(b"\x05")
    store.put(entry("b"))
    assert len(warned) == 1 and "cache.db is damaged" in warned[0]
    assert len(store.index().last_used()) == 2


def test_no_flipped_bit_in_the_database_reaches_the_caller(store, entry):
    store.put(entry("a"))
    path = store.index().path
    sound, chance = path.read_bytes(), random.Random(0)
    used = [at for at, byte in enumerate(sound) if byte]
    for at in chance.sample(used, 60):
        damaged = bytearray(sound)
        damaged[at] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        assert builds_needed(store, entry("a"), calls=1) == 0
        store.put(entry("b"))
        maintenance.prune(store)
        assert maintenance.verify(store) == (2, {}), at


class Creates:
    """Creates a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_planted_rows_are_never_unpickled_and_delete_nothing(store, entry, tmp_path):
    marker, bystander = tmp_path / "unpickled", tmp_path / "bystander"
    bystander.touch()

    def plant():
        store.put(entry())
        with diskcache.Cache(store.folder, sqlite_journal_mode="truncate") as cache:
            cache.set(entry().key.digest, Creates(marker))
            cache.set(Creates(marker), "a pickled key")
        with closing(sqlite3.connect(store.index().path)) as database, database:
            database.execute("UPDATE Cache SET filename = ?", (str(bystander),))

    plant()
    assert list(maintenance.verify(store)[1]) == [store.index().path]
    for use in (
        lambda: store.get(entry().key),
        lambda: store.put(entry("other")),
        lambda: maintenance.contents(store),
        lambda: maintenance.prune(store, size=0),
        lambda: maintenance.clear(store),
    ):
        plant()
        use()
    assert bystander.exists() and not marker.exists()
    pickle.loads(pickle.dumps(Creates(marker)))
    assert marker.exists(), "the planted value would have shown"


def test_a_program_that_holds_the_database_costs_no_hit(store, entry, warned):
    store.put(entry("a"))
    store.lock_timeout = 0.1
    with closing(sqlite3.connect(store.index().path, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert (builds_needed(store, entry("a")), warned) == (0, [])
        assert builds_needed(store, entry("b")) == 1
    assert len(warned) == 1 and "locked" in warned[0]


@pytest.fixture
def in_own_mounts(store):
    """A command prefix that runs `setup` on the cache folder, in a mount namespace of its own."""
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", str(store.root)]
    store.root.mkdir(mode=0o700)
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this machine does not allow mount namespaces")
    return lambda setup: ["unshare", "-rm", "sh", "-c", f'{setup} && exec "$@"', str(store.root)]


ASK_FOR_THREE = """
    for name in "abc":
        kernel = entry(name, 100_000)
        assert store.get_or_build(kernel.key, lambda: print("built", name) or kernel) == kernel
"""


@pytest.mark.parametrize("room", ["4k", "112k", "200k"])
def test_a_full_disk_costs_one_warning(spawn, in_own_mounts, room):
    check = """
    from dsl_kernels.cache import maintenance
    assert not any(stored.damage for stored in maintenance.contents(store))
    assert not list(store.folder.glob("*.tmp"))
    """
    mount = in_own_mounts(f'mount -t tmpfs -o size={room},mode=700 tmpfs "$0"')
    process = spawn(ASK_FOR_THREE + check, under=mount)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (0, "built a\nbuilt b\nbuilt c\n"), errors
    assert len(errors.splitlines()) == 1 and "not working" in errors


def test_a_read_only_folder_serves_what_it_has(store, entry, spawn, in_own_mounts):
    store.put(entry("a", 100_000))
    mount = in_own_mounts('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"')
    process = spawn(ASK_FOR_THREE, under=mount)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (0, "built b\nbuilt c\n"), errors
    assert len(errors.splitlines()) == 1 and "Read-only file system" in errors


def test_a_folder_that_cannot_be_created_costs_one_warning(store, entry, warned):
    store.root.write_text("a file")
    assert builds_needed(store, entry()) == 3
    assert len(warned) == 1 and str(store.root) in warned[0]
    assert store.root.read_text() == "a file"


def test_a_user_with_no_home_gets_one_warning(monkeypatch, tmp_path, entry, warned):
    for name in "HOME", "XDG_CACHE_HOME", "DSL_KERNELS_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # as for an arbitrary uid in a container
    monkeypatch.chdir(tmp_path)
    assert builds_needed(Store.from_environment(warned.append), entry()) == 3
    assert len(warned) == 1 and "no home folder" in warned[0]
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def mount(monkeypatch, tmp_path):
    def pretend(point, kind):
        table = tmp_path / "mounts"
        escaped = str(point).replace(" ", r"\040")
        table.write_text(f"/dev/sda / ext4 rw 0 0\nserver:/export {escaped} {kind} rw 0 0\n")
        monkeypatch.setattr(folder, "_MOUNTS", table)

    return pretend


@pytest.mark.parametrize("kind", ["nfs", "nfs4", "lustre", "gpfs", "fuse.sshfs"])
def test_network_file_systems_are_detected(mount, tmp_path, kind):
    mount(tmp_path / "team share", kind)
    (tmp_path / "link").symlink_to(tmp_path / "team share")
    assert folder.network_file_system(tmp_path / "team share/cache") == kind
    assert folder.network_file_system(tmp_path / "link/cache") == kind
    assert folder.network_file_system(tmp_path / "team shared") is None


def test_hosts_share_kernels_on_nfs_but_not_a_database(store, entry, mount, monkeypatch, warned):
    def on_host(name):
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(["Linux", name, "", "", ""]))

    monkeypatch.setattr(tempfile, "tempdir", str(store.root.parent))
    mount(store.root, "nfs4")
    store.size_limit = 250_000
    on_host("one")
    store.put(entry("a", 100_000))
    store.put(entry("b", 100_000))
    on_host("two")
    assert builds_needed(store, entry("b", 100_000)) == 0
    store.put(entry("c", 100_000))
    assert {path.suffix for path in store.folder.iterdir()} == {".kernel"}
    assert len(list(store.root.parent.glob("dsl-kernels-index-*/cache.db"))) == 2
    assert (len(store.scan()), warned) == (2, [])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP])
def test_with_no_flock_locks_still_exclude_and_nothing_warns(
    store, entry, monkeypatch, warned, code
):
    def fail(*args):
        raise OSError(code, os.strerror(code))  # as on Lustre mounted with noflock

    monkeypatch.setattr(fcntl, "flock", fail)
    assert builds_needed(store, entry()) == 1
    assert (list(store.index().last_used()), warned) == ([entry().key.digest], [])
    path = store.folder / "index.lock"
    with locked(path, 0), pytest.raises(TimeoutError), locked(path, 0):
        pass


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.ESTALE, errno.EBUSY, errno.ENOLCK, errno.ENOSYS])
@pytest.mark.parametrize("call", ["lock", "unlock", "rename", "unlink"])
def test_an_nfs_error_does_not_fail_the_call(store, entry, monkeypatch, warned, call, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    flock = fcntl.flock
    if call == "lock":
        monkeypatch.setattr(fcntl, "flock", fail)
    elif call == "unlock":
        monkeypatch.setattr(
            fcntl, "flock", lambda fd, how: (fail if how == fcntl.LOCK_UN else flock)(fd, how)
        )
    else:
        monkeypatch.setattr(os, {"rename": "replace", "unlink": "unlink"}[call], fail)
    store.lock_timeout = 0.1
    assert builds_needed(store, entry()) == (3 if call == "rename" else 1)
    assert len(warned) <= 1
    monkeypatch.undo()


def test_the_folder_is_private_whatever_the_umask(store, entry):
    before = os.umask(0)
    try:
        store.put(entry())
    finally:
        os.umask(before)
    paths = store.root, store.folder, store.path(entry().key.digest)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("part", ["root", "folder"])
@pytest.mark.parametrize(
    "open_up",
    [
        pytest.param(lambda path: path.chmod(0o777), id="world-writable"),
        pytest.param(lambda path: path.chmod(0o1777), id="sticky"),
        pytest.param(lambda path: os.chown(path, 12345, -1), id="another's", marks=as_root),
        pytest.param(
            lambda path: (os.chown(path, -1, 12345), path.chmod(0o770)), id="group", marks=as_root
        ),
    ],
)
def test_a_folder_that_strangers_can_write_is_not_used(store, entry, warned, part, open_up):
    store.put(entry("a"))
    open_up(getattr(store, part))
    assert builds_needed(store, entry("a")) == builds_needed(store, entry("b")) == 3
    assert len(warned) == 1 and "not trusted" in warned[0]
    assert len(store.scan()) == 1
    with pytest.raises(folder.UntrustedFolder):
        maintenance.verify(store)


def test_an_entry_that_strangers_can_write_is_rebuilt(store, entry):
    store.put(entry())
    store.path(entry().key.digest).chmod(0o666)
    assert builds_needed(store, entry()) == 1
