"""Signatures, URLs and the transfer process. `tests/runtime/test_remote.py` has whole jobs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import jobs
import pytest
import remotes

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.entry import DamagedEntry
from dsl_kernels.cache.remote import Remote, RemoteFault, courier, signing
from dsl_kernels.cache.remote.url import redacted

ENTRY = Entry(Key("sample", {"arch": "sm_90a"}), b"machine\ncode", linked=True)
CHAINS = [
    *("simplecache::", "filecache::", "blockcache::", "cached::filecache::"),
    "dir://folder::simplecache::",
]


@pytest.fixture
def remote(tmp_path):
    with closing(Remote(str(tmp_path / "new" / "folder"), b"secret", "label", 60)) as remote:
        yield remote


def transfer_pid(remote):
    return remote._courier._process._popen.pid


def test_no_byte_of_a_signed_entry_can_change():
    data = signing.sign(ENTRY, b"secret")
    assert signing.verify(data, ENTRY.key, b"secret") == ENTRY
    for at in range(len(data)):
        for altered in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(DamagedEntry):
                signing.verify(altered, ENTRY.key, b"secret")


def test_an_entry_of_format_version_1_opens():
    data = (Path(__file__).parent / "samples/remote-v1" / Remote.file_name(ENTRY.key)).read_bytes()
    assert signing.verify(data, ENTRY.key, b"secret") == ENTRY


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/kernels", "s3://bucket/kernels"),
        ("/mnt/me@work/kernels?", "/mnt/me@work/kernels?"),
        ("https://me:pw@host:8443/kernels?token=t#part", "https://host:8443/kernels"),
        ("https://me:p/w@rd@host/kernels", "https://host/kernels"),
        ("https://me:p?w@host/kernels", "https://"),
        ("https://host/kernels?user=me@work&token=t", "https://"),
        ("simplecache::sftp://me:pw@host/kernels", "simplecache::sftp://host/kernels"),
        ("me:pw@host/kernels", "host/kernels"),
    ],
)
def test_a_url_is_shown_without_credentials(url, shown):
    assert redacted(url) == shown
    assert repr(Remote(url, b"secret", shown)) == f"Remote(label={shown!r}, timeout=10.0)"


def test_settings_are_read_as_people_write_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSL_KERNELS_REMOTE", "shared")
    monkeypatch.setenv("DSL_KERNELS_REMOTE_KEY", "secret\n")
    monkeypatch.setenv("DSL_KERNELS_REMOTE_TIMEOUT", "soon")
    warnings = []
    remote = Remote.from_environment(warnings.append)
    assert (remote.url, remote.secret, remote.timeout) == (f"{tmp_path}/shared", b"secret", 10)
    assert "Ignoring DSL_KERNELS_REMOTE_TIMEOUT" in warnings[0]
    monkeypatch.chdir("/")
    assert Remote.from_environment(warnings.append) == remote


def test_threads_share_a_folder_with_entries_of_any_size(remote):
    entries = [Entry(Key(f"k{n}", {}), os.urandom(8**n), linked=True) for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(remote.get, [entry.key for entry in entries])) == [None] * 8
        list(threads.map(remote.put, entries))
        assert list(threads.map(remote.get, [entry.key for entry in entries])) == entries
    assert sorted(os.listdir(remote.url)) == sorted(remote.file_name(e.key) for e in entries)


def test_an_unknown_protocol_is_named_as_the_fault():
    remote = Remote("s4://bucket", b"secret", "label", 60)
    with closing(remote), pytest.raises(RemoteFault, match="no such protocol"):
        remote.get(ENTRY.key)


def test_an_idle_transfer_process_leaves_and_another_takes_over(remote, monkeypatch):
    impatient = "import dsl_kernels.cache.remote.transfers as t; t.IDLE_SECONDS = 0.01\nmain("
    monkeypatch.setattr(courier, "_START", courier._START.replace("main(", impatient))
    remote.put(ENTRY)
    first = transfer_pid(remote)
    jobs.wait_until(lambda: not os.path.exists(f"/proc/{first}"))
    assert remote.get(ENTRY.key) == ENTRY


def test_a_forked_child_has_its_own_transfers_and_a_killed_job_leaves_none(tmp_path):
    code = f"""
        import os, signal
        from dsl_kernels.cache import Entry, Key
        from dsl_kernels.cache.remote import Remote

        remote = Remote({str(tmp_path)!r}, b"secret", "", 60)
        entry = Entry(Key("k", {{}}), b"", True)
        remote.put(entry)
        if os.fork():
            os.wait()
        print(remote.get(entry.key) == entry and remote._courier._process._popen.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job = jobs.start("-c", jobs.script(code, preamble=""))
    pids = set(map(int, job.communicate(timeout=jobs.TIMEOUT)[0].split()))
    assert (job.returncode, len(pids)) == (-signal.SIGKILL, 2)
    jobs.wait_until(lambda: not any(map(jobs.is_running, pids)))


def test_a_huge_file_is_read_only_up_to_the_limit(remote):
    os.makedirs(remote.url)
    with open(Path(remote.url, remote.file_name(ENTRY.key)), "wb") as file:
        file.truncate(2**40)
    with pytest.raises(DamagedEntry):
        remote.get(ENTRY.key)


@pytest.mark.parametrize("states_size", [False, True])
@pytest.mark.parametrize("chain", ["", *CHAINS])
def test_a_huge_answer_from_a_web_server_is_cut_off(chain, states_size):
    class Huge(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            if states_size:
                self.send_header("Content-Length", str(256 * 2**20))
            self.end_headers()
            with suppress(ConnectionError):
                for _ in range(256):
                    sent.append(self.wfile.write(bytes(2**20)))

    sent = []
    with remotes.web_server() as server:
        server.RequestHandlerClass = Huge
        web = Remote(chain + server.url, b"secret", "", 60)
        with closing(web), pytest.raises(DamagedEntry):
            web.get(ENTRY.key)
    assert 64 * 2**20 <= sum(sent) < 128 * 2**20


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chained_url_reads_what_the_remote_holds_now(chain):
    with remotes.web_server() as server, closing(Remote(chain + server.url, b"k", "", 60)) as web:
        assert web.get(ENTRY.key) is None
        web.put(ENTRY)
        assert web.get(ENTRY.key) == ENTRY
        (path,) = server.files
        server.files[path] = b"altered"
        with pytest.raises(DamagedEntry):
            web.get(ENTRY.key)
