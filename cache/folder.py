"""Where the cache lives, whether it can be trusted, and what file system it is on."""

from __future__ import annotations

import grp
import os
import pwd
import re
import stat
from pathlib import Path

from dsl_kernels.cache.environment import CACHE_DIR, starting_folder

_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|afs|9p|virtiofs|wekafs|panfs|pvfs2|dvs|gfs2|ocfs2"
    r"|fuse(\..+)?"
)


class UntrustedFolder(OSError):
    """Another user could have put native code here."""


def default_folder() -> Path | None:
    """The folder that the environment names, or None for a user who has no home."""
    if chosen := os.environ.get(CACHE_DIR):
        return Path(starting_folder(CACHE_DIR), os.path.expandvars(os.path.expanduser(chosen)))
    # The XDG specification says to ignore a relative path. That also skips an unexpanded `~`.
    for base in os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"):
        if os.path.isabs(base):
            return Path(base, "dsl-kernels")
    return None


def create_private(folder: Path) -> None:
    """Create `folder` for this user alone, or check that the one already there is trusted."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_trusted(folder, folder.stat())


def require_trusted(path: Path, status: os.stat_result) -> None:
    if status.st_uid not in (0, os.geteuid()):
        raise UntrustedFolder(f"{path} belongs to another user, so it is not trusted")
    if status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    ):
        raise UntrustedFolder(
            f"other users can write to {path}, so it is not trusted (`chmod go-w` mends that)"
        )


def _is_own_group(gid: int) -> bool:
    """Whether `gid` is this user's private group, which many systems give write access to."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def network_file_system(path: Path) -> str | None:
    """The type of the file system that holds `path` if other hosts may share it, or else None."""
    try:
        mounts = _MOUNTS.read_bytes().splitlines()
    except OSError:
        return None
    types = {}
    for line in mounts:
        _, point, kind, *_ = os.fsdecode(line).split(" ")
        # The table writes a space as \040. A later mount hides an earlier one at the same point.
        types[re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)] = kind
    real = Path(os.path.realpath(path))
    kind = next((types[str(above)] for above in (real, *real.parents) if str(above) in types), "")
    return kind if _NETWORK_FILE_SYSTEMS.fullmatch(kind) else None
