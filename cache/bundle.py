"""Ahead-of-time bundles: a folder of linked kernels and a manifest, only ever read by a job."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsl_kernels.cache.entry import Entry, Key
from dsl_kernels.cache.files import PROFILES, draft_of, open_regular, write_whole

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_FORMAT = "dsl-kernels-bundle"
_COPIED_PROFILES = "copied_profiles"
_MAX_MANIFEST_BYTES = 64 * 2**20
_KERNEL_FILE = re.compile(r"[\w.-]+-[0-9a-f]{16}\.so", re.ASCII)


class BundleError(ValueError):
    """A bundle cannot be used. The message names the file and the cause."""


@dataclass(frozen=True)
class BundledKernel:
    key: Key
    file: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Bundle:
    """A bundle whose manifest has been checked. Each kernel is checked when it is read."""

    folder: Path
    kernels: Mapping[str, BundledKernel]  # by `Key.name`
    hook: BundledKernel | None = None
    """The native hook, if any. Releases that predate the hook ignore this manifest field."""

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Bundle:
        folder = Path(os.path.realpath(folder))
        data = _read(folder, MANIFEST, _MAX_MANIFEST_BYTES)
        try:
            kernels = _parse_manifest(manifest := json.loads(data))
            hook = _parse_kernel(manifest["hook"]) if "hook" in manifest else None
        except BundleError as error:
            raise BundleError(f"{folder / MANIFEST} {error}") from None
        except (ValueError, RecursionError) as error:
            raise BundleError(f"{folder / MANIFEST} is damaged: {error}") from None
        return cls(folder, {kernel.key.name: kernel for kernel in kernels}, hook)

    def get(self, key: Key) -> Entry | None:
        """The kernel of this name, if any. Raises if it is damaged or was built for other facts."""
        is_hook = self.hook and self.hook.key.name == key.name
        kernel = self.hook if is_hook else self.kernels.get(key.name)
        if kernel is None:
            return None
        if differences := _differences(kernel.key.facts, key.facts):
            raise BundleError(f"{self.folder} was built with {differences}")
        return self.read(kernel)

    def read(self, kernel: BundledKernel) -> Entry:
        payload = _read(self.folder, kernel.file, kernel.size)
        if _sha256(payload) != kernel.sha256:
            raise BundleError(
                f"{self.folder / kernel.file} is damaged: its checksum does not match"
            )
        return Entry(kernel.key, payload, linked=True)

    def verify(self) -> dict[str, str]:
        """What is wrong with each kernel that cannot be read, by file name."""
        problems = {}
        for kernel in filter(None, [*self.kernels.values(), self.hook]):
            try:
                self.read(kernel)
            except BundleError as error:
                problems[kernel.file] = str(error)
        return problems


def write_bundle(
    folder: Path,
    entries: Iterable[Entry],
    hook: Entry | None = None,
    profiles: Mapping[str, bytes] | None = None,
) -> Bundle:
    """Write a bundle atomically, replacing any earlier bundle in `folder`."""
    folder = Path(os.path.realpath(folder))
    profiles = profiles or {}
    require_replaceable(folder, profiles)
    edits = _edited_profiles(folder).values()
    draft, earlier = draft_of(folder), draft_of(folder)
    draft.mkdir(parents=True)
    try:
        by_name = {entry.key.name: entry for entry in entries}
        kernels = [_write_kernel(draft, by_name[name]) for name in sorted(by_name)]
        manifest = {"format": _FORMAT, "version": FORMAT_VERSION, "kernels": kernels}
        if hook:
            manifest["hook"] = _write_kernel(draft, hook)
        for name, data in profiles.items():
            (draft / PROFILES).mkdir(exist_ok=True)
            write_whole(draft / PROFILES / name, data, mode=0o644)
        # An edit that is carried over still has no other copy, so it stays marked as an edit.
        if copies := {name: _sha256(data) for name, data in profiles.items() if data not in edits}:
            manifest[_COPIED_PROFILES] = copies
        text = json.dumps({**manifest, "sha256": _checksum(kernels)}, indent=2) + "\n"
        write_whole(draft / MANIFEST, text.encode(), mode=0o444)
        # Check again, since producing the entries may have taken minutes.
        require_replaceable(folder, profiles)
        if folder.exists():
            folder.rename(earlier)
        draft.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)
    return Bundle.open(folder)


def require_replaceable(folder: Path, profiles: Mapping[str, bytes] | None = None) -> None:
    """Raise BundleError if `folder` cannot be replaced atomically, or if that would lose a file.

    `profiles` are those that the new bundle will hold.
    """
    parent = next(filter(os.path.exists, folder.parents), folder)
    try:
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise BundleError(f"{parent} cannot be written: {error.strerror}") from None
    if not folder.exists():
        return
    if not folder.is_dir():
        raise BundleError(f"{folder} is not a folder")
    if os.path.ismount(folder) or folder.samefile(os.curdir):
        raise BundleError(f"{folder} is in use and cannot be replaced: name a folder inside it")
    names = set(os.listdir(folder))
    kernels = set(filter(_KERNEL_FILE.fullmatch, names))
    own = {MANIFEST} if kernels else set()
    if kernels and (folder / PROFILES).is_dir():
        own.add(PROFILES)
        inside = (folder / PROFILES).iterdir()
        names |= {f"{PROFILES}/{path.name}" for path in inside if not _is_profile(path)}
    if strangers := sorted(names - kernels - own):
        raise BundleError(f"{folder} holds {strangers[0]}, which is no part of a bundle")
    for path, data in _edited_profiles(folder).items():
        if data not in (profiles or {}).values():
            raise BundleError(
                f"{path} was added or edited in the bundle, and would be lost: keep it with "
                "--profile, or delete it"
            )


def _is_profile(path: Path) -> bool:
    return path.name.endswith(".json") and path.is_file()


def _edited_profiles(folder: Path) -> dict[Path, bytes]:
    """The bundle's profiles that its manifest does not list as unchanged copies of other files."""
    copies: Mapping[str, Any] = {}
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        copies = dict(json.loads(_read(folder, MANIFEST, _MAX_MANIFEST_BYTES))[_COPIED_PROFILES])
    paths = filter(_is_profile, sorted((folder / PROFILES).glob("*")))
    found = {path: path.read_bytes() for path in paths}
    return {path: data for path, data in found.items() if copies.get(path.name) != _sha256(data)}


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _write_kernel(folder: Path, entry: Entry) -> dict[str, Any]:
    if not entry.linked:
        raise BundleError("a bundle holds linked kernels, and no C compiler was found to link them")
    readable = re.sub(r"\W+", "-", entry.key.name, flags=re.ASCII).strip("-")[:120] or "kernel"
    file = f"{readable}-{entry.key.digest[:16]}.so"
    write_whole(folder / file, entry.payload, mode=0o444)
    return {
        "name": entry.key.name,
        "facts": dict(entry.key.facts),
        "file": file,
        "size": len(entry.payload),
        "sha256": _sha256(entry.payload),
    }


def _parse_manifest(manifest: Any) -> list[BundledKernel]:
    match manifest:
        case {"format": str(kind), "version": int(version)} if kind == _FORMAT:
            if version != FORMAT_VERSION:
                raise BundleError(
                    f"has format version {version}, and this release reads {FORMAT_VERSION}"
                )
        case _:
            raise BundleError("is not the manifest of a dsl-kernels bundle")
    kernels = manifest.get("kernels")
    if not isinstance(kernels, list) or manifest.get("sha256") != _checksum(kernels):
        raise BundleError("is damaged: its checksum does not match")
    return [_parse_kernel(kernel) for kernel in kernels]


def _parse_kernel(kernel: Any) -> BundledKernel:
    match kernel:
        case {
            "name": str(name),
            "facts": dict(facts),
            "file": str(file),
            "size": int(size),
            "sha256": str(checksum),
        } if all(isinstance(fact, str) for fact in facts.values()):
            if not _KERNEL_FILE.fullmatch(file):
                raise BundleError(f"names {file!r}, which is not a kernel in the bundle's folder")
            return BundledKernel(Key(name, facts), file, size, checksum)
    raise BundleError("is damaged: a kernel's record is malformed")


def _read(folder: Path, name: str, max_bytes: int) -> bytes:
    path = folder / name
    if Path(os.path.realpath(path)).parent != folder:
        raise BundleError(f"{path} is a link that leads out of the bundle")
    try:
        with open_regular(path) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise BundleError(f"{path} is damaged: it is longer than {max_bytes} bytes")
            return file.read()
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror}") from None


def _checksum(kernels: list[Any]) -> str:
    """Hashes the parsed records, not the file's text, so a checkout may change line endings."""
    return _sha256(json.dumps(kernels, sort_keys=True).encode())


def _differences(built: Mapping[str, str], wanted: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name} {built.get(name, 'unset')}, where this process has {wanted.get(name, 'none')}"
        for name in sorted(built.keys() | wanted.keys())
        if built.get(name) != wanted.get(name)
    )
